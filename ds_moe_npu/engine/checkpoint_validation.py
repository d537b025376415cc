"""Refusing a checkpoint that does not fit the job, on all ranks and before anything is loaded."""

import contextlib
import functools
import itertools
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ds_moe_npu.checkpoint.format import (
    LAYERS_KEY,
    MODEL_FILE,
    NAMES_KEY,
    STACKS_KEY,
    MasterMismatchError,
    MismatchError,
    Place,
    check_archive_name,
    check_belongs,
    expert_file,
    of_mp_rank,
    record_of,
    stacks_of,
    unpartitioned_file,
    zero_file,
)
from ds_moe_npu.checkpoint.model import check_format, find_tag, open_mp_ranks
from ds_moe_npu.checkpoint.unpartitioned import open_unpartitioned
from ds_moe_npu.checkpoint.zero import open_partitioned
from ds_moe_npu.dispatch import ExpertPlacement
from ds_moe_npu.engine import parallelism, zero3
from ds_moe_npu.engine.atomic_save import NODE_LOCAL, finish_earlier_save
from ds_moe_npu.engine.shards import (
    SCALES,
    converted_layers,
    ep_rank_of,
    files_needed,
    is_converted,
    moe_layers,
    path_of,
    sharded_weights,
)
from ds_moe_npu.utils.collective_errors import together
from ds_moe_npu.utils.log import logger, warn_once
from ds_moe_npu.utils.private import DEEPSPEED

State = dict[str, Any]
_RESHARD = (
    "After a change of ep_size or world size, run `ds_moe_npu reshard` on it, or load it with load_module_only=True."
)
_MUON = (
    "Under Muon, DeepSpeed's MoE and our earlier releases merged the experts' groups. To resume such a checkpoint, "
    "pass groups with equal settings: loading restores the saved ones."
)
_NO_OPTIMIZER = f"Restore it, or resume at the checkpoint's ZeRO stage. {_RESHARD}"


def layer_records(engine: Any) -> dict[str, tuple[int, int, int]]:
    """For each layer's prefix: its `num_experts`, its `ep_size` and this rank's expert-parallel rank."""
    layers = moe_layers(engine.module).items()
    return {f"{path}.".removeprefix("."): (each.num_experts, each.ep_size, ep_rank_of(each)) for path, each in layers}


def loads_moments(given: State) -> bool:
    """Whether `load_checkpoint` uses all of the optimizer's state, given its arguments by name."""
    return given["load_optimizer_states"] and not given["load_module_only"]


def check(engine: Any, given: State, *, masters: bool) -> None:
    """Raise unless the files that this rank is about to load fit the job.

    Args:
        given: the arguments of `load_checkpoint`, by name.
        masters: whether the optimizer's files will be read. Then this is a collective.
    """
    root, tag = Path(given["load_dir"]), given["tag"]
    # DeepSpeed lets a single rank load the weights alone.
    with together(f"load a checkpoint from {root}", alone=not (masters or engine.use_node_local_storage())) as barrier:
        if tag is None and (root / "latest").is_file():
            tag = (root / "latest").read_text().strip()
        found = barrier(tag is not None)
        if not any(found):
            return  # as the engine does, with a warning
        if tag is None:
            raise FileNotFoundError(f"{root / 'latest'} is missing here, but not on rank {found.index(True)}.")
        finish_earlier_save(root / str(tag), barrier)
        files = _Files(engine, root, str(tag))
        record = record_of(files.model)
        saves = barrier((record and record.save, files.model.get("global_steps")))
        if len(set(saves)) > 1:
            steps = [step for _, step in saves]
            raise MismatchError(f"The ranks find different checkpoints in {root}. Rank by rank, the steps are {steps}.")
        if isinstance(files.model.get("num_experts"), int):
            return  # DeepSpeed's old expert files, without layer numbers
        check_format(files.folder, files.model)
        _check_stacks(engine, files.folder, files.model, given["load_module_only"])
        _check_packing(engine, files.folder, files.model)
        if engine.zero_optimization_partition_weights():
            _check_stage_3(engine, files)
        else:
            for index, layer in enumerate(moe_layers(engine.module).values()):
                held = ExpertPlacement(layer.num_experts, layer.ep_size).held_by(ep_rank_of(layer))
                names = [expert_file(index, number) for number in held]
                for name in files_needed(files.model, index, layer) if is_converted(layer) else names:
                    files.open(name)
            for name in parallelism.layer_files(engine):
                files.open(name)
        partitioned = None
        if masters and engine.optimizer is not None:
            partitioned = hasattr(engine.optimizer, "dp_process_group")
            _check_optimizer(engine, files, partitioned, loads_moments(given))
        barrier()
        if record is None and engine.has_moe_layers and engine.global_rank == 0:
            data_first = DEEPSPEED.get("_config", engine).use_data_before_expert_parallel_
            _check_by_contents(files.folder, partitioned, bool(data_first))


def _check_by_contents(folder: Path, partitioned: bool | None, data_first: bool) -> None:
    """Check a checkpoint without records as export and reshard would, if they can open it at all.

    Args:
        partitioned: whether the job will load ZeRO's optimizer files or those of stage 0. None: neither.
        data_first: the job's use_data_before_expert_parallelism.
    """
    if (folder / of_mp_rank(MODEL_FILE, 1)).exists():
        logger.info("The files of a model-parallel checkpoint are loaded without being compared with each other.")
        return
    try:
        ((model,),) = open_mp_ranks(*find_tag(folder, None))
        if partitioned is False:
            open_unpartitioned(model)
        saved = open_partitioned(model, data_first) if partitioned else None
    except MasterMismatchError as error:
        warn_once(f"{error} Unless your script changed the weights before it saved them, files have been mixed up.")
        return
    except MismatchError:
        raise
    except Exception as error:
        logger.info("The files of this checkpoint are loaded without being compared with each other: %s", error)
        return
    world_size = model.state["dp_world_size"]
    if saved and saved.data_first != data_first and any(1 < group.ep_size < world_size for group in saved.groups):
        raise MismatchError(
            f"{folder} was saved with use_data_before_expert_parallelism set to {saved.data_first}, so its optimizer "
            "files are for other ranks. Set that as it was, or use load_module_only=True."
        )


def _check_stacks(engine: Any, folder: Path, model_state: State, module_only: bool) -> None:
    """Refuse, for a converted model, a checkpoint of a run without us, and optimizer state of format 1."""
    layers = converted_layers(engine).values()
    if not layers or STACKS_KEY in model_state:
        return
    is_stage_3 = engine.zero_optimization_partition_weights()
    if LAYERS_KEY not in model_state and (not model_state.get("num_experts") or model_state.get("ds_autoep_layers")):
        if all(zero3.is_dense(engine, layer) for layer in layers):
            return
        origin = "at ep_size 1" if record_of(model_state) else "without ds_moe_npu"
        raise MismatchError(
            f"{folder} is from a run {origin}, so its optimizer state does not fit sharded experts. Start a new run "
            "from its weights. Trainer's checkpoint folder holds them as a model or an adapter. Otherwise DeepSpeed's "
            "zero_to_fp32.py writes a state dict, which the converted model loads."
        )
    trains_stacks = any(weight.parameter.requires_grad for weight in sharded_weights(engine.module).values())
    if is_stage_3 or (trains_stacks and not module_only):
        sizes = f"--ep-size {max(layer.ep_size for layer in layers)} --world-size {dist.get_world_size()}"
        raise MismatchError(
            f"{folder} has format 1, whose optimizer state is laid out expert by expert. Run `ds_moe_npu reshard "
            f"{folder.parent} NEW_DIR --tag {folder.name} {sizes}`, and resume from NEW_DIR."
        )


def _check_packing(engine: Any, folder: Path, model_state: State) -> None:
    """Refuse saved experts that were not packed as the model's are. Adapters alone fit either."""
    stacks = {name: stack.shape for name, stack in stacks_of(model_state).items() if stack.saved}
    saved, own = (model_state.get("frozen_param_shapes") or {}) | stacks, sharded_weights(engine.module)
    for name in saved.keys() & own.keys():
        was_packed, is_packed = name + SCALES in saved, name + SCALES in own
        if was_packed != is_packed or (is_packed and tuple(saved[name][1:]) != own[name].shape[1:]):
            raise MismatchError(
                f"{folder} has experts that were saved with another moe_npu.expert_bits than this model's. Convert "
                "the model as the saved one was."
            )


def _check_partition_count(engine: Any, partition: State) -> None:
    """Compare the numbers of partitions. At another `ep_size`, one of the same size would hold other experts."""
    saved = partition.get("partition_count")
    if saved != (needed := getattr(engine.optimizer, "partition_count", saved)):
        raise MismatchError(
            f"The checkpoint's parameter groups are split over {saved} ranks, but this job's over {needed}. "
            f"{_advice_for_other_groups(engine)}"
        )


def _advice_for_other_groups(engine: Any) -> str:
    return f"{_RESHARD} {_MUON}" if engine.optimizer_name() == "muon" else _RESHARD


class _Files:
    """Opens the files of one tag for this model-parallel rank, and checks that they are of one save."""

    def __init__(self, engine: Any, root: Path, tag: str) -> None:
        self._load, self.folder = engine.checkpoint_engine.load, root / tag
        name = Path(DEEPSPEED.get("_get_ckpt_name", engine)(str(root), tag)).name
        self.path = functools.partial(path_of, engine, root, tag)
        advice = "The tag is wrong, or its save was cut short, or was by fewer ranks or at another ZeRO stage."
        advice = NODE_LOCAL if engine.use_node_local_storage() and engine.has_moe_layers else advice
        self.model = self._read(self.folder / name, advice)
        check_belongs(self.folder / name, self.model, self.model)

    def open(self, name: str, advice: str = "Restore it, or use another tag.") -> State:
        state = self._read(path := self.path(name), advice)
        check_belongs(path, state, self.model)
        if record_of(state) is None:
            check_archive_name(path)
        return state

    def _read(self, path: Path, advice: str) -> State:
        with contextlib.suppress(Exception):  # mmap spares reading the tensors, but not every file allows it.
            return torch.load(path, "cpu", weights_only=False, mmap=True)
        try:
            return self._load(str(path), map_location="cpu")
        except FileNotFoundError:
            raise FileNotFoundError(f"{path} is missing. {advice}") from None
        except Exception as error:
            raise ValueError(f"{path} is damaged, or cannot be read here: {type(error).__name__}: {error}") from error


def _check_stage_3(engine: Any, files: _Files) -> None:
    """Under ZeRO-3 even the weights are partitioned and loaded by position, so the whole layout must match."""
    saved, own = files.model.get(LAYERS_KEY, {}), layer_records(engine)
    if not saved and all(zero3.is_dense(engine, layer) for layer in moe_layers(engine.module).values()):
        return
    if not saved or not own:
        raise MismatchError(f"Only {'this job' if own else files.folder} has MoE layers of ds_moe_npu.")

    def describe(layers: State, ranks: int) -> str:
        places = dict.fromkeys(f"rank {index} of ep_size {size}" for _, size, index in layers.values())
        return f"world size {ranks} and {len(layers)} MoE layers, and here {' or '.join(places)}"

    if (saved, files.model["dp_world_size"]) != (own, engine.seq_dp_world_size):
        raise MismatchError(
            f"{files.folder} has {describe(saved, files.model['dp_world_size'])}. This job has "
            f"{describe(own, engine.seq_dp_world_size)}. After a change of ep_size or world size, run `ds_moe_npu "
            "reshard` on it. Keep use_data_before_expert_parallelism as it was."
        )
    if hasattr(engine.optimizer, "fp16_groups"):
        needed = DEEPSPEED.get("_get_zero_param_shapes", engine)()
        if [[*group.items()] for group in files.model["param_shapes"]] != [[*group.items()] for group in needed]:
            raise MismatchError(
                f"{files.folder} has other weights in its optimizer's groups than this job. Train and group the same "
                "weights, with the same sub_group_size; or run `ds_moe_npu export`, and start from its weights."
            )


def _check_optimizer(engine: Any, files: _Files, partitioned: bool, moments: bool) -> None:
    own = [(layer.ep_size, ep_rank_of(layer)) for layer in moe_layers(engine.module).values()]
    for (saved, _), (ep_size, _) in _misplaced(files.model, own):
        if saved != ep_size:
            raise MismatchError(f"{files.folder} has ep_size {saved}, but this job has {ep_size}. {_RESHARD}")
    if not (partitioned or own):  # Without experts, the optimizer is in the model file.
        return
    name, state = (
        _open_partition(engine, files, moments) if partitioned else _open_whole_optimizer(engine, files, max(own)[1])
    )
    for (saved_size, saved_rank), (ep_size, ep_rank) in _misplaced(state, own):
        raise MismatchError(
            f"{files.path(name)} is for expert-parallel rank {saved_rank} of {saved_size}, but this is rank {ep_rank} "
            f"of {ep_size}. Set use_data_before_expert_parallelism as it was, or use load_module_only=True."
        )


def _misplaced(state: State, own: list[Place]) -> list[tuple[Place, Place]]:
    """The writer's (ep_size, ep_rank) and this rank's, for each layer in which they differ."""
    record = record_of(state)
    pairs = zip((record and record.placement) or (), own, strict=False)
    return [(saved, place) for saved, place in pairs if saved and saved != place]


def _open_partition(engine: Any, files: _Files, moments: bool) -> tuple[str, State]:
    saved_world, world = files.model["dp_world_size"], engine.seq_dp_world_size
    if saved_world != world and (moments or not engine.zero_elastic_checkpoint()):
        advice = _RESHARD if engine.has_moe_layers else "Convert it with DeepSpeed's ds_to_universal."
        raise MismatchError(f"{files.folder} has world size {saved_world}, but this job has {world}. {advice}")
    rank = dist.get_rank(engine.optimizer.dp_process_group) % saved_world
    names = [zero_file(rank, prefix) for prefix in (("bf16_", "") if engine.bfloat16_enabled() else ("", "bf16_"))]
    name = next((name for name in names if files.path(name).exists()), names[0])
    state = files.open(name, _NO_OPTIMIZER)
    if saved_world == world:
        _check_partition_count(engine, state["optimizer_state_dict"])
    if engine.zero_optimization() and files.model.get("param_shapes"):
        _check_order(engine, files, files.model["param_shapes"], DEEPSPEED.get("_get_zero_param_shapes", engine)())
    return name, state


def _open_whole_optimizer(engine: Any, files: _Files, ep_rank: int) -> tuple[str, State]:
    state = files.open(name := unpartitioned_file(ep_rank), _NO_OPTIMIZER)
    saved: State = state["optimizer"] or {}
    needed = _sizes(engine.optimizer.param_groups)
    if (groups := saved.get("optimizer_state_dict", saved).get("param_groups")) and _sizes(groups) != needed:
        raise MismatchError(
            f"The parameter groups of {files.path(name)} have {_sizes(groups)}, but this job's {needed}. "
            f"{_advice_for_other_groups(engine)}"
        )
    if groups and all(NAMES_KEY in group for group in groups):
        held = getattr(engine.optimizer, "fp16_groups", [group["params"] for group in engine.optimizer.param_groups])
        own = [[engine.param_names.get(weight) for weight in weights] for weights in held]
        _check_order(engine, files, [group[NAMES_KEY] for group in groups], own)
    return name, state


def _check_order(engine: Any, files: _Files, saved: list[Any], own: list[Any]) -> None:
    """Optimizer state is loaded by position, so each group must have the same stacks in the same order."""
    stacks = sharded_weights(engine.module)
    theirs, ours = (
        [(n, name) for n, group in enumerate(each) for name in group if name in stacks] for each in (saved, own)
    )
    for one, other in itertools.zip_longest(theirs, ours):
        if one != other:
            raise MismatchError(
                f"The optimizer's groups in {files.folder} differ from this job's at {(one or other)[1]}. Train the "
                "same weights, in the same groups and order, and give the optimizer no frozen ones."
            )


def _sizes(groups: list[State]) -> list[str]:
    """How many tensors each group has. One that is flattened always has one, so its ep_size is added."""
    names = (str(group.get("name")) for group in groups)
    return [
        f"{len(group['params'])} tensors" + (f" at {name}" if name.startswith("ep_size_") else "")
        for group, name in zip(groups, names, strict=True)
    ]
