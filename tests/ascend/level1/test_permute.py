"""The permute kernels and operators, through the extension's interface and through torch_npu's."""

import pytest
import torch
from torch.testing import assert_close

from ds_moe_npu import ops
from ds_moe_npu.kernels import ascend
from ds_moe_npu.kernels.ascend import TorchNpuPermute
from ds_moe_npu.utils.log import warn_once
from tests.ascend.models import CALLS
from tests.ascend.models.registry import FLOATS

IDS = {
    "all kept": [[2, 0], [1, 2], [0, 1], [2, 1]],
    "some dropped": [[2, -1], [-1, -1], [0, 2], [2, 1], [-1, 0]],
    "all dropped": [[-1, -1], [-1, -1]],
    "one slot": [[1]],
    "no tokens": torch.zeros(0, 2, dtype=torch.int64),
}


@pytest.fixture(params=["extension", "torch_npu"], autouse=True)
def _operators(request, backend, monkeypatch):
    if request.param == "torch_npu":
        monkeypatch.setattr(backend, "operators", TorchNpuPermute())


def sort(backend, ids):
    sizes = [int((ids == group).sum()) for group in range(3)]
    return backend.sort_and_permute(torch.ones(len(ids), 1), ids.int().masked_fill(ids < 0, 3), sizes)[1]


def check_kernels(backend, ids, dtype):
    torch.manual_seed(0)
    (count, k), flat = ids.shape, ids.flatten().tolist()
    slots = [slot for group in range(3) for slot, chosen in enumerate(flat) if chosen == group]
    permutation = sort(backend, ids)
    assert permutation.find_slot_of_row().tolist() == slots
    assert permutation.row_of_slot.flatten()[slots].tolist() == list(range(len(slots)))
    assert sorted(permutation.row_of_slot.flatten().tolist()) == list(range(len(flat)))

    tokens, rows, weights = (
        torch.randn(5, count).to(dtype).t(),
        torch.randn(len(slots), 5).to(dtype),
        torch.rand(count, k),
    )
    owner = torch.zeros(count, len(slots), dtype=torch.float64)
    owner[[slot // k for slot in slots], range(len(slots))] = 1
    exact_rows, exact_weights = rows.double().requires_grad_(), weights.double().requires_grad_()
    weighted = owner @ (exact_rows * exact_weights.flatten()[slots, None])
    weighted.backward(tokens.double())
    assert_close(backend.permute(tokens, permutation), (owner.t() @ tokens.double()).to(dtype), rtol=0, atol=0)
    assert_close(backend.unpermute(rows, permutation), (owner @ rows.double()).to(dtype))
    assert_close(backend.unpermute(rows, permutation, weights), weighted.to(dtype))
    grads = backend.unpermute_backward(tokens, rows, permutation, weights)
    assert_close(grads, (exact_rows.grad.to(dtype), exact_weights.grad.float()))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("case", IDS)
def test_kernels_match_a_dense_product(backend, chip, case, dtype):
    check_kernels(backend, torch.as_tensor(IDS[case]), dtype)
    assert len(CALLS) == (0 if case in ("all dropped", "no tokens") else 4)


def test_weight_of_a_dropped_slot_is_never_used(backend):
    permutation = sort(backend, torch.tensor([[0, -1]]))
    assert backend.unpermute(torch.ones(1, 2), permutation, torch.tensor([[3, torch.nan]])).tolist() == [[3, 3]]


def test_more_than_512_choices_run_in_plain_pytorch_with_a_warning(backend):
    warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="at most 512 choices") as caught:
        check_kernels(backend, torch.arange(2 * 513).view(2, 513) % 4 - 1, torch.bfloat16)
    assert len(caught) == 1


def test_too_many_slots_for_fp32_never_reach_the_operator(backend, monkeypatch):
    assert ascend.MAX_SLOTS < 16_777_215
    monkeypatch.setattr(ascend, "MAX_SLOTS", 9)
    warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="9 in all"):
        check_kernels(backend, torch.tensor(IDS["some dropped"]), torch.float32)
    assert not CALLS


@pytest.mark.parametrize(("wanted", "rows"), [(None, 6), (0, 6), (4, 4), (9, 6), (-2, 4), (-6, 0)])
def test_public_operators_follow_the_documented_example(wanted, rows):
    tokens, probs = torch.eye(3, requires_grad=True), torch.full((3, 2), 0.5, requires_grad=True)
    permuted, indices = ops.npu_moe_token_permute(tokens, torch.tensor([[2, 0], [1, 2], [0, 1]]), wanted)
    assert indices.tolist() == [4, 0, 2, 5, 1, 3]
    assert permuted.argmax(dim=1).tolist() == [0, 2, 1, 2, 0, 1][:rows]

    ops.npu_moe_token_unpermute(permuted, indices, probs).sum().backward()
    kept = (indices < rows).view(3, 2).float()
    assert_close(probs.grad, kept)
    assert_close(tokens.grad, kept.mean(dim=1, keepdim=True).expand(3, 3))
    assert len(CALLS) == (4 if rows else 1)
