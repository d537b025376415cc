"""Expert parallelism under ZeRO-3: an expert is partitioned over its replicas only, and gathered with its layer.

DeepSpeed has that machinery for AutoEP. It reads attributes of the Parameters, and not the class of their layer.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import deepspeed
import torch.distributed as dist
import wrapt
from deepspeed.moe.layer import MoE
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from torch import Tensor, nn

from ds_moe_npu.engine.buckets import chunk_numel
from ds_moe_npu.engine.shards import expert_weights, is_converted, moe_layers
from ds_moe_npu.experts.module import outermost_path
from ds_moe_npu.utils.patching import replaced
from ds_moe_npu.utils.private import DEEPSPEED

OLDEST = "0.19.3"
_SHAPES, _PARTITIONS = "frozen_param_shapes", "frozen_param_fragments"


def refuse_older() -> None:
    if DEEPSPEED.is_before(OLDEST):
        raise ValueError(
            f"Under ZeRO-3, sharded experts need DeepSpeed {OLDEST} or later: {DEEPSPEED.version} would mix up "
            "different experts. Upgrade it, or use stage 2. A transformers model also runs with moe_npu.ep_size 1."
        )


def is_dense(engine: Any, layer: MoE) -> bool:
    """Whether the layer's stacks are ordinary weights to ZeRO-3, which then needs no particular release or setting."""
    return engine.zero_optimization_partition_weights() and is_converted(layer) and layer.ep_size == 1


def gather_each_dtype_apart() -> None:
    """Let ZeRO-3 gather packed experts' codes beside other weights. Older releases take a list to have one dtype."""
    _gather_apart("dtype")


def wait_for_every_gather() -> None:
    """Keep ZeRO-3 from losing weights on CPU ranks, as it would while transformers loads them.

    Of a list of weights, older releases wait only for the last, and gloo finishes them in any order.
    """
    if DEEPSPEED.is_before("0.20.4") and deepspeed.get_accelerator().device_name() == "cpu":
        _gather_apart("ds_id")


@cache
def _gather_apart(attribute: str) -> None:
    """From now on, ZeRO-3 gathers only those weights together that agree in this attribute."""

    def gather(stock: Callable[..., None], _init: Any, args: Any, kwargs: Any) -> None:
        weights, *rest = args
        for value in dict.fromkeys(getattr(weight, attribute) for weight in weights):
            stock([weight for weight in weights if getattr(weight, attribute) == value], *rest, **kwargs)

    DEEPSPEED.get("_allgather_params_coalesced")
    wrapt.wrap_function_wrapper(deepspeed.zero.Init, "_allgather_params_coalesced", gather)


def place(model: nn.Module, layer: MoE) -> None:
    """Tell ZeRO over which ranks to partition the experts of this layer of `model`. Its groups must exist."""
    for weight in expert_weights(model, layer):
        weight.ds_zero_placement_family = "autoep_expert"
        weight.ds_zero_partition_group_name = layer.expert_group_name
        weight.ds_zero_partition_process_group = _replicas(layer)


def prepare(engine: Any) -> None:
    """Let an engine that is being built, and has found our layers, run them under ZeRO-3."""
    engine.has_moe_layers = False  # which would refuse the stage, and save the experts to files of their own
    wait_for_every_gather()
    if DEEPSPEED.is_before(OLDEST):
        return
    from deepspeed.runtime.zero.leaf_module_config import DEFAULT_LEAF_MODULE_CLASSES

    for path in _outer_paths(engine.module):
        # DeepSpeed makes these blocks leaves, since their ranks used to call different experts. But in a leaf, the
        # experts cannot be the only weights that train.
        block = engine.module.get_submodule(path.rpartition(".")[0])
        if f"{type(block).__module__}.{type(block).__name__}" in DEFAULT_LEAF_MODULE_CLASSES:
            deepspeed.utils.unset_z3_leaf_modules(block, [type(block)])


@contextlib.contextmanager
def gathered(owner: nn.Module | Tensor) -> Iterator[None]:
    """Gather a weight, or a module's weights, on every rank that holds a partition of them. A collective.

    Weights that are whole already stay so. The caller may have gathered them, and `GatheredParameters` does not nest.
    """
    weights: Iterable[Any] = owner.parameters() if isinstance(owner, nn.Module) else [owner]
    with contextlib.ExitStack() as stack:
        # One by one: of a list, DeepSpeed 0.19.3 waits only for the last, and gloo finishes them in any order.
        for weight in weights:
            if hasattr(weight, "ds_id") and weight.ds_status != deepspeed.zero.ZeroParamStatus.AVAILABLE:
                weight.all_gather()
                stack.callback(weight.partition)
        yield


def is_partitioned(module: nn.Module) -> bool:
    return any(hasattr(weight, "ds_id") for weight in module.parameters())


def partition(engine: Any, configure: Callable[..., Any], optimizer: Any) -> Any:
    """Set up ZeRO-3 so that each MoE layer gathers all its weights at once, and has no hook inside it.

    Those hooks would not fire, since the grouped matmul calls no expert, or fire only on the ranks where an expert has
    tokens.
    """
    units = [engine.module.get_submodule(path) for path in _outer_paths(engine.module)]
    for unit in units:
        for weight in (weight for child in unit.children() for weight in child.parameters()):
            deepspeed.zero.register_external_parameter(unit, weight)
    with _without_children(units):
        result = configure(optimizer)
    # Generation in DeepSpeed and in TRL takes the hooks off, and has them made anew by this recursive method.
    hooks = getattr(result, "parameter_offload", result)
    hooks._register_deepspeed_module = partial(_hook_module, hooks._register_deepspeed_module, set(units))
    for path, layer in moe_layers(engine.module).items():
        if is_dense(engine, layer):
            continue
        due = dist.get_process_group_ranks(_replicas(layer))
        for group in {weight.ds_process_group for weight in expert_weights(engine.module, layer)}:
            if (found := dist.get_process_group_ranks(group)) != due:
                raise ValueError(
                    f"ZeRO-3 has partitioned the experts of {path!r} over the ranks {found}, but only {due} hold the "
                    "same ones. Build the model inside `with zero.Init()`, and do not pass it as zero.Init(module=...)."
                )
    if isinstance(result, DeepSpeedZeroOptimizer_Stage3) and not DEEPSPEED.untested:
        result.get_grad_norm_direct = partial(_norm_in_chunks, DEEPSPEED.get("get_grad_norm_direct", result))
    return result


def untrained_state(engine: Any, exclude_frozen: bool) -> dict[str, Any]:
    """Entries for the model file that save the weights outside the optimizer, as the engine saves frozen ones.

    ZeRO-3 itself saves a weight only if it is frozen or in the optimizer.
    """
    trained = {weight for group in getattr(engine.optimizer, "fp16_groups", ()) for weight in group}
    named = dict(engine.module.named_parameters())
    saved = {name: weight for name, weight in named.items() if weight.requires_grad and weight not in trained}
    if not saved:
        return {}
    if not exclude_frozen:
        saved |= {name: weight for name, weight in named.items() if not weight.requires_grad}
    return {
        _SHAPES: {name: weight.ds_shape for name, weight in saved.items()},
        _PARTITIONS: {name: weight.ds_tensor.detach().cpu() for name, weight in saved.items()},
    }


def restore_untrained(engine: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Load what `untrained_state` has added to a model file. Returns the file's contents for the engine to load."""
    if (partitions := checkpoint.get(_PARTITIONS)) is None:
        return checkpoint
    excluded = {}
    for name, weight in engine.module.named_parameters():
        if name in partitions and weight.requires_grad:
            weight.ds_tensor.data.copy_(partitions[name])
        elif name not in checkpoint["module"]:
            excluded[name] = weight.ds_tensor  # Given any, the engine wants a partition of each frozen weight.
    return checkpoint | {_PARTITIONS: excluded | partitions}


def _hook_module(hook: Callable[..., None], units: set[nn.Module], module: nn.Module, **options: Any) -> None:
    """Have ZeRO hook a module and its children, but stop at the MoE layers."""
    with _without_children(units & {module}):
        hook(module, **options)


@contextlib.contextmanager
def _without_children(modules: Iterable[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(replaced(module, "children", lambda: iter(())))
        yield


def _norm_in_chunks(norm: Callable[..., Tensor], gradients: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """Take the norm over chunks. ZeRO copies each gradient to fp64, and a whole stack's copy would miss the cache."""
    chunks = [
        (chunk, weight)
        for gradient, weight in zip(gradients, weights, strict=False)
        for chunk in gradient.flatten().split(chunk_numel(gradient))
    ]
    return norm(*zip(*chunks, strict=True))


def _replicas(layer: MoE) -> dist.ProcessGroup:
    return DEEPSPEED.get("_get_expert_data_parallel_group_dict")()[layer.expert_group_name]


def _outer_paths(model: nn.Module) -> list[str]:
    """The paths of the layers, each with the adapters around it."""
    return [outermost_path(path) for path in moe_layers(model)]
