"""Opening a file of `torch.save` without running its code or reading its tensors.

The unpickler is restricted to the few classes in `_BUILDERS`. For any other object it keeps the pickle's instructions
in an `Opaque`, without running them. Written out again, they make that object for a job that has its class.

Only the pickle module's Python classes let single instructions be replaced.
"""

import io
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy
import torch
from deepspeed.utils.tensor_fragment import fragment_address

from ds_moe_npu.checkpoint.stored import Span, Storage, Stored
from ds_moe_npu.utils.private import TORCH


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
