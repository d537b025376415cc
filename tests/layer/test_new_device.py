"""The architecture page's recipe for a device, followed: six kernels and one line are enough for a whole layer."""

import sys

import pytest
import torch

from ds_moe_npu import kernels
from ds_moe_npu.kernels.indices import Permutation
from ds_moe_npu.kernels.interface import Backend
from tests.support.layers import PLAIN, assert_same, build, step, tokens, two_layer


class DenseBackend(Backend):
    """Every kernel is a product with a matrix of zeros and ones."""

    name = "dense"

    def sort_and_permute(self, tokens, expert_ids, tokens_per_expert):
        permutation = Permutation(
            sum(tokens_per_expert), expert_ids.flatten().argsort(stable=True).argsort().int().view(expert_ids.shape)
        )
        return self.permute(tokens, permutation), permutation

    def permute(self, tokens, permutation):
        return _incidence(permutation).sum(dim=1).T @ tokens

    def unpermute(self, rows, permutation, weights=None):
        return (_incidence(permutation) * (1 if weights is None else weights[..., None])).sum(dim=1) @ rows

    def unpermute_backward(self, grad, rows, permutation, weights):
        slots = _incidence(permutation)
        return torch.einsum("tkn,tk,th->nh", slots, weights, grad), torch.einsum("tkn,nh,th->tk", slots, rows, grad)

    def grouped_matmul(self, rows, groups, weight, bias=None, *, backward=False):
        parts = zip(
            rows.split(groups.tokens_per_expert), weight, [0] * len(weight) if bias is None else bias, strict=True
        )
        return torch.cat([part @ (matrix if backward else matrix.T) + shift for part, matrix, shift in parts])

    def grouped_weight_grad(self, grad, rows, groups):
        counts = groups.tokens_per_expert
        return torch.stack([a.T @ b for a, b in zip(grad.split(counts), rows.split(counts), strict=True)])


def _incidence(permutation):
    """[T, K, N]: 1 where a slot has that row."""
    return (
        permutation.row_of_slot[..., None] == torch.arange(permutation.rows, device=permutation.row_of_slot.device)
    ).float()


@pytest.fixture
def _registered(monkeypatch, device):
    monkeypatch.setitem(sys.modules, "ds_moe_npu.kernels.dense", sys.modules[__name__])
    monkeypatch.setattr(kernels, "_BACKENDS", {"dense": (device.type, "dense", "DenseBackend"), **kernels._BACKENDS})


@pytest.mark.usefixtures("_registered")
@pytest.mark.parametrize("arguments", [{"k": 2, **PLAIN}, {"k": 3, "capacity_factor": 0.5, "expert": two_layer}])
def test_a_new_back_end_runs_the_layer(arguments):
    layer = build(**arguments)
    assert layer.explain().startswith("back end: dense\n")
    expected = step(build(section={"backend": "torch"}, **arguments), tokens(20))
    assert_same(step(layer, tokens(20)), expected)
