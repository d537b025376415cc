"""`skip_padding`, against the unconverted model."""

import copy
import functools
import pickle
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable import checkpoint as checkpoint_by_hooks
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from transformers import AutoModelForSequenceClassification

from ds_moe_npu import NPUMoE, convert, initialize, routing_stats
from ds_moe_npu.hf import padding
from ds_moe_npu.utils.log import warn_once
from tests.hf.models import batch, build, close, logits, own_shard, restoring_linear, section
from tests.hf.test_lora import with_lora
from tests.support import accelerator
from tests.support.training import start

K = 2
LENGTHS = [7, 2, 4, 1]


def padded(lengths=LENGTHS, step=0, rank=0, left=False):
    inputs = batch(step, rank)
    mask = (torch.arange(7) < torch.tensor(lengths)[:, None]).long().to(accelerator.device())
    mask = mask.flip(1) if left else mask
    return inputs | {
        "attention_mask": mask,
        "labels": inputs["labels"].masked_fill(mask == 0, -100),
        "use_cache": False,
    }


def ours(model=None, **keys):
    return convert(model or build(), {"moe_npu": keys}).train()


def routed(model):
    """How many tokens each layer's experts have had since the last call."""
    (count,) = {sum(layer.load) // K for layer in routing_stats(model, reset=True).values()}
    return count


def gradients(model):
    return [weight.grad for weight in model.parameters()]


@pytest.fixture
def lines():
    with mock.patch.object(padding, "inform_once", (found := []).append):
        yield found


def _own_checkpoints(**arguments):
    return lambda model: model.gradient_checkpointing_enable(arguments)


def _selective():
    def saves(_context, operator, *_args, **_kwargs):
        return (
            CheckpointPolicy.MUST_SAVE if operator is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE
        )

    return create_selective_checkpoint_contexts(saves)


def _wrapped_layers(model):
    apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__.endswith("DecoderLayer"))


def _nested(outer, inner):
    def enable(model):
        model.gradient_checkpointing_enable({"use_reentrant": outer})
        for layer in model.model.layers:
            layer.mlp.forward = functools.partial(checkpoint, layer.mlp.forward, use_reentrant=inner)

    return enable


def _deepspeeds(model, function=deepspeed.checkpointing.checkpoint):
    model.enable_input_require_grads()
    model._set_gradient_checkpointing(True, function)


RECOMPUTATIONS = {
    "none": lambda model: None,
    "reentrant": _own_checkpoints(use_reentrant=True),
    "non-reentrant": _own_checkpoints(use_reentrant=False),
    "selective": _own_checkpoints(use_reentrant=False, context_fn=_selective),
    "wrapped layers": _wrapped_layers,
    "DeepSpeed's": _deepspeeds,
    "DeepSpeed's non-reentrant": lambda model: _deepspeeds(model, deepspeed.checkpointing.non_reentrant_checkpoint),
    **{f"nested {outer} {inner}": _nested(outer, inner) for outer in (True, False) for inner in (True, False)},
}


def _three_passes_before_backward(name, ep_size):
    """Each recomputation must find its own pass's padding. On rank 1, one pass has nothing but padding."""
    rank, models = dist.get_rank(), [build(output_router_logits=False) for _ in range(2)]
    plain, model = models[0].train(), ours(models[1], ep_size=ep_size, skip_padding=True)
    RECOMPUTATIONS[name](model)

    def loss(model, rank):
        passes = [padded(LENGTHS, 0, rank), batch(1, rank) | {"use_cache": False}, padded([1 - rank] * 4, 2, rank)]
        masks = [each.get("attention_mask", torch.ones_like(each["input_ids"])) for each in passes]
        return sum(
            (model(**each).logits * mask[..., None]).sum() / 100 for each, mask in zip(passes, masks, strict=True)
        )

    loss(model, rank).backward()
    assert routed(model) == sum(LENGTHS) + 28 + 4 * (1 - rank)
    sum(loss(plain, each) for each in range(ep_size)).backward()
    for found, (path, weight) in zip(gradients(model), plain.named_parameters(), strict=True):
        if ".experts." not in path:
            dist.all_reduce(found)
        close(found, own_shard(path, weight.grad) if ep_size > 1 else weight.grad)


@pytest.mark.parametrize("ep_size", [1, 2])
@pytest.mark.parametrize("name", RECOMPUTATIONS)
def test_a_recomputation_skips_what_its_first_pass_skipped(ranks, name, ep_size):
    ranks(ep_size, _three_passes_before_backward, name, ep_size)


def test_padding_on_both_sides_keeps_the_loss_under_eager_attention():
    inputs = padded([5, 4, 6, 3])
    inputs["attention_mask"][:2, :2], inputs["labels"][:2, :2] = 0, -100
    model = ours()
    close(model(**inputs).loss, build().train()(**inputs).loss, rtol=1e-6, atol=1e-6)
    assert routed(model) == 7 + 7 + 6 + 3


def test_the_key_says_when_a_mask_is_not_of_the_tokens(lines):
    mask = torch.zeros(4, 1, 7, 7, device=accelerator.device())
    ours(build(output_router_logits=False), skip_padding=True)(**padded() | {"attention_mask": mask})
    assert "not 2-D" in lines[0]


def test_the_key_says_when_the_backbones_hooks_do_not_run(lines):
    backbone, inputs = ours(skip_padding=True).model, padded()
    backbone(inputs["input_ids"], inputs["attention_mask"])
    assert (routed(backbone), lines) == (sum(LENGTHS), [])
    backbone.forward(inputs["input_ids"], inputs["attention_mask"])  # as PEFT calls it
    assert routed(backbone) == 7 * len(LENGTHS)
    assert "hooks have not run" in lines[0]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_around_two_calls_of_the_model(reentrant):
    models = build(output_router_logits=False).train(), ours(build(output_router_logits=False))
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": False})

        def both(scale, model=model):
            return scale * (model(**padded()).loss + model(**batch(1, 0), use_cache=False).loss)

        checkpoint(both, torch.ones((), requires_grad=True), use_reentrant=reentrant).backward()
    close(*map(gradients, models))
    assert routed(models[1]) == sum(LENGTHS) + 28


def test_checkpointing_that_cannot_be_found_computes_everything(lines):
    models = build().train(), ours()
    for model in models:
        for layer in model.model.layers:
            checkpoint_by_hooks(layer.mlp)
        model(**padded(), output_router_logits=False).loss.backward()
    close(*map(gradients, models))
    assert routed(models[1]) == 28
    assert "hooks on saved tensors" in lines[0]


def _training(stage, lora):
    rank, results = dist.get_rank(), []
    for keys in ({}, {"skip_padding": False}):
        config = section(2, stage)
        config["moe_npu"] |= keys
        model = convert(build(), config)
        with restoring_linear():
            engine = start(with_lora(model) if lora else model, config, initialize)
            engine.train()
            losses = []
            for step in range(2):
                losses.append(engine(**padded(step=step, rank=rank)).loss)
                engine.backward(losses[-1])
                engine.step()
            sent = sum(layer.bytes_sent for layer in routing_stats(model).values())
            results.append(((losses, logits(engine.module)), routed(model), sent))
    (found, fewer, fewer_bytes), (expected, tokens, all_bytes) = results
    close(found, expected)
    assert (fewer, tokens) == (2 * sum(LENGTHS), 2 * 28)
    assert fewer_bytes < 0.65 * all_bytes


@pytest.mark.parametrize(("stage", "lora"), [(2, False), (2, True), (3, False)])
def test_training_is_the_same_with_less_sent(ranks, stage, lora):
    ranks(2, _training, stage, lora)


def _read_by_a_label():
    inputs = padded()
    inputs["labels"][1, 5] = 3
    return inputs, sum(LENGTHS) + 4


def _read_by_a_shifted_label():
    inputs = padded()
    shifted = torch.nn.functional.pad(inputs["labels"][:, 1:], (0, 1), value=-100)
    shifted[1, 6] = 3
    return inputs | {"shift_labels": shifted}, sum(LENGTHS) + 5


def _only_the_last_logits():
    inputs = padded()
    inputs["labels"][3, 4] = 3
    return inputs | {"labels": inputs["labels"][:, 3:], "logits_to_keep": 4}, sum(LENGTHS) + 4


@pytest.mark.parametrize("case", [_read_by_a_label, _read_by_a_shifted_label, _only_the_last_logits])
def test_padding_up_to_the_last_label_is_computed(case):
    (inputs, tokens), model = case(), ours()
    close(model(**inputs).loss, build()(**inputs).loss)
    assert routed(model) == tokens


def _reward_model():
    torch.manual_seed(0)
    config = build(pad_token_id=0).config
    return AutoModelForSequenceClassification.from_config(config).to(accelerator.device())


MAY_BE_READ = {
    "no labels": (build, lambda: padded() | {"labels": None}),
    "left padding": (build, lambda: padded(left=True)),
    "hidden states": (build, lambda: padded() | {"output_hidden_states": True}),
    "chosen logits": (build, lambda: padded() | {"logits_to_keep": torch.arange(7).flip(0).to(accelerator.device())}),
    "a reward head": (_reward_model, lambda: padded() | {"labels": torch.ones(4).long().to(accelerator.device())}),
}


@pytest.mark.parametrize("name", MAY_BE_READ)
def test_padding_that_may_be_read_is_computed_and_the_key_is_named(name, lines):
    make, inputs = MAY_BE_READ[name]
    model = ours(make())
    close(model(**inputs()).logits, make()(**inputs()).logits)
    assert routed(model) == 28
    assert ["set moe_npu.skip_padding to true" in line for line in lines] == [True]

    convert(model, {"moe_npu": {"skip_padding": True}})(**inputs())
    assert routed(model) == sum(LENGTHS)


@pytest.mark.parametrize(("keys", "lengths"), [({}, LENGTHS), ({}, [7] * 4), ({"skip_padding": False}, LENGTHS)])
def test_nothing_is_logged_where_nothing_could_be_gained(keys, lengths, lines):
    model = ours(**keys)
    model(**padded(lengths))
    assert routed(model) == (28 if keys else sum(lengths))
    assert not lines


def test_a_skipped_position_gets_zeros_from_the_routed_experts():
    model, outputs = ours(), []
    model.model.layers[0].mlp.register_forward_hook(lambda _module, _args, output: outputs.append(output))
    model(**(inputs := padded()))
    assert torch.equal(outputs[0].any(dim=2), inputs["attention_mask"] == 1)


def test_layers_that_get_other_tokens_compute_them_all(lines):
    models = build(output_router_logits=False), ours(build(output_router_logits=False))
    for model in models:
        for layer in model.model.layers:
            layer.mlp.forward = lambda x, stock=layer.mlp.forward: torch.cat([stock(half) for half in x.chunk(2)])
    close(*(model(**padded()).logits for model in models))
    assert "one for one" in lines[0]


@pytest.mark.parametrize("left", [True, False])
def test_generate_skips_its_prompts_padding(left):
    inputs, model = padded(left=left), ours(build(output_router_logits=False))
    inputs = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    close(*(each.generate(**inputs, **options).logits for each in (model, build(output_router_logits=False))))
    # With padding on the right, the last position is read all the same.
    assert routed(model) == sum(LENGTHS) + (0 if left else 3) + 2 * 4


def _balancing():
    config = section(2)
    config["moe_npu"]["router"] = {"balance": "bias"}
    engine = start(build("deepseek_v3"), config, initialize)
    engine.train()
    engine(**padded(rank=dist.get_rank()))
    assert engine.module.model.layers[0].mlp.experts.balancer.step_load.sum() == K * sum(LENGTHS)


def test_the_balancing_bias_counts_no_padding(ranks):
    ranks(2, _balancing)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_skips_its_own_padding(duplicate):
    model = duplicate(ours())
    model(**padded())
    assert routed(model) == sum(LENGTHS)


def test_a_failed_pass_leaves_no_padding_behind():
    model = ours()
    with pytest.raises(ZeroDivisionError), model.model.norm.register_forward_hook(lambda *_: 1 / 0):
        model(**padded())
    x = torch.randn(4, 7, 16, device=accelerator.device())
    close(model.model.layers[0].mlp(x), build().model.layers[0].mlp(x))


@pytest.mark.parametrize("key", ["skip_padding", "lora_experts"])
def test_npumoe_says_that_the_key_is_not_for_it(key):
    warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match=f"moe_npu.{key} applies to converted transformers models"):
        NPUMoE.from_config({"moe_npu": {"intermediate_size": 8, key: True}}, hidden_size=8)
