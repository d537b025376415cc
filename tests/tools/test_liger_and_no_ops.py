"""The tools' commands with Liger, remote code and a ds_config of their own; and the errors that their users see."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

from tests.hf.models import build, close, reopen
from tests.hf.test_enable import add_remote_code
from tests.product.commands import ROOT
from tests.tools.commands import PYTHONPATH, RECIPES, LlamaFactory, Swift, Trl, losses, write_model

pytestmark = [pytest.mark.tools, pytest.mark.slow]


def _write(path, config):
    path.write_text(json.dumps(config))
    return path


@pytest.mark.parametrize(
    ("tool", "options", "stage"),
    [
        (LlamaFactory(), {**LlamaFactory.full, "enable_liger_kernel": "true", "trust_remote_code": "true"}, 2),
        (Swift(), {"use_liger_kernel": "true"}, 2),  # with LoRA on the experts; it always trusts remote code
        (Trl(), {**Trl.full, "use_liger_kernel": "true", "trust_remote_code": "true"}, 3),
    ],
    ids=["llamafactory", "swift", "trl"],
)
def test_liger_and_remote_code_give_the_results_of_the_plain_command(tool, options, stage, tmp_path):
    for name in ("model", "remote"):
        write_model(tmp_path / name, num_hidden_layers=1)
    add_remote_code(tmp_path / "remote")
    own = json.loads((RECIPES / "cpu_ep2.json").read_text())
    section = _write(tmp_path / "section.json", {"moe_npu": own.pop("moe_npu")})
    own["zero_optimization"]["stage"] = stage
    short = {"max_steps": 2, "per_device_train_batch_size": 1}
    plainly = short | {name: value for name, value in options.items() if "liger" not in name}
    options = short | options | {"deepspeed": _write(tmp_path / "own.json", own)}
    with_liger = {
        "PYTHONPATH": f"{PYTHONPATH}{os.pathsep}{ROOT / '.cache' / f'liger-{tool.name}'}",
        "TRITON_INTERPRET": 1,
    }
    with ThreadPoolExecutor() as pool:
        without_us = pool.submit(tool.train, tmp_path / "model", tmp_path / "plain", ours=False, options=plainly)
        printed = tool.train(
            tmp_path / "remote", tmp_path / "ours", config=section, options=options, **with_liger
        ).stderr
        without_us.result()

    for line in ("each rank holds 4 of 8 experts", "take the place of Liger's", "we take transformers' own qwen3_moe"):
        assert printed.count(line) == 1, line
    kernels = " ".join(re.findall(r"interpreting (\w+)", printed))
    assert {name for name in ("rms_norm", "rope", "moe") if name in kernels} == {"rms_norm", "rope"}
    assert ("cross_entropy" in kernels) == (tool.name != "trl")  # TRL has a fused loss of its own.
    ours, plain = (tmp_path / name / "checkpoint-2" for name in ("ours", "plain"))
    close(losses(ours), losses(plain), atol=1e-4, rtol=1e-4)
    assert bool(list(ours.glob("global_step2/zero_pp_rank_1_*_model_states.pt"))) == (stage == 3)
    if tool.name == "swift":
        close(*(load_file(each / "adapter_model.safetensors") for each in (ours, plain)))
    else:
        for saved in (ours, ours.parent):
            close(reopen(saved).state_dict(), reopen(plain).state_dict())
    if tool.name == "llamafactory":  # Given an auto_map, it would save transformers' source files as remote code.
        assert not list(ours.glob("model*.py"))
        assert "auto_map" not in json.loads((ours / "config.json").read_text())


def test_a_model_that_cannot_be_sharded_stops_the_command_with_advice_that_its_user_can_follow(tmp_path):
    def error(tool, name, ep_size):
        config = json.loads((RECIPES / "cpu_ep2.json").read_text()) | {"moe_npu": {"ep_size": ep_size}}
        settings = {"ranks": 1, "config": _write(tmp_path / f"{name}.json", config), "options": tool.full}
        with pytest.raises(AssertionError) as failure:
            tool.train(tmp_path / name, tmp_path / f"{name}-out", **settings)
        assert not list(tmp_path.glob(f"{name}-out/checkpoint-*"))
        return re.search(r"ValueError: (.*)", str(failure.value))[1]

    write_model(tmp_path / "dense")
    build("qwen3", vocab_size=264, head_dim=8).save_pretrained(tmp_path / "dense")
    write_model(tmp_path / "with-adapter")
    adapter = {"peft_type": "LORA", "target_modules": ["q_proj"], "base_model_name_or_path": str(tmp_path / "dense")}
    _write(tmp_path / "with-adapter" / "adapter_config.json", adapter)
    (tmp_path / "with-adapter" / "adapter_model.safetensors").symlink_to("model.safetensors")
    with ThreadPoolExecutor() as pool:
        dense, adapter = pool.map(error, (LlamaFactory(), Trl()), ("dense", "with-adapter"), (2, 1))
    assert dense.startswith("moe_npu.ep_size is 2, but nothing was converted: Qwen3ForCausalLM")
    assert adapter.endswith("Load that model, then give this one to the tool's adapter option.")
