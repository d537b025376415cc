"""The manual's snippets run, its commands and configs are valid, and its links lead somewhere."""

import json
import os
import re
import shlex

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

import ds_moe_npu
from ds_moe_npu import MoEConfig, cli, hf
from ds_moe_npu.config import DecodeConfig, RouterConfig
from tests.product.commands import ROOT
from tests.support import accelerator
from tests.support.layers import HIDDEN, build, tokens
from tests.support.ranks import Pool
from tests.support.training import Model

PAGES = {path.name: path for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
# The snippets are written for a real job. These make them fit two ranks and a few seconds.
SCALED_DOWN = {
    '"ep_size": 8': '"ep_size": 2',
    '"lr": 1e-5': '"lr": 1e-5, "torch_adam": True',
    'TrainingArguments("out",': 'TrainingArguments("out", max_steps=1, per_device_train_batch_size=4, use_cpu=on_cpu,',
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def for_decoding():
    layer = build(section={"decode": {}}, ep_size=2, k=2)
    model = torch.nn.Sequential(torch.nn.Embedding(9, HIDDEN), layer).to(accelerator.device())
    x = tokens(3)
    weights, ids = x[:, :4].topk(2)
    buffer = {"ep_group": dist.group.WORLD, "x": x, "expert_ids": ids.int(), "weights": weights, "num_experts": 4}
    return {"model": model, "steps": 2, "input_ids": ids, "expert_weights": tokens(2, HIDDEN), **buffer}


def for_checkpoints():
    if dist.get_rank() == 0:
        os.mkdir("OUT_DIR")
        save_file(Model().state_dict(), "OUT_DIR/model.safetensors")
    return {"model": Model()}


def for_hugging_face():
    from transformers import Trainer, TrainingArguments

    from tests.hf import models

    if dist.get_rank() == 0:
        models.build().save_pretrained("model")
        with open("ds_config.json", "w") as file:
            json.dump(
                {
                    "train_micro_batch_size_per_gpu": "auto",
                    "zero_optimization": {"stage": 2},
                    "moe_npu": {"ep_size": 2},
                },
                file,
            )
    data = [dict.fromkeys(("input_ids", "labels"), torch.arange(7))] * 8
    on_cpu = accelerator.device().type == "cpu"
    return {"name": "model", "data": data, "on_cpu": on_cpu, "Trainer": Trainer, "TrainingArguments": TrainingArguments}


def for_reinforcement_learning():
    from tests.hf import models

    model = ds_moe_npu.convert(models.build(output_router_logits=False), {"moe_npu": {"ep_size": 2, "decode": {}}})
    ids = models.batch(0, dist.get_rank())["input_ids"]
    return {"model": model, "prompts": ids, "prompt_mask": torch.ones_like(ids), "hf": hf, "send": {}.__setitem__}


# What a page takes for granted.
GIVEN = {
    "decoding.md": for_decoding,
    "checkpoints.md": for_checkpoints,
    "hugging-face.md": for_hugging_face,
    "reinforcement-learning.md": for_reinforcement_learning,
}


def run_snippets(page, folder):
    os.chdir(folder)
    names = {
        "torch": torch,
        **{name: getattr(ds_moe_npu, name) for name in ds_moe_npu.__all__},
        **GIVEN.get(page, dict)(),
    }
    dist.barrier()
    for snippet in blocks(page, "python"):
        for real, small in SCALED_DOWN.items():
            snippet = snippet.replace(real, small)
        exec(snippet, names)
    return names["model"].moe.explain() if page == "migrating.md" else None


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in sorted(PAGES) if blocks(page, "python")])
def test_python_snippets_run(page, tmp_path):
    pool = Pool(2)
    try:
        explained = pool.run(run_snippets, page, tmp_path)[0]
    finally:
        pool.close()
    if explained is not None and accelerator.device().type == "cpu":
        assert explained + "\n" in blocks(page, "text")


@pytest.mark.parametrize("text", [text for page in sorted(PAGES) for text in blocks(page, "json")])
def test_configs_are_valid(text):
    assert MoEConfig.load(text).num_experts == json.loads(text)["moe_npu"].get("num_experts", 1)


@pytest.mark.parametrize("page", sorted(PAGES))
def test_commands_files_and_links_exist(page):
    text = PAGES[page].read_text()
    for target in re.findall(r"\bmake (demo|finetune|grpo|quick|lint|test[\w-]*)", text):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    for path in re.findall(r"\b(?:benchmarks|configs|examples)/[\w./]+\.(?:py|json|yaml)\b", text):
        assert (ROOT / path).is_file()
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if line.startswith("ds_moe_npu ") and "[" not in line:
            assert cli._parser().parse_args(shlex.split(line.partition(">")[0], comments=True)[1:]).command
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        linked = PAGES[page].parent / file if file else PAGES[page]
        assert linked.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def entries(page):
    """The names that head a row of one of the page's tables. A mention in passing is no entry."""
    cells = "".join(re.findall(r"^\|([^|]*)", PAGES[page].read_text(), re.MULTILINE))
    return set(re.findall(r"`(?:ds_moe_npu\.|hf\.)?(\w+)[`(.]", cells))


def test_every_key_and_public_name_is_documented():
    for key in [*MoEConfig.model_fields, *RouterConfig.model_fields, *DecodeConfig.model_fields]:
        assert f"`{key}`" in PAGES["configuration.md"].read_text()
    assert {*ds_moe_npu.__all__, *ds_moe_npu.ops.__all__} - entries("interface.md") == set()
    assert {*hf.__all__} - entries("interface.md") - entries("hugging-face.md") == set()
