"""`moe_npu.expert_bits`: converted experts whose matrices are frozen and packed.

A packed matrix keeps its Parameter and its name, and holds the codes. The scales are a second Parameter. So ZeRO,
checkpoints and PEFT's `target_parameters` treat both as they treat any frozen stack.
"""

import math
from typing import Any

from torch import Tensor, nn

from ds_moe_npu.engine.shards import SCALES
from ds_moe_npu.kernels.indices import filled
from ds_moe_npu.kernels.packed import Packed


class FrozenParameter(nn.Parameter):
    def requires_grad_(self, requires_grad: bool = True) -> "FrozenParameter":
        if requires_grad:
            raise ValueError(
                "These experts are packed by moe_npu.expert_bits, so they cannot be unfrozen. Tune LoRA adapters on "
                "them, or load the model without that key."
            )
        return self

    requires_grad = property(lambda _: False, requires_grad_)  # type: ignore[arg-type]


def packed_matrix(module: nn.Module, name: str) -> Packed | None:
    scales = module._parameters.get(name + SCALES)
    return None if scales is None else Packed(module.get_parameter(name), scales)


def stack_of(module: Any, name: str) -> Tensor:
    """The stack with this name. A packed one has a placeholder of its shape and dtype: NaN, and without memory."""
    if (packed := packed_matrix(module, name)) is None:
        return getattr(module, name)
    return oriented(module, filled(math.nan, (1,), packed.scales.dtype, packed.scales.device).expand(packed.shape))


def oriented(module: Any, matrices: Tensor) -> Tensor:
    """From the layout of the module's stacks to [..., out, in], or back."""
    return matrices.mT if module.is_transposed else matrices


def install(module: nn.Module, name: str, packed: Packed) -> None:
    """Put the packed matrices in the place of the module's stack with this name."""
    codes = module.get_parameter(name).requires_grad_(False)
    codes.data, codes.grad, codes.__class__ = packed.codes, None, FrozenParameter
    module.register_parameter(name + SCALES, FrozenParameter(packed.scales, requires_grad=False))
    module.requires_grad_(False)  # the biases


def pack(module: nn.Module, name: str, bits: int) -> None:
    """Pack a stack that is in memory, and free it."""
    matrices = oriented(module, module.get_parameter(name).detach())
    packed = Packed.empty(matrices, bits, matrices.device)
    for expert, matrix in enumerate(matrices):
        packed.store(expert, matrix)
    install(module, name, packed)
