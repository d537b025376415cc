"""What the cpu kernels keep between calls."""

from tests.product.commands import ROOT, python

CALLS = """
import psutil, torch
import tests.support.accelerator
from ds_moe_npu.kernels import choose
from ds_moe_npu.kernels.mlp import MLP, Activation, Chunk, Projection

torch.set_num_threads(2)
backend, tokens = choose("cpu", "cpu")[0], 2048
mlp = MLP((Projection(torch.ones(1, 16, 1024)),), Projection(torch.ones(1, 1024, 16)), Activation("relu"))
chunk = Chunk(torch.ones(tokens, 1024), torch.zeros(tokens, 1).int(), torch.ones(tokens, 1), [tokens])
for calls in (10, 100):
    for _ in range(calls):
        backend.mlp_down(*backend.mlp_up(chunk, mlp, keep=False), mlp)
    print(psutil.Process().memory_info().rss >> 20)
"""


def test_repeated_calls_do_not_grow_the_heap():
    """In a process of its own, since a heap that has grown already would hide it."""
    before, after = map(int, python("-c", CALLS, cwd=ROOT).stdout.split()[-2:])
    assert after - before < 40
