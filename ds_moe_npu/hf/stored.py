"""The tensors of a Hugging Face folder, each read when it is indexed.

A quantised folder is shown as the 16-bit folder that it stands for. A weight is dequantised as it is read, on the host,
so the device needs no FP8.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.modeling_utils import load_state_dict

_FORMATS = ("fp8", "mxfp8", "mxfp4", "float-quantized", "pack-quantized", "mxfp4-pack-quantized")
# What takes the place of "weight" in the name of an FP8 or FP4 matrix's scales.
_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
_ACTIVATION_SCALES = ("activation_scale", "input_scale", ".k_scale", ".v_scale")  # which serve only inference


@dataclass(frozen=True)
class InFile:
    file: str
    key: str
    shape: Sequence[int]
    dtype: str  # as safetensors names it

    def __getitem__(self, index: Any) -> Tensor:
        # Opened anew for each tensor: pages of a mapped file count as the process's memory until it is closed.
        with safe_open(self.file, "pt") as opened:
            return opened.get_slice(self.key)[index]


@dataclass(frozen=True)
class Dequantised:
    """One weight, computed from several tensors. An index may choose some experts of a stack."""

    compute: Callable[..., Tensor]
    parts: Sequence["Stored"]  # the codes first

    @property
    def shape(self) -> Sequence[int]:
        """The codes' shape. Only its first dimension is the weight's."""
        return self.parts[0].shape

    def __getitem__(self, index: Any) -> Tensor:
        return self.compute(*(part[index if part.shape[:1] == self.shape[:1] else ...] for part in self.parts))


Stored = InFile | Dequantised | Tensor


def open_files(files: Iterable[str], weights_only: bool) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for file in files:
        if not file.endswith(".safetensors"):
            tensors |= load_state_dict(file, weights_only=weights_only)  # mapped, and not yet read
            continue
        with safe_open(file, "pt") as opened:
            slices = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
            tensors |= {key: InFile(file, key, each.get_shape(), each.get_dtype()) for key, each in slices.items()}
    return tensors


class Quantisation:
    """A folder's `quantization_config`. The constructor refuses a format that we cannot read."""

    def __init__(self, settings: Mapping[str, Any], folder: str) -> None:
        self._folder, self._block = folder, settings.get("weight_block_size")
        method = settings.get("quant_method", "bitsandbytes" if "load_in_8bit" in settings else "an unnamed method")
        self._packed_groups: list[dict[str, Any]] = []
        if method != "compressed-tensors":
            self._require(method in _FORMATS, getattr(method, "value", method))
            return
        self._require(settings.get("config_groups"), f"{method} without config_groups")
        self._require(not settings.get("transform_config"), f"{method} with a transform_config")
        for group in settings["config_groups"].values():
            kind, weights = str(group.get("format") or settings.get("format")), group.get("weights") or {}
            self._require(kind in _FORMATS, f"{method}' {kind}")
            self._require(weights.get("actorder") not in ("group", "dynamic", True), f"{method}' actorder by group")
            self._block = weights.get("block_structure") or self._block
            if "pack" in kind:
                self._packed_groups.append(group | {"format": kind})
        is_uniform = all(group["weights"] == self._packed_groups[0]["weights"] for group in self._packed_groups)
        self._require(is_uniform, f"{method} in several packed schemes")

    def _require(self, condition: object, name: str) -> None:
        if not condition:
            raise ValueError(
                f"{self._folder} is quantised by {name}, which ds_moe_npu cannot read. It reads FP8, MXFP4 and "
                "compressed-tensors' int4. Load the model in one of those or in 16 bits; moe_npu.expert_bits then "
                "keeps the experts in 8 or 4 bits."
            )

    def dequantised(self, stored: Mapping[str, Stored]) -> dict[str, Stored]:
        """The tensors that the folder would have in 16 bits."""
        tensors = {key: tensor for key, tensor in stored.items() if not key.endswith(_ACTIVATION_SCALES)}
        for key in stored:
            if key.endswith("_blocks") and (name := key.removesuffix("_blocks")) + "_scales" in tensors:
                parts = [tensors.pop(key), tensors.pop(f"{name}_scales")]
                tensors[name] = Dequantised(convert_moe_packed_tensors, parts)
            elif key.endswith(".weight_packed") and self._packed_groups:
                stem = key.removesuffix("weight_packed")
                names = ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point")
                found = {name: tensors.pop(stem + name) for name in names if stem + name in tensors}
                decompress = functools.partial(self._decompress, [*found])
                tensors[stem + "weight"] = Dequantised(decompress, [*found.values()])
            elif _is_narrow(stored[key]) or f"{key}_scale_inv" in stored:
                siblings = (key.removesuffix("weight") + name for name in _SCALE_NAMES)
                if scales := next(filter(tensors.__contains__, (f"{key}_scale_inv", f"{key}_scale", *siblings)), None):
                    tensors[key] = Dequantised(self._scale, [tensors[key], tensors.pop(scales)])
        # transformers would cast such codes, and take them for the weights.
        matrices = (key for key, each in tensors.items() if len(each.shape) > 1 and not key.endswith("_zero_point"))
        if unscaled := [key for key in matrices if _is_narrow(tensors[key])]:
            raise ValueError(f"{unscaled[0]} in {self._folder} is quantised, but the files have no scales for it.")
        return tensors

    def _scale(self, codes: Tensor, scales: Tensor) -> Tensor:
        """Matrices in FP8, with a scale for each block, row or matrix; or in MXFP4, as DeepSeek-V4's experts are."""
        if not codes.is_floating_point():
            blocks, scales = codes.view(torch.uint8).unflatten(-1, (-1, 16)), scales.view(torch.uint8)
            return convert_moe_packed_tensors(blocks[None], scales[None])[0].mT
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
        if scales.dim() < codes.dim():
            scales = scales.view(1, 1) if scales.numel() == 1 else scales.view(*codes.shape[:-2], -1, 1)
        # transformers' own function cannot take a last block that is cut short, as one of DeepSeek-V3's matrices has.
        for dim, block in zip((-2, -1), self._block or (1, 1), strict=True):
            size, count = codes.shape[dim], scales.shape[dim]
            if math.ceil(size / block) != count:
                self._require(size % count == 0, f"{count} scales for {size} weights")
                block = size // count
            scales = scales if count == 1 else scales.repeat_interleave(block, dim).narrow(dim, 0, size)
        return codes.float().mul_(scales)

    def _decompress(self, names: Sequence[str], *parts: Tensor) -> Tensor:
        try:
            from compressed_tensors.compressors import BaseCompressor
            from compressed_tensors.quantization import QuantizationScheme
        except ImportError as error:
            raise ImportError(
                f"{self._folder} needs the package compressed-tensors, 0.15 or later. With a torch before 2.10, "
                "install compressed-tensors==0.15.0, since later releases would replace that torch."
            ) from error
        group = self._packed_groups[0]
        compressor, scheme = BaseCompressor.get_value_from_registry(group["format"]), QuantizationScheme(**group)
        return compressor.decompress(dict(zip(names, parts, strict=True)), scheme)["weight"]


def refuse_unnamed_fp8(tensors: Mapping[str, Stored], folder: str) -> None:
    """Raise if a folder without a `quantization_config` has codes and scales. transformers would ignore the scales."""
    for key, tensor in tensors.items():
        if _is_narrow(tensor) and (f"{key}_scale_inv" in tensors or f"{key}_scale" in tensors):
            raise ValueError(f"{key} in {folder} is quantised, but the config has no quantization_config. Restore it.")


def _is_narrow(tensor: Stored) -> bool:
    """Whether its elements are single bytes, and so codes."""
    if isinstance(tensor, InFile):
        return tensor.dtype.startswith(("F8", "I8", "U8"))
    return isinstance(tensor, Tensor) and tensor.element_size() == 1
