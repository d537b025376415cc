"""Corrections to an engine's handling of expert weights. It has no hooks for these, so its methods are wrapped."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import is_moe_param

from ds_moe_npu.checkpoint.names import NAMES_KEY
from ds_moe_npu.checkpoint.schedulers import follow_groups
from ds_moe_npu.intercept import replaced


def wrap(engine: Any) -> None:
    if "_moe_npu_guarded" in vars(engine):
        return
    engine._moe_npu_guarded = True
    for name, wrapper in _WRAPPERS.items():
        method = getattr(engine, name)
        setattr(engine, name, functools.update_wrapper(functools.partial(wrapper, engine, method), method))


def _build_partitioned_optimizer(engine: Any, build: Callable[..., Any], optimizer: Any) -> Any:
    """ZeRO fails on a group with nothing to train, and insists on an expert group even if all experts are frozen."""
    if optimizer is None:  # an engine that only evaluates
        with replaced(engine, "has_moe_layers", False):
            return build(optimizer)
    groups = optimizer.param_groups
    kept = [index for index, group in enumerate(groups) if any(weight.requires_grad for weight in group["params"])]
    if not kept:
        raise ValueError("All parameters of the optimizer are frozen.")
    by_rank: list[Any] = [None] * dist.get_world_size(engine.seq_data_parallel_group)
    dist.all_gather_object(by_rank, kept, group=engine.seq_data_parallel_group)
    if any(theirs != kept for theirs in by_rank):
        raise ValueError(
            f"ZeRO needs all ranks to train the same parameter groups, but rank by rank they train {by_rank}. "
            "Freeze the same weights on all ranks, or use stage 0."
        )
    follow_groups(engine.client_lr_scheduler, len(groups), kept)
    groups[:] = [groups[index] for index in kept]
    trained = (weight for group in groups for weight in group["params"] if weight.requires_grad)
    with replaced(engine, "has_moe_layers", any(map(is_moe_param, trained))):
        return build(optimizer)


def _load_module(engine: Any, load: Callable[..., Any], checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    """ZeRO-2 loads each rank's experts, and then copies rank 0's frozen weights over them."""
    if (frozen := checkpoint.get("frozen_param_fragments")) is not None:
        own = {name: weight for name, weight in engine.module.named_parameters() if is_moe_param(weight)}
        checkpoint = checkpoint | {"frozen_param_fragments": frozen | own}
    return load(checkpoint, *args, **kwargs)


def _read_partitions(engine: Any, read: Callable[..., Any], paths: list[str]) -> Any:
    """At another `ep_size` a partition can have the same size, and would be taken for that of other experts."""
    states = read(paths)
    saved = next(state for state in states if state is not None).get("partition_count")
    needed = getattr(engine.optimizer, "partition_count", saved)
    if saved != needed and not engine.zero_elastic_checkpoint():
        raise ValueError(
            f"The checkpoint's parameter groups are split over {saved} ranks, but this job's over {needed}. After a "
            "change of ep_size or world size, run `ds_moe_npu reshard` on it, or load it with load_module_only=True."
        )
    return states


def _save_checkpoint(engine: Any, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Add what export and reshard would otherwise have to infer: the ds_config, and at stage 0 the names."""
    optimizer = engine.optimizer
    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(engine, "config", engine._config._param_dict))
        if optimizer is not None and not engine.zero_optimization() and not hasattr(optimizer, "bf16_groups"):
            groups = getattr(optimizer, "optimizer", optimizer).param_groups
            held = getattr(optimizer, "fp16_groups", [group["params"] for group in groups])
            for index, (group, weights) in enumerate(zip(groups, held, strict=True)):
                names = [engine.param_names.get(w, f"<group {index}, parameter {n}>") for n, w in enumerate(weights)]
                stack.enter_context(replaced(group, NAMES_KEY, names))
        return save(*args, **kwargs)


def _save_16bit_model(engine: Any, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # Gathering instead would hang the scripts that call this on rank 0 alone, which DeepSpeed tolerates.
    for layer in engine.module.modules():
        if isinstance(layer, MoE) and layer.num_local_experts < layer.num_experts:
            raise RuntimeError(
                f"save_16bit_model would write only rank 0's {layer.num_local_experts} of {layer.num_experts} experts. "
                "Call engine.save_checkpoint(DIR) and run `ds_moe_npu export DIR OUT_DIR` or, for a Hugging Face "
                "model, call ds_moe_npu.hf.save_pretrained(model, path) on all ranks."
            )
    return save(*args, **kwargs)


_WRAPPERS: dict[str, Callable[..., Any]] = {
    "_configure_zero_optimizer": _build_partitioned_optimizer,
    "_configure_bf16_optimizer": _build_partitioned_optimizer,
    "_get_all_zero_checkpoint_state_dicts": _read_partitions,
    "load_module_state_dict": _load_module,
    "save_16bit_model": _save_16bit_model,
    "save_checkpoint": _save_checkpoint,
}
