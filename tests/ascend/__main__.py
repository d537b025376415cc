"""`python -m tests.ascend [level1] [level2] [level3] [pytest's arguments]`: each level in a process of its own."""

import subprocess
import sys

from ds_moe_npu.cli.doctor import torch_build
from tests.ascend import stack

LEVELS = {"level1": 1, "level2": 2, "level3": 3}
NOTHING_SELECTED = 5
WHEEL_NOISE = "ignore:invalid escape sequence"


def main(arguments):
    if (build := torch_build()) != "CPU":
        return (
            f"torch_npu can only be imported beside torch's CPU build, and the build here is {build}. "
            "Run `make test-ascend TORCH_BUILD=cpu`, and add VENV=.venv-cpu to keep this environment as it is."
        )
    levels = [LEVELS[name] for name in arguments if name in LEVELS] or LEVELS.values()
    arguments = [argument for argument in arguments if argument not in LEVELS]
    stack.prepare()
    statuses = set()
    for level in levels:
        command = [sys.executable, "-m", "pytest", f"tests/ascend/level{level}", "-W", WHEEL_NOISE, *arguments]
        statuses.add(subprocess.run(command, env=stack.environment(level), cwd=stack.ROOT).returncode)
    return 0 if statuses - {NOTHING_SELECTED} == {0} else 1


sys.exit(main(sys.argv[1:]))
