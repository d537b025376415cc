"""The moe_npu section: its forms, its errors, and how it reaches a layer."""

import base64
import json
import logging
import sys

import pytest
import torch
from deepspeed.moe.layer import MoE

from ds_moe_npu import MoEConfig, NPUExperts, NPUMoE, convert, initialize
from ds_moe_npu.cli import main
from ds_moe_npu.config import read_ds_config
from ds_moe_npu.enabling.hooks import enable
from ds_moe_npu.utils.log import inform_once, logger
from tests.support.layers import HIDDEN, Gated

WHOLE = {"train_batch_size": 8, "moe_npu": {"num_experts": 8, "k": 2, "drop_tokens": False, "backend": "torch"}}
TEXT = json.dumps(WHOLE, indent=2)
EXPECTED = MoEConfig(**WHOLE["moe_npu"])
FILES = {
    "clean": TEXT.encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16 without bom": TEXT.encode("utf-16-be"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "comments": TEXT.replace('"k"', '// two\n/* choices */ # each\n"k"').encode(),
    "latin-1 comment": TEXT.replace('"k"', '// größer\n"k"').encode("latin-1"),
    "gbk comment": TEXT.replace('"k"', '/* 专家 */ # 数量乗\n"k"').encode("gbk"),
    "trailing comma": TEXT.replace('"torch"', '"torch",').encode(),
    "quoted number": TEXT.replace('"num_experts": 8', '"num_experts": "8"').encode(),
    "whole float": TEXT.replace('"num_experts": 8', '"num_experts": 8.0').encode(),
}


@pytest.mark.parametrize("form", FILES)
def test_file_reads_as_the_clean_one(tmp_path, form):
    path = tmp_path / "ds_config.json"
    path.write_bytes(FILES[form])
    assert MoEConfig.load(path) == MoEConfig.load(str(path)) == EXPECTED


@pytest.mark.parametrize("config", [WHOLE, TEXT, base64.urlsafe_b64encode(TEXT.encode()).decode(), EXPECTED])
def test_other_forms_read_the_same(config):
    assert MoEConfig.load(config) == EXPECTED


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"moe_npu": {"num_expert": 8}}, "moe_npu.num_expert is not a key. The nearest is 'num_experts'"),
        ({"moe-npu": {}}, "section 'moe-npu'. The nearest valid name is 'moe_npu'"),
        ({"npu_moe": {}}, "nearest valid name"),
        ({"moe_nup": {}}, "nearest valid name"),
        ({"num_experts": 8}, "belong inside a section"),
        ({"train_batch_size": 8, "num_experts": 8, "ep_size": 2}, r"Found \['num_experts', 'ep_size'\] at the top"),
        ({"moe_npu": {"k": 2}, "router": {"score": "sigmoid"}}, r"Found \['router'\] at the top"),
        ({"fp16": {"moe_npu": {"num_experts": 8}}}, "has fp16.moe_npu. Move"),
        ({"moe_npu": {"score": "sigmoid"}}, "moe_npu.score is in the wrong place. .* in moe_npu.router"),
        ({"moe_npu": {"router": {"k": 2}}}, "moe_npu.router.k is in the wrong place"),
        ({"moe_npu": [1]}, "should be an object"),
        ({"moe_npu": {"k": 0}}, "moe_npu.k is 0, but it should be greater than or equal to 1"),
        ({"moe_npu": {"k": True}}, "moe_npu.k is True, but it should be a number"),
        ({"moe_npu": {"k": 2.5}}, "moe_npu.k is 2.5"),
        ({"moe_npu": {"num_experts": 10**9}}, "num_experts is 1000000000, but .* 16384"),
        ({"moe_npu": {"intermediate_size": 10**9}}, "intermediate_size is 1000000000, but .* 65535"),
        ({"moe_npu": {"capacity_factor": float("nan")}}, "capacity_factor is nan"),
        ({"moe_npu": {"backend": "auto"}}, "backend is 'auto', but it should be 'ascend', 'cpu', 'cuda' or 'torch'"),
        ('{"moe_npu": {"k": 1, "k": 2}}', "the key 'k' appears twice"),
        ('{"moe_npu": {"k": 1', "not a valid ds_config"),
    ],
)
def test_bad_config_is_named(config, message):
    with pytest.raises(ValueError, match=message):
        MoEConfig.load(config)


@pytest.mark.parametrize(
    "others",
    [
        {"hidden_size": 4096, "intermediate_size": 11008, "backend": "nccl", "schedule": {"warmup": 5}},
        {"moe": {"num_experts": 4, "ep_size": 2}, "compile": {"backend": "torch"}, "router": {"port": 80}},
        {"num_experts": 8, "ep_size": 1, "wandb": {"project": "moe_npu"}, "levels": {"moe_npu": "info"}},
    ],
)
def test_like_named_keys_of_others_are_left_alone(others):
    assert MoEConfig.load({**WHOLE, **others}) == EXPECTED


def test_top_level_keys_that_the_script_passes_on_are_not_lost():
    config = {"train_batch_size": 8, "num_experts": 8, "k": 2}
    with pytest.raises(ValueError, match=r"Found \['k'\] at the top"):
        NPUMoE(HIDDEN, Gated(), num_experts=8, config=config)
    assert NPUMoE(HIDDEN, Gated(), num_experts=8, k=2, config=config).num_experts == 8
    assert convert(MoE(HIDDEN, Gated(), num_experts=8, k=2), config).deepspeed_moe.gate.k == 2


@pytest.mark.parametrize(
    ("config", "encoding"),
    [
        ({"csv_monitor": {"output_path": "日志"}}, "gbk"),
        ({"tags": ["größer"]}, "cp1252"),
        ({"größer": {}}, "cp1252"),
        ({"name": "表"}, "shift_jis"),  # its second byte is a backslash
    ],
)
def test_no_code_page_is_guessed(tmp_path, config, encoding):
    path, text = tmp_path / "ds_config.json", json.dumps(config, ensure_ascii=False)
    for readable in ("utf-8", "utf-16"):
        path.write_text(text, readable)
        assert read_ds_config(path) == config
    path.write_text(text, encoding)
    with pytest.raises(ValueError, match=r"ds_config\.json .* Save the file as UTF-8"):
        read_ds_config(path)


def test_too_many_experts_are_refused_before_they_are_copied():
    with pytest.raises(ValueError, match="num_local_experts is 16385, but it should be from 1 to 16384"):
        NPUExperts(torch.nn.Identity(), 16385)


def test_missing_or_empty_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere\.json"):
        MoEConfig.load("nowhere.json")
    (tmp_path / "empty.json").touch()
    with pytest.raises(ValueError, match=r"empty\.json is empty"):
        MoEConfig.load(tmp_path / "empty.json")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": 0}, "moe_npu.k is 0"),
        ({"k": 5}, "moe_npu.k is 5, but num_experts is only 4"),
        ({"ep_size": 3}, "ep_size is 3, which does not divide num_experts, 4. Use 1, 2 or 4"),
        ({"num_experts": 10**9}, "16384"),
        ({"noisy_gate_policy": "jitter"}, "'Jitter'"),
    ],
)
def test_bad_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        NPUMoE(HIDDEN, Gated(), **{"num_experts": 4, **arguments})


@pytest.fixture
def logged(caplog):
    inform_once.cache_clear()
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, logger.name):
        yield caplog
    logger.removeHandler(caplog.handler)


@pytest.mark.parametrize(
    ("argv", "experts"),
    [
        (["--deepspeed", "--deepspeed_config", "{}"], 8),
        (["--deepspeed_config={}"], 8),
        (["--deepspeed", "{}"], 8),
        (["--deepspeed", "corpus.txt"], 1),
        (["--deepspeed"], 1),
    ],
)
def test_layer_finds_the_file_on_the_command_line(tmp_path, monkeypatch, logged, argv, experts):
    path = tmp_path / "ds.json"
    path.write_text(TEXT)
    monkeypatch.setattr(sys, "argv", ["train.py", *(word.format(path) for word in argv)])
    assert [NPUMoE(HIDDEN, Gated()).num_experts for _ in range(2)] == [experts] * 2
    assert len(set(logged.messages)) == 1
    assert (str(path) if experts == 8 else "the defaults") in logged.messages[0]
    assert NPUMoE(HIDDEN, Gated(), config={"moe_npu": {"num_experts": 3}}).num_experts == 3


def test_explicit_argument_wins_even_if_it_is_the_default(logged):
    gate = NPUMoE(HIDDEN, Gated(), k=1, config=WHOLE).deepspeed_moe.gate
    assert (gate.k, gate.drop_tokens) == (1, False)
    assert "a layer's own k=1 overrides moe_npu.k=2" in logged.messages


def test_back_end_asked_for_by_name_is_never_replaced():
    layer = NPUMoE(HIDDEN, Gated(), config={"moe_npu": {"backend": "ascend"}})
    with pytest.raises(RuntimeError, match="backend is 'ascend', which cannot be used: the tensors are on 'cpu'"):
        layer(torch.ones(2, HIDDEN))


def test_from_config_needs_a_width():
    with pytest.raises(ValueError, match="intermediate_size is not set"):
        NPUMoE.from_config(WHOLE, HIDDEN)


def _nested(depth):
    return '{"moe_npu": {}, "a": ' + "[" * (depth - 1) + "0" + "]" * (depth - 1) + "}"


def _oversized(form, folder):
    if form == "file":
        (folder / "deep.json").write_text(_nested(2000))
        return folder / "deep.json"
    if form in ("text", "base64"):
        return _nested(2000) if form == "text" else base64.urlsafe_b64encode(_nested(2000).encode()).decode()
    config = {"moe_npu": {}}
    if form == "cyclic":
        config["a"] = ([config],)
    for _ in range({"deep": 2000, "repeated": 25}.get(form, 0)):
        config["a"] = [config.get("a")] * (2 if form == "repeated" else 1)
    return config


ENTRANCES = {
    "layer": lambda config: NPUMoE(HIDDEN, Gated(), config=config),
    "initialize": lambda config: initialize(model=MoE(HIDDEN, Gated()), config=config),
    "enable": enable,
}


@pytest.mark.timeout(60)
@pytest.mark.parametrize("entrance", ENTRANCES)
@pytest.mark.parametrize("form", ["deep", "cyclic", "repeated", "file", "text", "base64"])
def test_oversized_config_is_refused(tmp_path, form, entrance):
    with pytest.raises(ValueError, match="more than 100,000 values" if form == "repeated" else "more than 32 levels"):
        ENTRANCES[entrance](_oversized(form, tmp_path))


@pytest.mark.parametrize("form", ["file", "text", "base64"])
def test_run_refuses_an_oversized_config(tmp_path, capsys, form):
    assert main(["run", "--config", str(_oversized(form, tmp_path)), "--", "true"]) == 1
    assert "more than 32 levels" in capsys.readouterr().err


def test_config_may_have_32_levels():
    assert read_ds_config(_nested(32)) == json.loads(_nested(32))
    with pytest.raises(ValueError, match="more than 32 levels"):
        read_ds_config(_nested(33))
