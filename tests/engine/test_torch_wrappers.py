"""DistributedDataParallel and FSDP never treat different experts as copies of each other."""

import pickle

import pytest
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import is_moe_param
from torch.distributed._composable.replicate import replicate
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.support import accelerator
from tests.support.layers import assert_same, tokens
from tests.support.ranks import Pool
from tests.support.training import model_of

REFUSAL = r"ep_size is 2, .* (DistributedDataParallel|FSDP) would overwrite .* Train with DeepSpeed"


def mesh():
    return DeviceMesh.from_group(dist.group.WORLD, accelerator.device().type)


def fsdp1(model, **more):
    return FullyShardedDataParallel(model, device_id=accelerator.device(), use_orig_params=True, **more)


WRAPPERS = {
    "DDP": DistributedDataParallel,
    "replicate": replicate,
    "FSDP 1": fsdp1,
    "FSDP 2": lambda model: fully_shard(model, mesh=mesh()),
}


def ready(kind, ep_size=2):
    model = model_of(kind, ep_size).to(accelerator.device())
    for layer in model.modules():
        if isinstance(layer, MoE):
            layer.set_deepspeed_parallelism()
    return model


def experts(model):
    return {name: weight for name, weight in model.named_parameters() if is_moe_param(weight)}


def refuse(kind):
    for wrap in WRAPPERS.values():
        for frozen in (False, True):
            model = model_of(kind).to(accelerator.device())
            before = {name: weight.requires_grad_(not frozen).clone() for name, weight in experts(model).items()}
            with pytest.raises(ValueError, match=REFUSAL):
                wrap(model)(tokens(2, 3))  # `replicate` starts in the first forward pass
            assert_same(experts(model), before, tolerance=0)


def test_shared_out_experts_are_refused_before_they_are_touched(ranks, kind):
    ranks(2, refuse, kind)


def wrap_whole_experts(kind):
    plain = ready(kind, 1)
    loss = plain(tokens(2, 3))
    loss.backward()
    for name, wrap in WRAPPERS.items():
        wrapped = wrap(ready(kind, 1))
        torch.testing.assert_close(theirs := wrapped(tokens(2, 3)), loss, msg=name)
        theirs.backward()


def test_whole_experts_work_in_every_wrapper(ranks, kind):
    ranks(2, wrap_whole_experts, kind)


def ddp_ignoring(model):
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, list(experts(model)))
    return DistributedDataParallel(model)


def ddp_of_frozen(model):
    for weight in experts(model).values():
        weight.requires_grad = False
    return DistributedDataParallel(model, init_sync=False)


def leave_experts_alone(kind):
    def holders(model):
        layers = (layer for layer in model.modules() if isinstance(layer, MoE))
        return (layer if kind == "converted" else layer.deepspeed_moe.experts for layer in layers)

    plain = ready(kind)
    (loss := plain(tokens(2, 3))).backward()
    for wrap in (
        ddp_ignoring,
        ddp_of_frozen,
        lambda model: replicate(model, ignored_modules=holders(model)),
        lambda model: fsdp1(model, ignored_modules=holders(model)),
        lambda model: fully_shard(model, mesh=mesh(), ignored_params=set(experts(model).values())),
    ):
        own = experts(model := ready(kind))
        (theirs := wrap(model)(tokens(2, 3))).backward()
        torch.testing.assert_close(theirs, loss)
        for name, weight in experts(plain).items():
            torch.testing.assert_close(own[name].grad, weight.grad if own[name].requires_grad else None)


def test_a_wrapper_that_leaves_the_experts_alone_works(ranks, kind):
    ranks(2, leave_experts_alone, kind)


def among_replicas():
    replicas, neighbours = (dist.new_subgroups_by_enumeration(s)[0] for s in ([[0, 2], [1, 3]], [[0, 1], [2, 3]]))
    model = ready("NPUMoE")
    with pytest.raises(ValueError, match=REFUSAL):
        DistributedDataParallel(model, process_group=neighbours)
    loss = model(tokens(2, 3))
    torch.testing.assert_close(DistributedDataParallel(model, process_group=replicas)(tokens(2, 3)), loss)


def test_ranks_that_hold_the_same_experts_may_be_wrapped_together(ranks):
    ranks(4, among_replicas)


def wrap_unpickled(pickled):
    with pytest.raises(ValueError, match=REFUSAL):
        DistributedDataParallel(pickle.loads(pickled).to(accelerator.device()))


@pytest.mark.slow
def test_a_process_that_only_unpickles_the_model_refuses_too():
    pool = Pool(2)
    try:
        pool.run(wrap_unpickled, pickle.dumps(model_of("NPUMoE")))
    finally:
        pool.close()
