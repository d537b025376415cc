"""What the user has replaced, subclassed, patched or hooked runs as it does in DeepSpeed's MoE."""

import contextlib
import copy
import functools
import types
import warnings
from unittest import mock

import deepspeed.moe.layer
import pytest
import torch
from deepspeed.moe import sharded_moe
from deepspeed.moe.experts import Experts
from deepspeed.moe.layer import MoE
from deepspeed.moe.sharded_moe import MOELayer, TopKGate
from torch import nn
from torch.utils.checkpoint import checkpoint

from ds_moe_npu import NPUMoE, convert, recording_routes, routing_stats
from ds_moe_npu.layer.custom_parts import custom_gate
from ds_moe_npu.layer.gate import LAYER_ARGUMENTS
from ds_moe_npu.utils.log import warn_once
from tests.oldest.recording import OLDER
from tests.support.layers import HIDDEN, PLAIN, Gated, assert_same, build, rank, spread, step, tokens
from tests.support.training import Model, ds_config, outcome, start, train


class Sharp(TopKGate):
    def forward(self, x, *rest):
        return super().forward(3 * x, *rest)


class Tripling(MOELayer):
    def forward(self, x, *rest):
        return super().forward(3 * x, *rest)


class Halving(Experts):
    def forward(self, x):
        return super().forward(x) / 2


def patch(owner, name, position=0):
    real = getattr(owner, name)

    @functools.wraps(real, updated=())
    def tripled(*args, **kwargs):
        return real(*args[:position], 3 * args[position], *args[position + 1 :], **kwargs)

    return mock.patch.object(owner, name, tripled)


def own_forward(module, cls):
    module.forward = types.MethodType(lambda self, x, *rest: cls.forward(self, 3 * x, *rest), module)


def wrap_forward(module):
    real = module.forward
    module.forward = lambda x, *rest: real(3 * x, *rest)


def new_gate(layer):
    layer.deepspeed_moe.gate = Sharp(HIDDEN, 4, 2, **PLAIN)


def new_layer(layer):
    old = layer.deepspeed_moe
    layer.deepspeed_moe = Tripling(old.gate, old.experts, old.ep_group_name, old.ep_size, old.num_local_experts)


def new_experts(layer):
    layer.deepspeed_moe.experts = Halving(Gated(), layer.num_local_experts, layer.expert_group_name)


def new_experts_forward(layer):
    experts = layer.deepspeed_moe.experts
    experts.forward = lambda x, *_: Experts.forward(experts, x) / 2


def derive(module):
    class Derived(type(module)):
        def forward(self, x, *rest):
            return super().forward(3 * x, *rest)

    module.__class__ = Derived


# A patch around building and running, and a change to the built layer.
GATES = {
    "gate": (None, new_gate),
    "gate's class": (lambda: mock.patch.object(deepspeed.moe.layer, "TopKGate", Sharp), None),
    "gate's forward": (None, lambda layer: own_forward(layer.deepspeed_moe.gate, TopKGate)),
    "wrapped gate": (None, lambda layer: wrap_forward(layer.deepspeed_moe.gate)),
    "derived gate": (None, lambda layer: derive(layer.deepspeed_moe.gate)),
    "TopKGate.forward": (lambda: patch(TopKGate, "forward", 1), None),
    "top2gating": (lambda: patch(sharded_moe, "top2gating"), None),
}
LAYERS = {
    "layer": (None, new_layer),
    "layer's class": (lambda: mock.patch.object(deepspeed.moe.layer, "MOELayer", Tripling), None),
    "layer's forward": (None, lambda layer: own_forward(layer.deepspeed_moe, MOELayer)),
    "wrapped layer": (None, lambda layer: wrap_forward(layer.deepspeed_moe)),
    "MOELayer.forward": (lambda: patch(MOELayer, "forward", 1), None),
    "MoE.forward": (lambda: patch(MoE, "forward", 1), None),
    "experts": (None, new_experts),
    "experts' class": (lambda: mock.patch.object(deepspeed.moe.layer, "Experts", Halving), None),
    "experts' forward": (None, new_experts_forward),
    "derived layer": (None, lambda layer: derive(layer.deepspeed_moe)),
    "derived experts": (None, lambda layer: derive(layer.deepspeed_moe.experts)),
    "Experts.forward": (lambda: patch(Experts, "forward", 1), None),
}


def changed(cls, change, ep_size=1, **more):
    layer = cls(HIDDEN, Gated(), 4, ep_size, 2, **PLAIN, **more)
    if change:
        change(layer)
    if torch.distributed.is_initialized():
        layer.set_deepspeed_parallelism()
    return spread(layer).to(tokens(1).device)


def compare_changes(ep_size):
    plain = step(changed(MoE, None, ep_size), tokens(19))["output"]
    for name, (patching, change) in (GATES | LAYERS).items():
        warn_once.cache_clear()
        with (patching or contextlib.nullcontext)(), warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            expected, ours = step(changed(MoE, change, ep_size), tokens(19)), changed(NPUMoE, change, ep_size)
            assert not torch.allclose(expected["output"], plain), name
            for _ in range(2):
                assert_same(step(ours, tokens(19)), expected)
            assert sum("DeepSpeed's own code" in str(each.message) for each in said) == (name in LAYERS), name
            assert ("grouped matmul" if name in GATES else "DeepSpeed's own code") in ours.explain(), name
            with pytest.raises(TypeError, match="out of reach"), recording_routes(ours):
                pass


@pytest.mark.parametrize("world", [1, 2])
def test_custom_gate_keeps_the_fast_path_and_any_other_part_runs_on_stock_with_one_warning(ranks, world):
    ranks(world, compare_changes, world)


def copy_and_groups():
    sizes, real = [], sharded_moe.top2gating

    def gating(logits, factor, least, drop, group, *rest):
        sizes.append(torch.distributed.get_world_size(group))
        return real(logits, factor, least, drop, group, *rest)

    for patching in (contextlib.nullcontext(), patch(MOELayer, "forward", 1)):
        with patching, mock.patch.object(sharded_moe, "top2gating", gating):
            layer = changed(NPUMoE, None, 2)
            assert_same(step(copy.deepcopy(layer), tokens(19)), step(layer, tokens(19)))
    assert sizes == [2] * 4


def test_patches_get_the_layers_group_in_a_copy_too(ranks):
    ranks(4, copy_and_groups)


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_inside_a_patch_runs_the_same_code(reentrant):
    results = []
    for cls in (MoE, NPUMoE):
        layer = build(cls, k=2).eval()
        routed = layer.deepspeed_moe
        routed.forward = functools.partial(checkpoint, routed.forward, use_reentrant=reentrant)
        results.append(step(layer, tokens(19)))
    assert_same(*results)


def test_hook_may_be_gone_by_the_recomputation():
    layer = build(k=2, **PLAIN)

    def hooked_once(x):
        with layer.deepspeed_moe.gate.register_forward_hook(lambda *_: None):
            return checkpoint(layer, x, use_reentrant=False)

    assert_same(step(layer, tokens(19), call=hooked_once), step(layer, tokens(19)))


def test_custom_gate_sees_masked_tokens_as_they_were():
    used, outputs = torch.arange(32, device=tokens(1).device) >= 16, []
    for cls in (MoE, NPUMoE):
        layer = build(cls, k=2, top2_2nd_expert_sampling=False)
        derive(layer.deepspeed_moe.gate)
        outputs.append(layer(tokens(32), used)[0])
    torch.testing.assert_close(outputs[1], outputs[0] * used[:, None])
    assert routing_stats(layer)[""].dropped == 0


def test_wrapped_router_keeps_its_sequences():
    class Wrapper(nn.Module):
        def __init__(self, gate):
            super().__init__()
            self.gate = gate

        def forward(self, *args):
            return self.gate(*args)

    layer = build(section={"router": {"balance": "sequence"}}, k=2)
    expected = layer(tokens(3, 7))
    layer.deepspeed_moe.gate = Wrapper(layer.deepspeed_moe.gate)
    torch.testing.assert_close(layer(tokens(3, 7)), expected)


def train_with_custom_parts(folder):
    for change in (new_gate, new_layer, new_experts):
        results = []
        for cls in (MoE, NPUMoE):
            model = Model(cls, ep_size=2, **PLAIN)
            change(model.blocks[0].moe)
            spread(model.blocks[0].moe)
            engine = start(model if cls is MoE else convert(model, {}), ds_config(2))
            results.append(outcome(engine, train(engine)))
        assert_same(*results)
        engine.save_checkpoint(folder, change.__name__)
        later = train(engine, 2, first=3)
        engine.load_checkpoint(folder, change.__name__)
        assert train(engine, 2, first=3) == later


def test_custom_parts_train_and_resume_beside_a_usual_layer(ranks, tmp_path):
    ranks(2, train_with_custom_parts, str(tmp_path))


def test_convert_keeps_a_subclass_of_the_gate():
    layer = changed(MoE, new_gate)
    expected = step(layer, tokens(19))
    assert_same(step(convert(layer, {}), tokens(19)), expected)
    assert "grouped matmul" in layer.explain()


def test_shared_mlp_is_added_on_stocks_code_too():
    layer, x = changed(NPUMoE, new_experts, shared_mlp=Gated()), tokens(19)
    torch.testing.assert_close(layer(x)[0], changed(MoE, new_experts)(x)[0] + layer.shared_mlp(x))


def test_compiling_a_function_of_deepspeeds_is_no_patch():
    layer = build(k=2)
    with mock.patch.object(sharded_moe, "top2gating", torch.compile(sharded_moe.top2gating)):
        assert custom_gate(layer.deepspeed_moe.gate) is None


def seen_and_called(cls, arguments):
    layer, seen = build(cls, **arguments), []
    gate = layer.deepspeed_moe.gate
    gate.register_forward_hook(lambda _, args, result: seen.extend([*args, *result]))
    step(layer, tokens(3, 9))
    torch.manual_seed(1)
    gate(tokens(27))
    return {str(index): torch.as_tensor(-1 if item is None else item).detach() * 1 for index, item in enumerate(seen)}


@pytest.mark.parametrize("drop", [True, False])
@pytest.mark.parametrize("k", [1, 2] if OLDER else [1, 2, 3])
def test_hooks_on_the_gate_and_calls_of_it_see_what_stocks_would(k, drop):
    assert_same(*(seen_and_called(cls, {"k": k, "drop_tokens": drop}) for cls in (NPUMoE, MoE)))


def hook_on_one_rank():
    for section in ({}, {"router": {"balance": "sequence"}}):
        layer, seen = build(section=section, ep_size=2, k=2, drop_tokens=False), []
        for x in (tokens(3, 5 + rank()), tokens(3 * rank(), 5)):
            used = x[..., 0] > 0
            expected = step(layer, x, used)
            with contextlib.ExitStack() as stack:
                if rank() == 0:
                    stack.enter_context(layer.deepspeed_moe.gate.register_forward_hook(lambda *_, s=seen: s.append(1)))
                assert_same(step(layer, x, used), expected, 0 if LAYER_ARGUMENTS else 1e-6)
        assert len(seen) == 2 * (rank() == 0)


def test_hook_on_one_ranks_gate_changes_nothing(ranks):
    ranks(2, hook_on_one_rank)


def test_hook_may_change_the_routes():
    results = []
    for cls in (MoE, NPUMoE):
        layer = build(cls, k=2, **PLAIN)
        item = 5 if LAYER_ARGUMENTS else 1
        layer.deepspeed_moe.gate.register_forward_hook(lambda _, __, r, i=item: (*r[:i], 2 * r[i], *r[i + 1 :]))
        results.append(step(layer, tokens(19)))
    assert_same(*results)


def test_parts_that_cannot_run_are_named():
    layer = build(k=2)
    layer.deepspeed_moe.gate.forward = lambda *_: None
    with pytest.raises(TypeError, match="gate should return 4 or 7 items"):
        layer(tokens(3))
    layer.deepspeed_moe.experts = nn.Identity()
    with pytest.raises(TypeError, match=r"no deepspeed_moe\.experts\.deepspeed_experts"):
        layer(tokens(3))
    router = {"moe_npu": {"router": {}}}
    with pytest.raises(TypeError, match=r"experts is a Halving.*moe_npu\.router"):
        changed(NPUMoE, new_experts, config=router)(tokens(3))
    with pytest.raises(ValueError, match="router is set, but the gate is a Sharp"):
        changed(NPUMoE, new_gate, config=router)(tokens(3))
    with GATES["gate's class"][0](), pytest.raises(ValueError, match="router is set, but the gate is a Sharp"):
        changed(NPUMoE, None, config=router)
