"""Telling whether expert modules are a usual MLP, from what they compute and not from their names."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from itertools import product
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from ds_moe_npu.autograd.mlp import GroupedExperts
from ds_moe_npu.backends.values import ELEMENTWISE, MLP, Activation, Projection
from ds_moe_npu.checks import check_eager
from ds_moe_npu.experts.probe import NotAnMLP, Probe
from ds_moe_npu.experts.randomness import no_random_numbers
from ds_moe_npu.experts.snapshot import HOOKS, Snapshot
from ds_moe_npu.experts.twin import twin_of
from ds_moe_npu.intercept import replaced
from ds_moe_npu.log import warn_once
from ds_moe_npu.private import TORCH

_TOO_MANY_PROBES = 20
# An expert may ask for its dtype, or whether gradients are on, and act on the answer.
_CONDITIONS = list(product((torch.float32, torch.bfloat16, torch.float16), (True, False)))
_named: dict[int, tuple[Snapshot, str | None]] = {}


class _Form(NamedTuple):
    linears: list[tuple[Tensor, Tensor | None]]  # weight and bias: the gate, its partner, and `down` last
    activation: Activation

    def outline(self) -> tuple[object, ...]:
        return self.activation, [(weight.shape, bias is None) for weight, bias in self.linears]

    def identity(self) -> tuple[object, ...]:
        return self.activation, [id(tensor) for linear in self.linears for tensor in linear]


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in HOOKS)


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
    forms: list[_Form] = []
    for index, expert in enumerate(experts):
        try:
            # Selective checkpointing, for one, would hand the probe's results to the recomputation.
            with TORCH.get("_disable_current_modes")():
                forms.append(_form(expert))
        except NotAnMLP as refusal:
            return f"expert {index} {refusal}"
        if forms[-1].outline() != forms[0].outline():
            return f"expert {index} has another form than expert 0"
    *ups, down = (
        Projection([weight for weight, _ in linears], None if linears[0][1] is None else [b for _, b in linears])
        for linears in zip(*(form.linears for form in forms), strict=True)
    )
    mlp = MLP(tuple(ups), down, forms[0].activation)
    leaves = [parameter for expert in experts for parameter in expert.parameters()]
    used = [id(tensor) for stack in mlp.stacks() for tensor in stack]
    if len(set(used)) != len(used):
        return "the experts use one weight in several places"
    if len(used) != len(leaves):
        return "the experts have parameters outside their linear layers"
    return GroupedExperts.of(mlp, leaves)


def _form(expert: nn.Module) -> _Form:
    if any(has_hooks(module) for module in expert.modules()):
        raise NotAnMLP("has a hook")
    if any(isinstance(module, torch.jit.ScriptModule) for module in expert.modules()):
        raise NotAnMLP("has TorchScript")
    first, *others = map(_form_of, _probes(expert))
    if any(other.identity() != first.identity() for other in others):
        raise NotAnMLP("depends on its dtype or on whether gradients are on")
    return first


def _form_of(probe: Probe) -> _Form:
    assert probe.down is not None
    if any(weight.shape[1] != probe.down[0].shape[0] for weight, _ in probe.ups):
        raise NotAnMLP("returns another width than it takes")
    if len({values.shape for values in probe.pre}) == 1:
        for order in (1, -1)[: len(probe.ups)]:
            if (
                activation := _identify(torch.cat(probe.pre[::order], dim=-1), probe.hidden, len(probe.ups))
            ) is not None:
                return _Form([*probe.ups[::order], probe.down], activation)
    raise NotAnMLP(f"has an activation other than {', '.join(ELEMENTWISE)}, plain or gated")


def _probes(expert: nn.Module) -> list[Probe]:
    """Probe a copy that shares the weights, and leave no trace in the expert or in any random stream."""
    probes: list[Probe] = []
    refusals: list[str] = []  # the expert may catch the exception

    def refuse(reason: str) -> NoReturn:
        refusals.append(reason)
        raise NotAnMLP(reason)

    try:
        twin = twin_of(expert, refuse)
        before = Snapshot(twin)
        # Hooks of our own keep the probe's tensors away from activation checkpointing.
        drop = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
        # A ZeRO-3 engine anywhere in the process replaces `linear` with an equivalent that the probe cannot see into.
        plain_linear = functools.partial(replaced, nn.functional, "linear", TORCH.get("_nn").linear)
        with torch.inference_mode(False), drop, plain_linear(), no_random_numbers(refuse):
            for dtype, gradients in _CONDITIONS:
                if dtype == torch.float32 or any(probe.read_dtype for probe in probes):
                    with torch.set_grad_enabled(gradients):
                        probes.append(Probe(expert.parameters(), dtype))
                        probes[-1].run(twin)
        if not before.holds():
            refuse("changes its own attributes")
    except NotAnMLP as refusal:
        refusals.append(str(refusal))
    except Exception as error:
        refused = probes[-1].refusal if probes else None
        refusals.append(refused or f"could not be examined ({type(error).__name__}: {error})")
    if refusals:
        raise NotAnMLP(refusals[0])
    return probes


def _identify(pre: Tensor, hidden: Tensor, ups: int) -> Activation | None:
    """The activation that turns `pre` into `hidden`, if the kernels have it."""
    gated = pre.shape[-1] == 2 * hidden.shape[-1]
    if pre.shape[:-1] != hidden.shape[:-1] or not (gated or (pre.shape == hidden.shape and ups == 1)):
        return None
    scale = torch.mul(*pre.abs().chunk(2, dim=-1)) if gated else pre.abs()
    for name in ELEMENTWISE:
        for gate_last in (False, True) if gated and ups == 1 else (False,):
            activation = Activation(name, gated, gate_last)
            expected = activation(pre)
            if ((hidden - expected).abs() <= 1e-7 * (expected.abs() + scale)).all():
                return activation
    return None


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
