"""The tools' real commands, each in its own environment, on the manual's recipe for CPU ranks."""

import json
import os
from pathlib import Path
from typing import ClassVar

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.hf.models import build
from tests.product.commands import ROOT, execute
from tests.support.ranks import free_port

RECIPES = ROOT / "configs" / "finetune"
PYTHONPATH = f"{Path(__file__).with_name('site')}{os.pathsep}{ROOT}"
_CHAT = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_model(folder, **sizes):
    """A random Qwen3-MoE, with a token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    tokenizer.chat_template = _CHAT
    tokenizer.save_pretrained(folder)
    # Older releases of transformers lack the name that newer ones write.
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"tokenizer_class": "Qwen2Tokenizer"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    model = build(**{"vocab_size": 264, "output_router_logits": False, "initializer_range": 0.1, **ids, **sizes})
    model.save_pretrained(folder)
    return model


class Tool:
    name: str
    full: ClassVar[dict]  # what turns the recipe's LoRA into full tuning

    def program(self, name, *words, cwd=ROOT, **environment):
        home = ROOT / f".venv-{self.name}"
        settings = {
            "PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "CONDA_PREFIX": home,
            "DS_ACCELERATOR": "cpu",
            "OMP_NUM_THREADS": 1,
            "PYTHONPATH": PYTHONPATH,
            "TORCHDYNAMO_DISABLE": 1,  # or each rank would import the compiler, for DeepSpeed's Muon
        }
        return execute(home / "bin" / name, *words, cwd=cwd, **settings | environment)

    def train(self, model, output, *, ours=True, ranks=2, config=RECIPES / "cpu_ep2.json", options=(), **environment):
        options = {"output_dir": output, "deepspeed": config, "max_steps": 4, "save_steps": 2, **dict(options)}
        words, launching = self.command(model, options | {"learning_rate": 0.01, "adam_epsilon": 1e-4}, ranks)
        before = ["ds_moe_npu", "run", "--config", config, "--"] if ours else []
        caches = dict.fromkeys(("HF_HOME", "MODELSCOPE_CACHE"), f"{output}-cache")  # Commands run side by side.
        return self.program(*before, *words, HF_HUB_OFFLINE=1, **caches, **launching, **environment)

    def command(self, model, options, ranks):
        raise NotImplementedError


def _flags(options):
    return [word for name, value in options.items() for word in (f"--{name}", value)]


class LlamaFactory(Tool):
    name, full = "llamafactory", {"finetuning_type": "full"}

    def command(self, model, options, ranks):
        options = {"model_name_or_path": model, "template": "qwen3_nothink", **options}
        words = ["llamafactory-cli", "train", RECIPES / "llamafactory_cpu.yaml"]
        launching = {"FORCE_TORCHRUN": 1, "NPROC_PER_NODE": ranks, "MASTER_PORT": free_port()}
        return [*words, *(f"{name}={value}" for name, value in options.items())], launching


class Swift(Tool):
    name, full = "swift", {"tuner_type": "full"}

    def command(self, model, options, ranks):
        options = {"model": model, "model_type": "qwen3_moe", "template": "qwen3", "add_version": "false", **options}
        options["check_model"] = "false"  # It would ask ModelScope whether the model is the latest.
        launching = {"NPROC_PER_NODE": ranks, "MASTER_PORT": free_port()}
        return ["swift", "sft", RECIPES / "swift_cpu.yaml", *_flags(options)], launching


class Trl(Tool):
    name, full = "trl", {"use_peft": "false"}

    def __init__(self, stage="sft", recipe=RECIPES / "trl_cpu.yaml"):
        self.stage, self.recipe = stage, recipe

    def command(self, model, options, ranks):
        options = {"model_name_or_path": model, **options, "nproc_per_node": ranks, "master_port": free_port()}
        return ["trl", self.stage, "--config", self.recipe, *_flags(options)], {}


TOOLS = [LlamaFactory(), Swift(), Trl()]


def losses(checkpoint):
    history = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]
    return {entry["step"]: (entry["loss"], entry["grad_norm"]) for entry in history if "loss" in entry}
