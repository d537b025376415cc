"""Recording and replaying routes on every MoE model type of transformers, and naming its weights."""

import copy

import pytest
import torch

from ds_moe_npu import convert, hf, recording_routes, replaying_routes
from tests.hf.models import close
from tests.tools.test_model_types import WORKING
from tests.tools.tiny_types import EXPERTS, batch, build, trained_part

pytestmark = pytest.mark.tools

REFUSED = {
    **dict.fromkeys(("deepseek_v4", "longcat_flash", "phimoe", "zaya"), "cannot replay"),
    **dict.fromkeys(("dots3_note", "ernie4_5_vl_moe"), "do not fit in one tensor"),  # with images in the batch
}


def _gradients(model):
    model.zero_grad()
    torch.manual_seed(0)
    model(**batch(model, 0)).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if ".experts." not in name}


def _replay(model_type):
    plain = build(model_type)
    ours = convert(copy.deepcopy(plain), {"moe_npu": {}})
    named = list(hf.named_weights(ours))
    assert [name for name, _ in named] == [name for name, _ in plain.named_parameters()]
    close(dict(named), dict(plain.named_parameters()), atol=0, rtol=0)

    plain, ours = trained_part(plain), trained_part(ours)
    with recording_routes(plain) as own:
        expected = _gradients(plain)
    # In another order, which changes nothing only if the weights follow the ids.
    with replaying_routes(ours, own.ids.flip(2)):
        close(_gradients(ours), expected)

    foreign = (own.ids + 1) % EXPERTS
    with replaying_routes(ours, foreign), recording_routes(ours) as replayed:
        found = _gradients(ours)
    assert replayed.ids.equal(foreign)
    assert [name for name in found if found[name] is None] == [name for name in expected if expected[name] is None]


@pytest.mark.parametrize("model_type", [name for name in WORKING if name not in REFUSED])
def test_replay_gives_the_ids_and_the_gradients(model_type):
    _replay(model_type)


@pytest.mark.parametrize("model_type", REFUSED)
def test_the_others_say_why_not(model_type):
    with pytest.raises((ValueError, RuntimeError), match=REFUSED[model_type]):
        _replay(model_type)


def test_at_least_60_types_replay():
    assert len(set(WORKING) - set(REFUSED)) >= 60
