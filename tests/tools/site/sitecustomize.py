"""On PYTHONPATH for the tools' commands, with or without us. It also shows that `ds_moe_npu run` keeps such a file."""

import functools
import os
import re
import sys
from pathlib import Path

from wrapt import when_imported

import tests.support.site.sitecustomize  # noqa: F401


@when_imported("deepspeed")
def _use_gloo_alone(deepspeed):
    """Each environment would spend over a minute compiling DeepSpeed's all-reduce through shared memory."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


@when_imported("transformers.trainer")
def _count_experts(module):
    """For a trainer that has a reference model, each rank writes how many experts it holds of both."""
    stock = module.Trainer.train

    @functools.wraps(stock)
    def train(self, *args, **kwargs):
        if getattr(self, "ref_model", None) is not None:
            held = (f"{name}: {_experts_in(getattr(self, name))}" for name in ("model", "ref_model"))
            Path(self.args.output_dir, f"experts-of-rank-{os.environ['RANK']}").write_text(", ".join(held))
        return stock(self, *args, **kwargs)

    module.Trainer.train = train


@when_imported("liger_kernel.transformers.monkey_patch")
def _interpret_liger(_module):
    """Under TRITON_INTERPRET=1. Each rank names the kernels that it runs."""
    import interpreted_liger
    from triton.runtime.interpreter import InterpretedFunction

    for patch in interpreted_liger.patches():
        patch.start()
    stock, say = InterpretedFunction.rewrite, functools.cache(lambda name: sys.stderr.write(f"interpreting {name}\n"))

    def rewrite(kernel):
        say(kernel.fn.__name__)
        return stock(kernel)

    InterpretedFunction.rewrite = rewrite


def _experts_in(model):
    weights = (weight for name, weight in model.named_parameters() if name.endswith("down_proj"))
    return sum(weight.shape[:-2].numel() for weight in weights)


def _bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _measure_loading(folder):
    """Each rank writes by how much its peak memory rose from the first loading until training, and ends there."""
    before = []

    @when_imported("transformers.modeling_utils")
    def _(module):
        stock = module.PreTrainedModel.from_pretrained.__func__

        @functools.wraps(stock)
        def from_pretrained(*args, **kwargs):
            if not before:
                Path("/proc/self/clear_refs").write_text("5")
                before.append(_bytes("VmRSS"))
            return stock(*args, **kwargs)

        module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)

    @when_imported("transformers.trainer")
    def _(module):
        def train(self, *args, **kwargs):
            for parameter in self.model.parameters():
                parameter.detach().sum()  # Pages of a mapped file count only once they are read.
            Path(folder, os.environ["RANK"]).write_text(str(_bytes("VmHWM") - before[0]))
            self.accelerator.wait_for_everyone()
            os._exit(0)

        module.Trainer.train = train


if folder := os.environ.get("MEASURE_LOADING"):
    _measure_loading(folder)
