"""Telling from a checkpoint's files how its optimizer state is laid out."""

from pathlib import Path

from ds_moe_npu.checkpoint.format import MODEL_FILE, MasterMismatchError, MismatchError, of_mp_rank, unpartitioned_file
from ds_moe_npu.checkpoint.model import SavedModel, find_tag
from ds_moe_npu.checkpoint.mp_ranks import open_mp_ranks
from ds_moe_npu.checkpoint.optimizer import SavedOptimizer
from ds_moe_npu.checkpoint.unpartitioned import Unpartitioned, has_masters
from ds_moe_npu.checkpoint.zero import Partitioned
from ds_moe_npu.utils.log import logger, warn_once


def open_optimizer(model: SavedModel, *, masters_only: bool = False) -> SavedOptimizer | None:
    """Open the optimizer state. None if there is none or, with `masters_only`, if it has no master weights."""
    return _open_partitioned(model) or _open_unpartitioned(model, masters_only)


def check_by_contents(folder: Path, partitioned: bool | None, data_first: bool) -> None:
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
            _open_unpartitioned(model, masters_only=False)
        saved = _open_partitioned(model, data_first) if partitioned else None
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


def _open_partitioned(model: SavedModel, data_first: bool = False) -> Partitioned | None:
    prefixes = [prefix for prefix in ("", "bf16_") if any(model.folder.glob(f"{prefix}zero_pp_rank_*"))]
    if len(prefixes) > 1:
        raise ValueError(f"{model.folder} has the optimizer files of two runs, with and without the prefix bf16_.")
    return Partitioned(model, prefixes[0], data_first) if prefixes else None


def _open_unpartitioned(model: SavedModel, masters_only: bool) -> Unpartitioned | None:
    if not model.num_experts:  # A pipeline stage without experts has its optimizer in its model file.
        first = model.state.get("optimizer")
    elif any(model.folder.glob("expp_rank_*")):
        first = model.read(unpartitioned_file(model.tp.rank), "optimizer")["optimizer"]
    else:
        return None
    if first is None or (masters_only and not has_masters(first)):
        return None
    return Unpartitioned(model, first)
