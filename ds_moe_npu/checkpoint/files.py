"""Reading and writing a checkpoint's files without holding their tensors in memory.

Reading runs none of a file's code: the unpickler is restricted to the few classes in `_BUILDERS`. For any other object
it keeps the pickle's instructions in an `Opaque`. Written out again, they make that object for a job that has its
class. Only the pickle module's Python classes let single instructions be replaced.

Tensors are written a chunk at a time, since the writers of torch and safetensors need a whole file in memory.
"""

import io
import json
import pickle
import re
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy
import torch
from deepspeed.utils.tensor_fragment import fragment_address

from ds_moe_npu.checkpoint.stored import Span, Storage, Stored
from ds_moe_npu.utils.private import TORCH

_ALIGNMENT = 64
_ZIP_HEADER_BYTES = 30 + 20 + 4  # the fixed part, the zip64 field, and the head of the padding field
_SAFETENSORS_DTYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.complex64: "C64", torch.bool: "BOOL"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8"},
}


class Step(NamedTuple):
    operands: tuple[Any, ...]
    instruction: bytes


class Opaque:
    """An object, as the step that makes it and those that fill it."""

    def __init__(self, name: str, first: Step) -> None:
        self.name, self.steps = name, [first]

    def append(self, item: Any) -> None:
        self.steps.append(Step((item,), pickle.APPEND))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.steps.append(Step((key, value), pickle.SETITEM))

    def __repr__(self) -> str:
        return f"<{self.name}>"


class RestrictedUnpickler(pickle._Unpickler):
    """Calls only `_BUILDERS`. If one of those returns `NotImplemented`, the object is opaque."""

    stack: list[Any]

    def __init__(self, path: Path, file: IO[bytes], open_archive: Callable[[IO[bytes]], Any]) -> None:
        with zipfile.ZipFile(file) as archive:
            self._records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        file.seek(0)
        self._path, self._archive = path, open_archive(file)
        self._storages: dict[str, Storage] = {}
        pickled = self._archive.get_record("data.pkl")
        if pickled[1] > 3:  # Later protocols have names and instructions that torch's own cannot express.
            raise ValueError(f"it has pickle protocol {pickled[1]}, but DeepSpeed writes 2")
        super().__init__(io.BytesIO(pickled))

    def persistent_load(self, identity: Any) -> Storage:
        _, kind, key, _, numel = identity
        if key not in self._storages:
            name, record = kind.name.rpartition(".")[2], self._records[f"data/{key}"]
            dtype = torch.uint8 if name == "UntypedStorage" else torch.serialization.StorageType(name).dtype
            if record.compress_type != zipfile.ZIP_STORED or record.file_size < numel * dtype.itemsize:
                raise ValueError(f"its record {key} is compressed or too short")
            span = Span(self._path, self._archive.get_record_offset(f"data/{key}"), numel * dtype.itemsize)
            self._storages[key] = Storage(kind, Stored(dtype, (numel,), (span,)))
        return self._storages[key]

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return Opaque(f"{module}.{name}", Step((), pickle.GLOBAL + f"{module}\n{name}\n".encode()))

    def _make(self, instruction: bytes) -> None:
        arguments, maker = self.stack.pop(), self.stack.pop()
        build = _BUILDERS.get(maker.name)
        made = build(*arguments) if build else NotImplemented
        is_opaque = made is NotImplemented
        self.stack.append(Opaque(f"{maker.name}()", Step((maker, arguments), instruction)) if is_opaque else made)

    def _set_state(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, Opaque):
            target.steps.append(Step((state,), pickle.BUILD))
        elif isinstance(target, OrderedDict | fragment_address):
            vars(target).update(state)
        else:
            raise pickle.UnpicklingError(f"it sets the state of a {type(target).__name__}")

    dispatch = pickle._Unpickler.dispatch | {
        pickle.REDUCE[0]: lambda self: self._make(pickle.REDUCE),
        pickle.NEWOBJ[0]: lambda self: self._make(pickle.NEWOBJ),
        pickle.BUILD[0]: _set_state,
    }


def read(path: Path, *keys: str) -> dict[str, Any]:
    """The dict that was saved, which must have `keys`. Tensors are `Stored`, and objects of most classes `Opaque`."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing.")
    if path.stat().st_size == 0:
        raise ValueError(f"{path} is empty.")
    with path.open("rb") as file:
        if b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19" in file.read(32):  # the magic number of torch's old format
            raise ValueError(
                f"{path} is in torch's old format, which cannot be streamed. Save with torch's zip format."
            )
        open_archive = TORCH.get("PyTorchFileReader")
        try:
            state = RestrictedUnpickler(path, file, open_archive).load()
        except Exception as error:
            raise ValueError(f"{path} is truncated or damaged: {type(error).__name__}: {error}") from error
    if not isinstance(state, dict) or any(key not in state for key in keys):
        raise ValueError(f"{path} does not hold what DeepSpeed saves under that name.")
    return state


def _tensor(storage: Storage, offset: int, shape: Any, strides: Any, *more: Any) -> Any:
    """`more` is requires_grad and the hooks. Then come a dtype, flags or an NPU's format, by the function's version."""
    if any(isinstance(flags, dict) and (flags.get("conj") or flags.get("neg")) for flags in more[2:]):
        return NotImplemented
    dtype = next((each for each in more if isinstance(each, torch.dtype)), storage.values.dtype)
    meta = torch.empty_strided(shape, strides, device="meta")
    extent = meta.untyped_storage().nbytes() // meta.element_size()
    flat = Stored(dtype, (storage.values.nbytes // dtype.itemsize,), storage.values.spans).cut(offset, offset + extent)
    if flat.numel != extent:
        raise ValueError("a tensor lies outside its record")
    return flat.shaped(shape) if meta.is_contiguous() else Stored.of(flat.head(extent).as_strided(shape, strides))


def _parameter(data: Any, *_: Any) -> Any:
    return data if isinstance(data, Stored) else NotImplemented


def _tensor_with_attributes(rebuild: Opaque, kind: Opaque, arguments: Any, _attributes: Any) -> Any:
    is_plain = kind.name == "torch.Tensor" and rebuild.name in _BUILDERS
    return _BUILDERS[rebuild.name](*arguments) if is_plain else NotImplemented


def _numpy_number(dtype: Opaque, data: Any = None) -> Any:
    """Sizes and counters are sometimes NumPy's."""
    _, (code, *_) = dtype.steps[0].operands
    return numpy.frombuffer(data, code)[0] if re.fullmatch(r"[biuf]\d", code) else NotImplemented


# What the commands look into.
_BUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": lambda text, codec: str.encode(text, "latin1") if codec == "latin1" else NotImplemented,
    "deepspeed.utils.tensor_fragment.fragment_address": lambda: fragment_address(numel=0, start=0),
    "numpy.core.multiarray.scalar": _numpy_number,
    "numpy._core.multiarray.scalar": _numpy_number,
    "torch.Size": torch.Size,
    "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "torch_npu.utils.storage._rebuild_npu_tensor": _tensor,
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
