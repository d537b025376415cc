"""The real Liger, whose kernels run in Triton's interpreter on a CPU, against the same model without Liger or us."""

import contextlib
import copy
import importlib.util
import logging
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers.integrations.liger import apply_liger_kernel

from ds_moe_npu import convert, hf, initialize
from ds_moe_npu.hf.block import blocks
from ds_moe_npu.utils.log import inform_once
from tests.cuda.interpreter import INTERPRETED, _interpret, needs_triton
from tests.hf.models import batch, build, close, reopen, section, train, train_plainly
from tests.hf.test_lora import with_lora
from tests.hf.test_trainer import _isolated, _losses, _trainer
from tests.product.commands import ROOT, python
from tests.support import accelerator
from tests.support.training import start
from tests.tools import tiny_types
from tests.tools.site import interpreted_liger

pytestmark = [needs_triton, pytest.mark.skipif(not importlib.util.find_spec("liger_kernel"), reason="needs Liger")]
LINE = mock.call("our experts take the place of Liger's; its other kernels stay")
TEXT_TYPES = ["deepseek_v2", "deepseek_v3", "deepseek_v4", "gpt_oss", "hunyuan_v1_moe", "mixtral", "qwen3_next"]
# Under transformers 5.27, Liger's fused loss fails on these by itself, and it cannot patch glm4v_moe at all.
MULTIMODAL_TYPES = ["gemma4", "qwen3_5_moe", "qwen3_vl_moe"]
KERNELS = ("cross_entropy", "rms_norm", "rope")


@contextlib.contextmanager
def _liger(model):
    """Gives a function that patches this model's family, and the names of the kernels that run. Undoes the patches."""
    from liger_kernel.transformers import _apply_liger_kernel
    from triton import JITFunction

    launch, launched = _interpret if INTERPRETED else JITFunction.run, set()

    def run(kernel, *arguments, **options):
        launched.add(kernel.fn.__name__)
        return launch(kernel, *arguments, **options)

    home = vars(sys.modules[type(model).__module__])
    with contextlib.ExitStack() as stack:
        stack.callback(home.update, dict(home))
        for kind in (each for name, each in list(home.items()) if "For" in name and isinstance(each, type)):
            stack.enter_context(mock.patch.object(kind, "forward", kind.forward))
        stack.enter_context(mock.patch.object(JITFunction, "run", run))
        for patch in interpreted_liger.patches() if INTERPRETED else ():
            stack.enter_context(patch)
        yield lambda **options: _apply_liger_kernel(model.config.model_type, **options), launched


def _in_order(folder, order):
    """L is Liger, on the model if there is one yet. P is PEFT, C `convert`, and F `hf.from_pretrained`."""
    plain = build(num_hidden_layers=1)
    expected = train_plainly(with_lora(plain) if "P" in order else plain, steps=2)
    inform_once.cache_clear()
    with (
        _liger(reopen(folder)) as (patch_family, launched),
        mock.patch.object(logging.getLogger("ds_moe_npu"), "info") as said,
    ):
        model = None
        for letter in order:
            if letter == "L":
                patch_family() if model is None else apply_liger_kernel(model, None)
            elif letter == "F":
                model = hf.from_pretrained(folder, section(2), attn_implementation="eager").to(accelerator.device())
            else:
                model = {"P": with_lora, "C": lambda each: convert(each, section(2))}[letter](model or reopen(folder))
        close(model.train()(**batch(0, dist.get_rank())).loss.item(), expected[0])  # with no later conversion
        close(train(start(model, section(2), initialize), steps=2), expected)
    assert [block.num_local_experts for block in blocks(model).values()] == [4]
    assert said.call_args_list.count(LINE) == (dist.get_rank() == 0)
    assert all(any(name in each for each in launched) for name in KERNELS), launched
    assert not any("moe" in each for each in launched)
    hf.save_pretrained(model, folder / "tuned")
    if "P" not in order:
        close(reopen(folder / "tuned").state_dict(), plain.state_dict(), atol=1e-3)


@pytest.mark.parametrize("order", ["LF", "LC", "FL", "LFPL", "FLP", "PLC"])
def test_ligers_experts_give_way_in_any_order_and_its_other_kernels_stay(ranks, tmp_path, order):
    build(num_hidden_layers=1).save_pretrained(tmp_path)
    ranks(2, _in_order, tmp_path, order)


def _under_trainer(folder, stage, ep_size):
    options = {"max_steps": 2, "save_strategy": "no"}
    config, model = section(ep_size, stage), build(num_hidden_layers=1)
    expected = _losses(_trainer(copy.deepcopy(model), folder, config, **options))
    with _liger(model) as (_, launched):
        close(_losses(_trainer(model, folder, config, use_liger_kernel=True, **options)), expected)
    assert all(any(name in each for each in launched) for name in KERNELS), launched


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "ep_size"), [(2, 2), (3, 2), (3, 1)])
def test_trainers_own_option_changes_no_loss(ranks, tmp_path, stage, ep_size):
    ranks(2, _isolated, _under_trainer, tmp_path, stage, ep_size)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", TEXT_TYPES + MULTIMODAL_TYPES)
def test_every_family_that_liger_patches_has_the_loss_and_gradients_of_the_plain_model(tmp_path, device, model_type):
    def results(model):
        loss = model.to(device).train()(**tiny_types.batch(model, 0)).loss
        loss.backward()
        return loss, {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}

    def load():
        return hf.from_pretrained(tmp_path, section(1), model_class=type(plain), attn_implementation="eager")

    plain = tiny_types.build(model_type)
    plain.save_pretrained(tmp_path)
    expected, earlier = results(plain), load()
    with _liger(plain) as (patch_family, _):
        options = {"fused_linear_cross_entropy": model_type in TEXT_TYPES}
        patch_family(**options)
        apply_liger_kernel(earlier, options)
        for model in (load(), earlier):
            assert blocks(model)
            close(results(model), expected)


def test_experts_that_are_not_converted_stay_ligers():
    with _liger(build()) as (patch_family, _):
        patch_family()
        experts = build().model.layers[0].mlp.experts
        tokens, ids = torch.ones(3, 16), torch.zeros(3, 2, dtype=torch.long)
        with mock.patch("liger_kernel.transformers.swiglu.LigerFusedMoEFunction") as fused:
            experts(tokens, ids, ids.float())
    fused.apply.assert_called_once()


BEFORE_OUR_IMPORT = """
import sys
from liger_kernel.transformers import apply_liger_kernel_to_qwen3_moe
from peft import LoraConfig, get_peft_model
from tests.hf.models import build, close, logits, section

def tuned():
    lora = LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    return get_peft_model(build(), lora)

model = tuned()
expected = logits(model)
apply_liger_kernel_to_qwen3_moe(rope=False, rms_norm=False, model=model.get_base_model())
assert "ds_moe_npu.hf" not in sys.modules
from ds_moe_npu import convert
close(logits(convert(model, section(1))), expected)
"""


@pytest.mark.slow
def test_liger_may_patch_a_model_before_we_are_imported():
    assert python("-c", BEFORE_OUR_IMPORT, cwd=ROOT).stderr.count("take the place of Liger's") == 1
