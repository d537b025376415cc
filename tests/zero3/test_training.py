"""Expert parallelism under ZeRO-3 trains as the plain model does, or as stage 2."""

import copy
from functools import partial
from unittest import mock

import deepspeed
import pytest
import torch
from deepspeed.moe.layer import MoE
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from ds_moe_npu import NPUMoE, convert, explain
from ds_moe_npu.engine import zero3
from ds_moe_npu.kernels import autograd
from ds_moe_npu.utils.private import DEEPSPEED
from tests.hf.models import batch, close
from tests.hf.test_lora import with_lora
from tests.support.layers import HIDDEN, Clamped, experts_of, rank, tokens
from tests.support.megatron import InputMajor
from tests.support.ranks import forget_groups
from tests.support.training import Block, TensorParallel, start
from tests.zero3.jobs import Ours, build, config, engine_of, train, train_plainly


def _freezing(kind, trained):
    def make(ep_size):
        model = build(kind, ep_size)
        for name, weight in model.named_parameters():
            weight.requires_grad = trained(".experts." in name)
        return model

    return make


def _recomputing(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


MODELS = {
    "LoRA": lambda _: with_lora(build("qwen3_moe")),
    "LoRA, recomputed": lambda _: _recomputing(with_lora(build("gpt_oss")), False),
    "frozen experts": _freezing("qwen3_moe", lambda is_expert: not is_expert),
    "the experts alone": _freezing("qwen3_moe", bool),
    "NPUMoE's experts alone": _freezing("NPUMoE", bool),
    "reentrant": lambda _: _recomputing(build("deepseek_v3"), True),
    "non-reentrant": lambda _: _recomputing(build("gpt_oss"), False),
    "NPUMoE, reentrant": partial(Ours, wrap=partial(checkpoint, use_reentrant=True)),
    "NPUMoE, non-reentrant": partial(Ours, wrap=partial(checkpoint, use_reentrant=False)),
    "weights stored as [in, out]": partial(Ours, expert=InputMajor),
    "one by one": partial(Ours, expert=Clamped, num_experts=32, use_residual=True),
}


def _like_the_plain_model(case):
    engine = engine_of(MODELS[case](2), 2)
    close(train(engine), train_plainly(MODELS[case](1).to(engine.device)))
    assert explain(engine).count("schedule: pipelined") == (0 if case == "one by one" else 2), explain(engine)


@pytest.mark.parametrize("case", MODELS)
def test_every_way_to_train_matches_the_plain_model(ranks, case):
    ranks(4, _like_the_plain_model, case)


_OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
SETTINGS = {
    "offload": ({"zero": _OFFLOAD, "zero_force_ds_cpu_optimizer": False}, 2e-4),
    "small buckets": ({"zero": {"reduce_bucket_size": 50, "sub_group_size": 100, "overlap_comm": True}}, 2e-4),
    "defaults": ({"zero": {"stage3_param_persistence_threshold": 10**5, "stage3_max_reuse_distance": 10**9}}, 2e-4),
    "data first": ({"use_data_before_expert_parallelism": True}, 2e-4),
    "fp16": ({"fp16": {"enabled": True, "loss_scale": 64}}, 2e-2),
    "bf16": ({"bf16": {"enabled": True}}, 5e-2),
}


def _with_settings(case):
    settings, tolerance = SETTINGS[case]
    steps = 3 if tolerance < 1e-3 else 2  # Rounding soon changes routes.
    found = train(engine_of(build("mixtral"), 2, **settings), steps)
    close(found, train_plainly(build("mixtral"), steps), rtol=tolerance)


@pytest.mark.parametrize("case", SETTINGS)
def test_zeros_settings_change_no_result(ranks, case):
    ranks(4, _with_settings, case)


def _with_small_pieces():
    with mock.patch.object(zero3, "chunk_numel", return_value=100):
        close(train(engine_of(build("mixtral"), 2)), train_plainly(build("mixtral")))


def test_a_gradient_norm_taken_in_pieces_is_the_plain_models(ranks):
    ranks(4, _with_small_pieces)


def _generating_between_steps(case):
    make = partial(Ours, num_experts=32) if case == "idle experts" else MODELS[case]
    engine, history = engine_of(make(2), 2), []
    for step in range(3):
        with deepspeed.zero.unwrap_model_for_generation(engine) as whole, torch.no_grad():
            whole(**batch(9, rank()))
        history += train(engine, 1, first=step)
    close(history, train_plainly(make(1).to(engine.device)))
    assert explain(engine).count("experts: grouped matmul") == 2, explain(engine)


@pytest.mark.parametrize("case", ["idle experts", "LoRA"])
def test_training_goes_on_after_zeros_hooks_are_made_anew(ranks, case):
    ranks(2, _generating_between_steps, case)


def _balancing():
    results = []
    for stage in (2, 3):
        engine = engine_of(Ours(2, {"router": {"balance": "bias", "bias_update_rate": 0.1}}), 2, stage=stage)
        results.append((train(engine), dict(engine.module.named_buffers())))
    close(*results)
    assert all(bias.any() for bias in results[1][1].values())


def test_bias_balancing_and_accumulation_match_stage_2(ranks):
    ranks(2, _balancing)


def _under_zero_init():
    def make():
        torch.manual_seed(0)
        section = {"num_experts": 4, "k": 2, "ep_size": 2, "intermediate_size": 6, "router": {"balance": "bias"}}
        return NPUMoE.from_config({"moe_npu": section}, HIDDEN)

    outputs = []
    for partitions in (False, True):
        with deepspeed.zero.Init(config_dict_or_path=config(2), enabled=partitions):
            layer = make()
        assert hasattr(layer.deepspeed_moe.gate.wg.weight, "ds_id") == partitions
        engine = engine_of(layer, 2)
        assert "has not gathered them" in layer.explain()
        outputs.append(engine(tokens(5))[0])
        assert "grouped matmul" in layer.explain()
        assert [weight.ds_tensor.numel() for weight in experts_of(layer)[0].parameters()] == [6 * HIDDEN, 3 * HIDDEN]
    close(*outputs)

    plain = build("gpt_oss")
    model = copy.deepcopy(plain)
    deepspeed.zero.Init(model, config_dict_or_path=config(2))
    forget_groups()
    assert all(hasattr(weight, "ds_id") for weight in convert(model, config(2)).parameters())
    close(train(engine_of(model, 2)), train_plainly(plain))

    deepspeed.zero.Init(layer := make(), config_dict_or_path=config(2))
    with pytest.raises(ValueError, match=r"over the ranks \[0, 1, 2, 3\], but only"):
        engine_of(layer, 2)


def test_zero_init_leaves_each_rank_its_own_experts(ranks):
    ranks(4, _under_zero_init)


def _kept_weights(kind, ep_size, autocast):
    """How many tensors with the size of an expert's weight the forward pass leaves alive."""
    engine = engine_of(build(kind, ep_size), ep_size)
    dims = 2 if kind == "NPUMoE" else 3  # those of matrices, since a bias may have the shape of some rows
    named = engine.module.named_parameters()
    weights = [weight for name, weight in named if ".experts." in name and len(weight.ds_shape) == dims]
    shapes, seen = {tuple(sorted(weight.ds_shape)) for weight in weights}, []
    data = {name: ids[:1, :3] for name, ids in batch(0, rank()).items()}

    def pack(tensor):
        if tuple(sorted(tensor.shape)) in shapes:
            seen.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor

    casting = torch.autocast(engine.device.type, torch.bfloat16, enabled=autocast)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor), casting:
        loss = engine.module(**data).loss
    assert len(seen) >= len(weights)
    assert [each.expired() for each in seen] == [True] * len(seen)
    engine.backward(loss)
    gradient = deepspeed.utils.safe_get_full_grad(weights[0])
    assert gradient.isfinite().all()


@pytest.mark.parametrize(
    ("kind", "ep_size", "autocast"),
    [("gpt_oss", 2, False), ("gpt_oss", 1, True), ("NPUMoE", 2, False), ("NPUMoE", 2, True)],
)
def test_gathered_experts_are_freed_after_their_pass(ranks, kind, ep_size, autocast):
    ranks(4, _kept_weights, kind, ep_size, autocast)


def _autocasting():
    def run():
        return train(engine_of(build("gpt_oss"), 2, torch_autocast={"enabled": True, "dtype": "bfloat16"}))

    with mock.patch.object(autograd, "_gathered_behind", return_value=None):
        keeping = run()
    assert run() == keeping


def test_weights_that_are_cast_again_give_the_gradients_of_those_that_are_kept(ranks):
    ranks(2, _autocasting)


REFUSED = {
    "zero_quantized_gradients": {"zero": {"zero_quantized_gradients": True}},
    "zero_quantized_weights": {"zero": {"zero_quantized_weights": True}},
    "zero_hpz_partition_size": {"zero": {"zero_hpz_partition_size": 2}},
    "offload_optimizer to NVMe": {"zero": {"offload_optimizer": {"device": "nvme", "nvme_path": "unused"}}},
    "load_universal": {"checkpoint": {"load_universal": True}},
}


def _refusing():
    for name, settings in REFUSED.items():
        with pytest.raises(ValueError, match=f"Under ZeRO-3, ds_moe_npu does not support .*{name}"):
            engine_of(Ours(2), 2, **settings)
    with pytest.raises(ValueError, match="any other mpu"):
        start(Ours(2), config(2), mpu=TensorParallel(2))
    with pytest.raises(ValueError, match="own MoE does not run under ZeRO-3"):
        start(torch.nn.Sequential(Block(ep_size=2), Block(MoE, ep_size=2)), config(2))
    with mock.patch.object(DEEPSPEED, "version", "0.19.2"):
        for kind in ("NPUMoE", "mixtral"):
            with pytest.raises(ValueError, match=r"need DeepSpeed 0\.19\.3 or later: 0\.19\.2 would"):
                engine_of(build(kind, 2), 2)


def test_what_cannot_work_is_refused_by_name(ranks):
    ranks(2, _refusing)
