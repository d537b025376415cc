"""What `experts.gate_up_proj` gives in a converted model, where no rank has that stack any more."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

LOADED = "_is_hf_initialized"  # transformers' mark on a weight that it is not to initialise
_DESCRIPTIONS = {"__len__", "dim", "dtype", "element_size", "is_floating_point", "ndim", "numel", "shape", "size"}
# Each element's new value depends on no other element, so a rank can do without the other ranks' experts.
_WRITES = {
    *("__setitem__", "add_", "clamp_", "copy_", "div_", "erfinv_", "fill_", "mul_", "sub_", "zero_"),
    *("constant_", "kaiming_uniform_", "normal_", "uniform_"),
}


class StandIn(nn.Parameter):
    """Has the whole stack's shape and takes no memory. Writes go to this rank's experts, and reading is refused."""

    _name: str
    _stack: Tensor
    _slices: Mapping[int, Tensor]

    @classmethod
    def of(cls, name: str, stack: Tensor, slices: Mapping[int, Tensor]) -> "StandIn":
        """`stack` is on the meta device, and `slices` are this rank's parts of it, by the experts' global ids."""
        like = torch.empty(stack.shape, dtype=next(iter(slices.values()), stack).dtype, device="meta")
        stand_in = cls(like)
        loaded = all(getattr(weight, LOADED, False) for weight in slices.values())  # also while they are being loaded
        vars(stand_in).update({LOADED: loaded}, _name=name, _stack=like, _slices=slices)
        return stand_in

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        operation = (func.__self__ if func.__name__ in ("__get__", "__set__") else func).__name__  # type: ignore[attr-defined]
        self, *rest = args or [kwargs.pop("tensor", None)]  # nn.init passes it by name
        if isinstance(self, cls) and operation in _DESCRIPTIONS:
            return func(self._stack, *rest, **kwargs)
        if isinstance(self, cls) and operation in _WRITES:
            return self._write(lambda whole: func(whole, *rest, **kwargs))
        name = self._name if isinstance(self, cls) else "gate_up_proj"
        raise RuntimeError(f"`{operation}` needs the values of a stacked weight, but {shared_out(name)}")

    @torch.no_grad()
    def _write(self, change: Callable[[Tensor], object]) -> "StandIn":
        """The change is made to a whole stack, so that random values are those that the unconverted model gets."""
        if self._slices:
            whole = torch.empty_like(self._stack, device=self.device)
            for number, weight in self._slices.items():
                whole[number] = weight
            change(whole)
            for number, weight in self._slices.items():
                weight.copy_(whole[number])
        return self

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return next(iter(self._slices.values()), self._stack).device

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        return self.device.type == "meta"

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        if values is not self:
            self.copy_(values)

    @property
    def requires_grad(self) -> bool:
        return any(weight.requires_grad for weight in self._slices.values())

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        for weight in self._slices.values():
            weight.requires_grad = mode

    def requires_grad_(self, requires_grad: bool = True) -> "StandIn":
        self.requires_grad = requires_grad
        return self

    def detach(self) -> "StandIn":
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Stand-in of shape {list(self.shape)}: {shared_out(self._name)}"


def shared_out(name: str) -> str:
    """What to tell code that expects the stack called `name`."""
    return (
        f"ds_moe_npu has shared these experts out among the ranks. experts.local_weights({name!r}) gives this rank's "
        f"Parameters, experts.{name}.copy_(values) sets them from a whole stack, and "
        "ds_moe_npu.hf.save_pretrained(model, path) writes all of them."
    )
