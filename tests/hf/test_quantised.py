"""Loading quantised folders, against plain transformers with `dequantize=True`."""

import contextlib
import functools
import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config
from transformers.integrations import HfDeepSpeedConfig

from ds_moe_npu import hf
from ds_moe_npu.cli.model_sizes import read_sizes
from ds_moe_npu.hf.load import load
from ds_moe_npu.utils.model_configs import forget_quantisation, read_config
from tests.hf.models import build, close, reopen, restoring_linear, section, train
from tests.hf.quantised import BLOCK, FORMATS, SIZES, quantise
from tests.hf.test_expert_bits import config_with, rounded
from tests.hf.test_files import _peak_rise
from tests.support.ranks import Pools
from tests.support.training import start

exactly = {"rtol": 0, "atol": 0}
CASES = [
    ("fp8 blocks", "qwen3_moe"),
    ("fp8 blocks", "mixtral"),
    ("fp8 channels", "qwen3_moe"),
    ("fp8 channels", "deepseek_v3"),
    ("mxfp4", "gpt_oss"),
    ("mxfp4 beside fp8", "qwen3_moe"),
    ("mxfp4 linears", "mixtral"),
    ("mxfp8", "qwen3_moe"),
    ("int4", "mixtral"),
    ("int4", "qwen3_moe"),
]


def write(folder, kind, family, **sizes):
    heads = {} if family == "deepseek_v3" else {"head_dim": 16}
    build(family, **SIZES | heads | sizes).bfloat16().save_pretrained(folder)
    return quantise(folder, kind)


def plainly(folder):
    method = json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]
    kind = {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}.get(method) or transformers.CompressedTensorsConfig
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=kind(dequantize=True))


def weights(model):
    return {name: weight.cpu() for name, weight in hf.named_weights(model)}


def _load_and_save(folder, saved):
    model = hf.from_pretrained(folder, section(2))
    hf.save_pretrained(model, saved)
    return weights(model)


@pytest.mark.parametrize(("kind", "family"), CASES)
def test_a_sharded_load_has_the_weights_of_plain_transformers_and_saves_an_ordinary_model(
    ranks, tmp_path, kind, family
):
    folder, saved = write(tmp_path / "quantised", kind, family), tmp_path / "saved"
    expected = dict(plainly(folder).named_parameters())
    for found in ranks(2, _load_and_save, folder, saved):
        close(found, expected, **exactly)
    assert "quantization_config" not in (saved / "config.json").read_text()
    close(dict(reopen(saved).cpu().named_parameters()), expected, **exactly)


@restoring_linear()
def _under_zero3(folder, ep_size):
    config = section(ep_size, 3, bf16={"enabled": True})
    _for_transformers = HfDeepSpeedConfig(config)
    engine = start(hf.from_pretrained(folder, config), config)
    loaded = weights(engine)
    assert math.isfinite(train(engine, 1)[0])
    return loaded


@pytest.mark.parametrize(("kind", "family", "ep_size"), [("fp8 blocks", "qwen3_moe", 1), ("mxfp4", "gpt_oss", 2)])
def test_under_zero3(ranks, tmp_path, kind, family, ep_size):
    expected = dict(plainly(write(tmp_path, kind, family)).named_parameters())
    close(ranks(2, _under_zero3, tmp_path, ep_size)[1], expected, **exactly)


def test_a_last_block_may_be_cut_short(tmp_path):
    """Real DeepSeek-V3 has such a matrix. Here 24 rows have two scales, which are not for 12 rows each."""
    key = "model.layers.0.self_attn.kv_a_proj_with_mqa.weight"
    stored = load_file(write(tmp_path, "fp8 blocks", "deepseek_v3", kv_lora_rank=20) / "model.safetensors")
    codes, scales = stored[key].float(), stored[f"{key}_scale_inv"]
    expected = [[codes[row, at] * scales[row // BLOCK, at // BLOCK] for at in range(64)] for row in range(24)]
    assert hf.from_pretrained(tmp_path, section(1)).get_parameter(key).equal(torch.tensor(expected).bfloat16())


def edit_config(folder, *dropped, **changes):
    stored = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: stored[key] for key in stored if key not in dropped}))


def test_kimi_k2_is_a_deepseek_v3(tmp_path):
    expected = dict(plainly(write(tmp_path, "fp8 channels", "deepseek_v3")).named_parameters())
    auto_map = {"AutoConfig": "absent.Config", "AutoModelForCausalLM": "absent.Model"}
    edit_config(tmp_path, model_type="kimi_k2", auto_map=auto_map)
    close(weights(hf.from_pretrained(tmp_path, section(1))), expected, **exactly)
    config = read_config(AutoConfig.from_pretrained.__func__, AutoConfig, tmp_path, trust_remote_code=True)
    model = load(functools.partial(AutoModelForCausalLM.from_pretrained, tmp_path, config=config), section(1))
    close(weights(model), expected, **exactly)
    assert read_sizes(tmp_path).name == "DeepseekV3ForCausalLM"


def test_the_text_model_may_have_the_quantization_config():
    config = AutoConfig.for_model("qwen3_vl_moe", text_config={"quantization_config": FORMATS["int4"][1]})
    forget_quantisation(config)
    assert "quantization_config" not in config.to_json_string()


def test_a_config_without_a_dtype_gives_bf16(tmp_path):
    file = write(tmp_path, "fp8 blocks", "qwen3_moe") / "model.safetensors"
    save_file({key: each.float() if each.itemsize > 1 else each.clone() for key, each in load_file(file).items()}, file)
    edit_config(tmp_path, "dtype")
    assert hf.from_pretrained(tmp_path, section(1)).dtype == torch.bfloat16


def test_codes_without_a_quantization_config_are_refused(tmp_path):
    edit_config(write(tmp_path, "fp8 blocks", "qwen3_moe"), "quantization_config")
    with pytest.raises(ValueError, match="the config has no quantization_config"):
        hf.from_pretrained(tmp_path, section(1))


def test_a_quantised_folder_gives_packed_experts(tmp_path):
    expected = rounded(plainly(write(tmp_path, "fp8 blocks", "qwen3_moe")), 4)
    close(weights(hf.from_pretrained(tmp_path, config_with(4))), dict(expected.named_parameters()), **exactly)


def test_a_request_to_dequantise_is_taken_and_one_to_quantise_names_expert_bits(tmp_path):
    expected = dict(plainly(write(tmp_path, "mxfp4", "gpt_oss")).named_parameters())
    loaded = hf.from_pretrained(tmp_path, section(1), quantization_config=Mxfp4Config(dequantize=True))
    close(weights(loaded), expected, **exactly)
    build().save_pretrained(tmp_path / "plain")
    with pytest.raises(ValueError, match=r"For QLoRA, set moe_npu\.expert_bits"):
        hf.from_pretrained(tmp_path / "plain", section(1), quantization_config={"load_in_4bit": True})


def test_a_dense_model_is_left_to_transformers(tmp_path):
    build("llama", quantization_config={"quant_method": "modelopt"}).save_pretrained(tmp_path)
    model = load(functools.partial(AutoModelForCausalLM.from_pretrained, tmp_path), section(1))
    assert model.config.quantization_config == {"quant_method": "modelopt"}


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "modelopt"}, "modelopt"),
        ({"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        ({"config_groups": {"a": {"weights": {"actorder": "group"}}}}, "actorder"),
        ({"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_another_format_is_refused_by_name(tmp_path, changes, name):
    build(quantization_config=FORMATS["int4"][1] | changes).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=rf"{tmp_path} is quantised by .*{name}"):
        hf.from_pretrained(tmp_path, section(1))


@pytest.mark.parametrize("key", ["self_attn.q_proj", "mlp.experts.3.up_proj"])
def test_codes_without_their_scales_are_refused(tmp_path, key):
    file = write(tmp_path, "fp8 blocks", "qwen3_moe") / "model.safetensors"
    save_file({name: each.clone() for name, each in load_file(file).items() if f"1.{key}.weight_s" not in name}, file)
    with pytest.raises(ValueError, match=rf"layers\.1\.{key}\.weight .* no scales"):
        hf.from_pretrained(tmp_path, section(1))


def _peak(folder, bits):
    hf.from_pretrained(folder / "small", config_with(bits, 4))
    return _peak_rise(lambda: hf.from_pretrained(folder / "large", config_with(bits, 4)))[1]


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's count of peak memory")
@pytest.mark.parametrize(("kind", "family"), [("fp8 channels", "mixtral"), ("mxfp4", "gpt_oss"), ("int4", "mixtral")])
def test_no_rank_needs_room_for_half_the_model_or_for_its_experts_in_16_bits(tmp_path, kind, family):
    write(tmp_path / "small", kind, family)
    write(tmp_path / "large", kind, family, hidden_size=256, intermediate_size=512, num_local_experts=128)
    size = 2 * 2 * 128 * 3 * 256 * 512

    def share(bits):
        with contextlib.closing(Pools()) as new_ranks:  # Used ones would fill memory that they had freed.
            return max(new_ranks.run(4, _peak, tmp_path, bits)) / size

    packed, plain = share(4), share(None)
    print(f"{kind}: {plain:.2f} of the 16-bit model, and {packed:.2f} at 4 bits")
    assert plain < 1 / 2
    assert packed < 1 / 4
