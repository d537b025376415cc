"""Wrappers of the engine's methods that correct how it saves and loads expert weights.

The tables at the end say which method each one wraps.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from deepspeed import DeepSpeedEngine
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import is_moe_param
from torch import nn

from ds_moe_npu.checkpoint.format import LAYERS_KEY, NAMES_KEY, NOT_FOR_ZERO_TO_FP32, ExpertKey, stacks_of
from ds_moe_npu.engine import checkpoint_validation, shards, zero3
from ds_moe_npu.engine.atomic_save import save_atomically
from ds_moe_npu.engine.config_validation import engine_config
from ds_moe_npu.engine.save_guards import gather, is_partial, roll_call
from ds_moe_npu.utils.patching import by_name, confirm, replaced
from ds_moe_npu.utils.private import DEEPSPEED
from ds_moe_npu.utils.schedulers import copy_settings, same_groups

State = dict[str, Any]
_LOADING = "_moe_npu_loading"  # on the engine, inside `load_checkpoint`: its arguments


def _save_checkpoint(engine: Any, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Save atomically, and add what export and reshard need: the ds_config, and at stage 0 the parameters' names."""
    given = by_name(DeepSpeedEngine.save_checkpoint, args, kwargs)
    if not given["save_dir"]:
        return save(*args, **kwargs)  # which says what is wrong
    copy_settings(optimizer := engine.optimizer)
    at_risk = any("expert" in name and not ExpertKey.parse(name) for name in engine.param_names.values())
    has_stacks = bool(shards.converted_layers(engine))
    if at_risk and engine.has_moe_layers:
        DEEPSPEED.get("_get_non_moe_state_dict", engine)  # before anything is written

    def verify() -> None:
        if engine.has_moe_layers:
            confirm(engine, "_save_moe_checkpoint", vital=has_stacks)
            if engine.global_rank == 0:
                confirm(engine, "_get_non_moe_state_dict", vital=at_risk)

    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(engine, "config", engine_config(engine)))
        if optimizer is not None and not engine.zero_optimization() and not hasattr(optimizer, "bf16_groups"):
            groups = getattr(optimizer, "optimizer", optimizer).param_groups
            held = getattr(optimizer, "fp16_groups", [group["params"] for group in groups])
            for index, (group, weights) in enumerate(zip(groups, held, strict=True)):
                names = [engine.param_names.get(w, f"<group {index}, parameter {n}>") for n, w in enumerate(weights)]
                stack.enter_context(replaced(group, NAMES_KEY, names))
        root, tag = Path(given["save_dir"]), given["tag"]
        tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
        return save_atomically(
            engine, lambda latest: save(**given | {"save_latest": latest}), root, tag, given["save_latest"], verify
        )


def _save_experts(
    engine: Any, save: Callable[..., None], root: str, tag: str, *, client_state: State, **kwargs: Any
) -> None:
    """Write the converted layers' shards, and record all ties.

    Frozen converted experts are left out if that is asked for, since they come from a pretrained folder. Those of
    `NPUMoE` may exist nowhere else, and `MoE` saves them too.
    """
    described = shards.describe_stacks(engine, kwargs["exclude_frozen_parameters"])
    shards.save_files(engine, Path(root), tag, stacks_of(described))
    # The engine's own list exists only under ZeRO, and misses a module that one parent holds twice.
    save(root, tag, client_state={"shared_params": _tied_weights(engine.module)} | client_state | described, **kwargs)


def _save_stage_3(engine: Any, save: Callable[..., None], *args: Any, client_state: State, **kwargs: Any) -> None:
    """Record which experts this rank's files hold, since ZeRO-3 saves them under their local numbers."""
    ours = {LAYERS_KEY: checkpoint_validation.layer_records(engine), "shared_params": _tied_weights(engine.module)}
    ours |= shards.describe_stacks(engine, kwargs["exclude_frozen_parameters"])
    ours |= zero3.untrained_state(engine, kwargs["exclude_frozen_parameters"])
    if not all(zero3.is_dense(engine, layer) for layer in shards.moe_layers(engine.module).values()):
        ours |= NOT_FOR_ZERO_TO_FP32
    module_state, marks = engine.module_state_dict, shards.marks(engine.module)

    def without_marks(**options: Any) -> State:
        state = module_state(**options)
        for name in marks:
            del state[name]
        return state

    with replaced(engine, "module_state_dict", without_marks):
        save(*args, client_state=client_state | ours, **kwargs)


def _consolidate(engine: Any, consolidate: Callable[..., Any], exclude_frozen_parameters: bool = False) -> Any:
    """ZeRO-3's 16-bit state dict, with every rank's experts."""
    weights = engine.module.named_parameters(remove_duplicate=False)
    excluded = {name for name, weight in weights if exclude_frozen_parameters and not weight.requires_grad}
    state = {key: value for key, value in engine.module.state_dict(keep_vars=True).items() if key not in excluded}
    if not is_partial(engine.module, state):
        return consolidate(exclude_frozen_parameters=exclude_frozen_parameters)
    roll_call("Gathering ZeRO-3's 16-bit weights")
    return gather(engine.module, state)


def _dense_state(engine: Any, _stock: Callable[..., State], full_state_dict: State) -> State:
    """Drop the routed experts alone. The engine drops other keys with "expert" in them too, as of a shared expert."""
    sharded = {*shards.sharded_weights(engine.module), *shards.marks(engine.module)}
    for name in [name for name in full_state_dict if name in sharded or ExpertKey.parse(name)]:
        del full_state_dict[name]
    return full_state_dict


def _save_16bit_model(engine: Any, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Gather all experts first. The engine would write rank 0's."""
    own_state = engine.module_state_dict

    def whole(**options: Any) -> State:
        if not is_partial(engine.module, state := own_state(**options)):
            return state
        roll_call("save_16bit_model")
        return gather(engine.module, state)

    with replaced(engine, "module_state_dict", whole):
        return save(*args, **kwargs)


def _load_checkpoint(engine: Any, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Check that the checkpoint fits the job, and load it into the optimizer's present group dicts."""
    if engine.load_universal_checkpoint():
        return load(*args, **kwargs)
    given = by_name(DeepSpeedEngine.load_checkpoint, args, kwargs)
    checkpoint_validation.check(engine, given, masters=checkpoint_validation.loads_moments(given))
    with replaced(engine, _LOADING, given), shards.without_expert_files(engine), same_groups(engine.optimizer):
        result = load(*args, **kwargs)
    if result[0] is not None and engine.has_moe_layers:
        frozen = any(is_moe_param(weight) and not weight.requires_grad for weight in engine.module.parameters())
        confirm(
            engine,
            "load_module_state_dict",
            vital=frozen or bool(_shared_layers(engine.module) or shards.converted_layers(engine)),
        )
    return result


def _load_module(engine: Any, load: Callable[..., Any], checkpoint: State, *args: Any, **kwargs: Any) -> Any:
    """Give each rank its own experts. The engine would load rank 0's: under a layer's later names, or if frozen."""
    checkpoint = _with_shards(engine, checkpoint)
    if state := checkpoint.get("module"):
        keys = list(filter(None, map(ExpertKey.parse, state)))
        for later, first in _shared_layers(engine.module).items():
            for key in (key for key in keys if key.layer == later):
                del state[str(key)]
            state.update({str(key._replace(layer=later)): state[str(key)] for key in keys if key.layer == first})
    if (frozen := checkpoint.get("frozen_param_fragments")) is not None:
        own = {name: weight for name, weight in engine.module.named_parameters() if is_moe_param(weight)}
        checkpoint = checkpoint | {"frozen_param_fragments": frozen | own}
    return load(checkpoint, *args, **kwargs)


def _load_module_stage_3(engine: Any, load: Callable[..., Any], checkpoint: State, *args: Any, **kwargs: Any) -> Any:
    return load(zero3.restore_untrained(engine, _with_shards(engine, checkpoint)), *args, **kwargs)


def _with_shards(engine: Any, checkpoint: State) -> State:
    """The model file's contents, with this rank's shards of the stacks and their marks."""
    given = vars(engine).get(_LOADING)
    if given is None or not shards.converted_layers(engine):
        return checkpoint
    root = Path(given["load_dir"])
    tag = (root / "latest").read_text().strip() if given["tag"] is None else str(given["tag"])
    own = shards.marks(engine.module)
    if not engine.zero_optimization_partition_weights():

        def open_file(name: str) -> State:
            path = shards.path_of(engine, root, tag, name)
            return engine.checkpoint_engine.load(str(path), map_location="cpu")

        own |= shards.read_files(engine, checkpoint, open_file)
    checkpoint["module"].update(own)
    return checkpoint


def _read_partitions(engine: Any, read: Callable[..., Any], paths: list[str]) -> Any:
    """Check ZeRO's files if the engine turns out to read them, though no optimizer state was asked for."""
    # Whether ZeRO's master weights are loaded without the moments depends on the release.
    if (given := vars(engine).get(_LOADING)) and not checkpoint_validation.loads_moments(given):
        checkpoint_validation.check(engine, given, masters=True)
    return read(paths)


def _tied_weights(model: nn.Module) -> dict[str, str]:
    """For each later name of a parameter or buffer, its first."""
    weights, buffers = model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    return shards.first_names([*weights, *buffers])


def _shared_layers(model: nn.Module) -> dict[str, str]:
    """For each later prefix of an MoE layer in the state dict, its first. The engine saves experts under that one."""
    modules = model.named_modules(remove_duplicate=False)
    return shards.first_names((f"{path}.", module) for path, module in modules if isinstance(module, MoE))


_AT_EVERY_STAGE: dict[str, Callable[..., Any]] = {
    "save_checkpoint": _save_checkpoint,
    "load_checkpoint": _load_checkpoint,
    "_get_all_zero_checkpoint_state_dicts": _read_partitions,
}
# Under ZeRO-3 the engine has no expert files.
STAGE_3_WRAPPERS: dict[str, Callable[..., Any]] = _AT_EVERY_STAGE | {
    "_save_checkpoint": _save_stage_3,
    "_zero3_consolidated_16bit_state_dict": _consolidate,
    "load_module_state_dict": _load_module_stage_3,
}
WRAPPERS: dict[str, Callable[..., Any]] = _AT_EVERY_STAGE | {
    "_save_moe_checkpoint": _save_experts,
    "_get_non_moe_state_dict": _dense_state,
    "save_16bit_model": _save_16bit_model,
    "load_module_state_dict": _load_module,
}
