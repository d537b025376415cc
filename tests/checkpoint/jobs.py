"""A small job whose data, loss and initial weights do not depend on how many ranks run it."""

import contextlib
import hashlib
import io
import json
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split
from deepspeed.runtime import engine as engine_module
from deepspeed.utils import groups
from torch import nn

import ds_moe_npu
from ds_moe_npu import NPUMoE
from ds_moe_npu.checkpoint.format import ExpertKey
from ds_moe_npu.cli import main
from tests.support.layers import HIDDEN, PLAIN, Gated, rank, spread
from tests.support.training import ds_config, start

FORMAT_1 = Path(__file__).with_name("format1")
VOCABULARY, BATCH, EXPERTS = 11, 12, 4
FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
DTYPES = {
    "fp32": {},
    "bf16": {"bf16": {"enabled": True}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 6}},
}


@dataclass(frozen=True)
class Job:
    stage: int
    dtype: str = "fp32"
    stock: bool = False
    groups: str = "config"  # or a client optimizer: "unsplit", "split", "decay", or "cut" at `limit`
    limit: int = 300
    frozen: tuple[str, ...] = ()  # parameters with one of these in their name
    rich: bool = False  # a shared MLP and a balancing bias
    fused: bool = False
    from_file: bool = False
    zero: dict = field(default_factory=dict)
    more: dict = field(default_factory=dict)


class Net(nn.Module):
    """Has tied weights, a buffer, and odd sizes that need padding."""

    def __init__(self, job, ep_size):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCABULARY, HIDDEN)
        self.register_buffer("shift", torch.randn(HIDDEN))
        self.layers = nn.ModuleList(self.layer(job, ep_size) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, VOCABULARY)
        self.head.weight = self.embed.weight
        for name, parameter in self.named_parameters():
            parameter.requires_grad = not any(part in name for part in job.frozen)

    @staticmethod
    def layer(job, ep_size):
        arguments = {"num_experts": EXPERTS, "ep_size": ep_size, "k": 2, **PLAIN}
        if job.rich:
            section = {"shared_intermediate_size": 5, "router": {"balance": "bias", "bias_update_rate": 0.01}}
            arguments = {"num_experts": EXPERTS, "ep_size": ep_size, "k": 2, "config": {"moe_npu": section}}
        layer = (MoE if job.stock else NPUMoE)(HIDDEN, Gated(width=5, bias=True), **arguments)
        data_first = job.more.get("use_data_before_expert_parallelism") and ep_size > 1
        ep_rank = rank() // (dist.get_world_size() // ep_size) if data_first else rank() % ep_size
        return spread(layer, ep_rank * layer.num_local_experts)

    def forward(self, ids):
        x = self.embed(ids) + self.shift.to(self.embed.weight.dtype)
        for layer in self.layers:
            x = x + 0.3 * layer(x)[0]
        return self.head(self.norm(x))


class _Fused(torch.optim.AdamW):
    """Taken for DeepSpeed's FusedAdam, which would have to be compiled, so that it gets the flat 16-bit wrapper."""


def launch(job, ep_size, folder=None, initialize=None):
    model = Net(job, ep_size)
    config = ds_config(job.stage, **DTYPES[job.dtype], **job.more)
    config.update(train_micro_batch_size_per_gpu=BATCH // dist.get_world_size(), gradient_clipping=0.0)
    config["zero_optimization"].update(job.zero, reduce_bucket_size=10**5)  # the default takes 2 GB
    arguments = {}
    if job.groups != "config" or job.fused:
        del config["optimizer"]
        config["zero_allow_untested_optimizer"] = True
        optimizer = (_Fused if job.fused else torch.optim.AdamW)(_groups(job, model), lr=0.01, eps=1e-4)
        arguments = {"optimizer": optimizer, "lr_scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, _decay)}
    if job.from_file:
        path = Path(folder).parent / f"ds_config-{rank()}.json"
        path.write_text(json.dumps(config))
        config, arguments = str(path), {"model_parameters": list(model.parameters())}
    initialize = initialize or (ds_moe_npu.initialize if job.rich else deepspeed.initialize)
    # DeepSpeed collects garbage for each line of its memory log, which is most of the time that a tiny job takes.
    with mock.patch.object(engine_module, "FusedAdam", _Fused), mock.patch("gc.collect"):
        return start(model, config, initialize, **arguments)


def _decay(step):
    return 0.8**step


def _groups(job, model):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if job.groups == "unsplit":
        return parameters
    if job.groups == "decay":
        matrices = {"name": "matrices", "params": [p for p in parameters if p.dim() > 1], "weight_decay": 0.3}
        return split([matrices, {"name": "others", "params": [p for p in parameters if p.dim() == 1], "lr": 0.03}])
    return split({"name": "all", "params": parameters}, *([job.limit] if job.groups == "cut" else []))


def batch(step):
    return (torch.arange(BATCH * 5).view(BATCH, 5) ** 2 // (step + 3) + step) % VOCABULARY


def train(engine, steps=3):
    """The loss of each step's whole batch."""
    losses, world = [], dist.get_world_size()
    for _ in range(steps):
        ids = batch(engine.global_steps).chunk(world)[rank()].to(engine.device)
        loss = nn.functional.cross_entropy(engine(ids).float().flatten(0, 1), ids.roll(1, 1).flatten())
        # At stage 0 DeepSpeed asks again whether the processor has fp16 instructions.
        with mock.patch.object(type(get_accelerator()), "is_fp16_supported", return_value=True):
            engine.backward(loss)
        engine.step()
        dist.all_reduce(total := loss.detach().clone())
        losses.append(total.item() / world)
    return losses


def weights(engine):
    return with_global_numbers(engine.module)


def train_and_save(job, ep_size, folder):
    """The weights and outputs at the moment of saving, and the losses that follow."""
    engine = launch(job, ep_size, folder)
    train(engine, steps=2)
    engine.save_checkpoint(str(folder), client_state={"epoch": 7, "random": torch.arange(6).view(2, 3).t()})
    with torch.no_grad():
        saved, outputs = weights(engine), engine.module.eval()(batch(9).to(engine.device)).cpu()
    engine.train()
    return saved, outputs, train(engine)


def resume(job, ep_size, folder, save_to=None):
    engine = launch(job, ep_size, folder)
    _, client_state = engine.load_checkpoint(str(folder))
    assert client_state["epoch"] == 7
    assert client_state["random"].tolist() == [[0, 3], [1, 4], [2, 5]]
    if save_to is not None:
        engine.save_checkpoint(str(save_to))
    return train(engine)


def command(*arguments):
    """Run the command line in this process. Returns its exit status and all that it printed."""
    with contextlib.redirect_stdout(text := io.StringIO()), contextlib.redirect_stderr(text):
        return main([str(argument) for argument in arguments]), text.getvalue()


def succeed(*arguments):
    status, text = command(*arguments, "--traceback")
    assert status == 0, text
    return text


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def with_global_numbers(module):
    """A copy of the module's own state dict, with experts under their global numbers."""
    renamed = {}
    for name, value in nn.Module.state_dict(module).items():
        if key := ExpertKey.parse(name):
            layer = module.get_submodule(key.layer.rstrip("."))
            first = groups._get_expert_parallel_rank(layer.expert_group_name) * layer.num_local_experts
            name = str(key._replace(number=first + key.number))
        renamed[name] = value.cpu().clone()
    return renamed


def assert_are_masters_of(exported, held):
    """`held` has each rank's weights, all of which are trained."""
    expected = {name: value for own in reversed(held) for name, value in own.items()}
    assert {value.dtype for value in exported.values()} == {torch.float32}
    rounded = {name: value.to(expected[name].dtype) for name, value in exported.items()}
    torch.testing.assert_close(rounded, expected, rtol=0, atol=0)
