"""Python imports this as it starts. That may be any Python which the command runs, with or without our package.

`ds_moe_npu run` puts this folder on PYTHONPATH. A module here hides any other of its name, so this is the only one.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _run_hidden() -> None:
    """The user's or the system's own `sitecustomize` still runs."""
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec and spec.loader:
        sys.modules[__name__] = hidden = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(hidden)


def _enable() -> None:
    try:
        from ds_moe_npu.enabling.hooks import start
    except ImportError as error:
        if "RANK" in os.environ:
            sys.stderr.write(f"[ds_moe_npu] warning: {sys.executable} runs without us: {error}. Install us there.\n")
    else:
        start()


if __name__ == "sitecustomize":
    try:
        _run_hidden()
    finally:
        _enable()
