"""No other library's way of saving writes one rank's experts as the whole model."""

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from huggingface_hub import PyTorchModelHubMixin
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import PreTrainedConfig, PreTrainedModel

from ds_moe_npu import convert, hf, initialize
from tests.hf.models import build, close, logits, reopen, section
from tests.hf.test_lora import with_lora
from tests.hf.test_trainer import _isolated, _losses, _OwnModel, _trainer
from tests.support.training import Model, start

CURE = r"hf\.save_pretrained.*Nothing has been written"


class Outer(PreTrainedModel):
    def __init__(self, inner):
        super().__init__(PreTrainedConfig())
        self.inner = inner
        self.post_init()


class Shared(Model, PyTorchModelHubMixin):
    pass


def _adapted(model, **options):
    return get_peft_model(model, LoraConfig(r=2, **options))


def _refusals(folder):
    converted, own, partly = convert(build(), section(2)), Outer(Model(ep_size=2)), build()
    convert(partly.model, section(2))
    accelerator, inside = Accelerator(cpu=True), Outer(Model(ep_size=2))
    inside.add_adapter(LoraConfig(r=2, target_modules=["w1"]))
    for save in (
        lambda path: accelerator.save_model(converted, path),
        lambda path: accelerator.save_model(model=Model(ep_size=2), save_directory=path),
        lambda path: own.save_pretrained(path, state_dict=accelerator.get_state_dict(own)),
        own.save_pretrained,
        Outer(converted).save_pretrained,
        partly.save_pretrained,
        Shared(ep_size=2).save_pretrained,
        inside.save_pretrained,
        _adapted(Model(ep_size=2), target_modules=["w1"]).save_pretrained,
        _adapted(Model(ep_size=2), target_modules=["mix"], modules_to_save=["moe"]).save_pretrained,
    ):
        with pytest.raises(RuntimeError, match=CURE):
            save(folder / "refused")
    assert not (folder / "refused").exists()

    hf.save_pretrained(partly, folder / "partly")
    close(reopen(folder / "partly").state_dict(), build().state_dict(), atol=0, rtol=0)
    if dist.get_rank() == 0:
        whole = Outer(Model(ep_size=1)).state_dict()
        own.save_pretrained(folder / "whole", state_dict=dict(whole))
        close(load_file(folder / "whole/model.safetensors"), whole, check_device=False)
        _adapted(Model(ep_size=2), target_modules=["mix"]).save_pretrained(folder / "dense")
        assert len(load_file(folder / "dense/adapter_model.safetensors")) == 4


def test_a_share_of_the_experts_is_refused_and_all_else_is_saved(ranks, tmp_path):
    ranks(2, _isolated, _refusals, tmp_path)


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
    data, config = [{"x": x} for x in torch.randn(64, 6, 8)], section(2)
    trainer = _trainer(_OwnModel(ep_size=2), folder, config, ours=False, data=data, max_steps=2)
    with pytest.warns(RuntimeWarning, match="only DeepSpeed's files"):
        _losses(trainer)
    assert list(folder.glob("checkpoint-2/global_step2/layer_1_expert_3_*"))
    with pytest.raises(RuntimeError, match=CURE):
        trainer.save_model()
    assert not list(folder.rglob("*.safetensors"))


def test_trainer_without_the_callback_keeps_its_checkpoints_and_writes_no_partial_model(ranks, tmp_path):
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
    with pytest.raises(RuntimeError, match="only rank 0's 4 of 8 experts"):
        engine.save_16bit_model(folder / "16")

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
