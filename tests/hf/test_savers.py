"""Other libraries' ways of saving write the whole model, and never one rank's experts."""

import contextlib
import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from huggingface_hub import PyTorchModelHubMixin
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import PreTrainedConfig, PreTrainedModel

from ds_moe_npu import convert, initialize
from ds_moe_npu.engine import save_guards, zero3
from ds_moe_npu.utils.private import DEEPSPEED
from tests.hf.models import build, close, logits, reopen, section, train, train_plainly
from tests.hf.test_lora import with_lora
from tests.hf.test_trainer import _isolated, _losses, _trainer
from tests.support.ranks import Pools, forget_groups
from tests.support.training import Model, start


class Outer(PreTrainedModel):
    def __init__(self, inner):
        super().__init__(PreTrainedConfig())
        self.inner = inner
        self.post_init()


class Shared(Model, PyTorchModelHubMixin):
    pass


def _adapted(model, **options):
    return get_peft_model(model, LoraConfig(r=2, **options))


def _file(folder):
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


def _converted(folder):
    accelerator, partly, converted = Accelerator(cpu=True), build(), convert(build(), section(2))
    plain = build()
    convert(partly.model, section(2))
    ways = {
        "own": lambda model, path: model.save_pretrained(path),
        "given": lambda model, path: model.save_pretrained(path, accelerator.is_main_process, model.state_dict()),
        "part": lambda model, path: model.model.save_pretrained(path),
        "outer": lambda model, path: Outer(model).save_pretrained(path),
        "accelerate": accelerator.save_model,
    }
    for name, save in ways.items():
        for kind, model in {"converted": converted, "partly": partly, "plain": plain}.items():
            if kind != "plain" or dist.get_rank() == 0:
                save(model, folder / name / kind)
        dist.barrier()
        for kind in ("converted", "partly"):
            close(_file(folder / name / kind), _file(folder / name / "plain"), atol=0, rtol=0)

    if dist.get_rank() == 0:
        for save in ways.values():
            with mock.patch.object(save_guards, "ROLL_CALL_S", 0.1), pytest.raises(RuntimeError, match="on all ranks"):
                save(converted, folder / "alone")
        assert not (folder / "alone").exists()
        converted.save_pretrained(folder / "whole", state_dict=build().state_dict())
        close(logits(reopen(folder / "whole")), logits(build()))
        _adapted(converted, target_modules=["q_proj"]).save_pretrained(folder / "dense")
        assert len(_file(folder / "dense")) == 4


def test_on_all_ranks_every_saver_writes_what_it_writes_unconverted(ranks, tmp_path):
    ranks(2, _isolated, _converted, tmp_path)


def _numbered(model):
    """Fills each weight of an expert with that expert's global number, and the others with -1."""
    for name, weight in model.named_parameters():
        local = name.partition("deepspeed_experts.")[2].partition(".")[0]
        weight.data.fill_(int(local) + 2 * dist.get_rank() if local else -1)
    return model


def _assert_numbered(state):
    numbers = {name: name.partition("deepspeed_experts.")[2].partition(".")[0] for name in state}
    assert set(numbers.values()) - {""} == {"0", "1", "2", "3"}
    assert all((state[name] == int(number or -1)).all() for name, number in numbers.items())


def _own_layers(folder):
    forget_groups()
    with pytest.raises(RuntimeError, match=r"before deepspeed\.initialize"):
        Shared(ep_size=2).save_pretrained(folder / "early")
    inside = Outer(Model(ep_size=2))
    inside.add_adapter(LoraConfig(r=2, target_modules=["w1"]))
    models = {
        "transformers": Outer(Model(ep_size=2)),
        "hub": Shared(ep_size=2),
        "inside": inside,
        "peft": _adapted(Model(ep_size=2), target_modules=["w1"]),
        "copied": _adapted(Model(ep_size=2), target_modules=["mix"], modules_to_save=["moe"]),
    }
    for name, model in models.items():
        engine = start(model, section(2), initialize)
        _numbered(model).save_pretrained(folder / name)
        _assert_numbered(_file(folder / name))
    Accelerator(cpu=True).save_model(engine, folder / "accelerate")
    _assert_numbered(_file(folder / "accelerate"))


def test_an_npumoes_experts_are_saved_under_their_global_numbers(ranks, tmp_path):
    ranks(2, _isolated, _own_layers, tmp_path)


class Pretrained(PreTrainedModel):
    config_class = PreTrainedConfig

    def __init__(self, config, ep_size=2):
        super().__init__(config)
        self.inner = Model(ep_size=ep_size)
        self.post_init()


def test_transformers_does_not_load_the_first_experts_on_every_rank(tmp_path):
    (whole := Pretrained(PreTrainedConfig(), ep_size=1)).save_pretrained(tmp_path)
    close(Pretrained.from_pretrained(tmp_path, ep_size=1).state_dict(), whole.state_dict())
    with pytest.raises(ValueError, match="build the model with ep_size=1"):
        Pretrained.from_pretrained(tmp_path)


def _bound_early(folder):
    model = build()
    save = model.save_pretrained  # as a tool holds it, in a patch of its own
    convert(model, section(2))
    save(folder)
    close(logits(reopen(folder)), logits(build()))


def test_a_saver_that_was_bound_before_the_first_conversion_is_wrapped_too(tmp_path):
    with contextlib.closing(Pools()) as new_ranks:
        new_ranks.run(2, _bound_early, tmp_path)


def _strategy():
    class DeepspeedStrategy:
        """As OpenRLHF's: all ranks call `save_model`, and rank 0 alone calls `save_pretrained`."""

        def save_model(self, model, tokenizer, output_dir, **kwargs):
            if dist.get_rank() == 0:
                model.module.save_pretrained(output_dir, state_dict=model.module.state_dict(), **kwargs)
            dist.barrier()

    return types.SimpleNamespace(DeepspeedStrategy=DeepspeedStrategy)


@mock.patch.object(save_guards, "ROLL_CALL_S", 5)
def _openrlhf(folder, lora, stage):
    plain, model = (with_lora(each) if lora else each for each in (build(), convert(build(), section(2, stage))))
    with mock.patch.dict(sys.modules, {"openrlhf.utils.deepspeed.deepspeed": (library := _strategy())}):
        save_guards.guard()
    engine, tokenizer = start(model, section(2, stage), initialize), mock.Mock()
    close(train(engine, 1), train_plainly(plain, 1))
    library.DeepspeedStrategy().save_model(engine, tokenizer, str(folder), max_shard_size="8KB")
    saved = PeftModel.from_pretrained(build(), folder) if lora else reopen(folder)
    close(logits(saved), logits(plain), atol=2e-3, rtol=0)
    assert (folder / "config.json").exists()
    assert tokenizer.save_pretrained.call_count == (dist.get_rank() == 0)


@pytest.mark.parametrize("stage", [2] if DEEPSPEED.is_before(zero3.OLDEST) else [2, 3])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_openrlhf_saves_the_whole_model(ranks, tmp_path, lora, stage):
    ranks(2, _isolated, _openrlhf, tmp_path, lora, stage)


def _whole_on_each_rank(folder):
    own = Outer(Model(ep_size=1))
    own.save_pretrained(folder / "own")
    close(load_file(folder / "own/model.safetensors"), own.state_dict(), check_device=False)
    converted = convert(build(), section(1))
    converted.save_pretrained(folder / "plain", max_shard_size="8KB")
    close(reopen(folder / "plain").state_dict(), build().state_dict(), atol=0, rtol=0)
    Accelerator(cpu=True).save_model(converted, folder / "accelerate")
    close(load_file(folder / "accelerate/model.safetensors"), build().state_dict(), check_device=False)


def test_at_ep_size_1_every_saver_writes_the_whole_model(ranks, tmp_path):
    ranks(1, _isolated, _whole_on_each_rank, tmp_path)


def _without_the_callback(folder):
    trainer = _trainer(convert(build(), section(2)), folder, section(2), ours=False, max_steps=2)
    _losses(trainer)
    trainer.save_model()
    dist.barrier()
    for saved in (folder, folder / "checkpoint-2"):
        close(logits(reopen(saved)), logits(trainer.model))


def test_trainer_without_the_callback_writes_the_whole_model(ranks, tmp_path):
    ranks(2, _isolated, _without_the_callback, tmp_path)


class Renaming(torch.nn.Module):
    """As TRL's value head, it leaves its own prefix out of the state dict."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def state_dict(self, *args, **kwargs):
        return self.inner.state_dict(*args, **kwargs)


def _renamed_shards(folder):
    engine = start(Renaming(convert(build(), section(2))), section(2), initialize)
    engine.save_16bit_model(folder / "16")
    if dist.get_rank() == 0:
        close(torch.load(folder / "16/pytorch_model.bin"), build().cpu().state_dict())

    model, plain = (with_lora(each, init_lora_weights=False) for each in (convert(build(), section(2)), build()))
    layers = model.base_model.model.model.layers
    for index, layer in enumerate(layers):
        layers[index] = checkpoint_wrapper(layer)
    with pytest.raises(RuntimeError, match="a name that this model lacks"):
        model.save_pretrained(folder / "other", state_dict={f"module.{k}": v for k, v in model.state_dict().items()})
    model.save_pretrained(folder / "adapter")
    close(
        load_file(folder / "adapter" / "adapter_model.safetensors"),
        {k: v.cpu() for k, v in get_peft_model_state_dict(plain).items()},
    )


def test_shards_are_known_under_the_keys_that_wrappers_give_them(ranks, tmp_path):
    ranks(2, _renamed_shards, tmp_path)


def _loading_in_turn(folder):
    plain = with_lora(build(), init_lora_weights=False)
    plain.save_pretrained(folder / str(dist.get_rank()))
    for turn in range(2):
        if dist.get_rank() == turn:
            model = PeftModel.from_pretrained(convert(build(), section(2)), folder / str(turn))
        dist.barrier()
    close(logits(model), logits(plain))


def test_ranks_may_load_an_adapter_one_after_another(ranks, tmp_path):
    ranks(2, _loading_in_turn, tmp_path)
