"""Token permute and unpermute, with the arguments and results of torch_npu's operators."""

import torch
from torch import Tensor

from ds_moe_npu.kernels import backend_for
from ds_moe_npu.kernels.autograd import Permute, Unpermute
from ds_moe_npu.kernels.indices import Permutation, count_ids
from ds_moe_npu.utils.validation import check_eager, check_indices, check_shape, compute_dtype

# Ascend's permute operator holds an index in an fp32.
_INDEX_LIMIT = 2**24 - 1
_MAX_BINS = 2**14


def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = 0, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    """Copy each token once per choice, and sort the copies stably by expert.

    Args:
        tokens: [T, H].
        indices: [T, K] or [T], int32 or int64 expert ids, none negative.
        num_out_tokens: how many sorted rows to keep. 0 or None keeps all, and -n drops the last n.
        padded_mode: must be false.

    Returns:
        The rows [N, H], and `sorted_indices` [T * K] int32: the row of choice k of token t is at `t * K + k`.
    """
    if padded_mode:
        raise ValueError("padded_mode=True is not supported: nothing is padded here. Pass the unpadded indices.")
    check_eager(tokens)
    check_shape("tokens", tokens, "T", "H")
    compute_dtype(tokens)
    check_shape("indices", indices, tokens.shape[0], *(["K"] if getattr(indices, "ndim", 2) > 1 else []))
    check_indices("indices", indices, tokens)
    ids = indices if indices.dim() == 2 else indices[:, None]
    slots, wanted = ids.numel(), num_out_tokens or 0
    if wanted < -slots:
        raise ValueError(f"num_out_tokens is {wanted}, but there are only {slots} rows to drop.")
    lowest, highest = torch.stack(ids.aminmax()).tolist() if slots else (0, 0)
    if lowest < 0 or highest >= _INDEX_LIMIT:
        raise ValueError(f"indices run from {lowest} to {highest}, but should be from 0 to {_INDEX_LIMIT - 1}.")
    if highest >= _MAX_BINS:
        distinct, ids = ids.unique(return_inverse=True)
        highest = distinct.shape[0] - 1

    max_rows = slots + wanted if wanted < 0 else wanted if 0 < wanted < slots else None
    permuted, permutation = Permute.apply(
        backend_for(tokens), tokens, ids, count_ids(ids, highest + 1).tolist(), max_rows
    )
    return permuted, permutation.row_of_slot.reshape(-1)


def npu_moe_token_unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None = None) -> Tensor:
    """Undo `npu_moe_token_permute`. A choice whose row was not kept counts as zero.

    Args:
        permuted_tokens: [N, H].
        sorted_indices: [T * K], as the permute returned it.
        probs: [T, K] in any float dtype.

    Returns:
        [T, H]: each token's rows, times `probs` and summed in fp32. Without `probs`, [T * K, H], not summed.
    """
    check_eager(permuted_tokens, probs)
    check_shape("permuted_tokens", permuted_tokens, "N", "H")
    compute_dtype(permuted_tokens)
    check_shape("sorted_indices", sorted_indices, "T * K")
    check_indices("sorted_indices", sorted_indices, permuted_tokens)
    rows, slots = permuted_tokens.shape[0], sorted_indices.shape[0]
    if rows > slots:
        raise ValueError(f"permuted_tokens has {rows} rows, but sorted_indices only {slots} entries.")
    if probs is not None:
        check_shape("probs", probs, "T", "K")
        if probs.numel() != slots or probs.device != permuted_tokens.device:
            raise ValueError(f"probs should have {slots} values, as sorted_indices has, on {permuted_tokens.device}.")
    row_of_slot = sorted_indices.long().clamp(-1, slots)
    if not (count_ids(row_of_slot, slots + 1)[:slots] == 1).all():
        raise ValueError(f"sorted_indices should hold each of 0 to {slots - 1} once, as the permute returns it.")

    permutation = Permutation(rows, row_of_slot.int().view((slots, 1) if probs is None else probs.shape))
    weights = None if probs is None else probs.float()
    return Unpermute.apply(backend_for(permuted_tokens), permutation, permuted_tokens, weights)
