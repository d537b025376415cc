"""Seeing, on CPU tensors, what a piece of code would ask of an NPU."""

import contextlib
import os
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.ascend.stack import SOC_NAMES

# These read a value, size their result by one, or (lift_fresh) copy a new tensor from the host.
WAITING = {
    *("_local_scalar_dense", "equal", "is_nonzero", "lift_fresh"),
    *("nonzero", "masked_select", "bincount", "_unique2", "unique_dim", "unique_consecutive"),
}


def on_chip(name):
    return mock.patch.dict(os.environ, STANDIN_SOC=SOC_NAMES[name])


class Watch(TorchDispatchMode):
    """`operators` are those that ran, and `waits` lists each time that the host would have waited for the device."""

    def __init__(self):
        super().__init__()
        self.operators, self.waits, self.inside = set(), [], False

    @contextlib.contextmanager
    def opaque(self):
        before, self.inside = self.inside, True
        try:
            yield
        finally:
            self.inside = before

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not self.inside:
            name = operator.overloadpacket.__name__
            self.operators.add(operator.name())
            by_mask = name.startswith("index") and isinstance(args[1], list | tuple)
            if name in WAITING or (by_mask and any(i is not None and i.dtype == torch.bool for i in args[1])):
                self.waits.append(name)
            if name in ("sort", "argsort") and not args[0].is_floating_point():
                self.operators.add("an integer sort")
        with self.opaque():
            return operator(*args, **(kwargs or {}))


@contextlib.contextmanager
def watching():
    watch = Watch()

    def seen(name, waits, owner=torch.Tensor):
        """For methods that a dispatch mode never sees whole on a CPU tensor, but that are one operation on an NPU."""
        method = getattr(owner, name)

        def call(*args, **kwargs):
            if not watch.inside and waits(kwargs):
                watch.waits.append(name)
            with watch.opaque():
                return method(*args, **kwargs)

        return mock.patch.object(owner, name, call)

    with (
        seen("tolist", lambda _: True),
        seen("cpu", lambda _: True),
        seen("repeat_interleave", lambda kwargs: not kwargs.get("output_size")),
        seen("from_numpy", lambda _: False, torch),  # for a pinned copy, which level 3 watches
        watch,
    ):
        yield watch


def has_npu_kernel(name):
    """Whether the wheel runs this operator on the device. If not, it copies the tensors to the host and back."""
    if "::" not in name:
        return False
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    if any(has(name, key) for key in ("PrivateUse1", "CompositeExplicitAutograd", "CompositeImplicitAutograd")):
        return True
    # A structured operator is served by its `out` form.
    packet, _, overload = name.partition(".")
    out_forms = {f"{packet.rstrip('_')}.{form}" for form in ("out", f"{overload}_out")}
    return not out_forms.isdisjoint(torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"))
