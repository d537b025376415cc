"""PEFT's LoRA on converted experts, against PEFT on the unconverted model."""

import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file

from ds_moe_npu import convert, hf, initialize
from ds_moe_npu.engine import save_guards
from tests.hf.models import build, close, logits, own_shard, reopen, section, train, train_plainly
from tests.support.training import start


def with_lora(model, seed=1, **more):
    torch.manual_seed(seed)
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "down_proj"]}
    return get_peft_model(model, LoraConfig(r=3, lora_alpha=5, **{**targets, **more}))


def _life_cycle(folder, family, adapters_first):
    config = section(2)

    def model():
        if adapters_first:
            return with_lora(build(family), modules_to_save=["lm_head"])
        return with_lora(convert(build(family), config), modules_to_save=["lm_head"])

    plain = with_lora(build(family), modules_to_save=["lm_head"])
    engine = start(model(), config, initialize)
    losses = train(engine, 2)
    engine.save_checkpoint(str(folder / "checkpoint"), tag="t", exclude_frozen_parameters=True)
    losses += train(engine, 2, first=2)
    close(losses, train_plainly(plain, 4))
    files = list((folder / "checkpoint" / "t").glob("layer_*"))
    assert len(files) == 2 * 2  # layers times ep_size
    assert all(".lora_" in name for file in files for name in torch.load(file))

    trained = logits(engine.module)
    hf.save_pretrained(engine, folder / "merged")
    assert torch.equal(logits(engine.module), trained)
    close(logits(reopen(folder / "merged")), trained)
    close(trained, logits(plain.merge_and_unload()), atol=2e-3, rtol=0)
    with engine.module.disable_adapter():
        close(logits(engine.module), logits(build(family)))

    if dist.get_rank() == 0:
        with (
            mock.patch.object(save_guards, "ROLL_CALL_S", 0.1),
            pytest.raises(RuntimeError, match="Call it on all ranks"),
        ):
            engine.module.save_pretrained(folder / "adapter")
        assert not (folder / "adapter").exists()
    dist.barrier()
    engine.module.save_pretrained(folder / "adapter")
    close(logits(PeftModel.from_pretrained(build(family), folder / "adapter")), trained)
    again = PeftModel.from_pretrained(convert(build(family), config), folder / "adapter")
    again.merge_adapter()
    again.unmerge_adapter()
    close(logits(again), trained)
    close(logits(again.merge_and_unload(safe_merge=True)), trained)

    engine = start(model(), config, initialize)
    engine.load_checkpoint(str(folder / "checkpoint"), load_module_strict=False)
    assert train(engine, 2, first=2) == losses[2:]


@pytest.mark.parametrize(
    ("world", "family", "adapters_first"), [(2, "qwen3_moe", True), (2, "gpt_oss", False), (4, "mixtral", False)]
)
def test_lora_trains_resumes_saves_and_merges(ranks, tmp_path, world, family, adapters_first):
    ranks(world, _life_cycle, tmp_path, family, adapters_first)


def _adapters(model):
    return {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize(
    ("family", "modules", "parameters"),
    [
        ("qwen3_moe", "all-linear", None),
        ("qwen3_moe", ["gate_proj", "up_proj", "down_proj"], None),
        ("qwen3_moe", r".*\.(self_attn\.q_proj|mlp\.experts\.(gate|up|down)_proj)", None),
        ("mixtral", r".*\.experts\.w[123]", None),
        ("deepseek_v3", r".*\.mlp\.experts\.down_proj", None),
        ("granitemoe", ["q_proj"], ["model.layers.1.block_sparse_moe.experts.down_proj"]),
    ],
)
def test_targets_reach_the_same_weights_as_in_the_unconverted_model(family, modules, parameters):
    options = {"target_modules": modules, "target_parameters": parameters, "init_lora_weights": False}
    plain, ours = with_lora(build(family), **options), with_lora(convert(build(family), section(1)), **options)
    assert any(".experts." in name for name in _adapters(plain))
    close(_adapters(ours), _adapters(plain), atol=0, rtol=0)
    close(logits(ours), logits(plain))


@pytest.mark.parametrize("converted_at", [0, 1])
def test_a_second_adapter_reaches_the_experts(converted_at):
    def adapted(ours):
        model = convert(build(), section(1)) if ours and converted_at == 0 else build()
        model = with_lora(model, target_parameters=None)
        if ours:
            convert(model, section(1))
        for name in ("second", "third"):
            model.add_adapter(name, LoraConfig(target_parameters=["experts.down_proj"], init_lora_weights=False))
        model.set_adapter("third")
        return model

    close(_adapters(adapted(True)), _adapters(adapted(False)), atol=0, rtol=0)
    close(logits(adapted(True)), logits(adapted(False)))


def _sharded_factors():
    plain = with_lora(build(), init_lora_weights=False)
    ours = with_lora(convert(build(), section(2)), init_lora_weights=False)
    close(_adapters(ours), {name: own_shard(name, each) for name, each in _adapters(plain).items()}, atol=0, rtol=0)

    apart = _adapters(with_lora(convert(build(), section(2)), seed=1 + dist.get_rank(), init_lora_weights=False))
    assert all(torch.equal(apart[name], each) for name, each in _adapters(ours).items() if ".experts." in name)

    states = [None, None]
    dist.all_gather_object(states, ours.state_dict())
    with pytest.raises(RuntimeError, match=r"lora_A.*Load the whole weight"):
        ours.load_state_dict(states[1 - dist.get_rank()])
    close(logits(ours), logits(plain))


def test_a_rank_holds_its_own_experts_factors_and_refuses_anothers(ranks):
    ranks(2, _sharded_factors)


def _adapter_state():
    plain = with_lora(build(), init_lora_weights=False)
    ours = with_lora(convert(build(), section(2)), init_lora_weights=False)
    for given in (None, ours.state_dict()):
        close(state := get_peft_model_state_dict(ours, given), get_peft_model_state_dict(plain), atol=0, rtol=0)
    set_peft_model_state_dict(blank := with_lora(convert(build(), section(2))), state)
    close(logits(blank), logits(plain))
    if dist.get_rank() == 0:
        with mock.patch.object(save_guards, "ROLL_CALL_S", 0.1), pytest.raises(RuntimeError, match="on all ranks"):
            get_peft_model_state_dict(ours)


def test_get_peft_model_state_dict_gives_the_whole_adapter(ranks):
    ranks(2, _adapter_state)


def _through_transformers(folder):
    ours, expected = convert(build(), section(2)), logits(PeftModel.from_pretrained(build(), folder))
    ours.load_adapter(str(folder))
    close(logits(ours), expected)
    ours.save_pretrained(folder / "again")
    dist.barrier()
    close(*(load_file(each / "adapter_model.safetensors") for each in (folder / "again", folder)), atol=0, rtol=0)


def test_transformers_loads_an_adapter_into_a_converted_model_and_saves_it_whole(ranks, tmp_path):
    with_lora(build(), init_lora_weights=False).save_pretrained(tmp_path)
    ranks(2, _through_transformers, tmp_path)


def test_adapted_experts_survive_pickling():
    model = with_lora(convert(build(), section(1)), init_lora_weights=False)
    expected, mlp = logits(model), model.base_model.model.model.layers[0].mlp
    mlp.experts = pickle.loads(pickle.dumps(mlp.experts))
    close(logits(model), expected)


def test_adapters_on_the_experts_biases_are_refused():
    options = {"target_parameters": ["experts.down_proj", "experts.down_proj_bias"]}
    model = convert(build("gpt_oss"), section(1))
    with pytest.raises(ValueError, match="only LoRA on gate_up_proj and down_proj"):
        with_lora(model, **options)
    close(logits(model), logits(build("gpt_oss")))
    with pytest.raises(ValueError, match="only LoRA on gate_up_proj and down_proj"):
        convert(with_lora(build("gpt_oss"), **options), section(1))


@pytest.mark.parametrize("adapters_first", [True, False])
def test_an_adapter_around_the_experts_is_refused(adapters_first):
    """PEFT wraps the module that owns a targeted Parameter, and merging would leave out that module's weights."""
    model = build()
    model.model.layers[0].mlp.mix = torch.nn.Parameter(torch.ones(4, 4))
    steps = [lambda: with_lora(model, target_parameters=["mlp.mix"]), lambda: convert(model, section(1))]
    first, second = steps if adapters_first else reversed(steps)
    first()
    with pytest.raises(ValueError, match="runs on or around converted experts"):
        second()
    close(logits(model), logits(build()))


def test_lora_on_our_kernels_without_conversion():
    ours = build()
    ours.set_experts_implementation("ds_moe_npu")
    close(logits(with_lora(ours, init_lora_weights=False)), logits(with_lora(build(), init_lora_weights=False)))


def test_trained_copies_of_the_experts_are_refused():
    options = {"target_parameters": None, "modules_to_save": ["mlp"]}
    with pytest.raises(ValueError, match="modules_to_save covers routed experts"):
        with_lora(convert(build(), section(1)), **options)
    with pytest.raises(ValueError, match="modules_to_save covers routed experts"):
        convert(with_lora(build(), **options), section(1))
