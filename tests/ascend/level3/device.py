"""A device "npu" that computes, and a record of what it is asked to do.

Each operator goes through torch_npu's real wrapper, down to a kernel that only records its launch. The device's memory
is the host's, so the same operator then runs on CPU views of it and supplies the values. Collectives run on
such views too, over gloo.
"""

import contextlib
import ctypes
import dataclasses
import functools

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map

from tests.ascend import models  # noqa: F401  (the values of torch_npu's own operators)

_CPU = torch.device("cpu")
dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["npu", "cpu"])
# The models count a group's collectives, and torch_npu would ask HCCL for the number.
dist.ProcessGroup._get_sequence_number_for_group = lambda self: self._get_backend(_CPU)._get_sequence_number_for_group()
# Objects travel on the device, as under HCCL. The models run outside the dispatch mode, and keep theirs on the CPU.
dist.distributed_c10d._get_object_coll_device = lambda group=None: "npu" if _get_current_dispatch_mode() else "cpu"

_RUNTIME = ctypes.CDLL("libascendcl.so")
_RUNTIME.standin_take_records.restype = ctypes.c_char_p
_NO_VALUES = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "record_stream"}
_records = []  # pairs of an operator's name and what the runtime saw of it


@dataclasses.dataclass
class Seen:
    """`waits` names the operator behind each wait of the host. One that falls back to the CPU waits for its inputs."""

    launches: list[str] = dataclasses.field(default_factory=list)
    waits: list[str] = dataclasses.field(default_factory=list)
    legacy: list[str] = dataclasses.field(default_factory=list)  # operators that CANN would compile at run time


def computing(function):
    """Inside this function, operators on the device give real values."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        with _Computing():
            return function(*args, **kwargs)

    return call


@contextlib.contextmanager
def watching():
    """Gives a `Seen`, which is filled when the block ends."""
    _note("")
    _records.clear()
    seen = Seen()
    yield seen
    _note("no operator")
    for operator, word in _records:
        if word == "wait":
            seen.waits.append(operator)
        else:
            (seen.launches if word.startswith("aclnn") else seen.legacy).append(word)


def _note(operator):
    _records.extend((operator, word) for word in _RUNTIME.standin_take_records().decode().split())


class _Computing(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        leaves = tree_leaves((args, kwargs))
        if operator.namespace == "c10d":
            here = torch.device("npu", torch.npu.current_device())
            assert all(tensor.device == here for tensor in _tensors(leaves)), f"HCCL's {name} takes tensors on {here}"
            return operator(*tree_map(_on_host, args), **kwargs)
        if not any(map(_on_npu, leaves)):
            return operator(*args, **kwargs)
        _note("no operator")
        # The permute operators have kernels in cann/ that compute.
        if operator.is_view or torch.Tag.inplace_view in operator.tags or name in _NO_VALUES or "moe_token" in name:
            result = operator(*args, **kwargs)
        else:
            result = _computed(operator, args, kwargs)
        _note(name)
        return result


def _computed(operator, args, kwargs):
    # The wrapper may leave rubbish in what it writes, so the CPU works on copies of those arguments.
    given = {**dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)), **kwargs}
    written = [given[a.name] for a in operator._schema.arguments if a.is_write and a.name in given]
    copies = {id(tensor): _on_host(tensor).clone() for tensor in _tensors(written)}
    host_args, host_kwargs = tree_map(lambda leaf: copies.get(id(leaf), _on_host(leaf)), (args, kwargs))
    result = operator(*args, **kwargs)
    values = _TWINS.get(operator.overloadpacket.__name__, operator)(*host_args, **host_kwargs)

    for tensor in _tensors(written):
        _on_host(tensor).copy_(copies[id(tensor)])
    if not _tensors(result):
        return values
    for tensor, value in zip(tree_leaves(result), tree_leaves(values), strict=True):
        # Dispatch's wrapper makes room for `expand_scales` even where its shape function, and so its model, has none.
        if tensor is not None and (value.numel() or operator.namespace != "npu"):
            # The device has no float64.
            dtype = torch.float32 if value.dtype == torch.float64 and _on_npu(tensor) else value.dtype
            assert (tensor.shape, tensor.dtype) == (value.shape, dtype), f"{operator} differs from its CPU twin"
            _on_host(tensor).copy_(value)
    return result


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _on_npu(leaf):
    device = leaf.device if isinstance(leaf, torch.Tensor) else leaf
    return isinstance(device, torch.device) and device.type == "npu"


def _on_host(leaf):
    """For a tensor on the device, a CPU tensor over the same memory."""
    if not _on_npu(leaf):
        return leaf
    if isinstance(leaf, torch.device):
        return _CPU
    if leaf.numel() == 0:
        return torch.empty(leaf.shape, dtype=leaf.dtype)
    storage = leaf.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    memory.owner = storage  # a collective may outlive the tensor
    return torch.frombuffer(memory, dtype=leaf.dtype).as_strided(leaf.shape, leaf.stride(), leaf.storage_offset())


def _matmul_backward(grad, left, right, wanted):
    return (grad @ right.mT).sum_to_size(left.shape), (left.mT @ grad).sum_to_size(right.shape)


# Operators of torch_npu's autograd and casts, which have no CPU kernel.
_TWINS = {
    **{f"{prefix}npu_dtype_cast{suffix}": torch.Tensor.to for prefix in ("", "_") for suffix in ("", "_backward")},
    "npu_gather_backward": lambda grad, shape, dim, index, _: grad.new_zeros(shape).scatter_add_(dim, index, grad),
    "npu_format_cast": lambda tensor, _: tensor.clone(),
    "matmul_backward": _matmul_backward,
}
