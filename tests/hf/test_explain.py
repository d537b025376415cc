"""`explain(model)` over every kind of MoE layer."""

import re

import pytest
from deepspeed.moe.layer import MoE
from torch import nn

from ds_moe_npu import NPUMoE, convert, explain, hf, initialize  # noqa: F401  (hf registers our implementation)
from tests.hf.models import build, restoring_linear, section, train
from tests.hf.test_lora import with_lora
from tests.support.training import start

NAMES = ["model.layers.0.mlp.experts", "model.layers.1.mlp.experts"]


def _entries(model):
    found = re.findall(r"^(\S.*)\n((?:  .*\n)+)", explain(model) + "\n", re.MULTILINE)
    return {name: "\n".join(line[2:] for line in text.splitlines()) for name, text in found}


def _mlp():
    return nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 8))


def test_every_kind_of_layer_is_listed_once_by_its_name():
    kernels, patched = build(), build(num_hidden_layers=1)
    kernels.set_experts_implementation("ds_moe_npu")
    patched.set_experts_implementation("ds_moe_npu")
    patched.model.layers[0].mlp.experts.forward = lambda tokens, *_: tokens
    layers = {
        "ours": NPUMoE(8, _mlp(), 4),
        "stock": MoE(8, _mlp(), 4),
        "converted": convert(build(), section(1)).model.layers[0].mlp,
        "kernels": kernels.model.layers[0].mlp,
        "plain": build().model.layers[0].mlp,
        "patched": patched.model.layers[0].mlp,
        "unknown": nn.ModuleDict({"experts": nn.ModuleList([_mlp()])}),
        "dense": _mlp(),
    }
    entries = _entries(nn.ModuleDict(layers))
    assert entries.pop("ours") == layers["ours"].explain()
    assert entries.pop("converted.experts") == entries.pop("kernels.experts") == layers["converted"].experts.explain()
    assert "experts: grouped matmul (fused gated MLP, silu)" in layers["converted"].experts.explain()
    cures = {
        "stock": r"DeepSpeed's MoE.*ds_moe_npu\.convert",
        "plain.experts": r"'eager'.*ds_moe_npu\.convert",
        "patched.experts": "forward has been replaced",
        "unknown": "ModuleDict cannot be converted.*NPUMoE",
    }
    assert entries.keys() == cures.keys()
    for name, cure in cures.items():
        assert re.match(f"not on ds_moe_npu: .*{cure}", entries[name])


def test_a_layer_by_itself_a_dense_model_and_something_else():
    assert list(_entries(NPUMoE(8, _mlp(), 4))) == ["NPUMoE"]
    assert explain(_mlp()) == "Sequential has no MoE layer."
    with pytest.raises(TypeError, match="a model or its engine, not tuple"):
        explain((_mlp(), None))


def test_adapters_are_mentioned_while_they_run():
    model = with_lora(convert(build(), section(1)))
    assert explain(model).count("with LoRA") == 2
    with model.disable_adapter():
        assert "LoRA" not in explain(model)


@restoring_linear()
def _engines():
    for config, schedule in [(section(2), "pipelined"), (section(2), "blocking"), (section(1, 3), None)]:
        config["moe_npu"] |= {"backend": "torch"} | ({"schedule": schedule} if schedule else {})
        engine = start(build(), config, initialize)
        train(engine, 1)
        entries = _entries(engine)
        assert list(entries) == NAMES
        for text in entries.values():
            assert re.match(rf"back end: torch.*\nexperts: grouped matmul.*silu.*\nschedule: {schedule or ''}", text)
        engine.destroy()


def test_an_engine_is_explained_with_the_settings_of_its_config(ranks):
    ranks(2, _engines)
