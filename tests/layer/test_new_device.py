"""The architecture page's recipe for a device, followed: six kernels and one line are enough for a whole layer."""

import sys

import pytest
import torch

from ds_moe_npu import kernels
from ds_moe_npu.kernels.interface import Backend
from ds_moe_npu.kernels.values import Layout
from tests.support.layers import PLAIN, assert_same, build, step, tokens, two_layer


class DenseBackend(Backend):
    """Every kernel is a product with a matrix of zeros and ones."""

    name = "dense"

    def permute(self, tokens, keys, sizes):
        layout = Layout(sum(sizes), keys.flatten().argsort(stable=True).argsort().int().view(keys.shape))
        return self.gather_rows(tokens, layout), layout

    def gather_rows(self, tokens, layout):
        return _incidence(layout).sum(dim=1).T @ tokens

    def sum_rows(self, rows, layout, slot_weights=None):
        return (_incidence(layout) * (1 if slot_weights is None else slot_weights[..., None])).sum(dim=1) @ rows

    def sum_rows_backward(self, grad, rows, layout, slot_weights):
        slots = _incidence(layout)
        return torch.einsum("tkn,tk,th->nh", slots, slot_weights, grad), torch.einsum(
            "tkn,nh,th->tk", slots, rows, grad
        )

    def grouped_matmul(self, rows, groups, weight, bias=None, *, backward=False):
        parts = zip(rows.split(groups.sizes), weight, bias or [0] * len(weight), strict=True)
        return torch.cat([part @ (matrix if backward else matrix.T) + shift for part, matrix, shift in parts])

    def grouped_weight_grad(self, grad, rows, groups):
        return torch.stack([a.T @ b for a, b in zip(grad.split(groups.sizes), rows.split(groups.sizes), strict=True)])


def _incidence(layout):
    """[T, K, N]: 1 where a slot has that row."""
    return (layout.row_of_slot[..., None] == torch.arange(layout.rows, device=layout.row_of_slot.device)).float()


@pytest.mark.parametrize("arguments", [{"k": 2, **PLAIN}, {"k": 3, "capacity_factor": 0.5, "expert": two_layer}])
def test_a_new_back_end_runs_the_layer(monkeypatch, device, arguments):
    monkeypatch.setitem(sys.modules, "ds_moe_npu.kernels.dense", sys.modules[__name__])
    monkeypatch.setattr(kernels, "_BACKENDS", {"dense": (device.type, "dense", "DenseBackend"), **kernels._BACKENDS})
    layer = build(**arguments)
    assert layer.explain().startswith("back end: dense\n")
    expected = step(build(section={"backend": "torch"}, **arguments), tokens(20))
    assert_same(step(layer, tokens(20)), expected)
