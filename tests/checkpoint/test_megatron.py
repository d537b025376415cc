"""Files as Megatron-DeepSpeed writes them without a pipeline: a nested state dict, and its arguments."""

import argparse
import enum
import random
from unittest import mock

import deepspeed
import numpy
import pytest
import torch
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split
from safetensors.torch import load_file
from torch import nn

from ds_moe_npu import NPUMoE
from tests.checkpoint.jobs import DTYPES, assert_are_masters_of, succeed, weights
from tests.support.layers import HIDDEN, PLAIN, two_layer
from tests.support.training import Block, ds_config, start, train

ModelType = enum.Enum("ModelType", "encoder_or_decoder encoder_and_decoder")


class GPT(nn.Module):
    def __init__(self, cls, ep_size):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.Sequential(*(Block(cls, two_layer, ep_size=ep_size, **PLAIN) for _ in range(2)))
        embedding = nn.ModuleDict({"word_embeddings": nn.Linear(HIDDEN, HIDDEN)})
        self.language_model = nn.ModuleDict({"embedding": embedding, "encoder": nn.ModuleDict({"layers": layers})})

    def forward(self, x):
        hidden = self.language_model.encoder.layers(self.language_model.embedding.word_embeddings(x))
        return (hidden.float() - x.float().flip(-1)).square().mean()

    def nested(self, **_):
        """The experts are at the top, with no dot after "encoder"."""
        encoder = self.language_model.encoder.state_dict()
        experts = {f"encoder{name}": encoder.pop(name) for name in list(encoder) if "expert" in name}
        embedding = {"word_embeddings": self.language_model.embedding.word_embeddings.state_dict()}
        return experts | {"language_model": {"embedding": embedding, "encoder": encoder}}

    def load_state_dict(self, state, strict=True):
        nested = state.pop("language_model")
        self.language_model.embedding.word_embeddings.load_state_dict(nested["embedding"]["word_embeddings"])
        experts = {name.removeprefix("language_model.encoder."): value for name, value in state.items()}
        self.language_model.encoder.load_state_dict(nested["encoder"] | experts, strict)


def launch(cls, stage, ep_size):
    model, config = GPT(cls, ep_size), ds_config(stage, **DTYPES["bf16"], gradient_clipping=0.0)
    del config["optimizer"]
    groups = [
        {"name": name, "params": [each for each in model.parameters() if each.dim() == dims], "wd_mult": dims - 1.0}
        for name, dims in (("wd_no_scale_lr", 2), ("no_wd_no_scale_lr", 1))
    ]
    return start(model, config, deepspeed.initialize, optimizer=torch.optim.AdamW(split(groups), lr=0.01, eps=1e-4))


def train_and_save(cls, stage, folder):
    engine = launch(cls, stage, 2)
    train(engine, steps=2)
    args = argparse.Namespace(model_type=ModelType.encoder_or_decoder, params_dtype=torch.bfloat16)
    streams = {"random_rng_state": random.getstate(), "np_rng_state": numpy.random.get_state()}
    with mock.patch.object(engine.module, "state_dict", engine.module.nested):
        engine.save_checkpoint(str(folder), client_state={"args": args, "iteration": 2, "rng_state": [streams]})
    return weights(engine), train(engine, first=2)


def resume(cls, stage, folder):
    engine = launch(cls, stage, 1)
    _, state = engine.load_checkpoint(str(folder))
    assert state["args"].model_type is ModelType.encoder_or_decoder
    random.setstate(state["rng_state"][0]["random_rng_state"])
    numpy.random.set_state(state["rng_state"][0]["np_rng_state"])
    return train(engine, first=2)


@pytest.mark.parametrize(("cls", "stage"), [(NPUMoE, 2), (MoE, 0)], ids=["zero2", "zero0-stock"])
def test_export_has_the_modules_names_and_reshard_keeps_the_run(ranks, tmp_path, cls, stage):
    held, expected = zip(*ranks(2, train_and_save, cls, stage, tmp_path / "saved"), strict=True)
    succeed("export", tmp_path / "saved", tmp_path / "export")
    assert_are_masters_of(load_file(tmp_path / "export/model.safetensors"), held)
    succeed("reshard", tmp_path / "saved", tmp_path / "out", "--ep-size", 1, "--world-size", 2)
    for losses, own in zip(ranks(2, resume, cls, stage, tmp_path / "out"), expected, strict=True):
        assert losses == pytest.approx(own, rel=5e-3)
