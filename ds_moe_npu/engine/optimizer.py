"""Giving expert parameters the optimizer groups of their own that ZeRO needs.

Checkpoints store optimizer state group by group, so groups that work as they are stay as they are.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from deepspeed.moe.utils import is_moe_param, split_params_into_different_moe_groups_for_optimizer

from ds_moe_npu.engine import buckets, zero3
from ds_moe_npu.engine.shards import is_converted
from ds_moe_npu.utils.collective_errors import gather_objects
from ds_moe_npu.utils.log import inform_once
from ds_moe_npu.utils.patching import replaced
from ds_moe_npu.utils.private import DEEPSPEED
from ds_moe_npu.utils.schedulers import SplitGroup, replace_groups, reuse_sources

ParamGroup = dict[str, Any]


def moe_groups(parameters: Iterable[Any]) -> list[ParamGroup]:
    """Parameters, or groups of them, as the groups that DeepSpeed itself would make."""
    return reuse_sources(group for _, group in _split(as_groups(parameters)))


def _configure(engine: Any, configure: Callable[..., None], optimizer: Any, parameters: Any) -> None:
    """Split the groups before the engine makes or takes its optimizer."""
    # Where nothing is partitioned, groups need no split, and stock `MoE` checkpoints have none. But the checkpoints of
    # converted models have always had it.
    always_split = any(map(is_converted, engine.module.modules()))
    if isinstance(optimizer, torch.optim.Optimizer):
        groups = _unstepped_groups(optimizer)
        trains_experts = any(is_moe_param(p) and p.requires_grad for group in groups for p in group["params"])
        pairs = _split(groups) if always_split or (engine.zero_optimization() and trains_experts) else enumerate(groups)
        # The engine would drop the empty groups, and tell no scheduler.
        replace_groups(optimizer, [pair for pair in pairs if pair[1]["params"]], engine.client_lr_scheduler)
    elif always_split:
        parameters = moe_groups(parameters)
    elif optimizer is None:  # The engine's own split would not link the parts. It skips groups that have a "moe" key.
        groups = as_groups(parameters)
        for index, group in enumerate(groups):
            group.setdefault("name", f"dense-params-{index}")
        parameters = groups if any("moe" in group for group in groups) else moe_groups(groups)
    configure(optimizer, parameters)


def _configure_stage_3(engine: Any, configure: Callable[..., None], optimizer: Any, parameters: Any) -> None:
    """Drop the empty groups. ZeRO-3 separates the experts from the other weights by itself."""
    if isinstance(optimizer, torch.optim.Optimizer):
        groups = _unstepped_groups(optimizer)
        replace_groups(optimizer, [pair for pair in enumerate(groups) if pair[1]["params"]], engine.client_lr_scheduler)
    else:
        parameters = as_groups(parameters)
    configure(optimizer, parameters)


def _name_muon_groups(_engine: Any, make_groups: Callable[..., list[ParamGroup]], *args: Any) -> list[ParamGroup]:
    """Give expert groups with different settings different names, since the engine then merges them by name."""
    groups, kinds = make_groups(*args), []
    for group in groups:
        if any(map(is_moe_param, group["params"])):
            kinds.append(settings := group | {"params": None})
            group["name"] += f"-{kinds.index(settings)}"
    return groups


def _unstepped_groups(optimizer: torch.optim.Optimizer) -> list[ParamGroup]:
    """The optimizer's groups, unless it has state for stacks that have since been sharded."""
    for weight, state in optimizer.state.items():
        sizes = [value.numel() for value in state.values() if torch.is_tensor(value) and value.dim() == weight.dim()]
        if is_moe_param(weight) and any(size > weight.numel() for size in sizes):
            raise ValueError("The optimizer has state for the experts as they were. Convert the model before it steps.")
    return optimizer.param_groups


def _partition(engine: Any, partition: Callable[..., Any], optimizer: Any) -> Any:
    """Hand ZeRO 1 or 2 the split groups that have something to train.

    It fails on any other group, and would insist on an expert group even if all experts are frozen.
    """
    trained: list[Any] = []
    if optimizer is not None:  # else the engine only evaluates
        groups = _split(optimizer.param_groups)
        kept = [index for index, (_, group) in enumerate(groups) if any(p.requires_grad for p in group["params"])]
        by_rank = gather_objects(kept, engine.seq_data_parallel_group)
        if any(theirs != kept for theirs in by_rank):
            raise ValueError(
                f"ZeRO needs all ranks to train the same parameter groups, but rank by rank they train {by_rank}. "
                "Freeze the same weights on all ranks, or use stage 0."
            )
        if not kept:
            raise ValueError("All parameters of the optimizer are frozen.")
        replace_groups(optimizer, [groups[index] for index in kept], engine.client_lr_scheduler)
        trained = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
    with replaced(engine, "has_moe_layers", any(map(is_moe_param, trained))):
        # Without either, ZeRO would average different experts' gradients. They change how it reduces, and not what.
        settings = DEEPSPEED.get("_config", engine).zero_config
        for key in ("contiguous_gradients", "reduce_scatter") if engine.has_moe_layers else ():
            if not getattr(settings, key):
                inform_once(f"zero_optimization.{key} is turned on, since the experts' gradients need it")
                setattr(settings, key, True)
        partitioned = partition(optimizer)
    buckets.bypass(partitioned)
    return partitioned


def as_groups(parameters: Iterable[Any]) -> list[ParamGroup]:
    """Parameters as one group, or else the caller's own dicts, as torch's optimizers keep them."""
    items = list(parameters)
    groups = items if items and isinstance(items[0], dict) else [{"params": items, "name": "dense-params"}]
    for group in groups:
        group["params"] = [group["params"]] if torch.is_tensor(group["params"]) else list(group["params"])
    return groups


def _split(groups: list[ParamGroup]) -> list[tuple[int, ParamGroup]]:
    """The new groups, in DeepSpeed's order, each with the index of the group that it came from."""
    if all(is_moe_param(p) == group.get("moe", False) for group in groups for p in group["params"]):
        return list(enumerate(groups))
    names = {id(p): name for g in groups for p, name in zip(g["params"], g.get("param_names", ()), strict=False)}
    # DeepSpeed's splitter needs a distinct name for each group.
    marked = [{**group, "name": index, "origin": index, "moe": False} for index, group in enumerate(groups)]
    result: list[tuple[int, ParamGroup]] = []
    for group in split_params_into_different_moe_groups_for_optimizer(marked):
        origin = group.pop("origin")
        if not group["moe"]:
            del group["moe"]
            group["name"] = groups[origin].get("name", f"dense-params-{origin}")
        if names:
            group["param_names"] = [names[id(parameter)] for parameter in group["params"]]
        if group["params"]:
            result.append((origin, SplitGroup(group, groups[origin])))
    return result


WRAPPERS: dict[str, Callable[..., Any]] = {
    "_configure_optimizer": _configure,
    "_configure_zero_optimizer": _partition,
    "_configure_bf16_optimizer": _partition,
    "_muon_param_groups": _name_muon_groups,
}
STAGE_3_WRAPPERS: dict[str, Callable[..., Any]] = {
    "_configure_optimizer": _configure_stage_3,
    "_configure_zero_optimizer": zero3.partition,
}
