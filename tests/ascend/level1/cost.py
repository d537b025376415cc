"""Counting what some code asks of an Ascend device: operator calls, bytes through memory, and collectives."""

import collections
import contextlib

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MIB = 1 << 20
# These launch nothing.
_FREE = ("empty", "new_empty", "_unsafe_view", "lift_fresh")
# These never read their first argument's values.
_SHAPE_ONLY = ("new_", "zeros_like", "ones_like", "full_like", "copy", "npu_moe_token_permute_grad")
# On an A2 or A3, the dtypes for which an operator runs on the auxiliary CPU.
_ON_AICPU = {
    "scatter": (torch.int64, torch.bool),
    **dict.fromkeys(["scatter_add", "masked_fill", "floor_divide"], (torch.int64,)),
    **dict.fromkeys(["sort", "argsort"], (torch.int64, torch.int32)),
}


def stored_bytes(tensor):
    """A dimension that is only broadcast takes no memory."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())].nbytes


class Cost(TorchDispatchMode):
    """`totals` has calls, MiB, AiCPU, collectives and MiB sent. An operator moves its inputs and its outputs."""

    def __init__(self, size=stored_bytes):
        super().__init__()
        self.size, self.totals, self.calls = size, collections.Counter(), collections.Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **(kwargs or {})), operator.overloadpacket.__name__.rstrip("_")
        if operator.namespace == "c10d":
            self.totals["collectives"] += 1
            if name == "alltoall_base" and len(args[1]):
                leaving = len(args[1]) - args[4][dist.get_rank()]
                self.totals["MiB sent"] += self.size(args[1]) * leaving / len(args[1]) / MIB
            return result
        read = _tensors([args, [value for key, value in (kwargs or {}).items() if key != "out"]])
        written = _tensors(result)
        if operator.is_view or name.startswith(_FREE) or not any(tensor.numel() for tensor in written):
            return result
        self.calls[name] += 1
        self.totals.update(calls=1, AiCPU=bool(read) and read[0].dtype in _ON_AICPU.get(name, ()))
        moved = [*(written if name == "index_select" else read[name.startswith(_SHAPE_ONLY) :]), *written]
        if name in ("add", "sub", "mul", "div", "addcmul") and any(t.dim() and t.dtype == torch.float32 for t in moved):
            # Arithmetic in mixed precision is done in fp32, so each narrow operand is cast, and read or written wide.
            moved += 4 * [tensor for tensor in moved if tensor.dtype == torch.bfloat16]
        self.totals["MiB"] += sum(map(self.size, moved)) / MIB
        return result

    @contextlib.contextmanager
    def saving(self, weights):
        """Adds "MiB saved": what autograd keeps for backward, apart from the `weights`."""
        kept, skipped = {}, {weight.untyped_storage().data_ptr() for weight in weights}

        def pack(tensor):
            if tensor.untyped_storage().data_ptr() not in skipped:
                kept[tensor.data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            yield
        self.totals["MiB saved"] += sum(map(self.size, kept.values())) / MIB


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]
