"""Building, copying, converting and initialising."""

import copy
import json
import pickle
from argparse import Namespace

import deepspeed
import pytest
import torch
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import is_moe_param
from torch import nn

import ds_moe_npu
from ds_moe_npu import NPUMoE, convert
from tests.support import accelerator, placement
from tests.support.layers import HIDDEN, PLAIN, Gated, assert_same, build, experts_of, rank, step, tokens
from tests.support.training import Model, ds_config, start, train


def by_deepcopy(model):
    return copy.deepcopy(model)


def by_meta(model):
    with torch.device("meta"):
        fresh = Model(ep_size=2)
    fresh.to_empty(device="cpu").load_state_dict(model.state_dict())
    return fresh


def by_assign(model):
    fresh = Model(ep_size=2)
    fresh.load_state_dict({name: value.clone() for name, value in model.state_dict().items()}, assign=True)
    return fresh


def keeps_own_experts(remake):
    model = Model(ep_size=2)
    remade = remake(model)
    assert all(map(is_moe_param, experts_of(remade.blocks[0].moe).parameters()))
    start(remade, ds_config(2))
    assert_same(remade.cpu().state_dict(), model.state_dict(), tolerance=0)


@pytest.mark.parametrize("remake", [by_deepcopy, by_meta, by_assign])
def test_each_rank_keeps_its_own_experts(ranks, remake):
    ranks(2, keeps_own_experts, remake)


def copy_after_forward():
    layer = build(ep_size=2, k=2)
    expected = step(layer, tokens(9))
    assert_same(step(copy.deepcopy(layer), tokens(9)), expected, tolerance=0)
    assert_same(step(pickle.loads(pickle.dumps(layer)), tokens(9)), expected, tolerance=0)


def test_deepcopy_after_a_forward_works(ranks):
    ranks(2, copy_after_forward)


def initialize_twice():
    model = Model(ep_size=2)
    start(model, ds_config())
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=ds_config())[0]
    assert train(engine) == train(start(Model(ep_size=2), ds_config()))


def test_initialize_twice_works(ranks):
    ranks(2, initialize_twice)


def test_forward_before_the_groups_exist_names_the_missing_call():
    with pytest.raises(RuntimeError, match=r"deepspeed\.initialize first.*set_deepspeed_parallelism"):
        NPUMoE(HIDDEN, Gated(), 4, ep_size=2)(torch.ones(3, HIDDEN))


def refuse_three():
    with pytest.raises(
        ValueError, match=r"ep_size is 3, which does not divide the 4 ranks of this job. Use 1, 2 or 4."
    ):
        start(Model(num_experts=6, ep_size=3), ds_config())


def test_ep_size_must_divide_the_ranks(ranks):
    ranks(4, refuse_three)


def test_convert_keeps_modules_parameters_and_results():
    layer = build(MoE, k=2, use_residual=True)
    expected, parameters, calls = step(layer, tokens(9)), list(layer.parameters()), []
    layer.register_forward_hook(lambda *_: calls.append(1))
    model = nn.ModuleList([layer])
    assert convert(model, {"moe_npu": {"backend": "torch", "k": 3}}) is model
    assert type(model[0]) is NPUMoE
    assert all(before is after for before, after in zip(parameters, layer.parameters(), strict=True))
    assert_same(step(layer, tokens(9)), expected)
    assert calls == [1]
    assert "back end: torch" in layer.explain()


def test_convert_applies_runtime_keys_to_our_own_layers():
    layer = NPUMoE(HIDDEN, Gated(), 4, ep_size=2, config={"moe_npu": {"backend": "torch", "k": 2}})
    convert(layer, {"moe_npu": {"overlap": False, "k": 2, "num_experts": 8}})
    assert "blocking all-to-all (moe_npu.overlap is false)" in layer.explain()
    assert "back end: torch" in layer.explain()
    assert "pipelined" in convert(layer, {"moe_npu": {"overlap": True}}).explain()


@pytest.mark.parametrize("cls", [MoE, NPUMoE])
@pytest.mark.parametrize("late", [{"drop_tokens": False}, {"shared_intermediate_size": 4}])
def test_convert_refuses_keys_that_come_too_late_and_changes_nothing(cls, late):
    model = nn.ModuleList([MoE(HIDDEN, Gated(), 2, drop_tokens=False), cls(HIDDEN, Gated(), 2)])
    with pytest.raises(ValueError, match=f"moe_npu.{next(iter(late))} is .* already built"):
        convert(model, {"moe_npu": late})
    assert type(model[0]) is MoE


def test_convert_refuses_what_it_cannot_convert():
    class Custom(MoE):
        pass

    with pytest.raises(TypeError, match="Custom in place of DeepSpeed's MoE"):
        convert(Custom(HIDDEN, Gated()), {})
    with pytest.raises(ValueError, match="no MoE layer"):
        convert(Gated(), {})


def test_a_name_that_deepspeed_would_fail_to_save_is_refused():
    with pytest.raises(ValueError, match=r"shared_mlp has the weight 'expert\.w3\.weight'"):
        NPUMoE(HIDDEN, Gated(), shared_mlp=nn.ModuleDict({"expert": Gated()}))


def initialize_from_args(folder):
    path = folder / f"{rank()}.json"
    path.write_text(json.dumps(ds_config(2)), encoding="utf-16")
    args, model = Namespace(deepspeed_config=str(path), local_rank=-1), Model(MoE, ep_size=2)
    engine = ds_moe_npu.initialize(args, model, model_parameters=[{"params": model.parameters()}])[0]
    assert isinstance(model.blocks[0].moe, NPUMoE)
    assert (args.deepspeed_config, args.local_rank) == (str(path), 0 if placement.shares_one_device() else rank())
    assert train(engine) == train(start(Model(ep_size=2), ds_config(2)))


def test_initialize_converts_and_reads_the_file_that_args_name(ranks, tmp_path):
    ranks(2, initialize_from_args, tmp_path)


def make_from_config(ep_size):
    torch.manual_seed(0)
    section = {"num_experts": 4, "ep_size": ep_size, "k": 2, "intermediate_size": 6, **PLAIN}
    layer = NPUMoE.from_config({"moe_npu": section}, HIDDEN).to(accelerator.device())
    assert "fused gated MLP, silu" in layer.explain()
    return [expert.down_proj.weight.sum().item() for expert in experts_of(layer)]


def test_from_config_makes_different_experts_whatever_the_ep_size(ranks):
    first, second = ranks(2, make_from_config, 2)
    assert len({*first, *second}) == 4
    assert first + second == make_from_config(1)


def test_a_users_own_shared_mlp_is_neither_added_nor_lost():
    for cls in (MoE, NPUMoE):
        layer = build(cls, **PLAIN)
        expected, own = layer(tokens(5))[0], Gated()
        layer.shared_mlp = own
        assert convert(layer, {}).shared_mlp is own
        torch.testing.assert_close(layer(tokens(5))[0], expected)
