"""Putting a model behind an operator's schema, and what the models share."""

import collections
import os

import torch
import torch_npu
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.ascend.stack import SOC_NAMES

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
RELEASES = ("8.3.RC1", "8.5.0", "9.0.0", "9.1.0")
CALLS = collections.Counter()  # by operator, in this process
_LIBRARY = torch.library.Library("npu", "IMPL")


class Refused(RuntimeError):
    """The chip would reject this call, or compute nonsense."""


def require(condition, rule):
    if not condition:
        raise Refused(rule)


def chip():
    """The chip that the stand-in runtime reports: "A2" or "A3"."""
    return next(name for name, soc in SOC_NAMES.items() if soc == os.environ["STANDIN_SOC"])


def release():
    """The CANN that STANDIN_CANN names, by default the newest. One that does not say which it is acts as the oldest."""
    return os.environ.get("STANDIN_CANN", RELEASES[-1])


def before(name):
    return release() not in RELEASES[RELEASES.index(name) :]


# The wheel asks aclsysGetCANNVersion once and keeps the answer, so a test could not change it there.
torch_npu._C._get_cann_version = lambda module: release()


def unwritten(*shape, dtype):
    return torch.full(shape, torch.nan, dtype=dtype)


def model(name, chips=("A2", "A3")):
    """Serve `torch_npu.<name>` for CPU tensors. The results must have the shapes that the wheel's own code gives.

    If STANDIN_WRONG names the operator, its floating-point results are off by a quarter.
    """
    operator = getattr(torch.ops.npu, name).default

    def register(function):
        def kernel(*args, **kwargs):
            CALLS[name] += 1
            require(chip() in chips, f"{name} does not exist on {chip()}")
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
            recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
            require(not recorded, f"{name} was called under autograd, where its gradient would silently be None")
            with torch.autocast("cpu", enabled=False):
                result = function(*args, **kwargs)
            if os.environ["STANDIN_LEVEL"] == "1":  # level 3 compares with the real wrapper's results
                meta_args, meta_kwargs = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
                wanted = _outline(operator(*meta_args, **meta_kwargs))
                assert _outline(result) == wanted, f"the model of {name} is wrong"
            if os.environ.get("STANDIN_WRONG") == name:
                return tree_map_only(torch.Tensor, lambda t: t * 1.25 if t.is_floating_point() else t, result)
            return result

        _LIBRARY.impl(name, kernel, "CPU")
        return function

    return register


def _on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _outline(result):
    return [None if leaf is None else (leaf.shape, leaf.dtype) for leaf in tree_leaves(result)]
