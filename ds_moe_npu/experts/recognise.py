"""Telling whether expert modules are a usual MLP, from what they compute and not from their names."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from itertools import product
from operator import attrgetter
from typing import NoReturn

import torch
from torch import Tensor, nn

from ds_moe_npu.checks import check_eager
from ds_moe_npu.experts.form import Form, form_of
from ds_moe_npu.experts.formula import NotAnMLP
from ds_moe_npu.experts.opaque import opaque_calls_shown
from ds_moe_npu.experts.operations import MISFIT
from ds_moe_npu.experts.probe import Probe
from ds_moe_npu.experts.randomness import no_random_numbers
from ds_moe_npu.experts.snapshot import HOOKS, Snapshot
from ds_moe_npu.experts.twin import twin_of
from ds_moe_npu.intercept import replaced
from ds_moe_npu.kernels.autograd.experts import GroupedExperts
from ds_moe_npu.kernels.mlp import MLP, Projection
from ds_moe_npu.log import warn_once
from ds_moe_npu.private import TORCH

_TOO_MANY_PROBES = 20
_NO_LAYERS = "has no Parameter that is a matrix"
# An expert may ask for its dtype, or whether gradients are on, and act on the answer.
_CONDITIONS = list(product((torch.float32, torch.bfloat16, torch.float16), (True, False)))
_hooks, _global_hooks = attrgetter(*HOOKS), attrgetter(*(f"_global{name}" for name in HOOKS))
_named: dict[int, tuple[Snapshot, str | None]] = {}


def has_hooks(module: nn.Module) -> bool:
    return any(_hooks(module))


def has_global_hooks() -> bool:
    return any(_global_hooks(nn.modules.module))


class Recognition:
    """What `recognise` makes of a list of experts, for as long as they stay as they are."""

    def __init__(self, experts: nn.ModuleList, probes: int) -> None:
        """`probes` counts this examination and the earlier ones."""
        self.result, self.probes = recognise(list(experts)), probes
        if probes == _TOO_MANY_PROBES and not isinstance(self.result, str):
            warn_once(
                "something that the experts hold keeps changing, and each change has them examined again, which is "
                "slow. Give them, and the closures in them, the values that they need in place of a live object."
            )
        self._all, self._each = Snapshot(experts), [Snapshot(expert) for expert in experts]

    def holds(self, experts: nn.ModuleList, busy: Collection[int] | None) -> bool:
        """If the `busy` experts are the only ones that will run, the others may have changed."""
        if experts is not self._all.root:
            return False
        if busy is None or isinstance(self.result, str):
            return self._all.holds()
        return all(experts._modules.get(str(i)) is self._each[i].root and self._each[i].holds() for i in busy)


@torch.compiler.disable
def recognise(experts: Sequence[nn.Module]) -> GroupedExperts | str:
    """The experts as one grouped MLP, or the reason why they have to run one by one."""
    check_eager()  # what those tools do to the probe would be remembered as the experts' fault
    forms: list[Form] = []
    ignored: list[set[int]] = []
    for index, expert in enumerate(experts):
        try:
            # Selective checkpointing, for one, would hand the probe's results to the recomputation.
            with TORCH.get("_disable_current_modes")():
                form, returned = _examine(expert)
        except NotAnMLP as refusal:
            return f"expert {index} {refusal}"
        except Exception as error:
            return f"expert {index} {_failure(error)}"
        forms.append(form)
        ignored.append(returned - {id(tensor) for linear in form.linears for tensor in linear[:2]})
        if form.outline() != forms[0].outline() or len(ignored[-1]) != len(ignored[0]):
            return f"expert {index} has another form than expert 0"
    *ups, down = (
        Projection([each.weight for each in linears], None if linears[0].bias is None else [e.bias for e in linears])
        for linears in zip(*(form.linears for form in forms), strict=True)
    )
    mlp = MLP(tuple(ups), down, forms[0].activation)
    leaves = [parameter for expert in experts for parameter in expert.parameters()]
    known = [id(tensor) for stack in mlp.stacks() for tensor in stack] + [key for keys in ignored for key in keys]
    if len(set(known)) != len(known):
        return "the experts use one weight in several places"
    if len(known) != len(leaves):
        return "the experts have parameters outside their linear layers"
    transposed = [each.weight for form in forms for each in form.linears if each.transposed]
    return GroupedExperts.of(mlp, leaves, transposed)


def _examine(expert: nn.Module) -> tuple[Form, set[int]]:
    """The expert's form, and the ids of the Parameters that it returns beside its output."""
    if any(has_hooks(module) for module in expert.modules()):
        raise NotAnMLP("has a hook")
    if any(isinstance(module, torch.jit.ScriptModule) for module in expert.modules()):
        raise NotAnMLP("has TorchScript")
    probes = _probes_of_some_width(expert)
    first, *others = (form_of(probe.output, any(each.widened for each in probes)) for probe in probes)
    if any(other.identity() != first.identity() for other in others):
        raise NotAnMLP("depends on its dtype or on whether gradients are on")
    for probe in probes:
        for claim in probe.claims:
            claim.check()
    return first, {id(parameter) for parameter in probes[0].returned}


def _probes_of_some_width(expert: nn.Module) -> list[Probe]:
    """An expert does not say how wide its input is, but an MLP's is a side of its weights."""
    refusals: list[NotAnMLP] = []
    for width in dict.fromkeys(size for each in expert.parameters() if each.dim() == 2 for size in each.shape[::-1]):
        try:
            return _probes(expert, width)
        except NotAnMLP as refusal:
            refusals.append(refusal)
    raise next((each for each in refusals if MISFIT not in str(each)), NotAnMLP(MISFIT if refusals else _NO_LAYERS))


def _probes(expert: nn.Module, width: int) -> list[Probe]:
    """Probe a copy that shares the weights, and leave no trace in the expert or in any random stream."""
    probes: list[Probe] = []
    refusals: list[str] = []  # the expert may catch the exception

    def refuse(reason: str) -> NoReturn:
        refusals.append(reason)
        raise NotAnMLP(reason)

    try:
        twin = twin_of(expert, refuse)
        before = Snapshot(twin)
        # A ZeRO-3 engine anywhere in the process replaces `linear` with an equivalent that the probe cannot see into.
        plain_linear = functools.partial(replaced, nn.functional, "linear", TORCH.get("_nn").linear)
        with torch.inference_mode(False), plain_linear(), opaque_calls_shown(), no_random_numbers(refuse):
            for dtype, gradients in _CONDITIONS:
                if dtype == torch.float32 or any(probe.read_dtype for probe in probes):
                    with torch.set_grad_enabled(gradients):
                        probes.append(Probe(expert.parameters(), dtype, refuse))
                        probes[-1].run(twin, width)
        if not before.holds():
            refuse("changes its own attributes")
    except NotAnMLP as refusal:
        refusals.append(str(refusal))
    except Exception as error:
        refusals.append(_failure(error))
    if refusals:
        raise NotAnMLP(refusals[0])
    return probes


def _failure(error: Exception) -> str:
    return f"could not be examined ({type(error).__name__}: {error})"


class _Around(nn.Module):
    """The smallest MLP with a given activation, so that the probe can examine it."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function
        self.up, self.down = (nn.Parameter(torch.empty(shape, device="meta")) for shape in ((2, 1), (1, 2)))

    def forward(self, tokens: Tensor) -> Tensor:
        return nn.functional.linear(self.function(nn.functional.linear(tokens, self.up)), self.down)


def name_activation(function: Callable[[Tensor], Tensor]) -> str | None:
    """The key of `ELEMENTWISE` that computes the same as `function`, if there is one."""
    if inspect.ismethod(function):  # it is a new object at each look-up, and to examine it is to copy its owner
        return None
    known = _named.get(id(function))
    if known is None or not known[0].holds():
        around = _Around(function)
        grouped = recognise([around])
        name = None if isinstance(grouped, str) or grouped.mlp.activation.gated else grouped.mlp.activation.function
        if len(_named) >= 256:
            _named.clear()
        # The snapshot keeps the function alive, so its id cannot be given to another.
        known = _named[id(function)] = Snapshot(around), name if isinstance(name, str) else None
    return known[1]
