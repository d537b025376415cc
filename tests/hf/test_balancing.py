"""Moving the correction bias of transformers' routers."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel, get_peft_model

from ds_moe_npu import convert, hf, initialize
from ds_moe_npu.engine.balancing import balancers
from tests.hf.models import batch, build, close, reopen, restoring_linear, section, train
from tests.hf.test_trainer import _isolated, _losses, _trainer
from tests.support.ranks import forget_groups
from tests.support.training import start

RATE = 0.01
ROUTER = {"balance": "bias", "bias_update_rate": RATE}
# In the router; a Parameter of shape [1, E] in a module of its own; in the block.
FAMILIES = {
    "deepseek_v3": {},
    "ernie4_5_moe": {"moe_num_experts": 8, "moe_k": 2, "moe_intermediate_size": 12, "moe_layer_start_index": 1},
    "minimax_m2": {"num_local_experts": 8, "head_dim": 8},
}


def biased(family="deepseek_v3"):
    model = build(family, **FAMILIES[family])
    for bias in biases(model).values():
        bias.copy_(torch.linspace(0.5001, 0.6001, 8))  # which bf16 cannot hold
    return model


def biases(model):
    return {name: value for name, value in model.state_dict().items() if name.endswith("e_score_correction_bias")}


def config(ep_size=2, stage=2, **more):
    return section(ep_size, stage, **more) | {"moe_npu": {"ep_size": ep_size, "router": ROUTER}}


def train_by_hand(model, steps):
    """All ranks' batches in one process, with no engine."""
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer, chosen = torch.optim.AdamW(trained, lr=0.01, eps=1e-4), {name: [] for name in biases(model)}
    for name, ids in chosen.items():
        experts = model.get_submodule(name.partition(".mlp.")[0]).mlp.experts
        experts.register_forward_pre_hook(lambda _, args, ids=ids: ids.append(args[1].flatten()))
    for step in range(steps):
        optimizer.zero_grad()
        torch.stack([model(**batch(step, rank)).loss for rank in range(dist.get_world_size())]).mean().backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        for name, bias in biases(model).items():
            load = torch.cat(chosen[name]).bincount(minlength=8).float()
            bias += RATE * (load.mean() - load).sign()
            chosen[name].clear()
    return model


def pretrain(folder, family, ep_size, stage, reentrant):
    model, expected = biased(family), biases(train_by_hand(biased(family), 2))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with restoring_linear():
        engine = start(model, config(ep_size, stage), initialize)
        train(engine, 2)
        hf.save_pretrained(engine, folder)
        weights = dict(hf.named_weights(engine))
        # To count every choice twice would move the bias in the same way.
        engine.backward(engine(**batch(2, 0)).loss)
        assert {int(each.step_load.sum()) for each in balancers(model)} == {4 * 7 * 2}
        engine.destroy()
    assert not any(torch.equal(expected[name], bias) for name, bias in biases(biased(family)).items())
    for actual in (biases(model), biases(reopen(folder)), {name: weights[name] for name in expected}):
        close(actual, expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("family", "ep_size", "stage", "reentrant"),
    [
        ("deepseek_v3", 2, 2, False),
        ("ernie4_5_moe", 1, 3, False),
        ("minimax_m2", 2, 0, True),
        ("deepseek_v3", 2, 3, True),
    ],
)
def test_bias_moves_as_by_hand_and_is_published(ranks, tmp_path, family, ep_size, stage, reentrant):
    ranks(2, pretrain, tmp_path, family, ep_size, stage, reentrant)


def resume_in_bf16(folder):
    def new_engine():
        forget_groups()
        settings = config(bf16={"enabled": True}, gradient_accumulation_steps=2)
        return start(hf.from_pretrained(folder, settings), settings)

    engine = new_engine()
    close(biases(engine.module), biases(reopen(folder)), rtol=0, atol=0)
    train(engine, 2)
    for name, bias in biases(reopen(folder)).items():
        assert (biases(engine.module)[name] - bias).abs().max().item() == pytest.approx(RATE, rel=1e-4)
    engine.save_checkpoint(folder / "saved")
    losses, resumed = train(engine, 2, first=2), new_engine()
    resumed.load_checkpoint(folder / "saved")
    assert train(resumed, 2, first=2) == losses
    close(biases(resumed.module), biases(engine.module), rtol=0, atol=0)
    return [bias.tolist() for bias in biases(resumed.module).values()]


def test_bias_stays_fp32_and_resumes_alike_on_all_ranks(ranks, tmp_path):
    biased("ernie4_5_moe").save_pretrained(tmp_path)
    first, second = ranks(2, resume_in_bf16, tmp_path)
    assert first == second


def under_trainer(folder):
    trainer = _trainer(biased(), folder, config(), max_steps=1, save_steps=1)
    _losses(trainer)
    before, after = biases(biased()), biases(reopen(folder / "checkpoint-1"))
    return [(after[name] - bias).abs().max().item() for name, bias in before.items()]


def test_trainer_moves_and_saves_the_bias(ranks, tmp_path):
    assert ranks(2, _isolated, under_trainer, tmp_path) == [pytest.approx([RATE] * 2, rel=1e-4)] * 2


def with_adapters(folder, family):
    model = get_peft_model(convert(biased(family), config()), LoraConfig(target_modules=["o_proj"]))
    train(start(model, config()), 2)
    if dist.get_rank() == 0:
        model.save_pretrained(folder)
    dist.barrier()
    moved, through_transformers = biases(model.get_base_model()), biased(family)
    assert not any(torch.equal(moved[name], bias) for name, bias in biases(biased(family)).items())
    through_transformers.load_adapter(str(folder))
    close(biases(through_transformers), moved, rtol=0, atol=0)
    for base in (biased(family), convert(biased(family), config())):
        close(biases(PeftModel.from_pretrained(base, folder).get_base_model()), moved, rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_holds_the_moved_bias(ranks, tmp_path, family):
    ranks(2, with_adapters, tmp_path, family)


def with_a_copied_router():
    lora = LoraConfig(target_modules=["o_proj"], modules_to_save=["gate"])
    with pytest.raises(ValueError, match="take it out of modules_to_save"):
        start(get_peft_model(convert(biased(), config()), lora), config())


def test_a_router_that_peft_has_copied_is_refused(ranks):
    ranks(2, with_a_copied_router)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_its_own_bias_in_fp32_and_needs_an_engine_to_train(duplicate):
    model = duplicate(convert(biased(), config(1))).bfloat16()
    close(biases(model), biases(biased()), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="has to know of each optimizer step"):
        model.train()(**batch(0, 0))


@pytest.mark.parametrize(
    ("family", "router", "message"),
    [
        ("qwen3_moe", ROUTER, "no router of Qwen3MoeForCausalLM has a correction bias"),
        ("deepseek_v3", {"balance": ["bias", "sequence"]}, "computes its own loss"),
        ("deepseek_v3", {"bias_update_rate": 0.1}, "Use 'bias'"),
        ("deepseek_v3", ROUTER | {"scale": 2}, r"remove moe_npu\.router\.scale"),
    ],
)
def test_rules_that_cannot_apply_are_refused(family, router, message):
    with pytest.raises(ValueError, match=message):
        convert(build(family), {"moe_npu": {"router": router}})
