"""Writing a model's folder in the formats in which models are published."""

import json
import math

import torch
from safetensors.torch import load_file, save_file

BLOCK = 16
SIZES = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32}


def _is_linear(name):
    return name.endswith(("_proj.weight", "_mqa.weight", ".w1.weight", ".w2.weight", ".w3.weight"))


def _random_bytes(name, *shape, low=0, high=256):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(sum(name.encode()))).byte()


def fp8_blocks(name, weight):
    if not _is_linear(name):
        return {name: weight}
    scales = torch.empty([math.ceil(size / BLOCK) for size in weight.shape])
    codes = weight.float()
    for row, band in enumerate(codes.split(BLOCK)):
        for column, block in enumerate(band.split(BLOCK, 1)):
            scales[row, column] = block.abs().max() / 448
            block /= scales[row, column]
    return {name: codes.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}


def fp8_channels(name, weight):
    if not _is_linear(name):
        return {name: weight}
    scales = weight.abs().amax(1, keepdim=True) / 440
    return {name: (weight.float() / scales).to(torch.float8_e4m3fn), f"{name}_scale": scales}


def mxfp4_stacks(name, weight):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}
    shape = len(weight), weight.shape[2], weight.shape[1] // 32
    scales = _random_bytes(name, *shape, low=120, high=124)
    return {f"{name}_blocks": _random_bytes(name, *shape, 16), f"{name}_scales": scales}


def mxfp4_beside_fp8(name, weight):
    """As DeepSeek-V4 has it: the experts in MXFP4, under the method "fp8"."""
    if ".experts." not in name:
        return fp8_blocks(name, weight)
    outputs, inputs = weight.shape
    scales = _random_bytes(name, outputs, inputs // 32, low=120, high=124)
    return {name: _random_bytes(name, outputs, inputs // 2).view(torch.int8), name.replace("weight", "scale"): scales}


def mxfp4_linears(name, weight):
    if ".experts." not in name:
        return {name: weight}
    codes, scales = mxfp4_beside_fp8(name, weight).values()
    return {f"{name}_packed": codes.view(torch.uint8), f"{name}_scale": scales}


def mxfp8(name, weight):
    """A scale is a power of two, stored as its exponent plus 127."""
    if not _is_linear(name):
        return {name: weight}
    scales = _random_bytes(name, len(weight), weight.shape[1] // 32, low=120, high=124)
    return {name: (32 * weight).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}


def int4(name, weight):
    if ".experts." not in name and not name.endswith("o_proj.weight"):
        return {name: weight}
    runs = weight.float().unflatten(1, (-1, 32 if weight.shape[1] % 32 == 0 else weight.shape[1]))
    scales = (runs.abs().amax(2, keepdim=True) / 7.5).bfloat16()
    codes = (runs / scales).round().clamp(-8, 7).long().view(len(weight), -1, 8) + 8
    words = (codes << torch.arange(0, 32, 4)).sum(2).int()
    return {f"{name}_packed": words, f"{name}_scale": scales[:, :, 0], f"{name}_shape": torch.tensor(weight.shape)}


def _compressed(kind, **weights):
    group = {"targets": ["Linear"], "weights": {"symmetric": True, **weights}}
    return {
        **{"quant_method": "compressed-tensors", "format": kind, "quantization_status": "compressed"},
        **{"config_groups": {"group_0": group}, "ignore": ["lm_head"]},
    }


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
FORMATS = {
    "fp8 blocks": (fp8_blocks, _FP8),
    "fp8 channels": (fp8_channels, _compressed("float-quantized", num_bits=8, type="float", strategy="channel")),
    "mxfp4": (mxfp4_stacks, {"quant_method": "mxfp4"}),
    "mxfp4 beside fp8": (mxfp4_beside_fp8, _FP8),
    "mxfp4 linears": (
        mxfp4_linears,
        _compressed("mxfp4-pack-quantized", num_bits=4, type="float", strategy="group", group_size=32),
    ),
    "mxfp8": (mxfp8, _FP8 | {"weight_block_size": [1, 32], "scale_fmt": "ue8m0"}),
    "int4": (int4, _compressed("pack-quantized", num_bits=4, type="int", strategy="group", group_size=32)),
}


def quantise(folder, kind, **changes):
    """Rewrite a folder of one file. `changes` go into its `quantization_config`."""
    convert, settings = FORMATS[kind]
    file, config = folder / "model.safetensors", folder / "config.json"
    tensors = {key: value.clone() for item in load_file(file).items() for key, value in convert(*item).items()}
    save_file(tensors, file, {"format": "pt"})
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings | changes}))
    return folder
