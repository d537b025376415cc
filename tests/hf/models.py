"""Small random models of six families, and training them with and without our package."""

import functools
from unittest import mock

import torch
import torch.distributed as dist
import transformers
import transformers.models.granitemoe.modeling_granitemoe
from transformers import AutoConfig, AutoModelForCausalLM

from ds_moe_npu.utils.private import TRANSFORMERS
from tests.support import accelerator
from tests.support.training import ds_config

transformers.logging.disable_progress_bar()

VOCABULARY = 50
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.3,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_AUX = {"output_router_logits": True, "router_aux_loss_coef": 0.1}
# In older releases of transformers, GraniteMoE raises when it is asked for its auxiliary loss.
_GRANITE_AUX = {} if TRANSFORMERS.is_before("5.27") else _AUX
FAMILIES = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 12, "head_dim": 8, **_AUX},
    "mixtral": {"num_local_experts": 8, **_AUX},
    "deepseek_v3": {
        **{"n_routed_experts": 8, "moe_intermediate_size": 12, "n_shared_experts": 1, "first_k_dense_replace": 0},
        **{"n_group": 2, "topk_group": 1, "kv_lora_rank": 8, "q_lora_rank": 8},
        **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4},
    },
    "olmoe": {"num_experts": 8, **_AUX},
    "granitemoe": {"num_local_experts": 8, "tie_word_embeddings": True, **_GRANITE_AUX},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 8, "swiglu_limit": 1.5, **_AUX},
}
if not hasattr(transformers.models.granitemoe.modeling_granitemoe, "GraniteMoeExperts"):
    del FAMILIES["granitemoe"]  # This release has not given it the experts interface yet.


def build(family="qwen3_moe", **changes):
    """The same weights on every call. The experts run transformers' plain loop."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **{**_COMMON, **FAMILIES.get(family, {}), **changes})
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager", attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("_bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    return model.to(accelerator.device())


def reopen(folder):
    """In plain transformers, which must find every weight and no other."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="eager", attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model.to(accelerator.device())


def own_shard(name, whole, rank=None):
    """What one of two ranks, by default this one, holds of a weight in a model with 8 experts."""
    rank = dist.get_rank() if rank is None else rank
    if ".experts." not in name:
        return whole
    if ".lora_B." in name:  # Column j belongs to expert j % 8.
        return whole[:, [j for j in range(whole.shape[1]) if j % 8 // 4 == rank]]
    return whole.chunk(2)[rank]


def restoring_linear():
    """ZeRO-3 replaces `linear` for the whole process, and these ranks go on to serve other tests."""
    return mock.patch.object(torch.nn.functional, "linear", torch.nn.functional.linear)


def section(ep_size, stage=2, **more):
    # ZeRO's default bucket takes 2 GB.
    zero = {"stage": stage, "reduce_bucket_size": 10**5}
    return ds_config(moe_npu={"ep_size": ep_size}, zero_optimization=zero, **more)


def batch(step, rank):
    ids = torch.randint(VOCABULARY, (4, 7), generator=torch.Generator().manual_seed(100 * step + rank))
    return {"input_ids": ids.to(accelerator.device()), "labels": ids.to(accelerator.device())}


@torch.no_grad()
def logits(model):
    training = model.training
    result = model.eval()(batch(99, 0)["input_ids"]).logits
    model.train(training)
    return result


def train(engine, steps=3, first=0):
    losses = []
    engine.train()
    for step in range(first, first + steps):
        loss = engine(**batch(step, dist.get_rank())).loss
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def train_plainly(model, steps=3):
    """This rank's losses under data parallelism, worked out in one process with no engine."""
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0.01, eps=1e-4)
    losses = []
    for step in range(steps):
        each = [model(**batch(step, rank)).loss for rank in range(dist.get_world_size())]
        optimizer.zero_grad()
        torch.stack(each).mean().backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        losses.append(each[dist.get_rank()].item())
    return losses


close = functools.partial(torch.testing.assert_close, rtol=2e-4, atol=2e-4)
