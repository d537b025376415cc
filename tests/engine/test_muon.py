"""Muon, for which the engine makes the optimizer's groups anew."""

import deepspeed
import pytest
import torch
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import is_moe_param

from ds_moe_npu import NPUMoE, initialize
from ds_moe_npu.utils.private import DEEPSPEED
from tests.engine.settings import MUON
from tests.support.layers import PLAIN
from tests.support.training import Model, ds_config, model_of, start, train

pytestmark = pytest.mark.skipif(not DEEPSPEED.offers("_muon_param_groups"), reason="this DeepSpeed ignores the groups")


def engine_with(model, rates, stage=1, initialize=deepspeed.initialize):
    """One group for each of the two layers, the first with all else."""
    second = [weight for name, weight in model.named_parameters() if ".1." in name]
    first = [weight for name, weight in model.named_parameters() if ".1." not in name]
    groups = [
        {"name": name, "params": weights, "lr": rate}
        for name, weights, rate in zip("ab", (first, second), rates, strict=True)
    ]
    return start(model, ds_config(stage, **MUON), initialize, model_parameters=groups)


@torch.compiler.set_stance("force_eager")
def experts_that_move(kind):
    for start_with, rates in ((deepspeed.initialize, (0.0, 0.02)), (initialize, (0.02, 0.0))):
        model = model_of(kind)
        engine = engine_with(model, rates, initialize=start_with)
        before = {name: weight.clone() for name, weight in model.named_parameters() if is_moe_param(weight)}
        train(engine, steps=1)
        moved = {".1." in name for name, old in before.items() if not torch.equal(old, model.get_parameter(name))}
        assert moved == {rates[1] > 0}


def test_experts_train_at_their_own_groups_rate(ranks, kind):
    ranks(2, experts_that_move, kind)


@torch.compiler.set_stance("force_eager")
def resume_merged(folder, stage):
    stock = engine_with(Model(MoE, ep_size=2, **PLAIN), (0.01, 0.02), stage)
    train(stock, steps=1)
    stock.save_checkpoint(folder)
    with pytest.raises(ValueError, match="pass groups with equal settings"):
        engine_with(Model(NPUMoE, ep_size=2, **PLAIN), (0.01, 0.02), stage).load_checkpoint(folder)
    ours = engine_with(Model(NPUMoE, ep_size=2, **PLAIN), (0.5, 0.5), stage)
    ours.load_checkpoint(folder)
    assert train(ours, steps=2, first=1) == pytest.approx(train(stock, steps=2, first=1), rel=1e-2)


@pytest.mark.parametrize("stage", [0, 1])
def test_a_checkpoint_with_merged_groups_resumes_in_groups_with_equal_settings(ranks, tmp_path, stage):
    ranks(2, resume_merged, str(tmp_path), stage)
