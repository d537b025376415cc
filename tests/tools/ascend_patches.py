"""The tools' real patches for Ascend. test_tools.py runs each in that tool's environment."""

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
    """It patches after loading, by the name of the class. So it finds only experts that are converted later."""
    kernel = importlib.import_module("llamafactory.v1.plugins.model_plugins.kernels.ops.mlp.npu_fused_moe")
    patches = kernel.kernel_moe_mapping["Qwen3MoeForCausalLM"]
    for model, count in [(convert(build(), section(1)), 0), (build(), 2)]:
        found = [module for module in model.modules() if type(module).__name__ in patches]
        assert len(found) == count
        for module in found:
            module.forward = types.MethodType(patches[type(module).__name__], module)
        close(logits(convert(model, section(1))), logits(build()))
