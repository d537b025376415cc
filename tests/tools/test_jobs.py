"""Padding, adapters on the experts, the log and the parameter counts, through each tool's real command."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

from tests.hf.models import close, logits, reopen
from tests.hf.quantised import SIZES, quantise
from tests.hf.test_expert_bits import rounded
from tests.hf.test_quantised import plainly
from tests.tools.commands import RECIPES, TOOLS, losses, write_model

pytestmark = [pytest.mark.tools, pytest.mark.slow]

# Each tool uses its own recomputation, and names one projection of the experts at most.
OPTIONS = {
    "llamafactory": {"gradient_checkpointing": "true"},
    "swift": {"gradient_checkpointing": "true", "target_parameters": "experts.down_proj"},
    "trl": {"gradient_checkpointing": "true", "lora_target_parameters": "experts.down_proj"},
}
MERGE = """
import sys
from peft import PeftModel
from transformers import AutoModelForCausalLM

model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(sys.argv[1]), sys.argv[2])
model.merge_and_unload().save_pretrained(sys.argv[3])
"""


def _train(tool, model, folder, **keys):
    config = json.loads((RECIPES / "cpu_ep2.json").read_text())
    config["moe_npu"] |= {"lora_experts": True, **keys}
    config["csv_monitor"] = {"enabled": True, "output_path": str(folder), "job_name": "monitor"}
    folder.with_suffix(".json").write_text(json.dumps(config))
    done = tool.train(model, folder, config=folder.with_suffix(".json"), options=OPTIONS[tool.name])
    tables = (csv.reader(file.read_text().splitlines()[1:]) for file in folder.glob("monitor/*bytes_sent.csv"))
    return done.stdout + done.stderr, sum(float(row[1]) for table in tables for row in table)


def _merge_with_the_tool(tool, model, adapter, merged):
    if tool.name == "llamafactory":
        words = ["--model_name_or_path", model, "--adapter_name_or_path", adapter, "--template", "default"]
        tool.program("llamafactory-cli", "export", *words, "--export_dir", merged, HF_HUB_OFFLINE=1)
    else:
        tool.program("swift", "export", "--adapters", adapter, "--merge_lora", "true", "--output_dir", merged)


@pytest.mark.parametrize("tool", TOOLS, ids=lambda tool: tool.name)
def test_a_padded_job_with_lora_on_the_experts(tool, tmp_path):
    model, checkpoint = tmp_path / "model", tmp_path / "skipping" / "checkpoint-4"
    plain = write_model(model)
    with ThreadPoolExecutor() as pool:
        computing = pool.submit(_train, tool, model, tmp_path / "computing", skip_padding=False)
        printed, sent = _train(tool, model, checkpoint.parent)
        merging = pool.submit(tool.program, "python", "-c", MERGE, model, checkpoint, tmp_path / "by_peft")
        if tool.name != "trl":
            _merge_with_the_tool(tool, model, checkpoint, tmp_path / "by_tool")
        merging.result()

    close(losses(checkpoint), losses(tmp_path / "computing" / "checkpoint-4"), atol=1e-4, rtol=1e-4)
    assert 0 < sent < computing.result()[1]
    assert "skip_padding" not in printed

    merged = reopen(tmp_path / "by_peft")
    for name in ("gate_up_proj", "down_proj"):
        before, after = (each.get_parameter(f"model.layers.0.mlp.experts.{name}") for each in (plain, merged))
        assert not before.equal(after)
    if tool.name != "trl":
        close(logits(reopen(tmp_path / "by_tool")), logits(merged))

    state = json.loads((checkpoint / "trainer_state.json").read_text())
    entries = [entry for entry in state["log_history"] if "loss" in entry]
    assert all(entry["moe/imbalance"] >= entry["moe/rank_imbalance"] >= 1 for entry in entries)
    assert all("moe/idle_experts" in entry for entry in entries)

    trained = sum(each.numel() for each in load_file(checkpoint / "adapter_model.safetensors").values())
    total = trained + sum(each.numel() for each in plain.parameters())
    counts = {
        "llamafactory": f"trainable params: {trained:,} || all params: {total:,}",
        "swift": f"{total / 1e6:.4f}M Params ({trained / 1e6:.4f}M Trainable",
    }
    assert tool.name == "trl" or counts[tool.name] in printed  # TRL prints no count


@pytest.mark.parametrize(
    ("tool", "kind", "stage"),
    [(TOOLS[0], "int4", 3), (TOOLS[1], "fp8 blocks", 2), (TOOLS[2], "fp8 channels", 3)],
    ids=["llamafactory", "swift", "trl"],
)
def test_a_quantised_folder_is_tuned_with_4_bit_experts_and_resumed(tool, kind, stage, tmp_path):
    write_model(tmp_path / "model", **SIZES, head_dim=16)
    quantise(tmp_path / "model", kind)
    # The plain command gets the same weights in an ordinary folder.
    write_model(tmp_path / "rounded")
    rounded(plainly(tmp_path / "model"), 4).save_pretrained(tmp_path / "rounded")
    config = json.loads((RECIPES / "cpu_ep2.json").read_text())
    config["zero_optimization"]["stage"] = stage
    # LLaMA-Factory's DeepSpeed is too old for sharded experts at stage 3.
    config["moe_npu"] |= {"expert_bits": 4, "ep_size": 1 if tool.name == "llamafactory" else 2}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    with ThreadPoolExecutor() as pool:
        without_us = pool.submit(tool.train, tmp_path / "rounded", tmp_path / "plain", ours=False)
        tool.train(tmp_path / "model", tmp_path / "ours", config=path)
        resume = {"resume_from_checkpoint": tmp_path / "ours" / "checkpoint-2"}
        tool.train(tmp_path / "model", tmp_path / "resumed", config=path, options=resume)
        without_us.result()
    ours, plain, resumed = (losses(tmp_path / name / "checkpoint-4") for name in ("ours", "plain", "resumed"))
    close(ours, plain, atol=1e-4, rtol=1e-3)
    close(resumed, ours, atol=1e-6, rtol=1e-6)


def test_a_tools_qlora_is_refused_with_expert_bits_named(tmp_path):
    write_model(tmp_path / "model")
    with pytest.raises(AssertionError, match=r"For QLoRA, set moe_npu\.expert_bits"):
        TOOLS[2].train(tmp_path / "model", tmp_path / "out", options={"load_in_4bit": "true"})
