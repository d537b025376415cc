"""A release of transformers or PEFT that lacks one of the private names that we use."""

import ast
import copy
import importlib
from pathlib import Path

import pytest

import ds_moe_npu
from ds_moe_npu import convert, hf
from ds_moe_npu.utils.private import PEFT, TRANSFORMERS
from tests.hf.models import build, close, logits, section
from tests.hf.test_lora import with_lora


def _remove(monkeypatch, table, name):
    """Only from our sight: the library itself still uses it."""
    monkeypatch.setitem(table.names, name, ("builtins", table.names[name][1]))


@pytest.mark.parametrize("table", [TRANSFORMERS, PEFT], ids=lambda table: table.package)
def test_a_tested_release_has_every_name(table):
    if table.untested:
        pytest.skip(table.untested)
    assert table.missing() == []


def test_no_private_name_is_imported():
    imported = set()
    for file in Path(ds_moe_npu.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in ("transformers", "peft"):
                imported.update(alias.name for alias in node.names)
    assert "PreTrainedModel" in imported
    assert not {name for name in imported if name.startswith("_") or name in TRANSFORMERS.names or name in PEFT.names}


def test_without_a_name_for_loading_a_model_still_converts_and_saves(monkeypatch, tmp_path):
    _remove(monkeypatch, TRANSFORMERS, "rename_source_key")
    hf.save_pretrained(convert(build(), section(1)), tmp_path)
    with pytest.raises(RuntimeError, match=r"transformers .* has no .*rename_source_key.*hf\.from_pretrained.*5\.27"):
        hf.from_pretrained(tmp_path, section(1))


def test_without_a_name_for_saving_a_model_still_loads_and_the_folder_stays(monkeypatch, tmp_path, device):
    _remove(monkeypatch, TRANSFORMERS, "revert_weight_conversion")
    build().save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=r"has no .*revert_weight_conversion.*saving.*5\.27"):
        hf.save_pretrained(convert(build("mixtral"), section(1)), tmp_path)
    close(logits(hf.from_pretrained(tmp_path, section(1)).to(device)), logits(build()))


@pytest.mark.parametrize(("table", "version"), [(TRANSFORMERS, "4.57.1"), (TRANSFORMERS, "5.5.4"), (PEFT, "0.17.1")])
def test_an_older_release_gets_a_message_with_the_versions(monkeypatch, table, version):
    older = copy.copy(table)
    vars(older).pop("untested", None)
    older.version = version
    monkeypatch.setattr(table, "__dict__", vars(older))
    with pytest.raises(ImportError, match=rf"needs {table.package} {table.tested[0]} or later, but {version} is"):
        with_lora(convert(build(), section(1))) if table is PEFT else importlib.reload(ds_moe_npu.hf)


def test_without_a_name_for_the_experts_adapters_others_still_run(monkeypatch):
    _remove(monkeypatch, PEFT, "ParamWrapper")
    options = {"target_parameters": None, "init_lora_weights": False}
    close(logits(with_lora(convert(build(), section(1)), **options)), logits(with_lora(build(), **options)))
    with pytest.raises(RuntimeError, match=r"peft .* has no .*ParamWrapper.*LoRA on converted experts.*0\.22"):
        logits(with_lora(convert(build(), section(1))))
