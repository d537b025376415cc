"""The ds_config of `ds_moe_npu plan --trainer`, as it is, in each tool's real command and with its DeepSpeed."""

import json
import math

import pytest

from ds_moe_npu.cli import plan as planner
from ds_moe_npu.cli.model_sizes import read_sizes
from tests.product.commands import ROOT
from tests.tools.commands import LlamaFactory, Swift, Trl, losses, write_model

pytestmark = [pytest.mark.tools, pytest.mark.slow]

QWEN = ROOT / "configs" / "models" / "qwen3-30b-a3b.json"
# Each differs from the value in a ds_config that is planned without --trainer.
ARGUMENTS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_grad_norm": 0.5}
BY_TOOL = {
    "llamafactory": {},
    "swift": {"torch_dtype": "bfloat16", "check_model": "false"},
    "trl": {"dtype": "bfloat16"},
}


def _write_config(tool, options, stage, ep_size, file):
    """Plan Qwen3-30B in the tool's environment, with just enough memory for this layout."""
    memory = planner.plan(read_sizes(QWEN), planner.Job(2, **options), stage, ep_size).total / planner.GIB + 0.01
    flags = [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]
    words = ["plan", QWEN, "--ranks", 2, "--memory", memory, *flags, "--trainer", "--output", file]
    tool.program("python", "-m", "ds_moe_npu", *words)
    config = json.loads(file.read_text())
    assert (config["zero_optimization"]["stage"], config["moe_npu"]["ep_size"]) == (stage, ep_size)


@pytest.mark.parametrize(
    ("tool", "options", "stage", "ep_size"),
    [
        # With a later DeepSpeed than LLaMA-Factory's, the choice would be ep_size 2.
        pytest.param(LlamaFactory(), {"bf16_optimizer": True}, 3, 1, id="llamafactory"),
        pytest.param(Swift(), {"bf16_optimizer": True, "offload": True}, 2, 2, id="swift"),
        pytest.param(Trl(), {"lora": 8}, 3, 2, id="trl"),
    ],
)
def test_a_tool_trains_and_saves_with_the_planned_config(tool, options, stage, ep_size, tmp_path):
    model, config, output = tmp_path / "model", tmp_path / "ds_config.json", tmp_path / "out"
    write_model(model)
    _write_config(tool, options, stage, ep_size, config)
    arguments = {**ARGUMENTS, **BY_TOOL[tool.name], "bf16": "true", "gradient_checkpointing": "true", "save_steps": 4}
    tool.train(model, output, config=config, options=arguments | ({} if "lora" in options else tool.full))
    history = losses(output / "checkpoint-4")
    assert list(history) == [1, 2, 3, 4]
    assert all(math.isfinite(loss) and 0 < norm < math.inf for loss, norm in history.values())
    assert history[4][0] < history[1][0]
    assert list((output / "checkpoint-4").glob("*model*.safetensors"))
