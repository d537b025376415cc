"""How `ds_moe_npu run` reaches the ranks that a command starts, and learns that it has. Imports nothing heavy."""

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


def for_command(config: dict[str, Any], receipt: Path) -> dict[str, str]:
    """This process's environment, with what enables `config`. A rank that converts a model creates `receipt`."""
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])),
        _CONFIG: base64.urlsafe_b64encode(json.dumps(config).encode()).decode(),
        _RECEIPT: str(receipt),
    }


def config() -> str | None:
    return os.environ.get(_CONFIG)


def confirm() -> None:
    if receipt := os.environ.get(_RECEIPT):
        with contextlib.suppress(OSError):  # Other nodes lack its folder.
            Path(receipt).touch()
