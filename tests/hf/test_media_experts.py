"""Models with experts that only images reach, when only some ranks have an image."""

import copy

import pytest
import torch
import torch.distributed as dist
from transformers import CONFIG_MAPPING

from ds_moe_npu import convert, hf, initialize
from tests.hf.models import close, restoring_linear
from tests.hf.test_lora import with_lora
from tests.support import accelerator
from tests.support.training import start
from tests.tools import tiny_types
from tests.zero3.jobs import config

pytestmark = pytest.mark.parametrize(
    "model_type", [name for name in ("ernie4_5_vl_moe", "dots3_note") if name in CONFIG_MAPPING]
)

_RATE = 0.1
_HAVE_IMAGES = [(0,), (), (1, 2), (0, 1, 2, 3)]  # the ranks, step by step


def _batch(model, step, rank):
    inputs = tiny_types.batch(model, 10 * step + rank, with_image=rank in _HAVE_IMAGES[step])
    return inputs | {"labels": inputs["input_ids"]}


def _engine(model, stage):
    """With SGD and no clipping, so that the update shows the gradient's size."""
    settings = config(2, stage, gradient_clipping=0, zero_allow_untested_optimizer=True)
    settings["gradient_accumulation_steps"] = 1
    del settings["optimizer"]
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return start(model, settings, initialize, optimizer=torch.optim.SGD(trained, _RATE))


@restoring_linear()
def _training(model_type, stage, reentrant, lora):
    plain = tiny_types.build(model_type).to(accelerator.device()).train()
    model = copy.deepcopy(plain)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if lora:
        plain, model = (with_lora(each, init_lora_weights=False) for each in (plain, model))
    engine, optimizer = _engine(model, stage), torch.optim.SGD(plain.parameters(), _RATE)
    for step in range(len(_HAVE_IMAGES)):
        losses = [plain(**_batch(plain, step, rank)).loss for rank in range(dist.get_world_size())]
        optimizer.zero_grad()
        torch.stack(losses).mean().backward()
        optimizer.step()
        loss = engine(**_batch(plain, step, dist.get_rank())).loss
        engine.backward(loss)
        engine.step()
        close(loss, losses[dist.get_rank()])
    weights = dict(hf.named_weights(engine))
    expected = dict((plain.merge_and_unload() if lora else plain).named_parameters())
    close({name: weights[name] for name in expected}, expected)


@pytest.mark.parametrize(
    ("world", "stage", "reentrant", "lora"),
    [
        (2, 0, None, True),
        (2, 2, True, False),
        pytest.param(4, 3, False, False, marks=pytest.mark.slow),
        pytest.param(2, 3, True, True, marks=pytest.mark.slow),
    ],
)
def test_training_gives_the_unconverted_models_weights(ranks, model_type, world, stage, reentrant, lora):
    ranks(world, _training, model_type, stage, reentrant, lora)


@restoring_linear()
def _generating(model_type, stage, decode):
    plain = tiny_types.build(model_type).to(accelerator.device())
    model = convert(_engine(copy.deepcopy(plain), stage).module.eval(), {"moe_npu": {"decode": decode}})
    for step in range(len(_HAVE_IMAGES)):
        inputs = _batch(plain, step, dist.get_rank())
        with torch.no_grad():
            close(model(**inputs).logits, plain(**inputs).logits)
        del inputs["labels"], inputs["use_cache"]
        inputs["max_new_tokens"] = 2 + dist.get_rank()
        assert torch.equal(model.generate(**inputs), plain.generate(**inputs))


@pytest.mark.parametrize(("stage", "decode"), [(0, {}), (3, None)])
def test_evaluation_and_generation_give_the_unconverted_models_results(ranks, model_type, stage, decode):
    ranks(2, _generating, model_type, stage, decode)
