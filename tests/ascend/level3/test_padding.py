"""Finding and skipping a batch's padding adds no wait for the device."""

import pytest

from tests.ascend.level3.device import computing, watching
from tests.hf.models import build, close
from tests.hf.test_padding import LENGTHS, ours, padded, routed


@computing
def _step(ep_size, reentrant):
    results = []
    for keys in ({}, {"skip_padding": False}):
        model, inputs = ours(build(output_router_logits=False), ep_size=ep_size, **keys), padded()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model(**inputs)  # fills the caches
        with watching() as seen:
            loss = model(**inputs).loss
            loss.backward()
        results.append((loss.item(), seen.waits, seen.legacy, routed(model)))
    (loss, *rest, fewer), (expected, *without, tokens) = results
    close(loss, expected)
    assert rest == without
    assert (fewer, tokens) == (2 * sum(LENGTHS), 2 * 28)


@pytest.mark.parametrize("reentrant", [True, False])
def test_skipping_waits_no_more_than_computing(ranks, reentrant):
    _step(1, reentrant)
    ranks(2, _step, 2, reentrant)
