"""One engine setting, tried on a model whose experts are shared out and on the same model with no `MoE` in it."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.moe.layer import MoE
from deepspeed.utils import groups
from safetensors.torch import load_file
from torch import nn

from ds_moe_npu import NPUMoE, convert
from ds_moe_npu.checkpoint.export import export
from ds_moe_npu.utils import log
from tests.support import accelerator, placement
from tests.support.layers import HIDDEN, PLAIN, Gated, rank
from tests.support.training import start

EXPERTS, VOCABULARY = 4, 20
UNDER = "deepspeed_moe.experts.deepspeed_experts."
# Adam would hide a wrong scale. The clipping takes effect in every step.
BASE = {
    "train_micro_batch_size_per_gpu": 2,
    "optimizer": {"type": "SGD", "params": {"lr": 2.0, "momentum": 0.5}},
    "gradient_clipping": 0.1,
    "zero_allow_untested_optimizer": True,
    "zero_force_ds_cpu_optimizer": False,
    "zero_optimization": {"stage": 0, "reduce_bucket_size": 10**5},
    "steps_per_print": 10**6,
}


@dataclass(frozen=True)
class Setting:
    config: dict  # laid over BASE
    ranks: int = 2
    ep_size: int = 2
    optimizer: Callable | None = None  # builds one from the parameters, in place of the ds_config's
    mpu: Callable | None = None  # builds the model-parallel unit
    same_batch: int = 1  # how many neighbouring ranks see the same tokens
    overflow: bool = False  # the last expert's gradient is infinite in the second step
    frozen: bool = False  # the experts
    exported: bool = True  # `export` takes its checkpoints
    nodes: int = 1  # each with a disk of its own
    kinds: tuple[str, ...] = ("NPUMoE", "converted")  # of the models that the setting applies to
    refusal: str | None = None  # what the error names
    refused: tuple[str, ...] = ("NPUMoE", "converted")  # the kinds of model that get it
    tolerance: float | None = None  # by default, what the precision allows

    @property
    def ds_config(self):
        config = {key: value for key, value in BASE.items() if key != "optimizer" or not self.optimizer} | self.config
        config["zero_optimization"] = BASE["zero_optimization"] | config["zero_optimization"]
        return config

    @property
    def rounding(self):
        if "bf16" in str(self.config):
            return 0.06
        return 0.01 if "fp16" in str(self.config) else 0


class Loop(nn.Module):
    """Every expert on every token, under the names that `MoE` has for its weights."""

    def __init__(self, k):
        super().__init__()
        gate = nn.ModuleDict({"wg": nn.Linear(HIDDEN, EXPERTS, bias=False)})
        experts = nn.ModuleDict({"deepspeed_experts": nn.ModuleList(Gated() for _ in range(EXPERTS))})
        self.k, self.deepspeed_moe = k, nn.ModuleDict({"gate": gate, "experts": experts})

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            scores = (x.float() @ self.deepspeed_moe.gate.wg.weight.float().T).softmax(-1)
        scores = scores * (scores >= scores.topk(self.k).values[..., -1:])
        outputs = torch.stack([expert(x) for expert in self.deepspeed_moe.experts.deepspeed_experts], dim=-1)
        return ((outputs * (scores / scores.sum(-1, keepdim=True))[..., None, :]).sum(-1).to(x.dtype),)


class Small(nn.Module):
    def __init__(self, k):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.moe = nn.Embedding(VOCABULARY, HIDDEN), Loop(k)
        self.lm_head = nn.Linear(HIDDEN, VOCABULARY)
        for weight in self.moe.parameters():
            nn.init.normal_(weight, std=0.4)

    def forward(self, input_ids, labels):
        logits = self.lm_head(self.moe(self.embed(input_ids))[0])
        return {"loss": nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())}


def unconverted(kind, setting):
    # Where rounding could change a route, every token goes to every expert.
    k = EXPERTS if setting.rounding or setting.tolerance else 2
    if kind == "NPUMoE":
        model = Small(k).to(accelerator.device())
    else:
        from tests.hf.models import build

        sizes = {"num_hidden_layers": 1, "num_experts": EXPERTS, "vocab_size": VOCABULARY}
        model = build(num_experts_per_tok=k, output_router_logits=False, **sizes)
        experts = model.model.layers[0].mlp.experts
        experts.gate_up_proj.data *= 2  # so that the experts have much of the gradient norm
        experts.down_proj.data /= 4
    for name, weight in model.named_parameters():
        weight.requires_grad = not (setting.frozen and ".experts." in name)
    return model


def shared_out(kind, setting):
    model, size = unconverted(kind, setting), setting.ep_size
    if kind == "converted":
        return convert(model, setting.ds_config | {"moe_npu": {"ep_size": size}})
    data_first = setting.config.get("use_data_before_expert_parallelism")
    first = (rank() // (setting.ranks // size) if data_first else rank() % size) * (EXPERTS // size)
    whole, model.moe = model.moe.deepspeed_moe, NPUMoE(HIDDEN, Gated(), EXPERTS, size, model.moe.k, **PLAIN)
    model.moe.deepspeed_moe.gate.wg = whole.gate.wg
    own = model.moe.deepspeed_moe.experts.requires_grad_(not setting.frozen).deepspeed_experts
    for number, expert in enumerate(own, start=first):
        expert.load_state_dict(whole.experts.deepspeed_experts[number].state_dict())
    return model.to(accelerator.device())


def by_expert(state):
    """A state dict with transformers' stacks taken apart."""
    weights = {}
    for name, value in state.items():
        if value.dim() == 3:
            layer, _, weight = name.rpartition(".")
            weights |= {f"{layer}.{UNDER}{number}.{weight}": each for number, each in enumerate(value)}
        else:
            weights[name] = value
    return {name: value.detach().float().cpu().clone() for name, value in weights.items()}


def whole_state(engine):
    """The weights of all ranks, with the experts under their global numbers. Copies must agree to the bit."""
    state = {name: value for name, value in engine.module.state_dict().items() if not name.endswith(".shard")}
    own, layers = by_expert(state), [m for m in engine.modules() if isinstance(m, MoE)]
    if engine.has_moe_layers:
        (layer,) = layers
        first = groups._get_expert_parallel_rank(layer.expert_group_name) * layer.num_local_experts
        for number in reversed(range(layer.num_local_experts)):
            own = {name.replace(f"{UNDER}{number}.", f"{UNDER}{first + number}."): own[name] for name in own}
    dist.all_gather_object(by_rank := [None] * dist.get_world_size(), own)
    whole = {name: value for theirs in by_rank for name, value in theirs.items()}
    drifted = {name for theirs in by_rank for name in theirs if not torch.equal(theirs[name], whole[name])}
    assert not drifted, f"the ranks' copies differ: {sorted(drifted)}"
    return whole


def engine_of(model, setting, mpu=None, initialize=deepspeed.initialize):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    given = {} if setting.optimizer is None else {"optimizer": setting.optimizer(trained)}
    with mock.patch("tests.support.training.forget_groups"):  # new groups would cost more than the steps
        return start(model, setting.ds_config, initialize, mpu=mpu, model_parameters=trained, **given)


@contextlib.contextmanager
def overflowing(engine):
    """As when the rows of one expert overflow: only the ranks that hold it see that."""
    holds_last = not engine.has_moe_layers or rank() == dist.get_world_size() - 1
    last = [weight for name, weight in engine.module.named_parameters() if ".experts." in name][-1]
    with last.register_hook(lambda grad: grad + torch.inf if holds_last else grad):
        yield


def run(engine, setting, steps):
    """The loss of each micro-step, and the gradient norm of each step where the engine has one."""
    losses, norms, micro_steps = [], [], engine.gradient_accumulation_steps()
    for step in steps:
        for micro in range(micro_steps):
            seed = 1000 * step + 100 * micro + rank() // setting.same_batch
            ids = torch.randint(VOCABULARY, (2, 6), generator=torch.Generator().manual_seed(seed)).to(engine.device)
            with overflowing(engine) if setting.overflow and step == 1 else contextlib.nullcontext():
                engine.backward(loss := engine(input_ids=ids, labels=ids)["loss"])
            if setting.config.get("managed_gradient_accumulation", True) or micro == micro_steps - 1:
                engine.step()
            losses.append(loss.item())
        norms.append(float(engine.get_global_grad_norm() or 0))
    return losses, norms


@contextlib.contextmanager
def circumstances(setting):
    """DeepSpeed keeps a mesh for the whole process, compiles Muon, and finds its node in the environment."""
    per_node = setting.ranks // setting.nodes
    with (
        mock.patch.object(groups, "mesh_device", None),
        mock.patch.object(
            type(get_accelerator()), "supported_dtypes", return_value=[torch.float, torch.half, torch.bfloat16]
        ),
        mock.patch("torch.amp.GradScaler", functools.partial(torch.amp.GradScaler, init_scale=64.0)),
        torch.compiler.set_stance("force_eager"),
        mock.patch.dict(
            "os.environ",
            placement.variables(rank(), per_node),
            TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1" if "writer" in str(setting.config) else "0",  # as that writer needs
            CROSS_SIZE=str(setting.nodes),
            CROSS_RANK=str(rank() // per_node),
        ),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", "ds_moe_npu")
        yield


def compare(kind, setting, folder):
    """Losses, norms and updates are the unconverted model's; a resumed run and the saved folders are this run's."""
    with circumstances(setting):
        mpu, tolerance = setting.mpu and setting.mpu(), setting.tolerance or setting.rounding or 1e-4
        checkpoint = folder / f"node{rank() // (setting.ranks // setting.nodes)}"
        plain = engine_of(unconverted(kind, setting), setting, mpu)
        before, wanted = whole_state(plain), run(plain, setting, range(3))
        after = whole_state(plain)

        engine = engine_of(shared_out(kind, setting), setting, mpu)
        losses, norms = run(engine, setting, range(2))
        engine.save_checkpoint(str(checkpoint))
        saved, last = whole_state(engine), run(engine, setting, [2])
        close = functools.partial(torch.testing.assert_close, rtol=tolerance / 3, atol=0)
        close({"losses": losses + last[0], "norms": norms + last[1]}, {"losses": wanted[0], "norms": wanted[1]})
        assert engine.skipped_steps == plain.skipped_steps
        trained = whole_state(engine)
        assert trained.keys() == after.keys()
        for name, value in after.items():
            update, error = (value - before[name]).norm(), (trained[name] - value).norm()
            assert update > 0 or setting.frozen or UNDER not in name, f"{name} has not been trained"
            assert error <= tolerance * (update + 0.05 * value.norm()), f"{name} is off by {error / update:.1%}"

        resumed = engine_of(shared_out(kind, setting), setting, mpu)
        resumed.load_checkpoint(str(checkpoint))
        assert run(resumed, setting, [2]) == last
        # DeepSpeed does not save autocast's loss scale, on which the rounding depends.
        atol = 1e-7 if "torch_autocast" in setting.config else 0
        torch.testing.assert_close(whole_state(resumed), trained, rtol=0, atol=atol)

        if kind == "converted":
            from ds_moe_npu import hf
            from tests.hf.models import reopen

            hf.save_pretrained(engine.module, folder / "model")
        if rank() == 0 and kind == "converted":
            torch.testing.assert_close(by_expert(reopen(folder / "model").state_dict()), trained, rtol=0, atol=0)
        if rank() == 0 and setting.exported:  # it has the master weights
            export(checkpoint, folder / "export")
            exported = by_expert(load_file(folder / "export" / "model.safetensors"))
            torch.testing.assert_close(exported, saved, rtol=setting.rounding / 6, atol=1e-7)


def refuse(kind, setting, folder):
    """The error comes as the engine starts. Or it comes in saving or loading, and there has been a warning."""

    def start_and_resume():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            engine = engine_of(shared_out(kind, setting), setting, setting.mpu and setting.mpu())
            try:
                engine.save_checkpoint(folder / f"node{rank()}")
            finally:
                assert rank() == 0 or any(setting.refusal in str(each.message) for each in caught)
        engine.load_checkpoint(folder / f"node{rank()}")

    log.warn_once.cache_clear()
    with circumstances(setting), pytest.raises((ValueError, FileNotFoundError), match=setting.refusal):
        start_and_resume()
