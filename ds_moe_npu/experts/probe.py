"""Running an expert on symbols, to write down what it computes.

Nothing is computed: each operation gives a new symbol that stands for its result. One that is not in `OPERATIONS` ends
the probe before it runs.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ds_moe_npu.experts.derivative import Claim
from ds_moe_npu.experts.formula import NotAnMLP, Term
from ds_moe_npu.experts.opaque import apply_function, call_script, interpret
from ds_moe_npu.experts.operations import OPERATIONS
from ds_moe_npu.experts.symbol import LEADING, MARK, Refuse, RowCount, Symbol, Value, content_for

_SYNONYMS = {"radd": "add", "rmul": "mul", "truediv": "div", "rtruediv": "rdiv", "concat": "cat"}
_IN_PLACE = {"iadd": "add", "isub": "sub", "imul": "mul", "idiv": "div", "itruediv": "div"}
_CASTS = ("to", "type_as", "float")
_SIZES = ("shape", "size", "dim", "ndim")


def _state() -> tuple[bool, int]:
    """Whether gradients are on, and how many autocast blocks are open."""
    torch.autocast_increment_nesting()
    return torch.is_grad_enabled(), torch.autocast_decrement_nesting()


class _Context:
    """The `ctx` of an `autograd.Function`."""

    def __init__(self, args: Iterable[Any]) -> None:
        self.needs_input_grad = tuple(isinstance(argument, Tensor) for argument in args)
        self.saved_tensors: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def set_materialize_grads(self, _value: bool) -> None:
        """It makes no difference to a function with one output."""


class Probe(TorchFunctionMode):
    """One run of an expert.

    Attributes:
        output: what the expert returned, or the first item of that.
        returned: the Parameters among the other items, which DeepSpeed ignores.
        claims: one for each `autograd.Function`. `output` is what the expert computes only if they hold.
        read_dtype: whether the expert asked for a dtype.
        widened: whether it cast something to fp32.
    """

    output: Term

    def __init__(self, parameters: Iterable[nn.Parameter], dtype: torch.dtype, refuse: Refuse) -> None:
        """An expert that asks is told that its tensors are of `dtype`."""
        super().__init__()
        self.returned: list[nn.Parameter] = []
        self.claims: list[Claim] = []
        self.read_dtype = self.widened = False
        self._dtype, self._refuse = dtype, refuse
        self._state: tuple[bool, int] | None = _state()
        self._parameters = {
            id(each): Value(Term("parameter", (each,)), tuple(each.shape), None)
            for each in parameters
            if type(each) is nn.Parameter
        }
        self._symbols: list[weakref.ref[Symbol]] = []
        self._values: dict[int, Value] = {}  # by the symbol's id. One that is missing may no longer be used
        self._rows: list[Tensor] = []

    def run(self, expert: nn.Module, width: int) -> None:
        """Give the expert rows of this width. Raises `NotAnMLP`, or fills in the public attributes."""
        start = Value(Term("input"), (*((each,) for each in LEADING), width), object())
        rows = self._symbol(start)
        with self:
            result = expert(rows)
        first, *others = result if isinstance(result, tuple) else [result]
        if not isinstance(first, Tensor):
            self._refuse("returns something other than a tensor or a tuple")
        output = self._value(first)
        self.output, self.returned = output.term, [each for each in others if id(each) in self._parameters]
        if output.shape != start.shape:
            self._refuse("returns another shape than it takes")
        del rows, result, first, others
        if any(reference() is not None for reference in self._symbols):
            self._refuse("keeps its activations")
        if not all(content.eq(MARK).all() for content in self._rows):
            self._refuse("has code that the probe cannot see into")

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__  # type: ignore[attr-defined]
        if name == "dtype":
            self.read_dtype = True
            return self._dtype
        if name == "_set_grad_enabled":
            return func(*args)
        try:
            if self._state not in (None, _state()):
                raise NotAnMLP("turns gradients on or off, or sets autocast")
            if func is apply_function:
                return self._apply(*args)
            if func is call_script:
                return interpret(args[0], args[1:], self._call)
            module = getattr(func, "__module__", None) or "torch"
            if module.partition(".")[0] != "torch" or module.startswith("torch._ops"):
                raise NotAnMLP(f"uses {module}.{name}")  # whatever its name, it may compute anything
            return self._call(name, args, dict(kwargs or {}))
        except NotAnMLP as refusal:
            self._refuse(str(refusal))
        except Exception as error:  # the expert might catch it, and go a way that it does not go with real tensors
            self._refuse(f"could not be examined ({type(error).__name__} in {name}: {error})")

    def _call(self, spelling: str, args: Any, kwargs: dict[str, Any]) -> Any:
        name = spelling.strip("_")
        in_place = kwargs.pop("inplace", False) or name in _IN_PLACE or spelling == f"{name}_"
        name = _IN_PLACE.get(name) or _SYNONYMS.get(name, name)
        if name not in (*OPERATIONS, *_CASTS, *_SIZES):
            raise NotAnMLP(f"uses {name}")
        given, keywords = self._read(args, name), {key: self._read(each, name) for key, each in kwargs.items()}
        if name in _SIZES:
            return self._size(name, *given, **keywords)
        result = self._cast(name, *given, **keywords) if name in _CASTS else OPERATIONS[name](*given, **keywords)
        if not isinstance(result, Value):
            return tuple(map(self._symbol, result))
        if not in_place or result is given[0]:
            return self._symbol(result)
        if (memory := given[0].memory) is None:
            raise NotAnMLP("changes its weights")
        self._values = {key: value for key, value in self._values.items() if value.memory is not memory}
        self._values[id(args[0])] = result._replace(memory=memory)
        return args[0]

    def _size(self, name: str, value: Value, dim: int | None = None) -> Any:
        sizes = tuple(size if isinstance(size, int) else RowCount(size, self._refuse) for size in value.shape)
        return len(sizes) if name in ("dim", "ndim") else sizes if dim is None else sizes[dim]

    def _cast(self, name: str, value: Value, *args: Any, **kwargs: Any) -> Value:
        """To the expert's own dtype, or to fp32 between the layers, which is what the kernels do anyway."""
        for target in [torch.float32] if name == "float" else [*args, *kwargs.values()]:
            if isinstance(target, Value) or (target is self._dtype and self.read_dtype and name == "to"):
                self.widened |= target is torch.float32
            elif target is torch.float32 and value.is_rows and value.term.plain().operation != "input":
                self.widened = True
            else:
                raise NotAnMLP(f"uses {name}")
        return value

    def _apply(self, function: Any, *args: Any) -> Symbol:
        """Follow the forward, and with gradients on the backward too. It sees symbols in place of the Parameters."""
        inputs = {
            index: value._replace(term=Term("same", (value.term,)))
            for index, value in enumerate(self._value(each) if isinstance(each, Tensor) else None for each in args)
            if value is not None
        }
        outer, known, differentiate = self._state, len(self._symbols), torch.is_grad_enabled()
        args = tuple(self._symbol(inputs[index]) if index in inputs else each for index, each in enumerate(args))
        context = _Context(args)
        with torch.no_grad():
            self._state = outer and _state()
            with self:
                if function.setup_context is torch.autograd.Function.setup_context:
                    result = function.forward(context, *args)
                else:
                    function.setup_context(context, args, result := function.forward(*args))
            if not isinstance(result, Tensor):
                raise NotAnMLP(f"has an autograd.Function, {function.__name__}, with several outputs")
            output = self._value(result)
            if differentiate:
                self._state = None  # `custom_bwd` sets autocast
                self.claims.append(self._claim(function, context, inputs, output))
        self._state = outer
        # Any other result has no gradient.
        for reference in self._symbols[known:]:
            self._values.pop(id(reference()), None)
        return self._symbol(output)

    def _claim(self, function: Any, context: _Context, inputs: dict[int, Value], output: Value) -> Claim:
        grad = Value(Term("gradient"), output.shape, object())
        symbol = self._symbol(grad)
        with self:
            result = function.backward(context, symbol)
        grads = [(result if isinstance(result, tuple) else (result,))[index] for index in inputs]
        if any(each is None for each in grads):
            raise NotAnMLP(f"has an autograd.Function, {function.__name__}, that gives an argument no gradient")
        return Claim.of(function.__name__, list(inputs.values()), output, grad, list(map(self._value, grads)))

    def _read(self, argument: Any, name: str) -> Any:
        if isinstance(argument, tuple | list):
            return tuple(self._read(each, name) for each in argument)
        return self._value(argument, name) if isinstance(argument, Tensor) else argument

    def _value(self, tensor: Tensor, name: str = "") -> Value:
        if isinstance(tensor, Symbol):
            return self._values.get(id(tensor)) or self._stale()
        if id(tensor) in self._parameters:
            return self._parameters[id(tensor)]
        if name == "linear":
            self._refuse("has a linear layer whose weights or input are not plain Parameters or activations")
        self._refuse(f"uses {name and f'{name} on '}something other than its activations and plain Parameters")

    def _stale(self) -> NoReturn:
        self._refuse("uses a tensor that has been changed through a view, or taken out of an autograd.Function")

    def _symbol(self, value: Value) -> Symbol:
        content = content_for(value)
        if value.is_rows:
            self._rows.append(content)
        symbol = content.as_subclass(Symbol)
        symbol.refuse = self._refuse
        self._symbols.append(weakref.ref(symbol))
        self._values[id(symbol)] = value
        return symbol
