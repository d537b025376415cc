"""The stand-ins for tensors that an expert computes with while it is probed, and their shapes."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from ds_moe_npu.experts.formula import NotAnMLP, Term

Refuse = Callable[[str], NoReturn]
# An int is a width. A tuple names the leading dimensions of the expert's input that have been merged into this one.
Size = int | tuple[int, ...]
Shape = tuple[Size, ...]

LEADING = (0, 1, 2)  # an expert takes [W, 1, C, H]
MARK = -30000.5  # fills each stand-in for rows. Any activation or clamp would change it
READS_ROWS = "depends on the shape of its input"


class Value(NamedTuple):
    term: Term
    shape: Shape
    memory: object  # the same for tensors that may be views of each other

    @property
    def is_rows(self) -> bool:
        return len(self.shape) > 1 and isinstance(self.shape[-1], int) and not isinstance(self.shape[0], int)


class Symbol(Tensor):
    """It has one row, and real widths. So code that has kept one can still compute with it, to no effect."""

    refuse: Refuse

    # torch would want the sizes as ints before it lets the probe see the call.
    def view(self, *sizes: Any) -> Any:
        return handle_torch_function(Tensor.view, (self,), self, *sizes)

    def reshape(self, *sizes: Any) -> Any:
        return handle_torch_function(Tensor.reshape, (self,), self, *sizes)

    def __getattr__(self, name: str) -> NoReturn:
        """The real tensor may have the attribute, as Megatron's weights have `main_grad`."""
        if not name.startswith("_"):
            with contextlib.suppress(NotAnMLP):
                self.refuse(f"asks a tensor for {name}")
        raise AttributeError(name)


class RowCount:
    """A leading size as the expert sees it. It can be multiplied and given to `view`, but not acted on."""

    def __init__(self, dimensions: tuple[int, ...], refuse: Refuse) -> None:
        self.dimensions, self._refuse = dimensions, refuse

    def __mul__(self, other: object) -> "RowCount":
        if not isinstance(other, RowCount):
            self._refuse(READS_ROWS)
        return RowCount(tuple(sorted(self.dimensions + other.dimensions)), self._refuse)

    def __eq__(self, other: object) -> bool:
        return (isinstance(other, RowCount) and other.dimensions == self.dimensions) or self._refuse(READS_ROWS)

    def _used(self, *_: object) -> NoReturn:
        self._refuse(READS_ROWS)

    # Any other operator raises a TypeError, which ends the probe as well.
    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __index__ = __hash__ = __repr__ = _used
    __add__ = __sub__ = __rmul__ = __mod__ = __floordiv__ = __truediv__ = __rtruediv__ = __pow__ = _used


def content_for(value: Value) -> Tensor:
    sizes = [size if isinstance(size, int) else 1 for size in value.shape]
    content = torch.empty(sizes, dtype=torch.float32, device="cpu")
    return content.fill_(MARK) if value.is_rows else content


def reshaped(rows: Shape, sizes: Sequence[Any]) -> Shape | None:
    """What `view(*sizes)` makes of rows of this shape, if they stay rows of the same width."""
    *leading, width = (size.dimensions if isinstance(size, RowCount) else size for size in sizes)
    if leading.count(-1) == 1 and width != -1:
        named = {dimension for size in leading if isinstance(size, tuple) for dimension in size}
        leading[leading.index(-1)] = tuple(dimension for dimension in LEADING if dimension not in named)
    if width not in (-1, rows[-1]) or not all(isinstance(size, tuple) for size in leading):
        return None
    return (*leading, rows[-1]) if sum(leading, ()) == LEADING else None


def column_ranges(width: int, cut: Callable[[Tensor], Any]) -> list[range]:
    """The columns of each part into which `cut` divides one row."""
    parts = cut(torch.empty(width, dtype=torch.uint8, device="cpu"))
    return [
        range(start := part.storage_offset(), start + len(part) * part.stride(0), part.stride(0))
        for part in (parts if isinstance(parts, tuple | list) else [parts])
    ]
