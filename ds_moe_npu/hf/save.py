"""Saving a converted model as an ordinary Hugging Face folder. Rank 0 receives the experts a few at a time."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn

from ds_moe_npu.engine.zero3 import gathered, is_partitioned
from ds_moe_npu.experts.module import outermost_path
from ds_moe_npu.hf import lora
from ds_moe_npu.hf.block import ParallelExperts, blocks, streamed_blocks
from ds_moe_npu.hf.convert import refuse_ties
from ds_moe_npu.hf.folder import replacing, write_in_chunks, write_index
from ds_moe_npu.hf.layout import StackLayout, layouts_for
from ds_moe_npu.hf.weights import ExpertBatch, batches_of, merged, own_experts, unwrap
from ds_moe_npu.utils.collective_errors import Barrier, together
from ds_moe_npu.utils.patching import replaced


def save_pretrained(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a folder that plain transformers opens. All ranks call this, and rank 0 writes.

    PEFT adapters are merged into what is written; the model itself does not change. If any rank fails, all raise.
    Whenever the job fails or is killed, the folder holds either its earlier model or this one.

    Args:
        model: a transformers model, or the engine or the `PeftModel` around one.
    """
    model = unwrap(model, "save_pretrained")
    for block in blocks(model).values():
        block.join()
    partitioned = is_partitioned(model)
    with (
        together(f"save the model to {path}") as barrier,
        replaced(model, "_weight_conversions", _naming_rules(model)),
        _without_inactive_copies(model),
    ):
        state = _dense_state(model, barrier)
        with _staged_model(model, Path(path), state) if _is_rank_0() else contextlib.nullcontext() as staging:
            layout_of = layouts_for(model)
            for number, (at, block) in enumerate(streamed_blocks(model).items()):
                if partitioned:
                    barrier()
                wrapped = model.get_submodule(outermost_path(at))
                with gathered(wrapped), _experts_on_rank_0(wrapped, block, barrier) as received:
                    if staging:
                        _write_layer(layout_of, at, block, received, staging / f"routed-{number:05}.safetensors")
                    for _ in received:  # the other ranks send here
                        pass
            barrier()


def _naming_rules(model: nn.Module) -> list[Any] | None:
    """The rules by which the model's files were loaded, which saving reverses. None stands for its family's rules.

    transformers' `load_adapter` overwrites them with those of the adapter's file, which would misname every weight.
    """
    rules = getattr(model, "_weight_conversions", None)
    return None if any(rule.source_patterns[0].startswith("base_model") for rule in rules or ()) else rules


@contextlib.contextmanager
def _without_inactive_copies(model: nn.Module) -> Iterator[None]:
    """Inside, a module of `modules_to_save` that no active adapter has copied takes the place of its wrapper.

    In PEFT 0.18, such a wrapper raises IndexError for any attribute that it lacks, and transformers asks for some.
    """
    with contextlib.ExitStack() as stack:
        for path, wrapper in list(lora.outermost_wrappers(model)):
            if "modules_to_save" in wrapper._modules and not wrapper.active_adapters:
                parent, _, name = path.rpartition(".")
                stack.enter_context(replaced(model.get_submodule(parent)._modules, name, wrapper.original_module))
        yield


def _dense_state(model: nn.Module, barrier: Barrier) -> dict[str, Tensor]:
    """On rank 0, the weights outside sharded experts, with adapters merged. Under ZeRO-3 this is a collective."""
    wrappers, whole = dict(lora.outermost_wrappers(model)), {}
    left_out = tuple(f"{path}." for path in (*wrappers, *streamed_blocks(model)))
    state = {key: value for key, value in model.state_dict(keep_vars=True).items() if not key.startswith(left_out)}
    for parameter in dict.fromkeys(value for value in state.values() if hasattr(value, "ds_id")):
        barrier()
        with gathered(parameter):
            if _is_rank_0():
                whole[parameter] = parameter.detach().to("cpu", copy=True)
    for path, wrapper in wrappers.items():
        if streamed_blocks(wrapper):
            continue
        if is_partitioned(wrapper):
            barrier()
        with gathered(wrapper):
            if _is_rank_0():
                state |= {f"{path}.{key}": value.cpu() for key, value in merged(wrapper).state_dict().items()}
    return {key: whole.get(value, value).detach() for key, value in state.items()}


@contextlib.contextmanager
def _staged_model(model: Any, folder: Path, dense_state: dict[str, Tensor]) -> Iterator[Path]:
    """A hidden folder that lacks only the sharded experts. If the block ends well, it replaces the folder's model."""
    if streamed_blocks(model):
        refuse_ties(model)
    with replacing(folder) as staging:
        with replaced(model, "_hf_peft_config_loaded", False):
            model.save_pretrained(str(staging), state_dict=dense_state, max_shard_size="5GB")
        yield staging
        write_index(staging)


@contextlib.contextmanager
def _experts_on_rank_0(model: nn.Module, block: ParallelExperts, barrier: Barrier) -> Iterator[Iterator[ExpertBatch]]:
    """Gives an iterator over all experts on rank 0, and over none elsewhere. All ranks must run it to its end.

    A rank that raises still sends or receives the rest of the layer, so that none is left waiting. That needs no
    more memory, since the buffers are allocated before the first message.
    """
    ranks = block.group_ranks
    if ranks[0] != 0 or len(ranks) == 1:
        barrier()
        yield own_experts(model, block) if _is_rank_0() else iter(())
        return
    device = get_accelerator().current_device_name()
    batches = {name: batches_of(stack) for name, stack in block.stacks().items()}
    buffers = {name: torch.empty(own[0].shape, dtype=own[0].dtype, device=device) for name, own in batches.items()}
    ep_rank, senders = block.shard.ep_rank, range(1, len(ranks))
    pending = deque((buffers[name], sender) for name, own in batches.items() for _ in own for sender in senders)

    def move_next() -> None:
        _move_to_rank_0(*pending[0], block.dispatcher.group)
        pending.popleft()

    def received() -> Iterator[ExpertBatch]:
        for name, number, weight in own_experts(model, block):
            if ep_rank == 0:
                yield name, number, weight
            else:
                buffers[name].copy_(weight)
            for sender in senders:
                move_next()
                if ep_rank == 0:
                    yield name, number + sender * block.num_local_experts, buffers[name]

    barrier()
    try:
        yield received()
    except Exception:
        for buffer, sender in pending:
            with contextlib.suppress(RuntimeError):  # that rank is gone
                _move_to_rank_0(buffer, sender, block.dispatcher.group)
        raise


def _move_to_rank_0(buffer: Tensor, sender: int, group: Any) -> None:
    """Copy the sender's buffer to rank 0's by an all-to-all, since `send` would make a communicator for each peer."""
    rank, peers = group.rank(), range(group.size())
    sent = [len(buffer) if (rank, peer) == (sender, 0) else 0 for peer in peers]
    received = [len(buffer) if (rank, peer) == (0, sender) else 0 for peer in peers]
    into, rows = (buffer if any(counts) else buffer.new_empty(0, *buffer.shape[1:]) for counts in (received, sent))
    dist.all_to_all_single(into, rows, received, sent, group)


def _is_rank_0() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def _write_layer(
    layout_of: Callable[[str, Tensor], StackLayout],
    at: str,
    block: ParallelExperts,
    received: Iterator[ExpertBatch],
    file: Path,
) -> None:
    layouts = {name: layout_of(f"{lora.plain_path(at)}.{name}", stack) for name, stack in block.meta_stacks().items()}
    tensors = {key: tensor for layout in layouts.values() for key, tensor in layout.tensors.items()}
    chunks = (chunk for name, expert, weight in received for chunk in layouts[name].chunks(expert, weight.cpu()))
    write_in_chunks(file, tensors, chunks)
