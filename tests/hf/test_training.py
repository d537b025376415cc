"""Converted models under the engine, against the unconverted model under plain PyTorch."""

import copy
import json
import re
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from ds_moe_npu import convert, explain, hf, initialize, routing_stats
from ds_moe_npu.checkpoint.reshard import reshard
from tests.hf.models import (
    FAMILIES,
    batch,
    build,
    close,
    logits,
    own_shard,
    reopen,
    restoring_linear,
    section,
    train,
    train_plainly,
)
from tests.support.ranks import forget_groups
from tests.support.training import start


def _life_cycle(folder, families, ep_size, stage):
    config = section(ep_size, stage)
    for family in families:
        base, checkpoint, export = (str(folder / family / name) for name in ("base", "checkpoint", "export"))
        plain = build(family)
        plain.save_pretrained(base)
        dist.barrier()
        expected = train_plainly(plain)

        engine = start(build(family), config, initialize)
        losses = train(engine, 1)
        engine.save_checkpoint(checkpoint)
        losses += train(engine, 2, first=1)
        close(losses, expected, msg=lambda text, family=family: f"{family}: {text}")
        hf.save_pretrained(engine, export)
        close(logits(reopen(export)), logits(engine.module))
        close(logits(reopen(export)), logits(plain), atol=2e-3, rtol=0)

        loaded = hf.from_pretrained(base, config, attn_implementation="eager")
        fresh = convert(build(family), config).state_dict()
        close(loaded.state_dict(), fresh, atol=0, rtol=0, check_device=False)
        engine = start(loaded, config, initialize)
        engine.load_checkpoint(checkpoint)
        assert train(engine, 2, first=1) == losses[1:], family

        index = json.loads((folder / family / "export" / "model.safetensors.index.json").read_text())
        assert index["weight_map"].keys() == load_file(f"{base}/model.safetensors").keys(), family


@pytest.mark.parametrize(
    ("world", "families", "ep_size", "stage"),
    [(2, list(FAMILIES), 2, 2), (4, ["gpt_oss"], 4, 1), (4, ["deepseek_v3"], 2, 2)],
)
def test_every_family_trains_resumes_and_exports(ranks, tmp_path, world, families, ep_size, stage):
    ranks(world, _life_cycle, tmp_path, families, ep_size, stage)


def _optimizers():
    expected = train_plainly(build())
    for stage, ep_size, convert_first in [(0, 2, False), (2, 2, False), (2, 1, False), (2, 2, True)]:
        model, config = build(), section(ep_size, stage)
        del config["optimizer"]
        optimizer = torch.optim.AdamW(model.named_parameters(), lr=0.01, eps=1e-4)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
        if convert_first:
            model = convert(model, config)
        make = deepspeed.initialize if convert_first else initialize
        close(train(start(model, config, make, optimizer=optimizer, lr_scheduler=scheduler)), expected)


def test_an_optimizer_made_before_the_conversion_trains_the_experts(ranks):
    ranks(2, _optimizers)


def _used_before():
    model = build()
    kept = model(**batch(0, 0)).loss  # Its graph remembers the whole stacks' shapes.
    close(train(start(model, section(2), initialize)), train_plainly(build()))
    assert kept.grad_fn is not None

    model, config = build(), section(2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(**batch(0, 0)).loss.backward()
    optimizer.step()
    del config["optimizer"]
    with pytest.raises(ValueError, match="Convert the model before it steps"):
        start(model, config, initialize, optimizer=optimizer)


def test_a_model_may_have_run_before_its_conversion_but_not_stepped(ranks):
    ranks(2, _used_before)


def _gradients_inside_a_step():
    plain, engine, seen = build(), start(build(), section(2), initialize), []
    sum(plain(**batch(0, rank)).loss / 2 for rank in range(2)).backward()
    name = "model.layers.1.mlp.experts.down_proj"
    norm = engine.optimizer.scaled_global_norm

    def look(*args, **kwargs):
        seen.append(deepspeed.utils.safe_get_full_grad(engine.module.get_parameter(name)).clone())
        return norm(*args, **kwargs)

    with mock.patch.object(engine.optimizer, "scaled_global_norm", look):
        train(engine, 1)
    close(seen, [own_shard(name, plain.get_parameter(name).grad)])


def test_safe_get_full_grad_works_inside_a_step(ranks):
    ranks(2, _gradients_inside_a_step)


def _copies_and_recomputation():
    model = copy.deepcopy(convert(build("gpt_oss"), section(2)))
    model.gradient_checkpointing_enable()
    engine = start(model, section(2))
    close(train(engine), train_plainly(build("gpt_oss")))
    assert [sum(layer.load) for layer in routing_stats(model).values()] == [3 * 28 * 2] * 2


def test_a_copy_trains_with_activation_checkpointing_and_counts_once(ranks):
    ranks(4, _copies_and_recomputation)


def _bf16():
    config = section(2, bf16={"enabled": True})
    for family in ("qwen3_moe", "gpt_oss"):
        close(train(start(build(family), config, initialize)), train(start(build(family), config)), atol=0.1, rtol=0)


def test_bf16_follows_the_unconverted_model(ranks):
    ranks(2, _bf16)


def _placement():
    config = section(2, use_data_before_expert_parallelism=True)
    close(train(start(build(), config, initialize)), train_plainly(build()))
    forget_groups()
    with pytest.raises(ValueError, match="use_data_before_expert_parallelism"):
        start(convert(build(), section(2)), config)


def test_the_other_placement_of_ranks_trains_and_a_late_change_of_it_is_refused(ranks):
    ranks(4, _placement)


def _frozen(folder):
    choices = {
        "down": lambda name: "down_proj" not in name,
        "router": lambda name: name.endswith("gate.weight"),
        "experts": lambda name: ".experts." in name,
    }
    for label, trains in choices.items():

        def model(trains=trains):
            result = build()
            for name, parameter in result.named_parameters():
                parameter.requires_grad_(trains(name))
            return result

        engine = start(model(), section(2), initialize)
        losses = train(engine, 1)
        engine.save_checkpoint(str(folder / label))
        losses += train(engine, 2, first=1)
        close(losses, train_plainly(model()))

        other, config = convert(model(), section(2)), section(2)
        for parameter in other.parameters():
            parameter.data.zero_()
        del config["optimizer"]
        optimizer = torch.optim.AdamW(other.parameters(), lr=0.01, eps=1e-4)
        engine = start(other, config, optimizer=optimizer)
        engine.load_checkpoint(str(folder / label))
        assert train(engine, 2, first=1) == losses[1:], label


def test_frozen_weights_train_and_resume_on_each_rank(ranks, tmp_path):
    ranks(2, _frozen, tmp_path)


def _older_deepspeed(folder):
    def drop_all_experts(_engine, state):
        return {key: value for key, value in state.items() if "expert" not in key}

    with mock.patch.object(deepspeed.DeepSpeedEngine, "_get_non_moe_state_dict", drop_all_experts):
        engine = start(convert(build("deepseek_v3"), section(2)), section(2))
        engine.save_checkpoint(str(folder), tag="t")
    dist.barrier()
    saved = torch.load(folder / "t" / "mp_rank_00_model_states.pt", weights_only=False)["module"]
    assert saved.keys() == {key for key in build("deepseek_v3").state_dict() if ".experts." not in key}
    shard = torch.load(folder / "t" / "layer_1_shard_1_mp_rank_00_model_states.pt", engine.device)
    whole = build("deepseek_v3").model.layers[1].mlp.experts.down_proj
    assert torch.equal(shard["model.layers.1.mlp.experts.down_proj"], whole[4:])


def test_checkpoints_keep_shared_experts_under_the_rule_of_older_deepspeed(ranks, tmp_path):
    ranks(2, _older_deepspeed, tmp_path)


@restoring_linear()
def _zero3(folder):
    for family, make in [("qwen3_moe", deepspeed.initialize), ("gpt_oss", initialize), ("granitemoe", initialize)]:
        if family not in FAMILIES:
            continue
        plain, model = build(family), build(family)
        if make is deepspeed.initialize:
            model.set_experts_implementation("ds_moe_npu")
        engine = start(model, section(1, 3), make)
        close(train(engine), train_plainly(plain))
        loads = [3 * 28 * 2] * 2 if make is initialize else []  # only a conversion gives the experts counters
        assert [sum(layer.load) for layer in routing_stats(model).values()] == loads, family
        path = "its own activation" if family == "gpt_oss" else "silu"
        assert len(re.findall(rf"experts: grouped matmul \(.*{path}", explain(engine))) == 2, explain(engine)
        hf.save_pretrained(engine, folder / family)
        close(logits(reopen(folder / family)), logits(plain), atol=2e-3, rtol=0)
        engine.destroy()


def test_zero3_runs_our_kernels_on_whole_stacks(ranks, tmp_path):
    ranks(2, _zero3, tmp_path)


def _train_and_save(folder):
    engine = start(build("deepseek_v3"), section(2), initialize)
    train(engine, 1)
    engine.save_checkpoint(str(folder))
    return train(engine, 2, first=1)


def _resume(folder):
    engine = start(build("deepseek_v3"), section(1), initialize)
    engine.load_checkpoint(str(folder))
    return train(engine, 2, first=1)


def test_a_checkpoint_resumes_at_another_ep_size_after_reshard(ranks, tmp_path):
    expected = ranks(2, _train_and_save, tmp_path / "two")
    reshard(tmp_path / "two", tmp_path / "one", ep_size=1, world_size=2)
    close(ranks(2, _resume, tmp_path / "one"), expected)


def _write_lists_of_weights():
    config = section(1, 3)
    convert(build(), config)
    with restoring_linear(), deepspeed.zero.Init(config_dict_or_path=config):
        weights = list(torch.nn.ParameterList([torch.zeros(200_000), torch.zeros(64)]))
    for value in range(1, 201):
        with deepspeed.zero.GatheredParameters(weights, modifier_rank=0):
            for weight in weights if torch.distributed.get_rank() == 0 else ():
                weight.data.fill_(value)
        assert all((weight.ds_tensor == value).all() for weight in weights)


def test_zero3_runs_lose_no_weight_that_is_loaded_as_transformers_loads_it(ranks):
    """DeepSpeed 0.18.4 by itself loses a few of these writes on gloo."""
    ranks(2, _write_lists_of_weights)
