"""Tracing an expert to ATen operators, on meta tensors.

A `TorchDispatchMode` writes down each operator, and refuses one that no MLP needs before it runs. A trace does not show
what Python asked of a tensor, such as its device or its number of rows, so a `TorchFunctionMode` refuses to answer.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from ds_moe_npu.experts.form import POINTWISE, Formula, NotAnMLP, Term, is_derivative, walk
from ds_moe_npu.utils.private import TORCH

MISFIT = "has linear layers whose sizes do not fit"
# ZeRO-3 puts this module's function in the place of `F.linear`. It asks for the device only to restore autocast.
ZERO3_LINEAR = "deepspeed.runtime.zero.linear"
_LEADING = (3, 5, 7)  # an expert takes [W, e, C, H]
_VIEWS, _TRANSPOSES, _CUTS = ("view", "_unsafe_view"), ("t", "transpose", "permute"), ("split", "split_with_sizes")
_ALIASES = (*_VIEWS, *_TRANSPOSES, *_CUTS, "slice", "alias", "detach")
_OPERATORS = frozenset({*POINTWISE, *_ALIASES, "clone", "_to_copy", "mm", "addmm", "cat", "sum"})
_WHOLE_SLICE = (0, 2**63 - 1)  # the start and the end of `:`
_HARMLESS_QUESTIONS = ("dtype", "dim", "ndim", "_set_grad_enabled")
_TorchDispatchMode: Any = TORCH.get("TorchDispatchMode")


class _RowCount:
    """A leading size as the expert sees it. It can be multiplied and given to `view`, but not acted on."""

    def __init__(self, size: int, trace: "Trace") -> None:
        self._size, self._trace = size, trace

    def __mul__(self, other: object) -> "_RowCount":
        return _RowCount(self._size * other._size, self._trace) if isinstance(other, _RowCount) else self._used()

    def __eq__(self, other: object) -> bool:
        return (isinstance(other, _RowCount) and other._size == self._size) or self._used()

    def _used(self, *_: object) -> NoReturn:
        self._trace.refuse("depends on the shape of its input")

    # Any other operator raises a TypeError, which ends the trace as well.
    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __index__ = __hash__ = __repr__ = _used
    __add__ = __sub__ = __rmul__ = __mod__ = __floordiv__ = __truediv__ = __rtruediv__ = __pow__ = _used


def _as_ints(sizes: Sequence[Any]) -> list[Any]:
    *leading, width = sizes[0] if isinstance(sizes[0], tuple | list) else sizes
    return [*(size._size if isinstance(size, _RowCount) else size for size in leading), width]


@dataclass
class _Memory:
    """What a tensor shares with its views."""

    is_weight: bool
    writes: int = 0


class Symbol(Tensor):
    """A meta tensor that knows how it was computed."""

    __torch_function__ = nn.Parameter.__torch_function__  # none
    _trace: "Trace"
    _term: Term
    _memory: _Memory
    _writes_seen: int

    # torch wants the sizes as ints before it lets a mode see the call.
    def view(self, *sizes: Any) -> Tensor:
        return super().view(_as_ints(sizes))

    def reshape(self, *sizes: Any) -> Tensor:
        return super().reshape(_as_ints(sizes))

    def __getattr__(self, name: str) -> NoReturn:
        """Refuse an expert that asks: the real tensor may have the attribute, such as Megatron's `main_grad`."""
        asker = sys._getframe(1).f_globals.get("__name__", "")
        is_bookkeeping = name.startswith(("_", "ds_")) and asker.startswith(("torch.", "deepspeed.", "ds_moe_npu."))
        if not (is_bookkeeping or name.startswith("__")):
            with contextlib.suppress(NotAnMLP):
                self._trace.refuse(f"asks a tensor for {name}")
        raise AttributeError(name)


class _WeightSymbol(Symbol, nn.Parameter):
    """An expert may ask whether its weight is a Parameter."""


class _Layout(NamedTuple):
    shape: Sequence[int]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


def _layouts(value: Any) -> Any:
    """An operator's arguments or results, with a `_Layout` in the place of each tensor."""
    if isinstance(value, Tensor):
        return _Layout(value.shape, value.stride(), value.dtype, int(value.storage_offset()))
    return tuple(map(_layouts, value)) if isinstance(value, tuple | list) else value


def _tensors(value: Any) -> Any:
    if isinstance(value, tuple):
        return value.empty() if isinstance(value, _Layout) else [*map(_tensors, value)]
    return value


@functools.lru_cache(maxsize=1024)
def _result_of(operator: Any, args: tuple[Any, ...], keywords: tuple[tuple[str, Any], ...]) -> Any:
    """The layout of the operator's result. Many of torch's meta kernels are slow Python, so it is remembered."""
    return _layouts(operator(*_tensors(args), **dict(keywords)))


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


class _Questions(TorchFunctionMode):
    """Refuses each call of torch that tells Python something which may differ for the real tensors."""

    def __init__(self, trace: "Trace") -> None:
        super().__init__()
        self.trace = trace

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace, kwargs = self.trace, kwargs or {}
        if trace.is_recording:
            return func(*args, **kwargs)
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__  # type: ignore[attr-defined]
        trace.call = name.strip("_")
        trace.read_dtype |= name == "dtype"
        if trace.autocast_depth not in (None, _autocast_depth()):
            trace.refuse("sets autocast")
        is_torchs = (getattr(func, "__module__", None) or "torch").startswith("torch")
        if name in ("detach_", "requires_grad_") or not is_torchs:  # the dispatcher would not see all that they do
            trace.refuse(f"uses {trace.call}")
        if name in ("shape", "size") and trace.term_of(args[0]).shape[:1] == (None,):
            sizes = (*(_RowCount(size, trace) for size in args[0].shape[:-1]), args[0].shape[-1])
            return sizes[dims[0]] if (dims := [*args[1:], *kwargs.values()]) else sizes
        if name == "__getitem__":  # torch leaves out a slice that happens to take all rows
            *leading, _ = args[1] if isinstance(args[1], tuple) else (args[1],)
            trace.require(leading in ([...], [slice(None)] * (args[0].dim() - 1)))
        try:
            result = func(*args, **kwargs)
        except Exception as error:  # the expert might catch it, and go a way that it does not go with real tensors
            trace.refuse(f"could not be examined ({type(error).__name__} in {trace.call}: {error})")
        is_tensor = isinstance(result[0] if type(result) in (tuple, list) and result else result, Tensor)
        if name in ("shape", "size"):
            trace.require(None not in trace.term_of(args[0]).shape)
        elif not (is_tensor or name in _HARMLESS_QUESTIONS or sys._getframe(1).f_globals["__name__"] == ZERO3_LINEAR):
            trace.refuse(f"uses {trace.call}")
        return result


class Trace(_TorchDispatchMode):
    """One run of an expert in one dtype, with gradients on or off as they are at the moment.

    Attributes:
        refusals: why it is no MLP. The expert may catch the exception that should end it, so there can be several.
        output: what the expert returned, or the first item of that.
        returned: the indices of the Parameters that the expert returned beside its output, which DeepSpeed ignores.
        read_dtype: whether it asked for a dtype.
        widened: whether it cast something to fp32.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.read_dtype = self.widened = self.is_recording = False
        self.returned: set[int] = set()
        self.call = "TorchScript"  # the latest function that Python called, for the refusals
        self.autocast_depth: int | None = _autocast_depth()
        self.refusals: list[str] = []
        self._symbols: list[weakref.ref[Symbol]] = []
        self._edges: dict[tuple[Any, int], tuple[Term, _Layout]] = {}  # for each output of an autograd node

    def weight(self, index: int, shape: Sequence[int]) -> Tensor:
        """The symbol for the expert's Parameter with this index."""
        return self._given(Term("parameter", tuple(shape), (index,)), shape)

    def run(self, expert: nn.Module, width: int) -> None:
        """Give rows of this width to an expert whose weights are symbols."""
        known = len(self._symbols)
        try:
            # Activation checkpointing must not see these tensors, and TorchScript must not fuse or profile.
            with saved_tensors_hooks(Tensor.detach, lambda saved: saved), torch.jit.optimized_execution(False):
                self.output = self._run(expert, width)
        except NotAnMLP as refusal:
            self.refusals.append(str(refusal))
        except Exception as error:
            self.refusals.append(f"could not be examined ({type(error).__name__}: {error})")
        self._edges.clear()
        if any(reference() is not None for reference in self._symbols[known:]):
            self.refusals.append("keeps its activations")

    def _run(self, expert: nn.Module, width: int) -> Term:
        rows = self._given(Term("input", (None, width)), (*_LEADING, width))
        with _Questions(self), self:
            result = expert(rows)
        first, *others = result if isinstance(result, tuple) else [result]
        if not isinstance(first, Tensor) or (first.shape, first.dtype) != (rows.shape, rows.dtype):
            self.refuse("does not return a tensor of the shape and dtype that it takes")
        output, beside = self.term_of(first), [each._term for each in others if isinstance(each, Symbol)]
        self.returned = {term.args[0] for term in beside if term.operation == "parameter"}
        if torch.is_grad_enabled():
            self._check_gradients(output)
        return output

    def _check_gradients(self, output: Term) -> None:
        """Refuse an expert whose gradient is not the derivative of its output."""
        self.autocast_depth = None  # `custom_bwd` sets autocast
        edges = {term: edge for edge, (term, _) in self._edges.items()}

        def sources(term: Term) -> Sequence[Term]:
            node, output_index = edges.get(term, (None, 0))
            if isinstance(node, BackwardCFunction):
                return self._check_function(node, output_index)
            if node is not None and "DifferentiableGraph" in node.name():  # TorchScript derives this backward itself
                return self._inputs_of(node)
            if not term.has_gradient:
                self.refuse("turns gradients off, or detaches a tensor")
            return term.sources()

        list(walk([output], sources))

    def _inputs_of(self, node: Any) -> list[Term]:
        return [self._edges[edge][0] for edge in node.next_functions if edge[0] is not None]

    def _check_function(self, node: Any, output_index: int) -> list[Term]:
        """Trace the backward of an `autograd.Function`, compare it with autograd's, and return its inputs."""
        what = f"has an autograd.Function, {type(node).__name__.removesuffix('Backward')},"
        output, layout = self._edges[node, output_index]
        inputs = self._inputs_of(node)
        grad = Term("gradient", output.shape)
        with torch.no_grad():
            symbol = self._symbol(grad, layout)
            with _Questions(self), self:
                result = node.apply(symbol)
        given = zip(result if isinstance(result, tuple) else [result], node.needs_input_grad, strict=False)
        grads = [each for each, is_needed in given if is_needed]
        if any(each is None for each in grads):
            self.refuse(f"{what} that gives an argument no gradient")
        forward, backward = Formula.of(inputs, [output]), Formula.of([*inputs, grad], [*map(self.term_of, grads)])
        if not is_derivative(forward, backward, tuple(term.shape for term in (*inputs, output))):
            self.refuse(f"{what} whose backward is not shown to be the derivative")
        return inputs

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_recording = True
        try:
            return self._record(operator, args, tuple(sorted((kwargs or {}).items())))
        finally:
            self.is_recording = False

    def _record(self, operator: Any, args: Any, keywords: tuple[tuple[str, Any], ...]) -> Any:
        """Return the symbols for an operator's results, without running it."""
        name = (spelling := operator.overloadpacket.__name__).removesuffix("_")
        if operator.namespace != "aten" or name not in _OPERATORS or (name != spelling and name not in POINTWISE):
            self.refuse(f"uses {self.call}")
        tensors: list[Any] = args[0] if name == "cat" else [each for each in args if isinstance(each, Tensor)]
        terms, layouts, first = [*map(self.term_of, tensors)], _layouts(args), tensors[0]
        if name in ("mm", "addmm"):
            if tensors[-2].shape[1] != tensors[-1].shape[0]:
                self.refuse(MISFIT)
            layouts = tuple(each._replace(dtype=self.dtype) for each in layouts)  # as under autocast
        result = _result_of(operator, layouts, keywords)
        if name in _CUTS or (name == "slice" and args[2:] != _WHOLE_SLICE):
            dim = (*args, 0, 0)[1 if name == "slice" else 2]
            self.require(terms[0].shape[0] is None and dim in (-1, first.dim() - 1))
            parts = [self._columns(first, part) for part in (result if name in _CUTS else [result])]
            return parts if name in _CUTS else parts[0]
        term = self._term(name, args, keywords, terms, first, result)
        if name == spelling:
            return self._symbol(term, result, first if name in _ALIASES else None)
        if first._memory.is_weight:
            self.refuse("changes its weights")
        first._memory.writes += 1
        first._term, first._writes_seen = term, first._memory.writes
        return first

    def _term(self, name: str, args: Any, keywords: Any, terms: list[Term], first: Tensor, result: _Layout) -> Term:
        """The term for an operator with one result, if it treats each row alone or sums over all rows."""
        new = functools.partial(Term, has_gradient=torch.is_grad_enabled() and name != "detach")
        shape, is_rows = terms[0].shape, terms[0].shape[:1] == (None,)
        if name in POINTWISE:
            shape = max((term.shape for term in terms), key=len)
            whole = [each.shape == result.shape for each in args if isinstance(each, Tensor)]
            self.require(all(t.shape == (shape if w else shape[-1:]) for t, w in zip(terms, whole, strict=True)))
            self.require(all(isinstance(each, Real | str | None) for _, each in keywords))
            return new(name, shape, tuple(each._term if isinstance(each, Symbol) else each for each in args), keywords)
        if name in ("mm", "addmm"):
            *bias, left, right = terms
            self.require(left.shape[1] == right.shape[0] and all(scale == 1 for _, scale in keywords))
            product = new("mm", (left.shape[0], right.shape[1]), (left, right))
            self.require(not bias or shape == right.shape[1:])
            return new("add", product.shape, (product, *bias)) if bias else product
        if name in _TRANSPOSES:
            self.require(first.dim() == 2 and result[:2] == (first.shape[::-1], first.stride()[::-1]))
            return new("t", shape[::-1], (*terms,))
        if name == "cat":
            self.require(all(term.shape[0] is None for term in terms) and (*args, 0)[1] in (-1, first.dim() - 1))
            return new("cat", (None, result.shape[-1]), (*terms,))
        if name == "sum":
            self.require(is_rows and len(result.shape) == 1 and {-1, first.dim() - 1}.isdisjoint(args[1]))
            return new("sum", shape[1:], (*terms,))
        if name == "_to_copy":  # to fp32 and back between the layers, which is what the kernels do anyway
            self.require(is_rows and terms[0].plain().operation != "input")
            self.require(result.dtype in (self.dtype, torch.float32))
            self.require(dict(keywords).get("device", first.device) == first.device)
            self.widened = True
        elif result.shape != first.shape:
            self.require(is_rows and len(result.shape) > 1 and result.shape[-1] == shape[1])
        self.require(name not in _VIEWS or result.dtype == first.dtype)
        return new("same", shape, (*terms,))

    def _columns(self, rows: Symbol, part: _Layout) -> Symbol:
        start, step, width = part.offset // rows.stride(-1), part.strides[-1] // rows.stride(-1), part.shape[-1]
        args = rows._term, start, start + width * step, step
        return self._symbol(Term("columns", (None, width), args, (), torch.is_grad_enabled()), part, rows)

    def term_of(self, tensor: Tensor) -> Term:
        """The tensor's present value. Also notes which autograd node made it, for `_check_gradients`."""
        if not isinstance(tensor, Symbol) or tensor._trace is not self:
            self.refuse(f"uses {self.call} on something other than its activations and plain Parameters")
        if tensor._writes_seen != tensor._memory.writes:
            self.refuse("uses a tensor that has been changed through a view")
        if tensor.grad_fn is not None and (edge := (tensor.grad_fn, tensor.output_nr)) not in self._edges:
            self._edges[edge] = tensor._term, _layouts(tensor)
        return tensor._term

    def _given(self, term: Term, shape: Sequence[int]) -> Tensor:
        """A leaf that requires a gradient, so that each `autograd.Function` computes all of its own."""
        layout = _layouts(torch.empty(shape, dtype=self.dtype, device="meta"))
        symbol = self._symbol(term, layout).requires_grad_()
        self._edges[get_gradient_edge(symbol).node, 0] = term, layout
        return symbol

    def _symbol(self, term: Term, layout: _Layout, view_of: Symbol | None = None) -> Symbol:
        symbol = layout.empty().as_subclass(_WeightSymbol if term.operation == "parameter" else Symbol)
        TORCH.get("_set_throw_on_mutable_data_ptr")(symbol)  # a C++ extension would write to address 0
        symbol._memory = _Memory(term.operation == "parameter") if view_of is None else view_of._memory
        symbol._trace, symbol._term, symbol._writes_seen = self, term, symbol._memory.writes
        self._symbols.append(weakref.ref(symbol))
        return symbol

    def require(self, condition: object) -> None:
        if not condition:
            self.refuse(f"uses {self.call} in a way that an MLP does not")

    def refuse(self, reason: str) -> NoReturn:
        self.refusals.append(reason)
        raise NotAnMLP(reason)
