"""Where each choice of each token goes, worked out on the host. At these sizes numpy is faster than torch."""

import numpy as np
from torch import Tensor

from ds_moe_npu.decode.call import Call


def on_host(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy()


def targets_of(call: Call, rank: int, ids: Tensor, mask: Tensor | None) -> np.ndarray:
    """[B, K + shared] int32: each slot's number in `RankRoles.targets`, or -1 if it does not travel.

    Raises if an active id is out of range or repeated. An inactive one may be anything.
    """
    roles, numbers = call.roles, on_host(ids)
    active = None if mask is None else on_host(mask if mask.dim() == 2 else mask[:, None])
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

    # The capacity A counts on this.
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
    targets, width = on_host(assist.contiguous()), call.k + call.roles.shared
    limit = call.roles.targets.experts
    if targets.size != tokens * width or (targets.size and not -1 <= targets.min() <= targets.max() < limit):
        raise ValueError("assist_info_for_combine is not the expand_idx of a dispatch with these arguments.")
    return targets.reshape(tokens, width)


def read_runs(call: Call, rank: int, counts: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """From a dispatch's `ep_recv_counts`: the end [e * W] and the length [e, W] of each expert's run from each rank."""
    roles, ends = call.roles, on_host(counts.contiguous())
    if ends.size == roles.experts_on(rank) * roles.ranks:
        lengths = ends.copy()
        lengths[1:] -= ends[:-1]
        lengths = lengths.reshape(-1, roles.ranks)
        from_one_rank = call.most_tokens * min(roles.per_rank, call.k)
        if lengths.min() >= 0 and lengths.sum(axis=0).max() <= from_one_rank and 0 <= ends[-1] <= call.capacity(rank):
            return ends, lengths
    raise ValueError("ep_send_counts is not the ep_recv_counts of a dispatch with these arguments.")
