"""Bad input on one rank, and ranks that disagree: an error on all of them, and a buffer that still works."""

import pytest
import torch
import torch.distributed as dist

from ds_moe_npu import MoeDistributeBuffer
from tests.decode.cases import Case, new_buffer, on_transport, round_trip

X, IDS, WEIGHTS = torch.ones(3, 8), torch.tensor([[0, 1], [2, 3], [3, 0]], dtype=torch.int32), torch.ones(3, 2)
FAILED = "rank 1 failed on its input"

BAD_DISPATCHES = [
    ({"global_bs": 4}, "There are 3 tokens, but global_bs=4 allows 2 on each rank. Pass at least 6"),
    ({"global_bs": 7}, "global_bs is 7, but it should be the largest batch times the 2 ranks"),
    ({"expert_ids": IDS + 1}, r"expert_ids\[1, 1\] is 4, which is out of range: ids run from 0 to 3"),
    ({"expert_ids": IDS - 1}, r"expert_ids\[0, 0\] is -1"),
    ({"expert_ids": IDS.long() + 2**32}, "is 4294967296, which is out of range"),
    ({"expert_ids": IDS // 2}, "Token 0 chooses expert 0 twice"),
    ({"expert_ids": IDS.float()}, "expert_ids is torch.float32"),
    ({"expert_ids": IDS[:2]}, r"expert_ids has shape \[2, 2\]"),
    ({"x": X.clone().requires_grad_()}, "x requires a gradient"),
    ({"x": X.double()}, "x is torch.float64"),
    ({"x": None}, "x should be a tensor"),
    ({"x": X.to("meta")}, "x is on meta"),
    ({"moe_expert_num": 5}, "5 experts cannot be spread evenly over 2 ranks"),
    ({"moe_expert_num": 10**9}, "should be from 1 to 1048576"),
    ({"moe_expert_num": 4.0}, "should be an integer, not 4.0"),
    ({"quant_mode": 1}, "quant_mode is 1, but it should be 0 or 2"),
    ({"scales": torch.ones(4, 8)}, "need quant_mode=2"),
    ({"scales": torch.ones(3, 8), "quant_mode": 2}, r"scales has shape \[3, 8\], but it should be \[4, 8\]"),
    ({"x_active_mask": torch.ones(3)}, "should be torch.bool"),
    ({"x_active_mask": torch.ones(3, 1, dtype=torch.bool)}, r"should be \[3, 2\]"),
    ({"performance_info": torch.zeros(2)}, "should be torch.int64"),
    ({"expert_token_nums_type": 2}, "expert_token_nums_type is 2"),
    ({"expert_shard_type": 1}, "expert_shard_type is 1"),
    ({"shared_expert_num": 2}, "2 shared experts cannot be spread over 0 ranks"),
    ({"comm_alg": "ring"}, "comm_alg is 'ring'"),
]
BAD_COMBINES = [
    ({"expand_x": torch.ones(11, 8)}, r"expand_x has shape \[11, 8\], but it should be \[12, H\]"),
    ({"expand_x": torch.ones(12, 8, dtype=torch.int8)}, "expand_x is torch.int8"),
    ({"expert_scales": WEIGHTS.clone().requires_grad_()}, "expert_scales requires a gradient"),
    ({"assist_info_for_combine": torch.full((6,), 4, dtype=torch.int32)}, "is not the expand_idx"),
    ({"assist_info_for_combine": torch.zeros(5, dtype=torch.int32)}, "is not the expand_idx"),
    ({"ep_send_counts": torch.tensor([9, 9, 9, 9], dtype=torch.int32)}, "is not the ep_recv_counts"),
    ({"ep_send_counts": torch.tensor([2, 1, 3, 4], dtype=torch.int32)}, "is not the ep_recv_counts"),
    ({"copy_expert_num": 1}, "ori_x is missing"),
    ({"const_expert_num": 1, "ori_x": X}, "const_expert_v is missing"),
    ({"comm_quant_mode": 3}, "comm_quant_mode is 3"),
]
DISAGREEMENTS = [
    ({"x": X[:2], "expert_ids": IDS[:2]}, "largest batch .*global_bs.*: 3 on rank 0, 2 on rank 1"),
    ({"x": torch.ones(3, 4096)}, "the hidden size: 8 on rank 0, 4096 on rank 1"),
    ({"x": X.half()}, "the dtype: torch.float32 on rank 0, torch.float16 on rank 1"),
    ({"moe_expert_num": 8}, "moe_expert_num: 4 on rank 0, 8 on rank 1"),
    ({"quant_mode": 2}, "the use of int8"),
]


def dispatch(buffer, **changes):
    return buffer.npu_moe_distribute_dispatch_v2(**{"x": X, "expert_ids": IDS, "moe_expert_num": 4, **changes})


def combine(buffer, dispatched, **changes):
    rows, _, assist, _, runs, _ = dispatched
    tensors = {"expand_x": rows, "assist_info_for_combine": assist, "ep_send_counts": runs, "expert_scales": WEIGHTS}
    return buffer.npu_moe_distribute_combine_v2(**{**tensors, "expert_ids": IDS, "moe_expert_num": 4, **changes})


def _bad_on_rank_1(transport):
    culprit = dist.get_rank() == 1
    with on_transport(transport):
        buffer = MoeDistributeBuffer(dist.group.WORLD)  # its very first call fails
        for changes, message in BAD_DISPATCHES:
            with pytest.raises(
                (ValueError, TypeError) if culprit else RuntimeError, match=message if culprit else FAILED
            ):
                dispatch(buffer, **(changes if culprit else {}))
        dispatched = dispatch(buffer)
        for changes, message in BAD_COMBINES:
            with pytest.raises(
                (ValueError, TypeError) if culprit else RuntimeError, match=message if culprit else FAILED
            ):
                combine(buffer, dispatched, **(changes if culprit else {}))
    assert torch.equal(combine(buffer, dispatched), 2 * X)
    return buffer.exchange.name


def test_bad_input_on_one_rank_raises_on_all_and_does_no_harm(ranks, transport):
    assert ranks(2, _bad_on_rank_1, transport) == [transport] * 2


def _disagreeing(transport):
    buffer, odd = new_buffer(transport), dist.get_rank() == 1
    dispatched = dispatch(buffer)
    for changes, message in DISAGREEMENTS:
        with pytest.raises(ValueError, match=message):
            dispatch(buffer, **(changes if odd else {}))
    with pytest.raises(RuntimeError, match="must make the same calls in the same order"):
        combine(buffer, dispatched) if odd else dispatch(buffer)
    other = dispatch(buffer, expert_ids=torch.tensor([[0, 1]] * 3))
    with pytest.raises(ValueError, match="must come from the same dispatch"):
        combine(buffer, other if odd else dispatched)
    round_trip(buffer, Case())


def test_ranks_that_disagree_are_told_on_what(ranks, transport):
    ranks(2, _disagreeing, transport)


def _parameters_without_grad(transport):
    buffer, x = new_buffer(transport), torch.nn.Parameter(X.clone())
    with torch.no_grad():
        return combine(buffer, dispatch(buffer, x=x), shared_expert_x=x)


def test_parameters_are_accepted_with_gradients_off(ranks, transport):
    assert all(torch.equal(output, 3 * X) for output in ranks(2, _parameters_without_grad, transport))


def test_buffer_needs_a_group():
    with pytest.raises(TypeError, match="should be a process group"):
        MoeDistributeBuffer(None)
