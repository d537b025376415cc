"""At stage 0, clipping and skipping go by all ranks' experts. `test_matrix.py` has the whole range of settings."""

import deepspeed
import pytest
import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.config import DEEPSPEED_OPTIMIZERS

from tests.engine.matrix import Setting, circumstances, compare
from tests.engine.settings import SETTINGS, autocast, zero
from tests.support.layers import rank, tokens
from tests.support.training import Model, ds_config, start


def _clip_in_bf16(kind, folder):
    compare(kind, Setting(SETTINGS["stage 0, bf16"].config), folder)


@pytest.mark.skipif(deepspeed.__version__.startswith("0.16"), reason="its bf16 norm of experts fails on a CPU")
def test_clipping_in_bf16_counts_the_experts(ranks, kind, tmp_path):
    ranks(2, _clip_in_bf16, kind, tmp_path)


def _one_bit_adam():
    config = ds_config(0, optimizer={"type": "OneBitAdam", "params": {}}, fp16={"enabled": True})
    with pytest.raises(ValueError, match="does not support the optimizer onebitadam"):
        start(Model(ep_size=2), config)


@pytest.mark.skipif("onebitadam" not in DEEPSPEED_OPTIMIZERS, reason="this DeepSpeed has no 1-bit optimizers")
def test_one_bit_optimizers_are_refused(ranks):
    ranks(2, _one_bit_adam)


def _overflow_under_autocast():
    model = Model(ep_size=2, config={"moe_npu": {"router": {"balance": "bias"}}}, drop_tokens=False)
    with circumstances(Setting(zero(0))):
        engine, changed = start(model, ds_config(0, **autocast("fp16"))), []
        routed = model.blocks[0].moe.deepspeed_moe
        watched = routed.gate.e_score_correction_bias, routed.gate.wg.weight
        for step in range(3):
            before = [value.clone() for value in watched]
            engine.backward(engine(tokens(4, 6, seed=step + 10 * rank())))
            if (step, rank()) == (1, 1):
                next(routed.experts.parameters()).grad.fill_(torch.inf)
            engine.step()
            watched = routed.gate.e_score_correction_bias, routed.gate.wg.weight
            changed.append([not torch.equal(*pair) for pair in zip(before, watched, strict=True)])
    return changed


@pytest.mark.skipif(not hasattr(DeepSpeedEngine, "torch_autocast_enabled"), reason="this DeepSpeed has no autocast")
def test_step_that_autocast_skips_on_one_rank_moves_no_weight_and_no_bias_on_any(ranks):
    assert ranks(2, _overflow_under_autocast) == [[[True, True], [False, False], [True, True]]] * 2
