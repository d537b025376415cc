"""The engine's own saves and loads lose no expert."""

import copy
import io

import deepspeed
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import ds_moe_npu
from tests.checkpoint.jobs import FP32_SUMS, Job, Net, launch, resume, succeed, train, train_and_save, weights
from tests.support.layers import rank
from tests.support.training import ds_config, start


def initializer(ours):
    return ds_moe_npu.initialize if ours else deepspeed.initialize


def resume_frozen(folder, job, ours):
    engine = launch(job, 2, initialize=initializer(ours))
    train(engine, steps=2)
    engine.save_checkpoint(folder)
    saved, expected = weights(engine), train(engine)
    engine = launch(job, 2, initialize=initializer(ours))
    for parameter in engine.module.parameters():
        parameter.data.zero_()
    engine.load_checkpoint(folder)
    torch.testing.assert_close(weights(engine), saved, rtol=0, atol=0)
    return train(engine), expected


@pytest.mark.parametrize(("ours", "frozen"), [(False, "experts."), (True, "w2.")])
def test_frozen_expert_weights_resume_per_rank_under_zero_2(ranks, tmp_path, ours, frozen):
    for losses, expected in ranks(4, resume_frozen, str(tmp_path), Job(2, stock=ours, frozen=(frozen,)), ours):
        assert losses == expected


def tune_routers(job, ours):
    engine = launch(job, 2, initialize=initializer(ours))
    before, losses = weights(engine), train(engine)
    return losses, sorted(name for name, value in weights(engine).items() if not torch.equal(value, before[name]))


@pytest.mark.parametrize(
    ("ours", "job"),
    [(False, {"stage": 2}), (True, {"stage": 1, "dtype": "bf16", "more": FP32_SUMS})],
    ids=["2", "1-bf16"],
)
def test_routers_alone_train_as_they_do_without_zero(ranks, ours, job):
    frozen = ("experts.", "embed.", "norm.", "head.")
    (expected, _), *_ = ranks(4, tune_routers, Job(0, frozen=frozen), ours)
    for losses, moved in ranks(4, tune_routers, Job(**job, frozen=frozen), ours):
        assert losses == pytest.approx(expected, rel=2e-2 if "dtype" in job else 1e-5)
        assert moved == [f"layers.{layer}.deepspeed_moe.gate.wg.weight" for layer in (0, 1)]


def tune_routers_with_own_optimizer():
    model = Net(Job(2, frozen=("experts.",)), 2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    config = {key: value for key, value in ds_config(2).items() if key != "optimizer"}
    train(start(model, config, ds_moe_npu.initialize, optimizer=optimizer, lr_scheduler=scheduler), steps=2)
    return scheduler.get_last_lr()


def test_scheduler_follows_when_the_frozen_experts_group_is_dropped(ranks):
    assert ranks(2, tune_routers_with_own_optimizer) == [[0.0025]] * 2


def evaluate_without_an_optimizer(folder):
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
    engine = start(Net(Job(0), 2), config)
    engine.load_checkpoint(folder, load_module_only=True)
    return weights(engine)


def test_engine_without_an_optimizer_loads_the_weights(ranks, tmp_path):
    saved = [held for held, *_ in ranks(2, train_and_save, Job(2, "bf16"), 2, tmp_path)]
    torch.testing.assert_close(ranks(2, evaluate_without_an_optimizer, tmp_path), saved, rtol=0, atol=0)


def freeze_on_one_rank():
    with pytest.raises(ValueError, match="Freeze the same weights on all ranks") as error:
        launch(Job(2, frozen=("experts.",) if rank() else ()), 2)
    return str(error.value)


def test_experts_frozen_on_one_rank_under_zero_fail_on_every_rank(ranks):
    assert len(set(ranks(2, freeze_on_one_rank))) == 1


def refusal_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except ValueError as error:
        return str(error)
    return None


def load_in_several_ways(folder, stage):
    job = Job(stage)
    engine = launch(job, 2)
    train(engine, steps=1)
    assert engine.module.state_dict().keys() == Net(Job(stage, stock=True), 2).state_dict().keys()
    torch.save(engine.module.state_dict(), file := io.BytesIO())
    dist.broadcast_object_list(sent := [file.getvalue()])
    own, first = (torch.load(io.BytesIO(data), weights_only=True) for data in (file.getvalue(), sent[0]))
    engine.save_checkpoint(folder / "saved")
    dist.barrier()
    succeed("export", folder / "saved", folder / f"export-{rank()}")
    exported = load_file(folder / f"export-{rank()}/model.safetensors")
    for model in (engine.module, Net(job, 2)):
        assert "build the model with ep_size=1" in refusal_of(model.load_state_dict, exported, strict=False)
    placed, unplaced = Net(job, 2), Net(job, 2)
    for layer in placed.layers:
        layer.set_deepspeed_parallelism()
    unplaced.load_state_dict(first)
    return {
        "own": refusal_of(engine.module.load_state_dict, own),
        "engine": refusal_of(engine.load_checkpoint, folder / "saved"),
        "engine, weights only": refusal_of(engine.load_checkpoint, folder / "saved", load_module_only=True),
        "rank 0's": refusal_of(engine.module.load_state_dict, first),
        "rank 0's, rebuilt": refusal_of(engine.module.load_state_dict, {**first}),
        "rank 0's, in a copy": refusal_of(copy.deepcopy(placed).load_state_dict, first),
        "rank 0's, before initialize": refusal_of(unplaced.layers[0].set_deepspeed_parallelism),
    }


def test_loading_rank_0s_state_dict_is_refused_and_the_engines_loads_are_not(ranks, tmp_path):
    for number, results in enumerate(ranks(4, load_in_several_ways, tmp_path, 2)):
        for way, message in results.items():
            assert bool(message) == (number % 2 and way.startswith("rank 0's")), (number, way)
            if message:
                assert "should hold experts 2 to 3" in message
                assert "those of expert-parallel rank 0 (experts 0 to 1)" in message


def save_16bit(folder):
    launch(Job(2, "bf16"), 2).save_16bit_model(folder / "split")
    launch(Job(2, "bf16"), 1).save_16bit_model(folder / "whole")


def test_save_16bit_model_writes_all_experts(ranks, tmp_path):
    ranks(2, save_16bit, tmp_path)
    for folder in ("split", "whole"):
        assert torch.load(tmp_path / folder / "pytorch_model.bin", "cpu").keys() == Net(Job(2), 1).state_dict().keys()


def resume_without_resharding(folder):
    with pytest.raises(ValueError, match="run `ds_moe_npu reshard`"):
        resume(Job(2), 2, folder)
    engine = launch(Job(2), 2)
    engine.load_checkpoint(folder, load_module_only=True)
    return weights(engine)


def test_resume_at_another_ep_size_names_reshard_and_the_weights_still_load(ranks, tmp_path):
    saved = {name: value for held, *_ in ranks(4, train_and_save, Job(2), 4, tmp_path) for name, value in held.items()}
    for loaded in ranks(4, resume_without_resharding, tmp_path):
        assert all(torch.equal(value, saved[name]) for name, value in loaded.items())


@pytest.mark.parametrize("stage", [0, 2])
def test_expert_file_holds_one_experts_bytes(ranks, tmp_path, stage):
    ranks(2, train_and_save, Job(stage, "fp16"), 2, tmp_path)
    one_expert = 2 * sum(
        p.numel() for p in Net(Job(0), 1).layers[0].deepspeed_moe.experts.deepspeed_experts[0].parameters()
    )
    files = list(tmp_path.glob("*/layer_*"))
    assert len(files) == 8
    for file in files:
        assert sum(tensor.untyped_storage().nbytes() for tensor in torch.load(file, "cpu").values()) == one_expert
