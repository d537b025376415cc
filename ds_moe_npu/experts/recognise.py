"""Telling whether experts are a usual MLP, and which activation a function is, from what they compute."""

import contextlib
import copy
import dis
import inspect
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from operator import attrgetter
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ds_moe_npu.experts.form import NotAnMLP, form_of
from ds_moe_npu.experts.snapshot import HOOKS, ExecutedLines, Reach, Snapshot, recording_lines
from ds_moe_npu.experts.trace import MISFIT, Trace
from ds_moe_npu.kernels.autograd import GroupedExperts
from ds_moe_npu.kernels.indices import shape_of
from ds_moe_npu.kernels.mlp import MLP, ClampedSwiGLU, Projection
from ds_moe_npu.utils.log import warn_once
from ds_moe_npu.utils.private import TORCH
from ds_moe_npu.utils.validation import check_eager

_TOO_MANY_PROBES = 20
_MAX_TRACES_PER_PASS = 4  # more would cost the host what running the experts one by one does
_CHANGES_STATE = "changes its own attributes or other state"
# Dtypes, and whether gradients are on. The first two show every cast; an expert that asks for its dtype needs all.
_CONDITIONS = [(torch.float32, True), (torch.bfloat16, False), (torch.float32, False), (torch.bfloat16, True)]
_CONDITIONS += [(torch.float16, True), (torch.float16, False), (torch.float64, False)]
_hooks, _global_hooks = attrgetter(*HOOKS), attrgetter(*(f"_global{name}" for name in HOOKS))
_named: dict[int, "Recognition"] = {}
_clamped: dict[tuple[object, ...], ClampedSwiGLU | None] = {}


def has_hooks(module: nn.Module) -> bool:
    return any(_hooks(module))


def has_global_hooks() -> bool:
    return any(_global_hooks(nn.modules.module))


class Recognition:
    """The result of examining some experts. It is valid for as long as nothing that they read changes.

    Attributes:
        result: the experts as one grouped MLP, or the reason why they have to run one by one.
        probes: counts this examination and the earlier ones.
    """

    @torch.compiler.disable
    def __init__(self, experts: Sequence[nn.Module], probes: int = 1) -> None:
        check_eager()  # what those tools do to a trace would be remembered as the experts' fault
        self.experts, self.probes = list(experts), probes
        self._probes: dict[object, _Probe] = {}  # one for all experts with equal state
        for _ in range(2):  # an expert's first call may fill a cache
            self._executed: ExecutedLines = {}
            self._watch(Reach(experts))
            try:
                self.result: GroupedExperts | str = self._group()
                self._choose_what_to_watch()
            except NotAnMLP as refusal:
                self.result, self._probes = str(refusal), {}
            if not (isinstance(self.result, str) and self.result.endswith(_CHANGES_STATE)):
                break
        else:  # an expert that changes a global variable would be examined in each pass, and change it again
            self._all = Snapshot().take(*self._reach.own)
        if probes == _TOO_MANY_PROBES and self._probes:
            warn_once(
                "something that the experts hold or read keeps changing, and each change has them examined again, "
                "which is slow. Give them the values that they need in place of a live object or a counter."
            )

    def holds(self, experts: list[Any], busy: Collection[int] | None = None) -> bool:
        """Whether `result` is still right. If only the `busy` experts will run, the others may have changed."""
        if busy is None or not self._probes:
            unchanged = self._all.holds()
        else:
            unchanged = self._reach.shared.holds() and all(self._reach.own[index].holds() for index in busy)
        if not unchanged or experts != self.experts:
            return False
        return self._reach.is_complete or all(probe.holds() for probe in self._probes.values())

    def _watch(self, reach: Reach) -> None:
        self._reach, self._all = reach, Snapshot().take(reach.shared, *reach.own)

    def _choose_what_to_watch(self) -> None:
        """Watch only the lines that the traces ran, if all that cannot be watched is in other branches."""
        if self._reach.is_complete and not self._reach.reads_whole_objects:
            return
        taken = Reach(self.experts, self._executed or None)  # Python records no lines while a debugger has stopped it.
        if taken.is_complete and not (taken.reads_whole_objects or taken.obstacle):
            self._watch(taken)
            return
        if self._reach.is_complete:  # The experts were told apart only by the attributes that their code names.
            self._watch(Reach(self.experts, is_complete=False))
            self._probes = {}
            self.result = self._group()
        if len(self._probes) > _MAX_TRACES_PER_PASS:
            raise NotAnMLP("the experts' attributes differ, and each calls code whose state cannot be watched")

    def _group(self) -> GroupedExperts:
        """Examine each expert, and stack their weights by projection. Raises `NotAnMLP`, with a whole sentence."""
        first, layers, ignored = None, [], []
        for index, (expert, key) in enumerate(zip(self.experts, self._reach.keys, strict=True)):
            try:
                probe = self._probe(expert, key)
            except NotAnMLP as refusal:
                raise NotAnMLP(f"expert {index} {refusal}") from None
            except Exception as error:
                raise NotAnMLP(f"expert {index} could not be examined ({type(error).__name__}: {error})") from None
            first = first or probe
            if probe.form.signature() != first.form.signature() or len(probe.ignored) != len(first.ignored):
                raise NotAnMLP(f"expert {index} has another form than expert 0")
            weights: dict[int | None, Any] = {None: None, **dict(enumerate(expert.parameters()))}
            layers.append([(weights[each.weight], weights[each.bias]) for each in probe.form.linears])
            ignored += [weights[index] for index in probe.ignored]
        assert first is not None
        *ups, down = projections = [
            Projection([weight for weight, _ in pairs], None if pairs[0][1] is None else [bias for _, bias in pairs])
            for pairs in zip(*layers, strict=True)
        ]
        mlp = MLP(tuple(ups), down, first.form.activation)
        leaves = [parameter for expert in self.experts for parameter in expert.parameters()]
        known = [id(tensor) for stack in (*mlp.stacks(), ignored) for tensor in stack]
        if len(set(known)) != len(known):
            raise NotAnMLP("the experts use one weight in several places")
        if len(known) != len(leaves):
            raise NotAnMLP("the experts have parameters outside their linear layers")
        stored = zip(projections, first.form.linears, strict=True)
        return GroupedExperts.of(mlp, leaves, [w for each, linear in stored if linear.transposed for w in each.weight])

    def _probe(self, expert: nn.Module, key: object) -> "_Probe":
        if any(map(has_hooks, expert.modules())):
            raise NotAnMLP("has a hook")
        if key not in self._probes:
            if self._reach.obstacle:
                raise NotAnMLP(self._reach.obstacle)
            with _isolated():
                self._probes[key] = _Probe(expert, self._executed)
        return self._probes[key]


class _Probe:
    """Traces a copy of one expert, so that the expert itself stays as it is. Adds the lines that ran to `executed`.

    Attributes:
        form: the MLP that it computes.
        ignored: the indices of the Parameters that it only returns beside its output.
    """

    def __init__(self, expert: nn.Module, executed: ExecutedLines) -> None:
        self._weights, self._copy = list(expert.parameters()), _copy_of(expert)
        at = {id(weight): index for index, weight in enumerate(self._weights) if type(weight) is nn.Parameter}
        tables: list[Any] = [module._parameters for module in self._copy.modules()]
        self._slots = [
            (table, name, at[id(table[name])]) for table in tables for name in table if id(table[name]) in at
        ]
        self._state = Snapshot().take(*(part for each in _reaches(self._copy) for part in (each.shared, *each.own)))
        with recording_lines(executed):
            traces = self._first_traces()
        self._in_fp32 = any(trace.widened for trace in traces)
        self.form, *others = (form_of(trace.output, self._in_fp32) for trace in traces)
        if any(other != self.form for other in others):
            raise NotAnMLP("depends on its dtype or on whether gradients are on, or differs from call to call")
        self.ignored = traces[0].returned - {index for linear in self.form.linears for index in linear[:2]}

    def _first_traces(self) -> list[Trace]:
        # An expert does not say how wide its input is, but an MLP's is a side of its weights.
        refusal = NotAnMLP("has no Parameter that is a matrix")
        sides = [size for weight in self._weights if weight.dim() == 2 for size in weight.shape[::-1]]
        for width in dict.fromkeys(sides):
            self._width = width
            try:
                traces = [self._trace(*condition) for condition in _CONDITIONS[:2]]
                others = _CONDITIONS[2:] if any(trace.read_dtype or trace.widened for trace in traces) else []
                return traces + [self._trace(*condition) for condition in others]
            except NotAnMLP as error:
                if MISFIT not in str(refusal := error):
                    break
        raise refusal

    @torch.compiler.disable
    def holds(self) -> bool:
        """Whether the expert still computes `form`. This sees state of every kind, at the cost of one trace."""
        dtype, gradients = self._weights[0].dtype, torch.is_grad_enabled()
        try:
            with _isolated():
                trace = self._trace(dtype, gradients)
                return form_of(trace.output, self._in_fp32 or trace.widened) == self.form
        except NotAnMLP:
            return False

    def _trace(self, dtype: torch.dtype, gradients: bool) -> Trace:
        """Run the copy with symbols for its weights. Raises `NotAnMLP`."""
        trace = Trace(dtype)
        symbols = [trace.weight(index, shape_of(w)) for index, w in enumerate(self._weights)]
        for table, name, index in self._slots:
            table[name] = symbols[index]
        with torch.set_grad_enabled(gradients):
            trace.run(self._copy, self._width)
        for table, name, index in self._slots:
            table[name] = self._weights[index]
        if reasons := trace.refusals[:1] + ([] if self._state.holds() else [_CHANGES_STATE]):
            raise NotAnMLP(", and ".join(reasons))
        return trace


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """Leave the caller's modes. Selective checkpointing, for one, would hand a trace's tensors to the recomputation."""
    with TORCH.get("_disable_current_modes")(), torch.inference_mode(False):
        yield


def _reaches(expert: nn.Module) -> list[Reach]:
    """What the expert's code names; and then all its attributes if it formats objects, which may run any code."""
    named = Reach([expert])
    return [named, Reach([expert], is_complete=False)] if named.reads_whole_objects else [named]


def _copy_of(expert: nn.Module) -> nn.Module:
    """A copy with the expert's tensors, and its own duplicate of the state that the code reads."""
    reach = _reaches(expert)[-1]
    # The code names none of these, or it would not be traced. Formatting must not reach the expert's own either.
    memo = reach.not_own | {id(each): object() for each in reach.unwatched}
    closures = {key: _with_own_closure(each) for key, each in memo.items() if type(each) is FunctionType}
    return copy.deepcopy(expert, memo | closures)


def _with_own_closure(function: FunctionType) -> FunctionType:
    """Copy a function's closure. `deepcopy` does not, so a trace would advance a counter in the original."""
    held = [cell.cell_contents for cell in function.__closure__ or ()]
    assigns = held and dis.opmap["STORE_DEREF"] in function.__code__.co_code[::2]
    if not assigns and not any(type(value) in (list, dict, set) for value in held):
        return function
    closure = tuple(CellType(copy.copy(value) if type(value) in (list, dict, set) else value) for value in held)
    own = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, closure)
    own.__kwdefaults__, own.__dict__ = function.__kwdefaults__, vars(function)
    return own


class _Around(nn.Module):
    """The smallest MLP with a given activation, so that it can be examined as an expert."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function
        self.up, self.down = (nn.Parameter(torch.empty(shape, device="meta")) for shape in ((2, 1), (1, 2)))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.function(tokens @ self.up.t()) @ self.down.t()


def name_activation(function: Callable[[Tensor], Tensor]) -> str | None:
    """The key of `ELEMENTWISE` that computes the same as `function`, if there is one."""
    if inspect.ismethod(function):  # each look-up makes a new one, and examining it would copy its owner
        return None
    known = _named.get(id(function))
    if known is None or not known.holds(known.experts):
        if len(_named) >= 256:
            _named.clear()
        # This keeps the function alive, so its id cannot be given to another.
        known = _named[id(function)] = Recognition([_Around(function)])
    if isinstance(known.result, str) or (activation := known.result.mlp.activation).gated:
        return None
    return activation.function if isinstance(activation.function, str) else None


def as_clamped_swiglu(experts: Any, apply_gate: Any) -> ClampedSwiGLU | None:
    """The `ClampedSwiGLU` that equals `apply_gate`, the gating method of transformers' `experts`, if any.

    Its values are compared with those of each candidate that the module's numbers give. That cannot show what arbitrary
    code does, so only transformers' own functions are tried.
    """
    function = getattr(apply_gate, "__func__", None)
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith("transformers.models."):
        return None
    act_fn = getattr(experts, "act_fn", None)
    if act_fn is not None and name_activation(act_fn) != "silu":
        return None
    numbers = [(name, value) for name, value in vars(experts).items() if type(value) in (int, float)]
    if (key := (function, *numbers)) not in _clamped:
        with TORCH.get("_disable_current_modes")():
            _clamped[key] = _matching_swiglu(apply_gate, {float(value) for _, value in numbers if value > 0})
    return _clamped[key]


def _matching_swiglu(apply_gate: Callable[[Tensor], Tensor], numbers: set[float]) -> ClampedSwiGLU | None:
    sizes = torch.logspace(-3, 9, 49, dtype=torch.float64, device="cpu")
    pre = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2).view(-1, 4)
    expected = apply_gate(pre)
    for limit, alpha, shift, interleaved in itertools.product(numbers, {1.0, *numbers}, (0.0, 1.0), (False, True)):
        candidate = ClampedSwiGLU(limit, alpha, shift, interleaved=interleaved)
        if torch.allclose(candidate(pre), expected, rtol=1e-12, atol=0):
            return candidate
    return None
