"""Checkpoints resume exactly, and go both ways between stock and NPUMoE, optimizer state included."""

from collections import OrderedDict
from functools import partial

import pytest
import torch
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import is_moe_param
from torch import nn

from ds_moe_npu import NPUMoE
from tests.oldest.recording import deepspeed_at_most
from tests.support.training import Model, ds_config, model_of, start, train


def resume(folder, writer, reader, stage, arguments):
    engine = start(Model(writer, ep_size=2, **arguments), ds_config(stage))
    train(engine, steps=2)
    engine.save_checkpoint(folder)
    expected = train(engine, first=2)

    engine = start(Model(reader, ep_size=2, **arguments), ds_config(stage))
    engine.load_checkpoint(folder)
    return train(engine, first=2), expected


@pytest.mark.parametrize(("writer", "reader"), [(MoE, NPUMoE), (NPUMoE, MoE)])
@pytest.mark.parametrize("stage", [0, 2])
def test_next_three_losses_are_those_of_the_writer(ranks, tmp_path, writer, reader, stage):
    if stage == 0 and deepspeed_at_most("0.18.9"):
        pytest.skip("without ZeRO, this engine looks for an fp32 MoE model's optimizer state in the wrong file")
    for losses, expected in ranks(4, resume, str(tmp_path), writer, reader, stage, {"use_residual": True}):
        assert losses == pytest.approx(expected, rel=1e-5)


def resume_exactly(make, config, folder):
    """Into a model whose weights are all zero."""
    engine = start(make(), config)
    train(engine, steps=2)
    engine.save_checkpoint(folder)
    expected = train(engine, steps=2, first=2)
    engine = start(blank(make()), config)
    engine.load_checkpoint(folder)
    assert train(engine, steps=2, first=2) == expected


def blank(model):
    for parameter in model.parameters():
        parameter.data.zero_()
    return model


def with_expert_in_every_name(kind):
    return nn.Sequential(OrderedDict(expert_model=model_of(kind)))


@pytest.mark.parametrize("stage", [1, 2])
def test_shared_expert_resumes_exactly_whatever_the_layer_is_called(ranks, tmp_path, kind, stage):
    ranks(2, resume_exactly, partial(with_expert_in_every_name, kind), ds_config(stage), str(tmp_path))


def partly_frozen(kind):
    model = model_of(kind)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not (is_moe_param(parameter) and name.endswith(("w2.weight", "down_proj"))))
    return model


def test_frozen_expert_weights_resume_on_each_rank(ranks, tmp_path, kind):
    ranks(2, resume_exactly, partial(partly_frozen, kind), ds_config(2), str(tmp_path))


def save_trained_only(kind, folder, strict):
    engine = start(partly_frozen(kind), ds_config(2))
    train(engine, steps=1)
    engine.save_checkpoint(folder, exclude_frozen_parameters=True)
    expected = train(engine, steps=2, first=1)
    engine = start(blank(partly_frozen(kind)) if kind == "NPUMoE" else partly_frozen(kind), ds_config(2))
    engine.load_checkpoint(folder, load_module_strict=strict)
    assert train(engine, steps=2, first=1) == expected


@pytest.mark.parametrize("strict", [True, False])
def test_exclude_frozen_parameters_keeps_the_frozen_experts_of_npumoe_as_stock_does(ranks, tmp_path, strict):
    ranks(2, save_trained_only, "NPUMoE", str(tmp_path), strict)


def test_exclude_frozen_parameters_leaves_out_frozen_converted_experts(ranks, tmp_path):
    pytest.importorskip("transformers")
    ranks(2, save_trained_only, "converted", str(tmp_path), False)
    files = [torch.load(path, "cpu") for path in tmp_path.glob("*/layer_*")]
    assert len(files) == 2 * 2  # layers times ep_size
    assert all(files)
    assert not [name for file in files for name in file if name.endswith(("w2.weight", "down_proj"))]
