import json

import pytest
import yaml
from deepspeed.runtime.config import DeepSpeedConfig

from ds_moe_npu import MoEConfig
from tests.product.commands import ROOT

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
