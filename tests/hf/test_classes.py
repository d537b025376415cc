"""Which class `hf.from_pretrained` loads, and classes with heads and towers. `tests/tools` walks every model type."""

import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from transformers import AutoModel, AutoModelForImageTextToText, AutoModelForSequenceClassification

from ds_moe_npu import hf, initialize
from tests.hf.models import batch, build, close, section, train, train_plainly
from tests.support import accelerator
from tests.support.training import start
from tests.tools import tiny_types

_REWARD = {"num_labels": 1, "pad_token_id": 0, "attn_implementation": "eager"}


def _open_plainly(model_class, folder):
    model, report = model_class.from_pretrained(folder, experts_implementation="eager", output_loading_info=True)
    assert not any(report.values()), report
    return model.to(accelerator.device())


class _Scored(torch.nn.Module):
    """Turns a batch for a language model into one for a reward model."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, labels):
        return self.model(input_ids, labels=labels[:, 0] / 50)


def _reward_model(folder):
    reward = AutoModelForSequenceClassification
    model, report = hf.from_pretrained(
        folder / "causal", section(2), model_class=reward, output_loading_info=True, **_REWARD
    )
    plain, due = reward.from_pretrained(
        folder / "causal", experts_implementation="eager", output_loading_info=True, **_REWARD
    )
    assert report == due
    assert torch.equal(
        *(each.model.layers[0].mlp.experts.down_proj[at] for each, at in [(model, 0), (plain, 4 * dist.get_rank())])
    )
    assert 0.1 < model.score.weight.std() < 0.6  # The new head is initialised.

    # Each rank has drawn a head of its own, and the engine gives them all rank 0's.
    engine = start(_Scored(model), section(2), initialize)
    plain.to(accelerator.device()).score.load_state_dict(model.score.state_dict())
    close(train(engine), train_plainly(_Scored(plain)))

    hf.save_pretrained(model, folder / "reward")
    close(_open_plainly(reward, folder / "reward").state_dict(), plain.state_dict())
    again = hf.from_pretrained(folder / "reward", section(2), model_class=reward).to(accelerator.device())
    close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
    ids = batch(9, 0)["input_ids"]
    close(again(ids).logits, plain.eval()(ids).logits)


def test_a_reward_head_on_a_causal_folder_trains_saves_and_reloads(ranks, tmp_path):
    build(output_router_logits=False).save_pretrained(tmp_path / "causal")
    ranks(2, _reward_model, tmp_path)


def _tiny(model_type, model_class=None):
    if model_class:
        return model_class.from_config(build(model_type).config)
    return tiny_types.build(model_type)


@pytest.mark.parametrize(
    ("model_type", "saved_as", "asked", "loaded", "left_out"),
    [
        ("mixtral", None, None, "MixtralForCausalLM", False),
        ("mixtral", AutoModel, None, "MixtralForCausalLM", False),
        ("mixtral", AutoModelForSequenceClassification, None, "MixtralForCausalLM", True),
        ("mixtral", None, AutoModel, "MixtralModel", False),
        ("qwen3_vl_moe", None, None, "Qwen3VLMoeForConditionalGeneration", False),
        ("qwen3_5_moe", None, None, "Qwen3_5MoeForCausalLM", True),
        ("qwen3_5_moe", None, AutoModelForImageTextToText, "Qwen3_5MoeForConditionalGeneration", False),
    ],
)
def test_the_class_chosen_and_the_warning_about_what_it_lacks(tmp_path, model_type, saved_as, asked, loaded, left_out):
    (saved := _tiny(model_type, saved_as)).save_pretrained(tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = hf.from_pretrained(tmp_path, section(1), model_class=asked)
    assert type(model) is getattr(transformers, loaded)
    ours = [str(each.message) for each in caught if "is left out" in str(each.message)]
    assert [f"Pass model_class={type(saved).__name__} " in message for message in ours] == [True] * left_out
    if type(model) is type(saved):
        hf.save_pretrained(model, tmp_path / "out")
        close(_open_plainly(type(saved), tmp_path / "out").cpu().state_dict(), saved.state_dict(), atol=0, rtol=0)


def test_experts_are_not_reported_as_unused_by_a_model_that_sets_its_own_list_of_such_keys(tmp_path):
    tiny_types.build("gemma4_text").save_pretrained(tmp_path)
    _, report = hf.from_pretrained(tmp_path, section(1), model_class=AutoModel, output_loading_info=True)
    assert not any(report.values()), report


@pytest.mark.parametrize("original_format", [True, False])
def test_two_stacks_that_are_stored_as_one_list_load_and_save(tmp_path, original_format):
    (saved := tiny_types.build("ernie4_5_vl_moe")).save_pretrained(tmp_path, save_original_format=original_format)
    hf.save_pretrained(hf.from_pretrained(tmp_path, section(1)), tmp_path / "out")
    close(_open_plainly(type(saved), tmp_path / "out").cpu().state_dict(), saved.state_dict(), atol=0, rtol=0)
