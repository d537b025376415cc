"""`expert_bits`, against the unconverted model with its experts' weights rounded in the same way."""

import copy
import pickle
from functools import partial
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from peft import PeftModel
from torch import nn
from transformers.integrations import HfDeepSpeedConfig

from ds_moe_npu import convert, explain, hf, initialize
from ds_moe_npu.kernels import choose
from tests.checkpoint.jobs import succeed
from tests.hf.models import (
    FAMILIES,
    batch,
    build,
    close,
    logits,
    reopen,
    restoring_linear,
    section,
    train,
    train_plainly,
)
from tests.hf.test_lora import with_lora
from tests.kernels.test_packed import packed_from, read
from tests.support import accelerator
from tests.support.training import start

SIZES = {"hidden_size": 64}


def config_with(bits, ep_size=1, stage=2, **keys):
    config = section(ep_size, stage)
    config["moe_npu"] |= {"expert_bits": bits, **keys} if bits else keys
    return config


@torch.no_grad()
def rounded(model, bits):
    for name, weight in model.named_parameters():
        if ".experts." in name and weight.dim() == 3:
            matrices = weight.mT if model.get_submodule(name.rpartition(".")[0]).is_transposed else weight
            matrices.copy_(read(packed_from(matrices, bits)))
    return model


def experts_of(model):
    return next(module for module in model.modules() if hasattr(module, "bits"))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_folder_and_a_model_in_memory_give_the_rounded_weights(tmp_path, family, bits):
    build(family).save_pretrained(tmp_path)
    loaded = hf.from_pretrained(tmp_path, config_with(bits)).to(accelerator.device())
    converted, plain = convert(build(family), config_with(bits)), rounded(build(family), bits)
    close(logits(converted), logits(plain))
    close(loaded.state_dict(), converted.state_dict(), rtol=0, atol=0)
    close(dict(hf.named_weights(loaded)), dict(plain.named_parameters()), rtol=0, atol=0)
    assert not any(weight.requires_grad for weight in experts_of(loaded).parameters())
    assert loaded.num_parameters() == plain.num_parameters()
    assert f"in {bits} bits" in explain(loaded)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_few_tokens_need_no_unpacking_on_a_cpu_and_have_the_same_gradients(family, bits):
    models = convert(build(family), config_with(bits)), rounded(build(family), bits)
    ours, plain = (with_lora(model, init_lora_weights=False).cpu() for model in models)
    ids = torch.tensor([[3, 5, 8]])
    with mock.patch.object(choose("cpu")[0], "unpack", side_effect=AssertionError):
        losses = [model(ids, labels=ids).loss for model in (ours, plain)]
    close(*losses)
    trained = ([weight for weight in model.parameters() if weight.requires_grad] for model in (ours, plain))
    close(*map(torch.autograd.grad, losses, trained))


def _life_cycle(folder, family, bits, ep_size, stage, source):
    config = config_with(bits, ep_size, stage)

    def begin():
        if source == "memory":
            return start(with_lora(build(family, **SIZES)), config, initialize)
        _for_transformers = HfDeepSpeedConfig(config)
        if source == "zero.Init":
            model = convert(type(plain.get_base_model()).from_pretrained(folder / "base"), config)
        else:
            model = hf.from_pretrained(folder / "base", config)
        model.gradient_checkpointing_enable({"use_reentrant": stage == 1})
        model.enable_input_require_grads()
        return start(with_lora(model), config)

    plain = with_lora(rounded(build(family, **SIZES), bits))
    with restoring_linear():
        engine = begin()
        losses = train(engine, 2)
        engine.save_checkpoint(str(folder / "all"))
        engine.save_checkpoint(str(folder / "adapters"), exclude_frozen_parameters=True)
        losses += train(engine, 2, first=2)
        trained = logits(engine.module)
        hf.save_pretrained(engine, folder / "merged")
        if stage < 3:
            engine.module.save_pretrained(folder / "adapter")
        for name in ("all", "adapters"):
            resumed = begin()
            resumed.load_checkpoint(str(folder / name), load_module_strict=name == "all")
            assert train(resumed, 2, first=2) == losses[2:]
    close(losses, train_plainly(plain, 4), atol=1e-3)
    close(logits(reopen(folder / "merged")), trained, atol=1e-3)
    if stage < 3:
        dist.barrier()
        reopened = PeftModel.from_pretrained(convert(build(family, **SIZES), config), folder / "adapter")
        close(logits(reopened), trained)


@pytest.mark.parametrize(
    ("family", "bits", "ep_size", "stage", "source"),
    [
        ("qwen3_moe", 4, 2, 2, "folder"),
        ("gpt_oss", 8, 2, 1, "folder"),
        ("qwen3_moe", 8, 1, 0, "memory"),
        ("gpt_oss", 4, 2, 3, "folder"),
        ("qwen3_moe", 4, 1, 3, "folder"),
        ("qwen3_moe", 8, 1, 3, "memory"),
        ("qwen3_moe", 4, 2, 3, "zero.Init"),
        ("qwen3_moe", 8, 1, 3, "zero.Init"),
    ],
)
def test_lora_trains_resumes_and_is_merged(ranks, tmp_path, family, bits, ep_size, stage, source):
    build(family, **SIZES).save_pretrained(tmp_path / "base")
    ranks(2, _life_cycle, tmp_path, family, bits, ep_size, stage, source)


def _with_settings(keys):
    def model():
        model = build(output_router_logits=False)
        nn.init.zeros_(model.model.layers[0].mlp.gate.weight[2:])  # a load that is worth lending for
        return model

    backend = choose(accelerator.device().type)[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "min_loan", 1)
        engine = start(with_lora(model()), config_with(4, 2, **keys), initialize)
        close(train(engine), train_plainly(with_lora(rounded(model(), 4))))


@pytest.mark.parametrize(
    "keys", [{"chunks": 3}, {"overlap": False}, {"spare_experts": 1}, {"backend": "torch"}], ids=str
)
def test_every_schedule_trains(ranks, keys):
    ranks(2, _with_settings, keys)


def _generate(keys):
    model, plain = convert(build(), config_with(4, 2, **keys)).eval(), rounded(build(), 4).eval()
    generate = {"inputs": batch(0, dist.get_rank())["input_ids"], "max_new_tokens": 4, "do_sample": False}
    assert model.generate(**generate).equal(plain.generate(**generate))
    assert ("decode" in experts_of(model).dispatcher.info.schedule) == bool(keys)


@pytest.mark.parametrize("keys", [{}, {"decode": {"max_tokens_per_rank": 8}}], ids=["all-to-all", "decode buffer"])
def test_generate(ranks, keys):
    ranks(2, _generate, keys)


def _save_step(folder):
    engine = start(with_lora(build()), config_with(4, 2), initialize)
    train(engine, 1)
    engine.save_checkpoint(str(folder))
    return train(engine, 1, first=1)


def _resume(folder, bits, ep_size):
    engine = start(with_lora(build()), config_with(bits, ep_size), initialize)
    before = logits(engine.module)
    if bits == 4:
        engine.load_checkpoint(str(folder))
        return train(engine, 1, first=1)
    with pytest.raises(ValueError, match=r"another moe_npu\.expert_bits"):
        engine.load_checkpoint(str(folder))
    assert logits(engine.module).equal(before)


def test_a_checkpoint_is_resharded_and_refused_at_other_bits(ranks, tmp_path):
    losses = ranks(2, _save_step, tmp_path / "saved")
    for bits in (8, None):
        ranks(2, _resume, tmp_path / "saved", bits, 2)
    succeed("reshard", tmp_path / "saved", tmp_path / "resharded", "--ep-size", 1, "--world-size", 2)
    close(ranks(2, _resume, tmp_path / "resharded", 4, 1), losses)


@pytest.mark.parametrize("path", ["grouped", "separate matmuls"])
def test_no_unpacked_weight_is_saved_for_backward(path):
    models = with_lora(convert(build(**SIZES), config_with(4))), with_lora(rounded(build(**SIZES), 4))
    experts, saved = experts_of(models[0]), []
    if path == "separate matmuls":
        experts.act_fn.register_forward_hook(lambda *_: None)
    assert ("separate" in explain(models[0])) == (path == "separate matmuls")
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        models[0](**batch(0, 0)).loss.backward()
    models[1](**batch(0, 0)).loss.backward()
    shapes = {stack.shape for stack in experts.stacks().values()}
    assert all(
        each.untyped_storage().nbytes() <= 4 for each in saved if each.is_floating_point() and each.shape in shapes
    )
    close(*({name: p.grad for name, p in model.named_parameters() if p.requires_grad} for model in models))


def test_casts_autocast_and_copies_keep_the_weights():
    model, plain = convert(build(num_hidden_layers=1), config_with(4)), rounded(build(num_hidden_layers=1), 4)
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).bfloat16().float()):
        assert experts_of(copied).down_proj_scales.equal(experts_of(model).down_proj_scales)
    close(logits(copy.deepcopy(model)), logits(plain))
    with torch.autocast(accelerator.device().type, torch.bfloat16):
        close(logits(model), logits(convert(plain, {})), rtol=0, atol=0.1)


def test_what_would_change_the_packed_weights_is_refused(tmp_path):
    model = convert(build("gpt_oss"), config_with(8))
    experts, before = experts_of(model), logits(model)
    refused = [
        model.requires_grad_,
        partial(setattr, experts.down_proj, "requires_grad", True),
        experts.down_proj_scales.requires_grad_,
        partial(convert, model, config_with(4)),
        partial(model.save_pretrained, tmp_path / "plain"),
        partial(model.load_state_dict, build("gpt_oss").state_dict(), strict=False),
        partial(convert(build("gpt_oss"), {}).load_state_dict, model.state_dict(), strict=False),
    ]
    for call in refused:
        with pytest.raises(ValueError, match="expert_bits"):
            call()
    assert logits(model).equal(before)
    assert not (tmp_path / "plain").exists()


def test_a_refused_merge_leaves_the_whole_adapter():
    model = with_lora(convert(build(), config_with(4)), init_lora_weights=False)
    before = copy.deepcopy(model.state_dict())
    for call in (model.merge_and_unload, model.merge_adapter, model.base_model.model.model.layers[0].mlp.experts.merge):
        with pytest.raises(ValueError, match="cannot be merged"):
            call()
    close(model.state_dict(), before, rtol=0, atol=0)
    dense = with_lora(convert(build(), config_with(4)), init_lora_weights=False, target_parameters=None)
    close(logits(dense), logits(dense.merge_and_unload()))


@restoring_linear()
def _in_16_bits(key, stage):
    settings = {key: {"enabled": True, **({"loss_scale": 1} if key == "fp16" else {})}}
    packed = start(with_lora(build()), config_with(4, 2, stage) | settings, initialize)
    plain = start(with_lora(rounded(build(), 4)), config_with(None, 2, stage) | settings, initialize)
    close(train(packed, 2), train(plain, 2), atol=0.03)


@pytest.mark.parametrize(("key", "stage"), [("bf16", 3), ("fp16", 2)])
def test_an_engine_in_16_bits(ranks, key, stage):
    ranks(2, _in_16_bits, key, stage)


def _without_adapter():
    config, model = config_with(4), build()
    with pytest.raises(ValueError, match=r"expert_bits.*no adapter"):
        start(model, config, initialize)
    close(model.state_dict(), build().state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"expert_bits.*no adapter"):
        start(convert(model, config), config, deepspeed.initialize)
    reference = start(model, {key: config[key] for key in ("train_micro_batch_size_per_gpu", "moe_npu")}, initialize)
    close(logits(reference.module), logits(rounded(build(), 4)))


def test_an_engine_trains_such_a_model_only_with_an_adapter(ranks):
    ranks(2, _without_adapter)


@pytest.mark.parametrize("bits", [16, 0, True, "4"])
def test_other_bits_are_refused(bits):
    with pytest.raises(ValueError, match="expert_bits"):
        convert(build(), {"moe_npu": {"expert_bits": bits}})
