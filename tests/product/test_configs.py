import json
import warnings
from unittest import mock

import pytest
import yaml
from deepspeed import DeepSpeedEngine
from deepspeed.ops.op_builder.builder import OpBuilder
from deepspeed.runtime.config import DeepSpeedConfig

from ds_moe_npu import MoEConfig, NPUMoE, initialize
from tests.product.commands import ROOT
from tests.support.layers import HIDDEN, Gated

RECIPES = ROOT / "configs" / "finetune"


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.json")), ids=lambda path: path.name)
def test_deepspeed_and_the_layer_accept_the_ready_files(path):
    written = json.loads(path.read_text())
    assert DeepSpeedConfig(str(path)).zero_optimization_stage == written["zero_optimization"]["stage"] < 3
    config = MoEConfig.load(path)
    assert config.model_dump(exclude_unset=True) == written["moe_npu"]
    assert f"ep{config.ep_size}" in path.stem.split("_")


@pytest.mark.parametrize("tool", ["llamafactory", "swift", "trl"])
def test_an_ascend_recipe_is_the_tested_cpu_recipe_on_another_device_and_model(tool):
    ascend, cpu = (yaml.safe_load((RECIPES / f"{tool}_{name}.yaml").read_text()) for name in ("ascend", "cpu"))
    differing = {key for key in ascend | cpu if ascend.get(key) != cpu.get(key)}
    of_the_device = {"bf16", "fp16", "dtype", "torch_dtype", "use_cpu", "ddp_backend", "gradient_checkpointing"}
    assert differing - of_the_device <= {"deepspeed", "model", "model_name_or_path", "template"}
    assert ascend.keys() <= cpu.keys()
    assert [MoEConfig.load(ROOT / recipe["deepspeed"]).ep_size for recipe in (ascend, cpu)] == [8, 2]


def _offload_with(simd):
    def stop(*_):
        raise InterruptedError  # before DeepSpeed compiles its Adam

    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW"}, "zero_optimization": zero}
    with (
        mock.patch.object(OpBuilder, "simd_width", return_value=simd),
        mock.patch.object(DeepSpeedEngine, "_configure_basic_optimizer", stop),
        warnings.catch_warnings(record=True) as caught,
        pytest.raises(InterruptedError),
    ):
        initialize(model=NPUMoE(HIDDEN, Gated(), num_experts=2), config=config)
    return any("without SIMD" in str(warning.message) for warning in caught)


def test_offloading_to_a_cpu_adam_without_simd_earns_a_warning(ranks):
    assert ranks(2, _offload_with, "-D__NEON__") == [False, False]
    assert ranks(2, _offload_with, "-D__SCALAR__") == [True, True]
