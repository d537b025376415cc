"""Writing `Stored` tensors a chunk at a time. The writers of torch and safetensors need a whole file in memory."""

import io
import json
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import torch

from ds_moe_npu.checkpoint.reader import Opaque, Step
from ds_moe_npu.checkpoint.stored import Storage, Stored
from ds_moe_npu.utils.private import TORCH

_ALIGNMENT = 64
_ZIP_HEADER_BYTES = 30 + 20 + 4  # the fixed part, the zip64 field, and the head of the padding field
_SAFETENSORS_DTYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64", torch.bool: "BOOL"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8"},
}


def safetensors_head(
    tensors: Mapping[str, Stored | torch.Tensor], metadata: dict[str, str]
) -> tuple[bytes, dict[str, int]]:
    """The start of a safetensors file, and where in the file each tensor begins, in the order in which they lie."""
    header: dict[str, Any] = {"__metadata__": metadata}
    starts, end = {}, 0
    # The format allows no gaps, so tensors are aligned by putting the widest dtypes first.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        if tensor.dtype not in _SAFETENSORS_DTYPES:
            raise ValueError(f"{name} has the dtype {tensor.dtype}, which safetensors cannot hold.")
        starts[name], end = end, end + tensor.nbytes
        offsets = [starts[name], end]
        header[name] = {"dtype": _SAFETENSORS_DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    head = struct.pack("<Q", len(text)) + text
    return head, {name: len(head) + start for name, start in starts.items()}


def write_safetensors(
    path: Path, tensors: Mapping[str, Stored], metadata: dict[str, str], advance: Callable[[int], object]
) -> None:
    """Write one safetensors file. `advance` is called with the number of bytes of each chunk."""
    head, starts = safetensors_head(tensors, metadata)
    with path.open("wb") as file:
        file.write(head)
        for name in starts:
            for chunk in tensors[name].chunks():
                advance(file.write(chunk))


def write_torch(path: Path, state: Any) -> None:
    """Write a file that `torch.load` opens, with a tensor for each `Stored` in `state`."""
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(state)
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in (("data.pkl", pickled.getvalue()), ("byteorder", b"little"), ("version", b"3\n")):
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), content)
        for storage, key in pickler.keys.items():
            info = zipfile.ZipInfo(f"archive/data/{key}")
            padding = -(file.tell() + _ZIP_HEADER_BYTES + len(info.filename)) % _ALIGNMENT
            info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=True) as record:
                record.writelines(storage.values.chunks())


class _Pickler(pickle._Pickler):
    """Writes a tensor as `torch.save` does, and each `Opaque` as the instructions that it was read from."""

    write: Callable[[bytes], object]
    memo: dict[int, Any]

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, torch.serialization.DEFAULT_PROTOCOL)
        self.keys: dict[Storage, int] = {}  # the numbers of the archive's records

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        base: Any = super()
        if not isinstance(value, Opaque) or id(value) in self.memo:
            base.save(value, save_persistent_id)
            return
        first, *others = value.steps
        self._write_step(first)
        if id(value) in self.memo:  # Its own arguments lead back to it, so it has been written among them.
            self.write(pickle.POP)
            base.save(value)
            return
        base.memoize(value)
        for step in others:
            self._write_step(step)

    def _write_step(self, step: Step) -> None:
        for operand in step.operands:
            self.save(operand)
        self.write(step.instruction)

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Stored):
            return NotImplemented
        storage = Storage(torch.UntypedStorage, Stored(torch.uint8, (value.nbytes,), value.spans))
        strides = torch.empty(value.shape, device="meta").stride()
        arguments: Any = storage, 0, value.shape, strides, False, OrderedDict(), value.dtype
        return TORCH.get("_rebuild_tensor_v3"), arguments

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Storage):
            return "storage", value.kind, str(self.keys.setdefault(value, len(self.keys))), "cpu", value.values.numel
        return None
