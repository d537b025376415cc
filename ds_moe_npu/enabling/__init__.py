"""Converting the models of a program that does not know of us: `hf.enable`, and the ranks of `ds_moe_npu run`.

`run` reaches the ranks that a command starts through their environment. A rank that converts a model creates a file,
which tells `run` so. Importing this package imports nothing heavy.
"""

import base64
import contextlib
import json
import os
from pathlib import Path
from typing import Any

# DeepSpeed's launcher takes the variables that begin with PYTHON to the other nodes, and through their shells.
_CONFIG = "PYTHON_DS_MOE_NPU_CONFIG"
_RECEIPT = "PYTHON_DS_MOE_NPU_RECEIPT"
_STARTUP = Path(__file__).with_name("startup")


def environment_for(config: dict[str, Any], receipt: Path) -> dict[str, str]:
    """This process's environment, with what enables `config`. A rank that converts a model creates `receipt`."""
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])),
        _CONFIG: base64.urlsafe_b64encode(json.dumps(config).encode()).decode(),
        _RECEIPT: str(receipt),
    }


def config_from_run() -> str | None:
    """The ds_config that `run` was given, in base64. None outside `run`."""
    return os.environ.get(_CONFIG)


def confirm_to_run() -> None:
    if receipt := os.environ.get(_RECEIPT):
        with contextlib.suppress(OSError):  # Other nodes lack its folder.
            Path(receipt).touch()
