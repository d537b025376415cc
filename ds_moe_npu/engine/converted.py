"""What an engine needs for converted models, beyond the corrections of `checkpoint.guards`.

Trainer builds the engine and resumes it before any callback runs, so this starts from `set_deepspeed_parallelism`,
which the engine calls before it makes its optimizer. Only that one engine object is changed.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ds_moe_npu.checkpoint.names import ExpertKey
from ds_moe_npu.engine.optimizer import Group, moe_groups, regroup
from ds_moe_npu.intercept import replaced


def adapt_engine(engine: Any, ep_size: int) -> None:
    if engine.zero_optimization_partition_weights():
        late = "This model was converted for ZeRO stage 0, 1 or 2. Convert it with the ds_config that has stage 3."
        raise ValueError(zero3_refusal(ep_size) if ep_size > 1 else late)
    for mend in (_configure_optimizer, _get_non_moe_state_dict, _save_moe_checkpoint):
        if getattr(vars(engine).get(mend.__name__), "func", None) is not mend:
            setattr(engine, mend.__name__, functools.partial(mend, engine, getattr(engine, mend.__name__)))


def _configure_optimizer(engine: Any, stock: Callable[..., None], client_optimizer: Any, model_parameters: Any) -> None:
    """Make the experts' groups, also for Trainer's own optimizer and from parameters listed before the conversion."""
    if isinstance(client_optimizer, torch.optim.Optimizer):
        if any(hasattr(parameter, "_moe_npu_slices") for parameter in client_optimizer.state):
            raise ValueError("The optimizer has state for the experts as they were. Convert the model before it steps.")
        _swap_stacks(engine, client_optimizer.param_groups)
        regroup(client_optimizer, engine.client_lr_scheduler)
    else:
        groups = moe_groups(model_parameters)
        _swap_stacks(engine, groups)
        model_parameters = moe_groups(groups)
    stock(client_optimizer, model_parameters)


def _swap_stacks(engine: Any, groups: Iterable[Group]) -> None:
    """Put this rank's slices in the place of each stack, in the order that listing them afterwards would give."""
    places = {parameter: (index, name) for index, (name, parameter) in enumerate(engine.module.named_parameters())}
    for group in groups:
        if any(hasattr(parameter, "_moe_npu_slices") for parameter in group["params"]):
            slices = [new for old in group["params"] for new in getattr(old, "_moe_npu_slices", [old])]
            group["params"] = sorted(slices, key=lambda parameter: places.get(parameter, (len(places), "")))
            if "param_names" in group:
                group["param_names"] = [places.get(parameter, (0, ""))[1] for parameter in group["params"]]


def _get_non_moe_state_dict(
    _engine: Any, _stock: Callable[..., Any], full_state_dict: dict[str, Any]
) -> dict[str, Any]:
    """Older versions drop every key with "expert" in it, shared experts and the experts' adapters among them."""
    for key in [key for key in full_state_dict if ExpertKey.parse(key)]:
        del full_state_dict[key]
    return full_state_dict


def _save_moe_checkpoint(
    engine: Any, stock: Callable[..., None], *args: Any, exclude_frozen_parameters: bool = False, **kwargs: Any
) -> None:
    """Honour `exclude_frozen_parameters` for experts too. Their files are still written, as loading opens them all."""
    write = engine.checkpoint_engine.save

    def is_frozen(key: str) -> bool:
        if (expert := ExpertKey.parse(key)) is None:
            return False
        experts = engine.module.get_submodule(expert.layer.rstrip(".")).deepspeed_moe.experts.deepspeed_experts
        parameter = dict(experts[expert.number % len(experts)].named_parameters()).get(expert.weight)
        return parameter is not None and not parameter.requires_grad

    def write_trained(state: dict[str, Any], path: str) -> None:
        write({key: value for key, value in state.items() if not is_frozen(str(key))}, path)

    with replaced(engine.checkpoint_engine, "save", write_trained if exclude_frozen_parameters else write):
        stock(*args, exclude_frozen_parameters=exclude_frozen_parameters, **kwargs)


def zero3_refusal(ep_size: int) -> str:
    return (
        f"moe_npu.ep_size is {ep_size}, but ZeRO-3 has no expert parallelism. Use ZeRO stage 0, 1 or 2; or keep "
        "stage 3 and set ep_size to 1, which runs our kernels on the weights that ZeRO gathers."
    )
