"""Token permute, unpermute and their gradients."""

import torch

from tests.ascend.models.registry import FLOATS, model, require, unwritten

LIMIT = 16_777_215


def _check_matrix(tensor):
    require(tensor.dim() == 2 and tensor.dtype in FLOATS, "a matrix of fp32, bf16 or fp16 is needed")
    require(tensor.numel() > 0, "empty tensors are unsupported")


def _slot_rows(rows, sorted_indices, k):
    """[T, K, H] in fp32. A slot whose row is past the end reads as zeros."""
    _check_matrix(rows)
    require(sorted_indices.dim() == 1 and sorted_indices.dtype == torch.int32, "sorted_indices is flat and int32")
    slots = len(sorted_indices)
    require(k <= 512 and slots < LIMIT, "too many slots")
    kept = sorted_indices[(sorted_indices >= 0) & (sorted_indices < len(rows))].tolist()
    require(sorted_indices.min() >= 0 and len(set(kept)) == len(kept), "no row is negative, or belongs to two slots")
    require(len(rows) <= slots, "more rows than slots")
    padded = torch.cat([rows.float(), torch.zeros(1, rows.shape[1])])
    return padded[sorted_indices.long().clamp(max=len(rows))].view(slots // k, k, -1)


def _weights(probs, sorted_indices):
    if probs is None:
        return torch.ones(len(sorted_indices), 1, 1)
    _check_matrix(probs)
    require(probs.numel() == len(sorted_indices), "probs has one value per slot")
    return probs.float()[:, :, None]


@model("npu_moe_token_permute")
def permute(tokens, indices, num_out_tokens=None, padded_mode=False):
    _check_matrix(tokens)
    require(not padded_mode, "padded_mode is unsupported")
    require(indices.dtype in (torch.int32, torch.int64) and len(indices) == len(tokens), "one index row per token")
    keys, wanted = indices.flatten().tolist(), num_out_tokens or 0
    k = len(keys) // len(tokens)
    require(0 < k <= 512 and len(keys) < LIMIT, "too many slots")
    require(min(keys) >= 0 and max(keys) < LIMIT, "negative and huge indices sort wrongly")
    require(wanted > -len(keys), "no rows would be left")
    order = sorted(range(len(keys)), key=keys.__getitem__)
    sorted_indices = sorted(range(len(keys)), key=order.__getitem__)
    kept = order[: wanted or None]
    return tokens[[slot // k for slot in kept]].contiguous(), torch.tensor(sorted_indices, dtype=torch.int32)


@model("npu_moe_token_permute_grad")
def permute_grad(tokens, grad_permuted_tokens, indices, sorted_indices, padded_mode=False):
    require(not padded_mode and tokens.dtype == grad_permuted_tokens.dtype, "unpadded, and of one dtype")
    k = indices.shape[1] if indices.dim() == 2 else 1
    return _slot_rows(grad_permuted_tokens, sorted_indices, k).sum(dim=1).to(tokens.dtype)


@model("npu_moe_token_unpermute")
def unpermute(permuted_tokens, sorted_indices, probs=None, padded_mode=False, restore_shape=None):
    require(not padded_mode and restore_shape is None, "padded_mode is unsupported")
    weights = _weights(probs, sorted_indices)
    # The kernel skips a slot whose row is past the end, and never reads its weight.
    weights = weights.masked_fill(sorted_indices.view(weights.shape) >= len(permuted_tokens), 0)
    return (_slot_rows(permuted_tokens, sorted_indices, weights.shape[1]) * weights).sum(1).to(permuted_tokens.dtype)


@model("npu_moe_token_unpermute_grad")
def unpermute_grad(permuted_tokens, grad, sorted_indices, probs=None, padded_mode=False, restore_shape=None):
    require(not padded_mode and restore_shape is None, "padded_mode is unsupported")
    weights = _weights(probs, sorted_indices)
    rows = _slot_rows(permuted_tokens, sorted_indices, weights.shape[1])
    require(grad.dtype == permuted_tokens.dtype and grad.shape == rows[:, 0].shape, "the gradient is [T, H]")
    grad_slots = (grad.float()[:, None] * weights).flatten(0, 1)
    require(sorted(sorted_indices.tolist()) == list(range(len(sorted_indices))), "sorted_indices is a permutation")
    grad_rows = unwritten(*permuted_tokens.shape, dtype=grad.dtype)
    kept = sorted_indices < len(grad_rows)
    grad_rows[sorted_indices[kept].long()] = grad_slots[kept].to(grad.dtype)
    return grad_rows, None if probs is None else (rows * grad.float()[:, None]).sum(dim=2).to(probs.dtype)
