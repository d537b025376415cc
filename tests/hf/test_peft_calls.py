"""Random sequences of PEFT's calls give on a converted model what they give on the unconverted one."""

import random
import warnings

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

from ds_moe_npu import convert, hf
from tests.hf.models import build, close, logits, reopen, section

# By the number of ranks. Widen them to search further, as after a new release of PEFT.
SEEDS = {1: [0, 2, 7, 25], 2: [3, 13, 20]}
LENGTH = 10
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
TARGETS = [
    {"target_modules": ["q_proj"], "target_parameters": EXPERTS},
    {"target_modules": ["q_proj", "o_proj"], "target_parameters": EXPERTS, "modules_to_save": ["lm_head"]},
    {"target_modules": ["o_proj"], "trainable_token_indices": [1, 2, 3]},
    {"target_modules": ["o_proj", "embed_tokens"]},
]


def _model():
    return build(num_hidden_layers=1)


def _lora(targets):
    return LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **targets)


def _stored_adapter(folder, targets):
    torch.manual_seed(1)
    model = get_peft_model(_model(), _lora(targets))
    for weight in model.parameters():
        if weight.requires_grad:  # A copy in modules_to_save must differ from its original.
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return str(folder)


def _calls(draw, model, new, stored):
    """The calls that apply to `model` now, by name. A call returns a model if that takes the place of its own."""
    targets, path = draw.choice(TARGETS), draw.choice(stored)
    names = sorted(getattr(model, "peft_config", ()))
    if not names:
        return {
            "get_peft_model": lambda m: get_peft_model(m, _lora(targets)),
            "PeftModel.from_pretrained": lambda m: PeftModel.from_pretrained(m, path),
            "transformers' add_adapter": lambda m: m.add_adapter(_lora(targets), new),
            "transformers' load_adapter": lambda m: m.load_adapter(path, new),
        }
    one, some = draw.choice(names), draw.sample(names, min(2, len(names)))
    calls = {
        f"load_adapter {path[-1]}": lambda m: m.load_adapter(path, new),
        f"set_adapter {one}": lambda m: m.set_adapter(one),
    }
    if len(names) > 1:
        calls[f"delete_adapter {one}"] = lambda m: m.delete_adapter(one)
    if not isinstance(model, PeftModel):
        return calls | {
            f"add_adapter {targets}": lambda m: m.add_adapter(_lora(targets), new),
            "disable_adapters": lambda m: m.disable_adapters(),
            "enable_adapters": lambda m: m.enable_adapters(),
        }
    return calls | {
        f"add_adapter {targets}": lambda m: m.add_adapter(new, _lora(targets)),
        f"add_weighted_adapter {one}": lambda m: m.add_weighted_adapter([one, one], [0.5, 2], new, "cat"),
        f"set_adapter {some}": lambda m: m.base_model.set_adapter(some),
        "merge_adapter": lambda m: m.merge_adapter(),
        f"merge_adapter {[one]}": lambda m: m.merge_adapter([one], safe_merge=True),
        "unmerge_adapter": lambda m: m.unmerge_adapter(),
        "disable_adapter_layers": lambda m: m.disable_adapter_layers(),
        "enable_adapter_layers": lambda m: m.enable_adapter_layers(),
        **draw.choice([{"unload": lambda m: m.unload()}, {"merge_and_unload": lambda m: m.merge_and_unload()}]),
    }


def _outcome(call, model):
    """The model to go on with, and the type of any error. PEFT refuses many calls, and must then refuse ours too."""
    torch.manual_seed(2)
    try:
        result = call(model)
    except Exception as error:
        return model, type(error)
    return result if isinstance(result, torch.nn.Module) else model, None


def _adapters_in(folder):
    return {str(file.relative_to(folder)): load_file(file) for file in folder.rglob("adapter_model.safetensors")}


def _compare(ours, plain, folder):
    """Both exports must give the model as it runs. They come first, since a forward pass may unmerge adapters."""
    hf.save_pretrained(ours, folder / "whole")
    handed_over = _model()
    handed_over.load_state_dict(dict(hf.named_weights(ours)))
    for model in (ours, handed_over, reopen(folder / "whole")):
        close(logits(model), logits(plain))
    if getattr(plain, "peft_config", None):
        errors = [_outcome(lambda m: m.save_pretrained(folder / "plain"), plain)[1] if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(errors)
        if errors == [None]:
            ours.save_pretrained(folder / "ours" / str(dist.get_rank()))
            dist.barrier()
            close(_adapters_in(folder / "ours" / "0"), _adapters_in(folder / "plain"))


def _run(seed, folder, stored):
    draw, history = random.Random(seed), []
    ours, plain = convert(_model(), section(dist.get_world_size())), _model()
    for step in range(LENGTH):
        name, call = draw.choice(list(_calls(draw, plain, f"adapter{step}", stored).items()))
        history.append(name)
        (ours, our_error), (plain, error) = _outcome(call, ours), _outcome(call, plain)
        try:
            assert our_error == error
            if _outcome(logits, plain)[1]:  # PEFT has left its own model unusable.
                return
            _compare(ours, plain, folder / f"{seed}-{step}")
        except Exception as failure:
            raise AssertionError(f"Sequence {seed}: {history}") from failure


def _sequences(folder, seeds):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PEFT warns of most unusual orders.
        stored = [_stored_adapter(folder / str(dist.get_rank()) / str(i), each) for i, each in enumerate(TARGETS)]
        for seed in seeds:
            _run(seed, folder, stored)


@pytest.mark.parametrize("world", [1, 2])
def test_calls_in_any_order_give_what_they_give_unconverted(ranks, tmp_path, world):
    ranks(world, _sequences, tmp_path, SEEDS[world])


def _half_merged(folder):
    ours, plain = convert(_model(), section(1)), _model()
    for call in (
        lambda m: get_peft_model(m, _lora(TARGETS[0])),
        lambda m: m.add_adapter("second", _lora(TARGETS[0])),
        lambda m: m.merge_adapter(["second"]),
    ):
        (ours, our_error), (plain, error) = _outcome(call, ours), _outcome(call, plain)
        if error:  # Older releases of PEFT allow one adapter on the experts.
            assert our_error == error
            return
    _compare(ours, plain, folder)


def test_an_active_adapter_is_left_out_while_another_is_merged(ranks, tmp_path):
    ranks(1, _half_merged, tmp_path)


def _a_copy_of_an_inactive_adapter(folder):
    ours, plain = convert(_model(), section(1)), _model()
    for call in (
        lambda m: get_peft_model(m, _lora(TARGETS[0])),
        lambda m: m.add_adapter("second", _lora({"target_modules": ["o_proj"], "modules_to_save": ["lm_head"]})),
        lambda m: m.set_adapter("default"),
        lambda m: m.enable_adapter_layers(),  # as at the end of `disable_adapter()`
    ):
        (ours, _), (plain, _) = _outcome(call, ours), _outcome(call, plain)
    assert "second" in ours.lm_head.modules_to_save
    _compare(ours, plain, folder)


def test_a_module_that_only_an_inactive_adapter_has_copied_is_saved_as_it_was(ranks, tmp_path):
    ranks(1, _a_copy_of_an_inactive_adapter, tmp_path)
