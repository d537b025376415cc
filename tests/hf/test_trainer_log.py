"""What Trainer reports of a converted model: the experts' load, the parameter counts and the FLOPs."""

import pytest
import torch
import torch.distributed as dist
import transformers.trainer
from transformers import TrainerCallback

from ds_moe_npu import convert
from tests.hf.models import build, section
from tests.hf.test_lora import with_lora
from tests.hf.test_trainer import DATA, _isolated, _trainer


class _Reporter(TrainerCallback):
    """In the place of TensorBoard's or W&B's callback, which come before the user's."""

    def __init__(self):
        self.entries = []

    def on_log(self, args, state, control, logs=None, **kwargs):
        self.entries.append(dict(logs))


def _expected(choices):
    """From each layer's ids on this rank."""
    loads = torch.stack([torch.cat(ids).flatten().bincount(minlength=8) for ids in choices]).float()
    dist.all_reduce(loads)
    by_rank = loads.view(2, 2, 4).sum(dim=2)
    return {
        "moe/imbalance": (loads.amax(dim=1) / loads.mean(dim=1)).max().item(),
        "moe/rank_imbalance": (by_rank.amax(dim=1) / by_rank.mean(dim=1)).max().item(),
        "moe/idle_experts": (loads == 0).sum().item(),
    }


def _logging(folder, timed):
    model, choices = build("deepseek_v3"), ([], [])
    for layer, ids in zip(model.model.layers, choices, strict=True):
        layer.mlp.gate.e_score_correction_bias[0] = -9  # so that nothing chooses expert 0
        layer.mlp.experts.register_forward_pre_hook(lambda each, args, ids=ids: ids.extend(args[1:2] * each.training))
    options = {"logging_steps": 2, "save_strategy": "no", "eval_on_start": True}
    trainer = _trainer(model, folder, section(2, wall_clock_breakdown=timed), **options)
    trainer.eval_dataset = DATA[:8]
    trainer.callback_handler.callbacks.insert(1, reporter := _Reporter())
    trainer.train()

    for entries in (reporter.entries, trainer.state.log_history):
        assert [entry for entry in entries if "moe/imbalance" in entry] == [
            entry for entry in entries if "loss" in entry
        ]
    for half, entry in enumerate(entry for entry in reporter.entries if "loss" in entry):
        expected = _expected([ids[4 * half : 4 * half + 4] for ids in choices])
        assert {name: entry[name] for name in expected} == pytest.approx(expected, abs=1e-3)
        assert entry["moe/idle_experts"] >= 2
        assert (entry.get("moe/exchange_ms", 0) > 0) == timed
    assert half == 1
    if dist.get_rank() == 0:
        trainer.log({"loss": 1.0})  # waits for no other rank


@pytest.mark.parametrize("timed", [False, True])
def test_each_entry_has_the_load_since_the_last(ranks, tmp_path, timed):
    ranks(2, _isolated, _logging, tmp_path, timed)


def _counting(folder, stage):
    plain, model = with_lora(build()), with_lora(convert(build(), section(2, stage)))
    expected = plain.get_nb_trainable_parameters()
    flops = 6 * 2 * 2 * 28 * plain.num_parameters(exclude_embeddings=True)  # two ranks' two micro-batches
    assert model.get_nb_trainable_parameters() == expected
    trainer = _trainer(model, folder, section(2, stage), max_steps=1, save_strategy="no")
    trainer.train()
    assert trainer.state.total_flos == flops
    assert model.get_nb_trainable_parameters() == expected
    assert transformers.trainer.get_model_param_count(trainer.model_wrapped, trainable_only=True) == expected[0]
    assert not any(weight.is_meta for weight in model.parameters())


@pytest.mark.parametrize("stage", [2, 3])
def test_counts_and_flops_are_those_of_the_whole_model(ranks, tmp_path, stage):
    ranks(2, _isolated, _counting, tmp_path, stage)
