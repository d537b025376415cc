"""Every argument of the buffer, on both transports between CPU ranks."""

import time

import pytest
import torch
import torch.distributed as dist

from ds_moe_npu import MoeDistributeBuffer
from tests.decode.cases import (
    DISTRIBUTED,
    SHARED_MEMORY,
    Case,
    each_option,
    mixed,
    new_buffer,
    on_transport,
    round_trip,
    start,
)


def _on_both_routes(cases):
    buffers = [new_buffer(SHARED_MEMORY), new_buffer(DISTRIBUTED)]
    for case in cases:
        assert torch.equal(*(round_trip(buffer, case) for buffer in buffers)), case
    return [buffer.exchange.name for buffer in buffers]


@pytest.mark.parametrize("world", [2, 3, 4])
def test_each_option_matches_a_loop_and_the_transports_agree_exactly(ranks, world):
    assert ranks(world, _on_both_routes, each_option(world)) == [[SHARED_MEMORY, DISTRIBUTED]] * world


@pytest.mark.parametrize("world", [2, 3])
def test_random_mixes_match_a_loop_and_the_transports_agree_exactly(ranks, world):
    cases = [mixed(100 * world + seed, world) for seed in range(30)]
    assert ranks(world, _on_both_routes, cases) == [[SHARED_MEMORY, DISTRIBUTED]] * world


def _interleaved(transport):
    buffer = new_buffer(transport)
    pending = [start(buffer, Case(seed=seed, tokens=3**seed, int8=seed == 2)) for seed in range(4)]
    for index in (1, 3, 0, 2):
        pending[index]()


def test_dispatch_outputs_survive_later_calls_and_growing_windows(ranks, transport):
    ranks(3, _interleaved, transport)


def _strided(transport):
    buffer = new_buffer(transport)
    x = torch.randn(12, 5).t()[:, ::2]
    ids = torch.tensor([[0, 3, 1, 2, 0], [1, 0, 3, 1, 2]]).t()
    weights = torch.rand(2, 5, dtype=torch.float64).t()
    for quant_mode in (0, 2):
        rows, scales, assist, _, runs, _ = buffer.npu_moe_distribute_dispatch_v2(x, ids, 4, quant_mode=quant_mode)
        assert rows.shape == (5 * 2 * 2, 6)
        rows = (rows * scales[:, None]).t().contiguous().t()
        output = buffer.npu_moe_distribute_combine_v2(rows, ids, assist, runs, weights, 4, shared_expert_x=x)
        atol = quant_mode * float(x.abs().max()) / 254 + 1e-5
        torch.testing.assert_close(output, x * (1 + weights.sum(dim=1, keepdim=True)).float(), rtol=0, atol=atol)


def test_transposed_tensors_and_wider_dtypes_are_read_rightly(ranks, transport):
    ranks(2, _strided, transport)


def _nan_token(transport):
    buffer, x, ids = new_buffer(transport), torch.ones(3, 16), torch.tensor([[0, 1]] * 3)
    x[1, 0] = torch.nan
    rows, scales, assist, _, runs, _ = buffer.npu_moe_distribute_dispatch_v2(x, ids, 2, quant_mode=2)
    rows = rows * scales[:, None]
    return buffer.npu_moe_distribute_combine_v2(rows, ids, assist, runs, torch.ones(3, 2), 2, comm_quant_mode=2)


def test_int8_keeps_a_nan_in_its_own_token(ranks, transport):
    for output in ranks(2, _nan_token, transport):
        assert output[1].isnan().all()
        torch.testing.assert_close(output[::2], torch.full((2, 16), 2.0))


def _late_peer(transport):
    buffer, waits = new_buffer(transport), torch.zeros(3, dtype=torch.int64)
    x, ids = torch.ones(1, 1, dtype=torch.bfloat16), torch.zeros(1, 1, dtype=torch.int32)
    if dist.get_rank() == 1:
        dist.recv(torch.zeros(1), 0)
        time.sleep(0.5)
    elif dist.get_rank() == 0:
        dist.send(torch.zeros(1), 1)
    buffer.npu_moe_distribute_dispatch_v2(x, ids, 3, performance_info=waits if dist.get_rank() == 0 else None)
    return waits


def test_performance_info_points_at_the_late_rank(ranks, transport):
    assert ranks(3, _late_peer, transport)[0].argmax() == 1


def _moving(transport):
    groups = [dist.new_group(members) for members in ([1, 2, 3], [0, 3], [2])]
    buffer, seen = new_buffer(transport), []
    for group in (*groups, dist.group.WORLD):
        if dist.get_rank(group) >= 0:
            buffer.update_ctx(group)
            with on_transport(transport):
                round_trip(buffer, Case(uneven=True))
            assert (buffer.group, buffer.group_name) == (group, group.group_name)
            seen.append((buffer.rank_id, buffer.world_size))
    return seen


def test_update_ctx_moves_to_groups_of_other_sizes(ranks):
    expected = [[(0, 2), (0, 4)], [(0, 3), (1, 4)], [(1, 3), (0, 1), (2, 4)], [(2, 3), (1, 2), (3, 4)]]
    assert ranks(4, _moving, SHARED_MEMORY) == ranks(4, _moving, DISTRIBUTED) == expected


@pytest.mark.parametrize(
    ("arguments", "reference", "a3", "a2"),
    [
        ((2, 8, 1024, 8, 2), 1, 2, 5),
        ((8, 128, 4096, 64, 2), 71, 141, 36),
        ((16, 128, 7168, 256, 8, 0, 0, "fullmesh_v1"), 479, 957, 452),
        ((16, 128, 7168, 256, 8, 0, 0, "fullmesh_v2"), 495, 989, None),
        ((16, 32, 7168, 224, 8, 1, 2), 121, 241, None),
        ((8, 256, 2048, 128, 8, 0, 0, "fullmesh_v2"), 153, 305, None),
        ((64, 512, 8192, 1024, 16), 8577, 17153, None),
    ],
)
def test_buffer_sizes_are_the_vendors(arguments, reference, a3, a2):
    required = MoeDistributeBuffer.required_hccl_buffsize
    assert MoeDistributeBuffer.get_ccl_buffer_size(*arguments) == reference
    assert [required(*arguments, chip=chip) for chip in (None, "A3", "950")] == [a3] * 3
    assert a2 is None or required(*arguments, chip="A2") == a2


def test_a2_hierarchy_has_its_own_size():
    # (256 + 4) boxes of 128 * (14336 + 128) bytes are 459.06 MiB.
    assert MoeDistributeBuffer.required_hccl_buffsize(16, 128, 7168, 256, 8, comm_alg="hierarchy", chip="A2") == 468


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3, 8, 1024, 8, 2), "8 experts cannot be spread evenly over 3 ranks"),
        ((2, 0, 1024, 8, 2), "num_max_dispatch_tokens_per_rank is 0"),
        ((4, 8, 1024, 8, 2, 1, 4), "shared-expert ranks is 4"),
        ((8, 8, 1024, 10, 2, 2, 3), "2 shared experts cannot be spread over 3 ranks"),
        ((2, 8, 1024, 8, 2, 0, 0, "ring"), "comm_alg is 'ring'"),
    ],
)
def test_sizes_of_impossible_set_ups_are_refused(arguments, message):
    for function in (MoeDistributeBuffer.get_ccl_buffer_size, MoeDistributeBuffer.required_hccl_buffsize):
        with pytest.raises(ValueError, match=message):
            function(*arguments)
