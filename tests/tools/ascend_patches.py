"""The tools' real patches for Ascend, put on as the tools do it. test_tools.py runs each in that tool's environment."""

import importlib
import sys
import types
from unittest import mock

from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from ds_moe_npu import convert, hf
from tests.hf.models import build, close, logits, section


def test_swift(monkeypatch, tmp_path):
    importlib.import_module("swift.model")
    monkeypatch.setitem(sys.modules, "torch_npu", mock.Mock(spec=[]))  # It is imported, but must not be called.
    patches = importlib.import_module("swift.model.npu_patch.model").QWEN3_MOE_TRANSFORMERS_5_PATCHES
    build().save_pretrained(tmp_path)
    expected = logits(build())
    monkeypatch.setattr(Qwen3MoeExperts, "forward", patches["Qwen3MoeExperts.forward"])
    close(logits(hf.from_pretrained(tmp_path, section(1))), expected)


def test_llamafactory():
    kernel = importlib.import_module("llamafactory.v1.plugins.model_plugins.kernels.ops.mlp.npu_fused_moe")
    model = build()
    for experts in (layer.mlp.experts for layer in model.model.layers):
        experts.forward = types.MethodType(kernel.kernel_moe_mapping["Qwen3MoeForCausalLM"]["Qwen3MoeExperts"], experts)
    close(logits(convert(model, section(1))), logits(build()))
