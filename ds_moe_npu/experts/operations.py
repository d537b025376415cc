"""The operations that the probe knows: the term and the shape that each makes of its arguments.

Each function takes `Value`s in place of tensors, and raises `NotAnMLP` for a use that it does not know.
"""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any

from ds_moe_npu.experts.formula import POINTWISE, NotAnMLP, Term
from ds_moe_npu.experts.symbol import LEADING, Shape, Value, column_ranges, reshaped

MISFIT = "has linear layers whose sizes do not fit"


def _new(operation: str, args: Sequence[Any], shape: Shape, **keywords: Any) -> Value:
    terms = tuple(each.term if isinstance(each, Value) else each for each in args)
    return Value(Term(operation, terms, tuple(sorted(keywords.items()))), shape, object())


def _require(condition: object, name: str) -> None:
    if not condition:
        raise NotAnMLP(f"uses {name} in a way that an MLP does not")


def _pointwise(name: str, *args: Any, **keywords: Any) -> Value:
    values = [each for each in args if isinstance(each, Value)]
    constants = [*(each for each in args if not isinstance(each, Value)), *keywords.values()]
    _require(values and all(isinstance(each, Real | str | None) for each in constants), name)
    shape = max((value.shape for value in values), key=len)
    _require(all(value.shape in (shape, shape[-1:]) for value in values), name)
    return _new(name, args, shape, **keywords)


def _matmul(input: Value, other: Value) -> Value:
    if len(input.shape) < 2 or len(other.shape) != 2 or input.shape[-1] != other.shape[0]:
        raise NotAnMLP(MISFIT)
    return _new("matmul", (input, other), input.shape[:-1] + other.shape[1:])


def _linear(input: Value, weight: Value, bias: Value | None = None) -> Value:
    product = _matmul(input, _transpose(weight))
    return product if bias is None else _pointwise("add", product, bias)


def _addmm(input: Value, mat1: Value, mat2: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    _require(beta == alpha == 1, "addmm")
    return _pointwise("add", _matmul(mat1, mat2), input)


def _transpose(input: Value, dim0: int = 0, dim1: int = 1) -> Value:
    _require(len(input.shape) == 2 and (dim0 - dim1) % 2, "transpose")
    return _new("t", (input,), input.shape[::-1])._replace(memory=input.memory)


def _reshape(input: Value, *sizes: Any) -> Value:
    shape = reshaped(input.shape, sizes[0] if isinstance(sizes[0], tuple | list) else sizes)
    _require(input.is_rows and shape, "view or reshape")
    return input._replace(shape=shape or ())


def _reshape_as(input: Value, other: Value) -> Value:
    _require(input.is_rows and other.is_rows and input.shape[-1] == other.shape[-1], "view_as or reshape_as")
    return input._replace(shape=other.shape)


def _flatten(input: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    _require(input.is_rows and start_dim == 0 and end_dim in (-2, len(input.shape) - 2), "flatten")
    return input._replace(shape=(LEADING, input.shape[-1]))


def _sum(input: Value, dim: int | Sequence[int] = (), keepdim: bool = False) -> Value:
    dimensions = sorted(each % len(input.shape) for each in ([dim] if isinstance(dim, int) else dim))
    _require(input.is_rows and not keepdim and dimensions == list(range(len(input.shape) - 1)), "sum")
    return _new("sum", (input,), input.shape[-1:])


def _columns(name: str, rows: Value, dim: int, cut: Callable[[Any], Any]) -> tuple[Value, ...]:
    *leading, width = rows.shape
    _require(rows.is_rows and dim in (-1, len(leading)), name)
    assert isinstance(width, int)
    return tuple(
        _new("columns", (rows, part.start, part.stop, part.step), (*leading, len(part)))._replace(memory=rows.memory)
        for part in column_ranges(width, cut)
    )


def _split(name: str, input: Value, *args: Any, **keywords: Any) -> tuple[Value, ...]:
    dim = args[1] if len(args) > 1 else keywords.pop("dim", 0)
    return _columns(name, input, dim, lambda row: getattr(row, name)(*args[:1], **keywords))


def _getitem(rows: Value, index: Any) -> Value:
    *leading, last = index if isinstance(index, tuple) else (index,)
    _require(isinstance(last, slice) and leading in ([...], [slice(None)] * (len(rows.shape) - 1)), "indexing")
    return _columns("indexing", rows, -1, lambda row: row[last])[0]


def _cat(tensors: Sequence[Value], dim: int = 0) -> Value:
    leading = tensors[0].shape[:-1]
    _require(dim in (-1, len(leading)) and all(each.is_rows and each.shape[:-1] == leading for each in tensors), "cat")
    return _new("cat", tensors, (*leading, sum(each.shape[-1] for each in tensors)))  # type: ignore[misc]


def _dropout(input: Value, p: float = 0.5, training: bool = True) -> Value:
    if p != 0 and training:
        raise NotAnMLP("uses dropout")
    return input


OPERATIONS: dict[str, Callable[..., Value | tuple[Value, ...]]] = {
    **{name: partial(_pointwise, name) for name in POINTWISE},
    **{name: partial(_split, name) for name in ("chunk", "split", "tensor_split")},
    **dict.fromkeys(("matmul", "mm"), _matmul),
    **dict.fromkeys(("t", "T", "mT", "transpose"), _transpose),
    **dict.fromkeys(("view", "reshape"), _reshape),
    **dict.fromkeys(("view_as", "reshape_as"), _reshape_as),
    "linear": _linear,
    "addmm": _addmm,
    "flatten": _flatten,
    "sum": _sum,
    "getitem": _getitem,
    "cat": _cat,
    "dropout": _dropout,
    "contiguous": lambda input: input,
    "clone": lambda input: input._replace(memory=object()),
}
