import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_moe_npu.ops import npu_moe_token_permute, npu_moe_token_unpermute

TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}


def test_sorted_indices_map_slots_to_rows(device):
    tokens = torch.arange(3.0, device=device)[:, None]
    permuted, indices = npu_moe_token_permute(tokens, torch.tensor([[2, 0], [1, 2], [0, 1]], device=device))
    assert indices.dtype == torch.int32
    assert indices.tolist() == [4, 0, 2, 5, 1, 3]
    assert permuted.flatten().tolist() == [0, 2, 1, 2, 0, 1]
    assert npu_moe_token_unpermute(permuted, indices).flatten().tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(("wanted", "rows"), [(None, 6), (0, 6), (4, 4), (9, 6), (-1, 5), (-6, 0)])
def test_num_out_tokens(device, wanted, rows):
    ids = torch.tensor([5, 1, 16_000_000, 0, 1, 2], device=device)
    permuted, indices = npu_moe_token_permute(torch.arange(6.0, device=device)[:, None], ids, wanted)
    assert permuted.flatten().tolist() == [3, 1, 4, 5, 0, 2][:rows]
    assert indices.tolist() == [4, 1, 5, 0, 2, 3]


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.integers(0, 20), st.integers(1, 4), st.integers(1, 70), st.integers(0, 9), st.sampled_from(list(TOLERANCE)))
def test_round_trip_and_gradients_match_a_float64_loop(device, count, k, hidden, cut, dtype):
    torch.manual_seed(count)
    ids, cut = torch.randint(5, (count, k)) ** 2, min(cut, count * k)
    tokens, probs = torch.randn(count, hidden).to(dtype), torch.rand(count, k).to(dtype)
    scale = torch.rand(count * k - cut, 1).to(dtype)

    x, p = (value.to(device, copy=True).requires_grad_() for value in (tokens, probs))
    permuted, indices = npu_moe_token_permute(x, ids.to(device), -cut)
    output = npu_moe_token_unpermute(permuted * scale.to(device), indices, p)
    actual = output, *torch.autograd.grad(output.float().square().sum(), (x, p))

    x, p = tokens.double().requires_grad_(), probs.double().requires_grad_()
    output = 0 * x + 0 * p.sum()
    for row, slot in enumerate(sorted(range(count * k), key=ids.flatten().tolist().__getitem__)[: len(scale)]):
        output[slot // k] += p[slot // k, slot % k] * scale[row].double() * x[slot // k]
    expected = output, *torch.autograd.grad(output.square().sum(), (x, p))
    for value, wanted in zip(actual, expected, strict=True):
        assert value.dtype == dtype
        torch.testing.assert_close(value.cpu().double(), wanted, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, i: npu_moe_token_permute(x, i, padded_mode=True), "padded_mode=True is not supported"),
        (lambda x, i: npu_moe_token_permute(x, i - 1), "indices run from -1"),
        (lambda x, i: npu_moe_token_permute(x, i[:2]), r"indices has shape \[2\], but it should be \[3\]"),
        (lambda x, i: npu_moe_token_permute(x, i.float()), "should be int32 or int64"),
        (lambda x, i: npu_moe_token_permute(x, i, -4), "only 3 rows to drop"),
        (lambda x, i: npu_moe_token_unpermute(x, i * 0), "each of 0 to 2 once"),
        (lambda x, i: npu_moe_token_unpermute(x, i + 7), "each of 0 to 2 once"),
        (lambda x, i: npu_moe_token_unpermute(x, i[:2]), "3 rows, but sorted_indices only 2"),
        (lambda x, i: npu_moe_token_unpermute(x, i, x), "probs should have 3 values"),
    ],
)
def test_bad_input_is_named(device, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.ones(3, 4, device=device), torch.arange(3, device=device))


def test_rows_that_are_not_kept_take_no_memory(device):
    tokens, ids = torch.randn(64, 16, device=device), torch.arange(256, device=device).view(64, 4) % 5
    permuted, _ = npu_moe_token_permute(tokens, ids, 8)
    assert permuted.untyped_storage().nbytes() == permuted.nbytes == 8 * 16 * 4


def test_the_caller_may_reuse_its_indices_before_backward(device):
    rows = torch.randn(4, 3, device=device, requires_grad=True)
    indices, probs = torch.tensor([2, 0, 3, 1], dtype=torch.int32, device=device), torch.rand(2, 2, device=device)
    output = npu_moe_token_unpermute(rows, indices, probs)
    expected = torch.empty(4, device=device).index_put_((indices.long(),), probs.flatten())
    indices.zero_()
    output.sum().backward()
    torch.testing.assert_close(rows.grad[:, 0], expected)
