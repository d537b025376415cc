"""The cpu kernels work on raw pointers, so their bindings must refuse whatever does not fit together."""

import pytest
import torch

from ds_moe_npu.kernels.indices import Groups
from ds_moe_npu.kernels.mlp import Activation, Chunk, LoRA, Projection
from tests.kernels.cases import Form, Source

IDS = torch.tensor([[0, 1], [1, 2], [0, 1]])
SIZES = [2, 3]
GROUPS = Groups(SIZES, None)
CHUNK = Chunk(torch.ones(3, 8), IDS, torch.ones(3, 2), SIZES)
FORM = Form(hidden=8, width=6, experts=2)


@pytest.fixture
def permutation(cpu):
    return cpu.sort_and_permute(CHUNK.tokens, IDS, SIZES)[1]


@pytest.fixture
def mlp():
    return FORM.build(Source(0, torch.float32, "cpu"))


def slots(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("ids", "sizes", "message"),
    [
        (IDS, [3, 2], "how often"),
        (IDS, [2, 2], "how often"),
        (IDS, [2, 4], "how often"),
        (IDS, [3], "below 1"),
        (IDS, [7, 3], "add up to 10"),
        (IDS, [-1, 6], "-1 rows"),
        (IDS - 1, [3, 0], "not be negative"),
        (IDS + 2**32, SIZES, "below 2"),
        (IDS.float(), SIZES, "dtype"),
        (IDS.flatten(), SIZES, "shape"),
        (IDS.to("meta"), SIZES, "CPU"),
    ],
)
def test_ids_that_disagree_with_the_sizes_are_refused(cpu, ids, sizes, message):
    with pytest.raises(ValueError, match=message):
        cpu.sort_and_permute(CHUNK.tokens, ids, sizes)


@pytest.mark.parametrize("slot", [-1, 6])
def test_slot_out_of_range_is_refused(cpu, permutation, mlp, slot):
    tokens, weights = torch.ones(3, 8), torch.ones(3, 2)
    broken = permutation._replace(slot_of_row=slots(0, 4, 1, 2, slot))
    saved = cpu.mlp_up(CHUNK, mlp, keep=True)[1]._replace(slot_of_row=broken.slot_of_row)
    for call in (
        lambda: cpu.permute(tokens, broken),
        lambda: cpu.unpermute_backward(tokens, torch.ones(5, 8), broken, weights),
        lambda: cpu.kernels.mlp_up(tokens, weights, broken.slot_of_row, SIZES, mlp, False),
        lambda: cpu.mlp_down(torch.ones(5, 6), saved, mlp),
        lambda: cpu.mlp_backward([saved], mlp, [True] * 3).input_grads(tokens),
        lambda: cpu.kernels.weight_grad([(saved.pre, tokens, SIZES, broken.slot_of_row, 2)], False, True),
    ):
        with pytest.raises(ValueError, match=f"slot_of_row holds {slot}"):
            call()


def test_rows_that_do_not_fit_the_layout_are_refused(cpu, permutation):
    rows = torch.ones(5, 8)
    for message, call in {
        "there are 4 slots": lambda: cpu.permute(torch.ones(2, 8), permutation),
        "negative row": lambda: cpu.unpermute(rows, permutation._replace(row_of_slot=-permutation.row_of_slot)),
        "slot_weights has shape": lambda: cpu.unpermute(rows, permutation, torch.ones(3, 1)),
        "slot_weights has dtype": lambda: cpu.unpermute(rows, permutation, torch.ones(3, 2).half()),
        "no kernels for dtype": lambda: cpu.unpermute(rows.double(), permutation),
        "grad has shape": lambda: cpu.unpermute_backward(torch.ones(3, 7), rows, permutation, torch.ones(3, 2)),
        "rows has shape": lambda: cpu.grouped_weight_grad(rows, rows[:4], GROUPS),
        "even width": lambda: cpu.activate(rows[:, :7], Activation("silu", gated=True)),
        "grad has shape \\[4": lambda: cpu.differentiate(rows, Activation("silu"))[1](rows[:4]),
        "activation 'swish'": lambda: cpu.activate(rows, Activation("swish")),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [torch.ones(3, 4, 8)], "weight has shape"),
        (lambda: [torch.ones(2, 8, 4)], "weight has shape"),
        (lambda: [[torch.ones(4, 8)]], "1 tensors for 2 groups"),
        (lambda: [[torch.ones(4, 8), torch.ones(3, 8)]], "weight has shape"),
        (lambda: [[torch.ones(4, 8), torch.ones(4, 8).half()]], "weight has dtype"),
        (lambda: [[torch.ones(4, 8), torch.ones(4, 8, device="meta")]], "CPU"),
        (lambda: [[torch.ones(4, 8), torch.ones(4, 8).to_sparse()]], "dense"),
        (lambda: [[torch.ones(4, 8), freed(torch.ones(4, 8))]], "no data"),
        (lambda: [[torch.ones(4, 8), None]], "list of tensors"),
        (lambda: [torch.ones(2, 4, 8), torch.ones(2, 3)], "bias has shape"),
        (lambda: [torch.ones(2, 4, 8), [torch.ones(4), torch.ones(5)]], "bias has shape"),
    ],
)
def test_weights_that_do_not_fit_are_refused(cpu, permutation, make, message):
    with pytest.raises(ValueError, match=message):
        cpu.grouped_matmul(torch.ones(5, 8), GROUPS, *make())


def test_mlp_that_does_not_fit_is_refused(cpu, permutation, mlp):
    tokens, weights, narrow = torch.ones(3, 8), torch.ones(3, 2), Projection(torch.ones(2, 5, 8))
    order = permutation.slot_of_row
    for message, arguments in [
        ("weight has shape", (order, SIZES, mlp._replace(ups=(mlp.ups[0], narrow)))),
        ("weight has shape", (order, SIZES, mlp._replace(down=Projection(torch.ones(2, 8, 5))))),
        ("even width", (order, SIZES, mlp._replace(ups=(narrow,)))),
        ("ascend", (slots(4, 0, 1, 2, 5), SIZES, mlp)),
        ("slot_of_row has shape", (order, [2, 4], mlp)),
    ]:
        with pytest.raises(ValueError, match=message):
            cpu.kernels.mlp_up(tokens, weights, *arguments, True)
    with pytest.raises(ValueError, match="pre has shape"):
        cpu.kernels.mlp_backward(tokens, torch.ones(5, 6), weights, order, SIZES, mlp)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (torch.ones(2, 3, 8), torch.ones(2, 8, 3), "A has shape"),
        (torch.ones(1, 3, 6), torch.ones(2, 8, 3), "A has shape"),
        (torch.ones(2, 3, 6), torch.ones(2, 8, 2), "B has shape"),
        (torch.ones(2, 3, 6), torch.ones(2, 7, 3), "B has shape"),
        (torch.ones(2, 3, 6).half(), torch.ones(2, 8, 3), "A has dtype"),
    ],
)
def test_lora_that_does_not_fit_is_refused(cpu, mlp, a, b, message):
    mlp = mlp._replace(down=mlp.down._replace(loras=(LoRA(a, b, 1.0),)))
    with pytest.raises(ValueError, match=message):
        cpu.mlp_down(*cpu.mlp_up(CHUNK, mlp, keep=False), mlp)
