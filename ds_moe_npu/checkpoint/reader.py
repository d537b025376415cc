"""Opening a file of `torch.save` without running its code or reading its tensors."""

import argparse
import copy
import pickle
import re
import types
import zipfile
from pathlib import Path, PosixPath
from typing import Any

import numpy
import torch
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils.tensor_fragment import fragment_address
from torch import Tensor

from ds_moe_npu.checkpoint.stored import Span, Stored
from ds_moe_npu.private import TORCH

_rebuild_array: Any = numpy.empty(0).__reduce__()[0]
_rebuild_scalar: Any = numpy.float64(0).__reduce__()[0]
# Beyond what torch allows: DeepSpeed's own values, and the plain ones that scripts put into `client_state`.
ALLOWED: list[Any] = [
    *(DynamicLossScaler, LossScaler, ZeroStageEnum, fragment_address),
    *(argparse.Namespace, types.SimpleNamespace, PosixPath, set),
    *(numpy.ndarray, numpy.dtype, *{type(numpy.dtype(code)) for code in "?bBhHiIlLefd"}),
    *(
        (function, f"numpy.{core}.multiarray.{function.__name__}")
        for function in (_rebuild_array, _rebuild_scalar)
        for core in ("core", "_core")
    ),
]


def read(path: Path, *keys: str) -> dict[str, Any]:
    """The dict that was saved, which must have `keys`, with a `Stored` in place of each tensor."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing.")
    if path.stat().st_size == 0:
        raise ValueError(f"{path} is empty.")
    addresses = []

    def keep_mapped(storage: Any, _device: str) -> Any:
        if storage.nbytes():
            addresses.append(storage.data_ptr())
        return storage

    with path.open("rb") as file:
        if b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19" in file.read(32):  # the magic number of torch's old format
            raise ValueError(
                f"{path} is in torch's old format, which cannot be streamed. Save with torch's zip format."
            )
    try:
        first_offset = _first_tensor_offset(path)
        with torch.serialization.safe_globals(ALLOWED):
            state = torch.serialization.load(path, keep_mapped, weights_only=True, mmap=True)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise ValueError(f"{path} holds a {found[1]}, which is not allowed: loading it could run code.") from error
        cause = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        raise ValueError(f"{path} is truncated or damaged: {cause}") from error
    if not isinstance(state, dict) or any(key not in state for key in keys):
        raise ValueError(f"{path} does not hold what DeepSpeed saves under that name.")
    # Pages that are read through a mapping stay resident, so the mapping only serves to find where tensors lie.
    base = min(addresses, default=0) - first_offset
    return _replace_tensors(state, path, range(base, base + path.stat().st_size))


def _first_tensor_offset(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        records = [info for info in archive.infolist() if info.file_size and info.filename.split("/")[-2] == "data"]
    if not records:
        return 0
    first = min(records, key=lambda info: info.header_offset)
    with path.open("rb") as file:
        reader: Any = TORCH.get("PyTorchFileReader")(file)
        return int(reader.get_record_offset(first.filename.partition("/")[2]))


def _replace_tensors(value: Any, path: Path, mapping: range) -> Any:
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_quantized or value.is_meta:
            raise ValueError(f"{path} holds a sparse, quantised or meta tensor, which is not supported.")
        if not value.is_contiguous() or value.data_ptr() not in mapping:
            return Stored.of(value)
        return Stored(value.dtype, tuple(value.shape), (Span(path, value.data_ptr() - mapping.start, value.nbytes),))
    if isinstance(value, dict):
        value = copy.copy(value)  # keeps the type, and the `_metadata` of a state dict
        for key, item in value.items():
            value[key] = _replace_tensors(item, path, mapping)
    elif type(value) in (list, tuple):
        value = type(value)(_replace_tensors(item, path, mapping) for item in value)
    return value
