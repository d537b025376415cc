"""Importing this makes the Ascend back end the default for CPU tensors, with the models behind its operators."""

import collections

import torch

from ds_moe_npu import kernels
from ds_moe_npu.op_builder.ascend import AscendBuilder
from tests.ascend import models  # noqa: F401

EXTENSION_CALLS = collections.Counter()
npu = torch.ops.npu


class Extension:
    """In place of the C++ extension, which takes NPU tensors only. Level 2 runs the real one."""

    def permute(self, tokens, keys, rows):
        EXTENSION_CALLS["permute"] += 1
        assert 0 < rows <= keys.numel()
        assert keys.dim() == 2
        permuted, indices = npu.npu_moe_token_permute(tokens, keys, rows)
        return permuted, indices.view(keys.shape)

    def permute_grad(self, grad, row_of_slot):
        EXTENSION_CALLS["permute_grad"] += 1
        tokens = grad.new_empty(len(row_of_slot), grad.shape[1])
        return npu.npu_moe_token_permute_grad(tokens, grad, row_of_slot, row_of_slot.flatten())

    def unpermute(self, rows, row_of_slot, weights):
        EXTENSION_CALLS["unpermute"] += 1
        assert weights.shape == row_of_slot.shape
        return npu.npu_moe_token_unpermute(rows, row_of_slot.flatten(), weights)

    def unpermute_grad(self, rows, grad, row_of_slot, weights):
        EXTENSION_CALLS["unpermute_grad"] += 1
        assert weights.shape == row_of_slot.shape
        return npu.npu_moe_token_unpermute_grad(rows, grad, row_of_slot.flatten(), weights)


AscendBuilder.load = lambda self, verbose=False: Extension()
kernels._BACKENDS["ascend"] = ("cpu", *kernels._BACKENDS["ascend"][1:])
kernels._BACKENDS["cpu"] = ("none", *kernels._BACKENDS["cpu"][1:])
