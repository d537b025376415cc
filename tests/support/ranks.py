"""Real ranks that start once and serve many tests. A failure or a timeout ends them, so nothing can hang the suite."""

import collections
import datetime
import gc
import multiprocessing
import os
import pickle
import socket
import threading
import time
import traceback
from multiprocessing.connection import wait

import deepspeed
import psutil
import pytest
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import groups

from tests.support import accelerator, placement

# Ranks are forked from a server that has paid for the imports once. Each rank's first engine would spend seconds on
# these. None of them chooses a back end, and one that is not installed is passed over.
_PRELOADED = [
    __name__,
    "torch._dynamo",
    "deepspeed.runtime.quantization.config",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "ds_moe_npu.layer",
    "ds_moe_npu.decode",
]
CONTEXT = multiprocessing.get_context("forkserver" if accelerator.device().type == "cpu" else "spawn")
CONTEXT.set_forkserver_preload(_PRELOADED)
TIMEOUT_S = 240
MAX_THREADS = 70
MAX_IDLE_S = 20
_PORTS = iter(range(20000, 29000))
_claims = collections.deque(maxlen=64)  # The older ones have been bound by now, or are done with.


def preload(*modules):
    """Have the server import these too, before the others. It counts only until the first rank starts."""
    _PRELOADED[1:1] = modules
    CONTEXT.set_forkserver_preload(_PRELOADED)


def free_port():
    """A port that stays free until its ranks have started, whatever other tests run meanwhile.

    It is below those that the kernel hands out. A name in the abstract namespace keeps other test runs off it.
    """
    for port in _PORTS:
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0ds_moe_npu-tests-{port}")
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
        else:
            _claims.append(claim)
            return port
    raise RuntimeError("No port is free.")


def forget_groups():
    """DeepSpeed keeps its expert groups and the model-parallel unit in globals; give the next job fresh ones."""
    groups.mpu = None
    groups.expert_tensor_parallel_world_size = 1
    for name, value in vars(groups).items():
        if name.startswith("_EXPERT_") and isinstance(value, dict):
            value.clear()


def _serve(connection, rank, world_size, port, group_timeout_s):
    gc.freeze()  # or every collection would walk through all that is imported
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ.update(placement.variables(rank, world_size))
    torch.set_num_threads(1)
    if accelerator.device().type != "cpu":
        get_accelerator().set_device(accelerator.device().index)
    deepspeed.init_distributed(timeout=datetime.timedelta(seconds=group_timeout_s), verbose=False)
    while True:
        try:
            function, args, kwargs = pickle.loads(connection.recv_bytes())
        except EOFError:
            os._exit(0)
        forget_groups()
        try:
            reply = pickle.dumps((True, function(*args, **kwargs)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        connection.send_bytes(reply)


class Pool:
    def __init__(self, world_size, group_timeout_s=TIMEOUT_S):
        placement.require_ranks(world_size)
        port = free_port()
        self.connections, self.processes = [], []
        for rank in range(world_size):
            ours, theirs = CONTEXT.Pipe()
            process = CONTEXT.Process(target=_serve, args=(theirs, rank, world_size, port, group_timeout_s))
            process.start()
            theirs.close()
            self.connections.append(ours)
            self.processes.append(process)

    def run(self, function, *args, may_die=(), **kwargs):
        for connection in self.connections:
            connection.send_bytes(pickle.dumps((function, args, kwargs)))
        results, deadline = {}, time.monotonic() + TIMEOUT_S
        while waiting := [c for c in self.connections if c not in results]:
            ready = wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                pytest.fail(f"ranks {[self.connections.index(c) for c in waiting]} did not finish in {TIMEOUT_S} s")
            for connection in ready:
                try:
                    passed, results[connection] = pickle.loads(connection.recv_bytes())
                except (EOFError, ConnectionError):
                    passed, results[connection] = self.connections.index(connection) in may_die, "it died"
                if not passed:
                    pytest.fail(f"rank {self.connections.index(connection)}: {results[connection]}", pytrace=False)
        return [results[connection] for connection in self.connections]

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()


class Pools:
    def __init__(self):
        self.pools, self.timers = {}, {}

    def run(self, world_size, function, *args, **kwargs):
        if timer := self.timers.pop(world_size, None):
            timer.cancel()
        pool = self.pools.pop(world_size, None) or Pool(world_size)
        try:
            results = pool.run(function, *args, **kwargs)
        except BaseException:
            pool.close()
            raise
        # Every gloo group that a test leaves behind has a thread that polls, and hundreds take the whole machine.
        # The ranks are replaced because destroying a group can hang on torch 2.7.
        if psutil.Process(pool.processes[0].pid).num_threads() > MAX_THREADS:
            pool.close()
        else:
            self.pools[world_size] = pool
            # Those threads poll in an idle pool too.
            timer = self.timers[world_size] = threading.Timer(MAX_IDLE_S, self._close, [world_size])
            timer.daemon = True
            timer.start()
        return results

    def _close(self, world_size):
        if pool := self.pools.pop(world_size, None):
            pool.close()

    def close(self):
        for world_size in list(self.pools):
            self._close(world_size)
