"""The shared-memory transport under strain: long runs, uneven pace, dead peers, and too little memory."""

import datetime
import errno
import gc
import os
import random
import signal
import stat
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from ds_moe_npu import MoeDistributeBuffer
from ds_moe_npu.decode import shared_memory
from ds_moe_npu.op_builder.jit import BuildError
from ds_moe_npu.utils import log
from tests.decode.cases import DISTRIBUTED, SHARED_MEMORY, Case, new_buffer, round_trip
from tests.support.ranks import Pool

MOST, HIDDEN, PER_RANK, K = 32, 256, 4, 3


def numbered_trips(buffer, numbers, between=lambda: None):
    """Round trips of changing size. Each row says which trip, rank and token it belongs to, so a stale one shows."""
    world, rank = buffer.world_size, buffer.rank_id
    experts = PER_RANK * world
    choices = torch.rand(MOST + 64, experts).topk(K).indices.int()
    rows = (rank * MOST + torch.arange(MOST))[:, None] + torch.arange(HIDDEN).float() % 7
    local_gains = 1.0 + rank * PER_RANK + torch.arange(PER_RANK)
    for number in numbers:
        most = 1 + number * 13 % MOST
        count, first = (number * (rank + 3)) % (most + 1), number % 64
        x, ids = rows[:count] + number, choices[first : first + count]
        got, _, assist, counts, runs, _ = buffer.npu_moe_distribute_dispatch_v2(x, ids, experts, global_bs=most * world)
        between()
        gains = local_gains.repeat_interleave(counts)
        got[: len(gains)] *= gains[:, None]
        weights = torch.ones(count, K)
        output = buffer.npu_moe_distribute_combine_v2(got, ids, assist, runs, weights, experts, global_bs=most * world)
        assert torch.equal(output, x * (ids + 1).sum(dim=1, keepdim=True)), f"trip {number}"
        between()


def window_files():
    """The windows that this process has open."""
    gc.collect()
    links = [path for path in Path("/proc/self/fd").iterdir() if path.is_symlink()]
    return [path for path in links if os.readlink(path).startswith(f"{shared_memory.FOLDER}/#")]


def private_bytes():
    """Without the windows, whose size is fixed but whose pages count only once they are touched."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def _long_run():
    buffer = new_buffer(SHARED_MEMORY)
    numbered_trips(buffer, range(500))
    before = private_bytes(), len(window_files()), buffer.ccl_buffer_size
    numbered_trips(buffer, range(500, 2_500))
    assert (len(window_files()), buffer.ccl_buffer_size) == before[1:]
    return private_bytes() - before[0]


def test_thousands_of_round_trips_keep_every_row_and_do_not_grow(ranks):
    assert max(ranks(2, _long_run)) < 2**19


def _crowded():
    cores, pace = os.sched_getaffinity(0), random.Random(dist.get_rank())
    os.sched_setaffinity(0, {min(cores)})
    try:
        # Rank 0 never pauses, so it is always as far ahead as the protocol lets it be.
        pause = lambda: dist.get_rank() and pace.random() < 0.1 and time.sleep(0.002)  # noqa: E731
        numbered_trips(new_buffer(SHARED_MEMORY), range(300), pause)
    finally:
        os.sched_setaffinity(0, cores)


def test_four_ranks_on_one_core_with_one_running_ahead(ranks):
    ranks(4, _crowded)


def _lifetime():
    before = len(window_files())
    buffer = MoeDistributeBuffer(dist.group.WORLD)
    assert buffer.ccl_buffer_size == 0
    sizes = []
    for tokens in (2, 40, 2):
        round_trip(buffer, Case(tokens=tokens))
        sizes.append(buffer.ccl_buffer_size)
    assert 0 < sizes[0] < sizes[1] == sizes[2]
    assert len(window_files()) == before + 2
    for status in map(os.stat, window_files()):
        assert (stat.S_IMODE(status.st_mode), status.st_uid, status.st_nlink) == (0o600, os.getuid(), 0)
    del buffer
    assert len(window_files()) == before


def test_windows_grow_are_private_have_no_name_and_go_with_the_buffer(ranks):
    ranks(2, _lifetime)


def _falling_back(fault, message):
    log.warn_once.cache_clear()
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    patch = {
        "full": mock.patch.object(os, "posix_fallocate", side_effect=full),
        "small": mock.patch.object(os, "fstatvfs", return_value=mock.Mock(f_blocks=1, f_frsize=4096)),
        "missing": mock.patch.object(shared_memory, "FOLDER", "/dev/null/shm"),
        "build": mock.patch.object(shared_memory.WindowBuilder, "load", side_effect=BuildError("no compiler\nmore")),
    }[fault]
    before, buffer = len(window_files()), new_buffer(SHARED_MEMORY)
    if dist.get_rank() == 1:
        patch.start()
    try:
        with pytest.warns(RuntimeWarning, match=f"on rank 1, .*{message}.* It runs over torch.distributed"):
            round_trip(buffer, Case(tokens=40))
    finally:
        mock.patch.stopall()
    round_trip(buffer, Case())
    return buffer.exchange.name, buffer.ccl_buffer_size, len(window_files()) - before


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("full", "/dev/shm is too small for 2 windows"),
        ("small", "/dev/shm is too small for 2 windows"),
        ("missing", "Not a directory"),
        ("build", "the window extension cannot be built: no compiler"),
    ],
)
def test_trouble_on_one_rank_sends_all_to_the_next_transport_with_a_warning(ranks, fault, message):
    assert ranks(2, _falling_back, fault, message) == [(DISTRIBUTED, 0, 0)] * 2


def _silent_peer():
    group = dist.new_group(timeout=datetime.timedelta(seconds=120))
    with mock.patch.object(shared_memory, "timeout_s", return_value=0.2):
        buffer = MoeDistributeBuffer(group)
        if dist.get_rank() == 1:
            buffer.exchange._open(0)
        else:
            with pytest.raises(RuntimeError, match="rank 1 did not answer within the group's timeout"):
                round_trip(buffer, Case())
            with pytest.raises(RuntimeError, match="cannot be used any more"):
                round_trip(buffer, Case())
    assert shared_memory.timeout_s(buffer.exchange.ep_group) == 120
    dist.barrier()
    buffer.update_ctx(group)
    round_trip(buffer, Case())


def test_silent_peer_is_a_timeout_after_which_update_ctx_recovers(ranks):
    ranks(2, _silent_peer)


def _interrupted():
    buffer = new_buffer(SHARED_MEMORY)
    if dist.get_rank() == 0:
        previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            round_trip(buffer, Case())
        signal.signal(signal.SIGALRM, previous)
    dist.barrier()


def test_waiting_rank_can_be_interrupted(ranks):
    ranks(2, _interrupted)


def _killed():
    buffers = new_buffer(SHARED_MEMORY), new_buffer(DISTRIBUTED)
    assert all(os.stat(path).st_nlink == 0 for path in window_files())
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    for buffer, message in zip(buffers, ("rank 1 has died", "One of them has died"), strict=True):
        with pytest.raises(RuntimeError, match=message):
            round_trip(buffer, Case())
    return "told"


def test_killed_peer_is_an_error_on_both_transports_and_leaves_no_file():
    pool = Pool(2)
    try:
        assert pool.run(_killed, may_die=(1,)) == ["told", "it died"]
    finally:
        pool.close()
