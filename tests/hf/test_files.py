"""`hf.from_pretrained` and `hf.save_pretrained`."""

import re
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers import Qwen3MoeForCausalLM

from ds_moe_npu import convert, hf, initialize
from tests.hf.folders import ERNIE, assert_loads_as_transformers_does, write_layouts
from tests.hf.models import build, close, logits, reopen, section
from tests.hf.test_lora import with_lora
from tests.support.training import start


@pytest.mark.parametrize("options", [{"max_shard_size": "8KB"}, {"save_original_format": False}, {"variant": "v"}])
def test_shards_stacks_and_variants_load_in_the_dtype_asked_for(tmp_path, options):
    build().save_pretrained(tmp_path / "in", **options)
    model = hf.from_pretrained(tmp_path / "in", section(1), dtype=torch.bfloat16, variant=options.get("variant"))
    hf.save_pretrained(model, tmp_path / "out")
    close(reopen(tmp_path / "out").state_dict(), build().bfloat16().state_dict(), atol=0, rtol=0)


def _loading_layouts(layouts):
    for folder, options in layouts:
        assert_loads_as_transformers_does(partial(hf.from_pretrained, config=section(2)), folder, **options)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_experts_come_from_the_files_that_transformers_reads(ranks, tmp_path, family):
    ranks(2, _loading_layouts, write_layouts(tmp_path, family))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_what_a_model_keeps_in_fp32_is_not_rounded(tmp_path, dtype):
    load = partial(hf.from_pretrained, config=section(1))
    build("ernie4_5_moe", **ERNIE).save_pretrained(tmp_path / "router")
    assert_loads_as_transformers_does(load, tmp_path / "router", dtype=dtype)
    build().save_pretrained(tmp_path / "experts")
    with mock.patch.object(Qwen3MoeForCausalLM, "_keep_in_fp32_modules_strict", ["layers.1.*.experts"]):
        assert_loads_as_transformers_does(load, tmp_path / "experts", dtype=dtype)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state, key: state.pop(key), "has 8 experts, but .* have 7 tensors"),
        (lambda state, key: state.update({key: state[key][:3]}), r"should have shape \[16, 12\]"),
        (lambda state, _: [state.pop(k) for k in list(state) if ".experts." in k], "no weights for"),
    ],
)
def test_a_missing_or_misshapen_expert_is_named(tmp_path, spoil, message):
    build().save_pretrained(tmp_path)
    state = {key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
    spoil(state, "model.layers.1.mlp.experts.5.down_proj.weight")
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=message):
        hf.from_pretrained(tmp_path, section(1))


def test_an_adapter_is_refused(tmp_path):
    build().save_pretrained(tmp_path / "base")
    with_lora(reopen(tmp_path / "base"), target_parameters=None).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"holds an adapter.*PeftModel\.from_pretrained"):
        hf.from_pretrained(tmp_path / "adapter", section(1), model_class=Qwen3MoeForCausalLM)


def _saving(folder):
    model = hf.from_pretrained(folder, section(2), attn_implementation="eager").to(build().device)
    close(logits(model), logits(build()))

    before, names = sorted(folder.iterdir()), set(load_file(folder / "model.safetensors"))
    with pytest.raises((OSError, RuntimeError), match=r"config\.json"):
        hf.save_pretrained(model, folder / "config.json")
    for parameter in model.parameters():
        parameter.data *= 2
    full_disk = mock.patch("ds_moe_npu.hf.save.write_in_chunks", side_effect=OSError("No space left"))
    with full_disk, pytest.raises((OSError, RuntimeError), match="No space left"):
        hf.save_pretrained(model, folder)
    assert sorted(folder.iterdir()) == before
    close(logits(reopen(folder)), logits(build()))

    dist.barrier()
    hf.save_pretrained(model, folder)
    close(reopen(folder).state_dict(), {key: 2 * value for key, value in build().state_dict().items()}, atol=0, rtol=0)
    assert {name for file in folder.glob("*.safetensors") for name in load_file(file)} == names
    first = [model.state_dict()]
    dist.broadcast_object_list(first)
    with pytest.raises(RuntimeError, match="from rank 0 of ep_size 2") if dist.get_rank() else nullcontext():
        model.load_state_dict(first[0])
    start(model, section(2), initialize).save_16bit_model(folder / "16")
    if dist.get_rank() == 0:
        close(torch.load(folder / "16/pytorch_model.bin"), reopen(folder).cpu().state_dict(), atol=0, rtol=0)


def test_a_save_is_whole_or_fails_on_every_rank_and_leaves_the_old_model(ranks, tmp_path):
    build().save_pretrained(tmp_path)
    ranks(2, _saving, tmp_path)


def _bad_input():
    experts = convert(build(), section(2)).model.layers[0].mlp.experts
    device = next(experts.parameters()).device
    tokens, ids = torch.zeros(3, 16 - dist.get_rank(), device=device), torch.zeros(3, 2, device=device).long()
    with pytest.raises((ValueError, RuntimeError), match=r"layers\.0\.mlp\.experts.*rank 1"):
        experts(tokens, ids, ids.float())


def test_bad_input_on_one_rank_raises_on_all(ranks):
    ranks(2, _bad_input)


def _peak_rise(work):
    def kilobytes(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = kilobytes("VmRSS")
    result = work()
    return result, 1024 * (kilobytes("VmHWM") - before)


def _peaks(folder):
    hf.save_pretrained(hf.from_pretrained(folder / "small", section(4)), folder / "warm")
    model, loading = _peak_rise(lambda: hf.from_pretrained(folder / "large", section(4)))
    return loading, _peak_rise(lambda: hf.save_pretrained(model, folder / "out"))[1]


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's count of peak memory")
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_no_rank_needs_room_for_half_the_model(ranks, tmp_path, family):
    build(family).save_pretrained(tmp_path / "small")
    model = build(family, hidden_size=256, intermediate_size=512, num_local_experts=32, vocab_size=4096)
    model.save_pretrained(tmp_path / "large")
    size = sum(parameter.nbytes for parameter in model.parameters())
    assert max(max(peaks) for peaks in ranks(4, _peaks, tmp_path)) < size / 2


def test_what_a_tool_has_put_around_save_pretrained_still_runs(tmp_path):
    model = build()
    stock = model.save_pretrained

    def save_with_a_note(folder, **options):
        stock(folder, **options)
        Path(folder, "note").write_text("kept")

    model.save_pretrained = save_with_a_note
    hf.save_pretrained(convert(convert(model, section(1)), section(1)), tmp_path)
    assert (tmp_path / "note").read_text() == "kept"
    close(reopen(tmp_path).state_dict(), build().state_dict(), atol=0, rtol=0)
