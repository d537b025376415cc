"""Frozen weights in 8 or 4 bits. A weight is a signed integer, its *code*, times a scale.

The layout is the one that the weight-only mode of Ascend's grouped matmul reads. At 8 bits each output has one scale.
At 4 bits it has one for each block of 32 inputs, and two neighbouring outputs share a byte, the first in its low half.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ds_moe_npu.kernels.indices import shape_of

BLOCK = 32  # or the largest divisor of it that divides the number of inputs


class Packed(NamedTuple):
    """One matrix [out, in] of each of G experts.

    These may be ZeRO-3's Parameters, which have values only while their layer runs. So keep no view of them.
    """

    codes: Tensor  # [G, in, out * bits / 8] uint8, since DeepSpeed takes an int8 Parameter for one of its own
    scales: Tensor  # [G, blocks, out], in the model's dtype

    @property
    def bits(self) -> int:
        return 8 if shape_of(self.codes)[2] == shape_of(self.scales)[2] else 4

    @property
    def signed(self) -> Tensor:
        return self.codes.view(torch.int8)

    @property
    def shape(self) -> tuple[int, int, int]:
        """[G, out, in]."""
        count, inputs, _ = shape_of(self.codes)
        return count, shape_of(self.scales)[2], inputs

    @classmethod
    def empty(cls, like: Tensor, bits: int, device: torch.device) -> "Packed":
        """Room for matrices of the shape [G, out, in] and the dtype of `like`."""
        count, outputs, inputs = like.shape
        blocks = 1 if bits == 8 else inputs // math.gcd(inputs, BLOCK)
        codes = torch.empty(count, inputs, math.ceil(outputs * bits / 8), dtype=torch.uint8, device=device)
        return cls(codes, torch.empty(count, blocks, outputs, dtype=like.dtype, device=device))

    @torch.no_grad()
    def store(self, expert: int, matrix: Tensor) -> None:
        """Quantise one expert's matrix [out, in]."""
        matrix = matrix.to(self.scales.device, self.scales.dtype)
        blocks = matrix.float().unflatten(1, (self.scales.shape[1], -1))
        least, most = blocks.amin(2, keepdim=True), blocks.amax(2, keepdim=True)
        extreme = torch.where(-least > most, least, most)
        if self.bits == 8:
            codes, scales = _rounded(blocks, extreme / 127, 127)
        else:
            # A block's extreme weight goes to whichever end of the codes fits the block better. So the weights of a
            # checkpoint that had such codes get them back.
            low, high = _rounded(blocks, extreme / -8, 7), _rounded(blocks, extreme / 7, 7)
            errors = [torch.addcmul(blocks, *each, value=-1).square_().sum(2, keepdim=True) for each in (low, high)]
            codes, scales = (torch.where(errors[0] <= errors[1], *pair) for pair in zip(low, high, strict=True))
            codes = functional.pad(codes, (0, 0, 0, 0, 0, len(codes) % 2))
            codes = codes[::2].remainder(16).add_(codes[1::2], alpha=16)
        self.signed[expert], self.scales[expert] = codes.flatten(1).to(torch.int8).T, scales.squeeze(2).T

    def unpack(self, dtype: torch.dtype) -> Tensor:
        """The matrices [G, out, in], in plain PyTorch."""
        codes = self.signed
        if self.bits == 4:
            codes = torch.stack([codes << 4 >> 4, codes >> 4], 3).flatten(2)[:, :, : self.shape[1]]
        return self.scaled(codes.to(dtype))

    def scaled(self, codes: Tensor) -> Tensor:
        """Turn the codes, given as floats [G, in, out], into the matrices [G, out, in]. This overwrites them."""
        codes.unflatten(1, (self.scales.shape[1], -1)).mul_(self.scales.to(codes.dtype)[:, :, None])
        return codes.mT


def _rounded(blocks: Tensor, scales: Tensor, highest: int) -> tuple[Tensor, Tensor]:
    """The nearest codes, and the scales as bf16 holds them, so that a later cast of the model keeps them."""
    scales = scales.bfloat16().float()
    return (blocks / scales).nan_to_num_(0).round_().clamp_(-highest - 1, highest), scales
