"""The expert MLP, forward and backward, whether a back end fuses or composes it."""

import math
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

from ds_moe_npu.kernels import choose
from ds_moe_npu.kernels.mlp import MLP, Activation, Chunk, LoRA, Projection
from tests.kernels import cases
from tests.kernels.cases import Form, Source, assert_near, exact, examples, forward

forms = st.builds(
    Form,
    hidden=cases.widths,
    width=cases.widths,
    experts=st.integers(1, 5),
    activation=cases.activations,
    split=st.booleans(),
    biases=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    listed=st.booleans(),
    layout=cases.layouts,
    ranks=st.sampled_from([(), (), (), (2,), (1, 3)]),
)
BIASED = Form(biases=(True, True, True))


class Batch(NamedTuple):
    tokens: torch.Tensor
    grad: torch.Tensor
    weights: torch.Tensor
    ids: torch.Tensor
    sizes: list

    @classmethod
    def draw(cls, source, form, count, choices=2):
        tokens, grad = (source.normal(count, form.hidden, layout=form.layout) for _ in range(2))
        return cls(tokens, grad, source.weights(count, choices), *source.ids(count, choices, form.experts))

    @property
    def chunk(self):
        return Chunk(self.tokens, cases.as_expert_ids(self.ids, self.sizes), self.weights, self.sizes)

    def results(self, backend, mlp, wanted=None):
        """The output, the pre-activation, and the gradients of the tokens, the routing weights and each stack."""
        (own,), stacks = run(backend, mlp, [self], wanted)
        return [*own, *stacks]

    def expected(self, mlp, rounded_pre=None):
        return cases.expected_mlp(self.tokens, self.weights, self.ids, mlp, self.grad, rounded_pre)


def run(backend, mlp, batches, wanted=None):
    outputs, saved = zip(*(forward(backend, batch.chunk, mlp, keep=True) for batch in batches), strict=True)
    backward = backend.mlp_backward(saved, mlp, wanted or [True] * len(mlp.stacks()))
    grads = [backward.input_grads(batch.grad) for batch in batches]
    pres = [each.pre for each in saved]
    return [(*first, *last) for *first, last in zip(outputs, pres, grads, strict=True)], backward.weight_grads()


def identical(results, others):
    return all(torch.equal(exact(a), exact(b)) for a, b in zip(results, others, strict=True))


@examples(80)
@given(cases.dtypes, forms, st.lists(cases.token_counts, min_size=1, max_size=3), st.integers(1, 3), cases.seeds)
# More rows, columns and depth than one block of the cpu kernels holds.
@example(torch.bfloat16, replace(BIASED, hidden=1100, width=600, experts=2), [45, 3], 2, 0)
@example(torch.bfloat16, replace(BIASED, hidden=66, width=1101, experts=1, split=False), [60], 1, 0)
@example(torch.float32, replace(BIASED, hidden=530, width=70, experts=2), [700, 0, 300], 2, 0)
@example(torch.bfloat16, replace(BIASED, hidden=1100, width=200, experts=3, ranks=(16,), split=False), [45, 3], 2, 0)
@example(torch.float32, replace(BIASED, hidden=70, width=33, experts=3, ranks=(67, 0, 5)), [800, 0, 4], 2, 0)
def test_steps_match_a_float64_loop(backend, device, dtype, form, counts, choices, seed):
    source = Source(seed, dtype, device)
    mlp = form.build(source)
    batches, expected_stacks = [Batch.draw(source, form, count, choices) for count in counts], []
    results, grads = run(backend, mlp, batches)
    roundings = 3 + len(form.ranks)  # each adapter adds one
    for batch, (output, pre, grad_tokens, grad_weights) in zip(batches, results, strict=True):
        expected = batch.expected(mlp, pre)
        assert_near(output, expected[0], dtype, roundings, floor=1)
        assert_near(pre, expected[1], dtype, 1 + len(form.ranks), floor=1)
        assert_near(grad_tokens, expected[2], dtype, roundings, floor=1)
        assert grad_weights.dtype == torch.float32
        assert_near(grad_weights.to(dtype), expected[3], dtype, roundings, floor=form.hidden**0.5)
        assert not grad_weights[batch.ids < 0].any()
        expected_stacks.append(expected[4:])

    for grad, terms in zip(grads, zip(*expected_stacks, strict=True), strict=True):
        largest = float(torch.stack(terms).abs().max()) if terms[0].numel() else 0  # the chunks' terms may cancel
        assert_near(grad, sum(terms), dtype, roundings, floor=max(largest, 1))


@examples(20)
@given(cases.dtypes, forms, cases.token_counts)
def test_output_is_the_same_when_nothing_is_kept(backend, device, dtype, form, count):
    source = Source(0, dtype, device)
    mlp, batch = form.build(source), Batch.draw(source, form, count)
    output, saved = forward(backend, batch.chunk, mlp, keep=False)
    assert saved.pre is None or backend.name != "cpu" or callable(form.activation.function)
    assert torch.equal(output, batch.results(backend, mlp)[0])


@examples(25)
@given(forms, st.lists(st.booleans(), min_size=18, max_size=18))
def test_frozen_stacks_get_no_gradient_and_change_no_other(backend, device, form, wanted):
    source = Source(0, torch.float32, device)
    mlp, batch = form.build(source), Batch.draw(source, form, 30)
    wanted = wanted[: len(mlp.stacks())]
    grads = batch.results(backend, mlp, wanted)[4:]
    assert [grad is not None for grad in grads] == wanted
    everything = batch.results(backend, mlp)[4:]
    assert identical([g for g in grads if g is not None], [g for g, w in zip(everything, wanted, strict=True) if w])


@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
@pytest.mark.parametrize("count", [0, 30])
def test_idle_expert_gets_exactly_zero_gradients(backend, device, dtype, count):
    source = Source(0, dtype, device)
    mlp, batch = BIASED.build(source), Batch.draw(source, BIASED, count)
    backward = backend.mlp_backward([forward(backend, batch.chunk, mlp, keep=True)[1]], mlp, [True] * 6)
    backward.input_grads(batch.grad)
    cases.soil_allocator(device, *(exact(stack).numel() * dtype.itemsize for stack in mlp.stacks()))
    assert batch.sizes[1] == 0
    for grad in backward.weight_grads():
        assert [bool(matrix.any()) for matrix in grad] == [size > 0 for size in batch.sizes]


@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
@pytest.mark.parametrize(("count", "hidden", "width"), [(6, 33, 17), (90, 33, 17), (90, 64, 32)])
def test_nan_stays_in_its_token_and_a_dropped_one_has_no_effect(backend, device, dtype, count, hidden, width):
    source, form = Source(0, dtype, device), replace(BIASED, hidden=hidden, width=width)
    mlp, batch = form.build(source), Batch.draw(source, form, count)
    batch.ids[2], batch.ids[4] = -1, 0
    batch = batch._replace(sizes=[int((batch.ids == group).sum()) for group in range(form.experts)])
    clean = batch.results(backend, mlp)

    batch.tokens[2] = batch.grad[2] = batch.weights[2] = math.nan
    assert identical(batch.results(backend, mlp), clean)

    batch.tokens[4] = math.nan
    soiled, others = batch.results(backend, mlp), torch.arange(count, device=device) != 4
    for index in (0, 2, 3):
        assert soiled[index][4].isnan().all()
        assert torch.equal(soiled[index][others], clean[index][others])
    assert identical([grad[1:] for grad in soiled[4:]], [grad[1:] for grad in clean[4:]])


@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
def test_results_repeat_bit_for_bit(backend, device, dtype):
    if (backend.name, device.type) == ("cuda", "cpu"):
        pytest.skip("the interpreter runs one program at a time, so it has no races")
    source, form = Source(0, dtype, device), replace(BIASED, hidden=300, width=150, experts=6)
    mlp, batch = form.build(source), Batch.draw(source, form, 200, 3)
    first = batch.results(backend, mlp)
    assert all(identical(batch.results(backend, mlp), first) for _ in range(2))


@pytest.mark.parametrize("dtype", cases.DTYPES, ids=str)
@pytest.mark.parametrize(
    ("count", "hidden", "ranks"), [(7, 300, ()), (400, 300, ()), (400, 40, ()), (7, 300, (3,)), (400, 300, (16, 3))]
)
def test_cpu_results_do_not_depend_on_the_number_of_threads(cpu, set_threads, dtype, count, hidden, ranks):
    source, form = Source(0, dtype, "cpu"), replace(BIASED, hidden=hidden, width=280, experts=6, ranks=ranks)
    mlp, batch = form.build(source), Batch.draw(source, form, count, 3)
    set_threads(1)
    alone = batch.results(cpu, mlp)
    for threads in (2, 7):
        set_threads(threads)
        assert identical(batch.results(cpu, mlp), alone)


@pytest.mark.parametrize("ranks", [(), (8,)])
def test_fusing_loses_no_accuracy_in_bf16(cpu, ranks):
    source, form = Source(0, torch.bfloat16, "cpu"), Form(hidden=256, width=96, experts=8, ranks=ranks)
    mlp, batch = form.build(source), Batch.draw(source, form, 200, 4)
    fused, composed = batch.results(cpu, mlp), batch.results(choose("cpu", "torch")[0], mlp)
    for ours, theirs, expected in zip(fused, composed, batch.expected(mlp), strict=True):
        assert (exact(ours) - expected).norm() <= 1.01 * (exact(theirs) - expected).norm()


@pytest.mark.parametrize("adapted", range(3), ids=["gate", "up", "down"])
def test_lora_of_one_projection_leaves_the_others_alone(backend, device, adapted):
    source, form = Source(0, torch.float32, device), replace(BIASED, width=45, ranks=(3,))
    mlp, batches = form.build(source), [Batch.draw(source, form, count) for count in (90, 3)]
    *ups, down = (p if index == adapted else p._replace(loras=()) for index, p in enumerate(mlp.projections))
    mlp = mlp._replace(ups=tuple(ups), down=down)
    for batch in batches:
        for actual, expected in zip(batch.results(backend, mlp), batch.expected(mlp), strict=True):
            assert_near(actual, expected, torch.float32, 3)


def test_cpu_lora_keeps_no_expert_outputs_and_multiplies_for_no_frozen_stack(cpu):
    source, form = Source(0, torch.float32, "cpu"), replace(BIASED, split=False, ranks=(3,))
    mlp, batch = form.build(source), Batch.draw(source, form, 30)
    saved, rows = forward(cpu, batch.chunk, mlp, keep=True)[1], sum(batch.sizes)
    matrices = [leaf.shape for leaf in tree_leaves(saved) if isinstance(leaf, torch.Tensor) and leaf.dim() == 2]
    assert [columns for length, columns in matrices if length == rows] == [2 * form.width, 3]
    with mock.patch.object(cpu.kernels, "weight_grad", wraps=cpu.kernels.weight_grad) as product:
        batch.results(cpu, mlp, [False, False, True, True, False, False, False, True])
    assert product.call_count == 3


@pytest.mark.parametrize("count", [2, 40])
def test_cpu_does_not_round_a_lora_into_the_weight(cpu, count):
    """The weights cancel, and the LoRA is far below their last bit."""
    weight, first = torch.tensor([[[1.0, -1.0]]]).bfloat16(), torch.tensor([[[1.0, 0.0]]]).bfloat16()
    up = Projection(weight, loras=(LoRA(first, torch.ones(1, 1, 1).bfloat16(), 2**-12),))
    mlp = MLP((up,), Projection(torch.ones(1, 2, 1).bfloat16()), Activation("relu"))
    chunk = Chunk(torch.ones(count, 2).bfloat16(), torch.zeros(count, 1).int(), torch.ones(count, 1), [count])
    assert forward(cpu, chunk, mlp, keep=False)[0].eq(2**-12).all()


def test_two_ups_without_a_gate_are_concatenated(backend, device):
    source = Source(0, torch.float32, device)
    down = Form(width=48).build(source).down
    mlp, batch = Form().build(source)._replace(down=down, activation=Activation("gelu")), Batch.draw(source, Form(), 20)
    for actual, expected in zip(batch.results(backend, mlp), batch.expected(mlp), strict=True):
        assert_near(actual, expected, torch.float32)


@pytest.mark.parametrize(("count", "products"), [(3, 2), (200, 3)], ids=["joined", "added"])
@pytest.mark.parametrize("neighbours", [False, True])
def test_chunks_are_joined_or_their_products_added_whichever_is_cheaper(device, count, products, neighbours):
    backend, source, form = choose(device.type, "torch")[0], Source(0, torch.float32, device), Form(split=False)
    mlp, batches = form.build(source), [Batch.draw(source, form, count) for _ in range(2)]
    if neighbours:
        arrived = torch.cat([batches[0].grad, *(batch.tokens for batch in batches)]).split(count)[1:]
        batches = [batch._replace(tokens=tokens) for batch, tokens in zip(batches, arrived, strict=True)]
    with mock.patch.object(backend, "grouped_weight_grad", wraps=backend.grouped_weight_grad) as product:
        results, grads = run(backend, mlp, batches)
    assert product.call_count == products
    first, second = (batch.expected(mlp) for batch in batches)
    sums = [one + other for one, other in zip(first[4:], second[4:], strict=True)]
    for actual, expected in zip([*results[0], *results[1], *grads], [*first[:4], *second[:4], *sums], strict=True):
        assert_near(actual, expected, torch.float32)
