"""Layers and weights that are shared stay so through resume, export and reshard, or are refused before training."""

import pytest
import torch
from deepspeed.moe.layer import MoE
from safetensors.torch import load_file

from ds_moe_npu import NPUMoE
from tests.checkpoint.jobs import command, succeed
from tests.support.layers import PLAIN, experts_of
from tests.support.training import Model, ds_config, start, train

CONFIG = ds_config(2, bf16={"enabled": True}, gradient_clipping=0.0)


def sharing(what, ep_size, cls=NPUMoE):
    model = Model(cls, ep_size=ep_size, **PLAIN)
    first, second = model.blocks
    if what == "block":
        model.blocks[1] = first
    elif what == "layer":
        second.moe = first.moe
    elif what == "experts":
        second.moe.deepspeed_moe.experts = first.moe.deepspeed_moe.experts
    elif what == "one projection":
        for ours, theirs in zip(experts_of(second.moe), experts_of(first.moe), strict=True):
            ours.w2.weight = theirs.w2.weight
    elif what == "between experts":
        experts_of(first.moe)[1].w2.weight = experts_of(first.moe)[0].w2.weight
    elif what == "with a dense weight":
        model.extra = experts_of(first.moe)[0].w2
    return model


def save(what, ep_size, folder, cls=NPUMoE, config=CONFIG):
    engine = start(sharing(what, ep_size, cls), config)
    train(engine, steps=2)
    engine.save_checkpoint(folder)
    return train(engine, steps=2, first=2)


def resume(what, ep_size, folder, config=CONFIG, **options):
    engine = start(sharing(what, ep_size), config)
    engine.load_checkpoint(folder, **options)
    return train(engine, steps=2, first=2)


def assert_export_is_tied(what, folder):
    """Each name of a tied weight has the same fp32 master copy."""
    succeed("export", folder / "saved", folder / "exported")
    model, exported = sharing(what, 1), load_file(folder / "exported/model.safetensors")
    model.load_state_dict(exported)
    torch.testing.assert_close(dict(model.state_dict()), exported, rtol=0, atol=0)


@pytest.mark.parametrize("what", ["block", "layer", "experts", "one projection"])
def test_what_layers_share_stays_shared(ranks, tmp_path, what):
    expected = ranks(2, save, what, 2, tmp_path / "saved")
    assert ranks(2, resume, what, 2, tmp_path / "saved") == expected
    assert_export_is_tied(what, tmp_path)
    succeed("reshard", tmp_path / "saved", tmp_path / "resharded", "--ep-size", 1, "--world-size", 2)
    torch.testing.assert_close(ranks(2, resume, what, 1, tmp_path / "resharded"), expected, rtol=2e-3, atol=0)


def test_a_shared_layer_without_zero_is_exported_from_its_master_weights(ranks, tmp_path):
    ranks(2, save, "block", 2, tmp_path / "saved", config=CONFIG | {"zero_optimization": {"stage": 0}})
    assert_export_is_tied("block", tmp_path)


def test_a_stock_checkpoint_of_a_shared_layer_resumes_and_is_not_exported_in_part(ranks, tmp_path):
    expected = ranks(2, save, "block", 2, tmp_path / "saved", MoE, ds_config(2))
    torch.testing.assert_close(ranks(2, resume, "block", 2, tmp_path / "saved", ds_config(2)), expected)
    status, text = command("export", tmp_path / "saved", tmp_path / "exported")
    assert status == 1
    assert "'blocks.1.moe' is a second name" in text


def refuse(what):
    with pytest.raises(ValueError, match=r"weight is tied to .*Untie them, or set ep_size to 1"):
        start(sharing(what, 2), CONFIG)


@pytest.mark.parametrize("what", ["between experts", "with a dense weight"])
def test_a_tie_across_ranks_is_refused_and_holds_on_one(ranks, tmp_path, what):
    ranks(2, refuse, what)
    expected = ranks(2, save, what, 1, tmp_path / "saved")
    assert ranks(2, resume, what, 1, tmp_path / "saved") == expected
    assert_export_is_tied(what, tmp_path)
