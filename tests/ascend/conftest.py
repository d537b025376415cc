import os

# Each level needs the environment that `python -m tests.ascend` gives it.
collect_ignore = [f"level{level}" for level in "123" if level != os.environ.get("STANDIN_LEVEL")]
