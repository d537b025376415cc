"""The arithmetic around a decode exchange: where each slot goes, int8 rows, and the terms of the combine."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ds_moe_npu.decode.call import Call, Results, Tokens

BLOCK = 8  # values that share a scale in an int8 combine


def quantize(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each row of fp32 `values` [..., n] as int8 steps, and the size of a step [...]. A row of zeros stays zero."""
    scales = values.abs().amax(dim=-1, keepdim=True) / 127
    steps = (values / scales).nan_to_num_(0).round_().clamp_(-127, 127)
    return steps.to(torch.int8), scales.squeeze(-1)


def outgoing_rows(call: Call, tokens: Tokens) -> tuple[Tensor, Tensor | None]:
    """What a dispatch sends, and the scales if that is int8. With smoothing there is a row per slot, else per token."""
    x = tokens.x.contiguous()
    if not call.int8:
        return x, None
    if tokens.smoothing is None:
        return quantize(x.float())
    shared = call.roles.shared
    routed = tokens.ids.long().clamp(0, call.roles.experts - 1) + shared
    experts = torch.cat([routed, torch.arange(shared, device=x.device).expand(x.shape[0], shared)], dim=1)
    return quantize((x.float()[:, None] * tokens.smoothing[experts]).flatten(0, 1).contiguous())


def pack_blocks(rows: Tensor) -> Tensor:
    """[N, H] as bytes: each row's int8 steps, padded to whole blocks, then each block's fp32 scale."""
    padded = functional.pad(rows.float(), (0, -rows.shape[1] % BLOCK))
    steps, scales = quantize(padded.unflatten(1, (-1, BLOCK)))
    return torch.cat([as_bytes(steps.flatten(1)), as_bytes(scales)], dim=1)


def unpack_blocks(packed: Tensor, hidden: int) -> Tensor:
    """The inverse of `pack_blocks`, in fp32."""
    padded = hidden + -hidden % BLOCK
    steps, scales = from_bytes(packed[:, :padded], torch.int8), from_bytes(packed[:, padded:], torch.float32)
    return (steps.unflatten(1, (-1, BLOCK)) * scales[..., None]).flatten(1)[:, :hidden]


def as_bytes(rows: Tensor) -> Tensor:
    return _reinterpret(rows, torch.uint8)


def from_bytes(rows: Tensor, dtype: torch.dtype) -> Tensor:
    # A slice of one row counts as contiguous, wherever it starts.
    return _reinterpret(rows.clone(memory_format=torch.contiguous_format), dtype)


def _reinterpret(rows: Tensor, dtype: torch.dtype) -> Tensor:
    count, width = rows.shape[0], rows.shape[1] * rows.element_size() // dtype.itemsize
    return rows.reshape(-1).view(dtype).view(count, width) if count else rows.new_empty(0, width, dtype=dtype)


def active_tokens(mask: Tensor) -> Tensor:
    """[B, 1]: the tokens that have an active choice."""
    return mask[:, None] if mask.dim() == 1 else mask.any(dim=1, keepdim=True)


def local_sum(call: Call, results: Results) -> Tensor | None:
    """[B, H] fp32: the copy and constant experts' share of the output, and `shared_expert_x`. None without them."""
    local, mask, terms = results.local, results.mask, []

    def chosen(first: int, count: int) -> tuple[Tensor, Tensor]:
        """Each slot's number among these experts, and its weight [B, K, 1], which is 0 if it is none of them."""
        numbers = results.ids.long() - first
        among = (numbers >= 0) & (numbers < count)
        if mask is not None and mask.dim() == 2:
            among &= mask
        return numbers.clamp(0, count - 1), results.weights.masked_fill(~among, 0)[..., None]

    first_copy = call.roles.experts + call.zero
    if call.copy:
        assert local.x is not None
        terms.append(chosen(first_copy, call.copy)[1].sum(dim=1) * local.x.float())
    if call.const:
        assert local.x is not None
        assert local.v is not None
        assert local.alpha_1 is not None
        assert local.alpha_2 is not None
        numbers, weights = chosen(first_copy + call.copy, call.const)
        alpha_1, alpha_2 = (alpha.float().reshape(call.const, -1) for alpha in (local.alpha_1, local.alpha_2))
        terms.append((weights * alpha_1[numbers]).sum(dim=1) * local.x.float())
        terms.append((weights * (alpha_2 * local.v.float())[numbers]).sum(dim=1))
    if local.shared_x is not None:
        terms.append(local.shared_x.float())
    if not terms:
        return None
    total = sum(terms[1:], terms[0])
    return (total if mask is None else total.masked_fill(~active_tokens(mask), 0)).contiguous()


def _on_host(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy()


def targets_of(call: Call, rank: int, ids: Tensor, mask: Tensor | None) -> np.ndarray:
    """[B, K + shared] int32: each slot's number in `RankRoles.targets`, or -1 if it does not travel.

    Raises if an active id is out of range or repeated. An inactive one may be anything.
    """
    roles, numbers = call.roles, _on_host(ids)
    active = None if mask is None else _on_host(mask if mask.dim() == 2 else mask[:, None])
    if active is not None:
        numbers = np.where(active, numbers, 0)
    if numbers.size and not 0 <= numbers.min() <= numbers.max() < call.id_limit:
        token, choice = np.argwhere((numbers < 0) | (numbers >= call.id_limit))[0]
        raise ValueError(
            f"expert_ids[{token}, {choice}] is {numbers[token, choice]}, which is out of range: ids run from 0 to "
            f"{call.id_limit - 1}. To leave a choice out, use x_active_mask."
        )
    travels = numbers < roles.experts if active is None else (numbers < roles.experts) & active
    first = roles.targets.held_by(roles.shared_ranks).start
    targets = np.where(travels, numbers + first, -1).astype(np.int32, order="C")

    # `Call.capacity` assumes that no token chooses an expert twice.
    ordered = np.sort(targets, axis=1)
    repeats = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
    if repeats.any():
        token, choice = np.argwhere(repeats)[0]
        raise ValueError(f"Token {token} chooses expert {ordered[token, choice] - first} twice in expert_ids.")

    if roles.shared:
        replicas = roles.shared_ranks // roles.shared
        homes = (np.arange(roles.shared) * replicas + rank % replicas) * roles.per_rank
        live = np.ones((len(targets), 1), bool) if active is None else active.any(axis=1, keepdims=True)
        targets = np.hstack([targets, np.where(live, homes, -1).astype(np.int32)])
    return targets


def read_targets(call: Call, tokens: int, assist: Tensor) -> np.ndarray:
    """The targets again, from a dispatch's `expand_idx`."""
    targets, width = _on_host(assist.contiguous()), call.k + call.roles.shared
    limit = call.roles.targets.experts
    if targets.size != tokens * width or (targets.size and not -1 <= targets.min() <= targets.max() < limit):
        raise ValueError("assist_info_for_combine is not the expand_idx of a dispatch with these arguments.")
    return targets.reshape(tokens, width)


def read_runs(call: Call, rank: int, counts: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """From a dispatch's `ep_recv_counts`: the end [e * W] and the length [e, W] of each expert's run from each rank."""
    roles, ends = call.roles, _on_host(counts.contiguous())
    if ends.size == roles.experts_on(rank) * roles.ranks:
        lengths = ends.copy()
        lengths[1:] -= ends[:-1]
        lengths = lengths.reshape(-1, roles.ranks)
        from_one_rank = call.max_tokens * min(roles.per_rank, call.k)
        if lengths.min() >= 0 and lengths.sum(axis=0).max() <= from_one_rank and 0 <= ends[-1] <= call.capacity(rank):
            return ends, lengths
    raise ValueError("ep_send_counts is not the ep_recv_counts of a dispatch with these arguments.")
