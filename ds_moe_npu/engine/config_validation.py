"""Refusing the engine's settings under which a model with our layers would not train as it does without them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.utils.bwc import bwc_pipeline_parallel_world_size
from torch import nn

from ds_moe_npu.checkpoint.format import DATA_FIRST, ExpertKey
from ds_moe_npu.dispatch import dispatchers
from ds_moe_npu.engine import zero3
from ds_moe_npu.engine.parallelism import is_ulysses, tensor_parallel_size
from ds_moe_npu.engine.shards import expert_weights, first_names, is_converted
from ds_moe_npu.utils.private import DEEPSPEED

_NOT_AT_STAGE_3 = (
    *("reflow", "zenflow", "elastic_checkpoint"),
    *("zero_quantized_gradients", "zero_quantized_nontrainable_weights", "zero_quantized_weights"),
)
_ONE_BIT = ("onebitadam", "onebitlamb", "zerooneadam")


def check(engine: Any, layers: Sequence[MoE]) -> None:
    """Raise for the first setting that these expert-parallel layers cannot train under."""
    if engine.zero_optimization_partition_weights():
        zero3.refuse_older()
        if not all(any(dispatchers(layer)) for layer in layers):
            raise ValueError("DeepSpeed's own MoE does not run under ZeRO-3. Call ds_moe_npu.convert on the model.")
        for setting in _conflicts_at_stage_3(engine):
            raise ValueError(
                f"Under ZeRO-3, ds_moe_npu does not support {setting}: each expert is partitioned over its replicas "
                "alone, and that is not known to be honoured there. Leave it out, or use stage 2."
            )
    for setting, harm, cure in (*_conflicts(engine, layers), *_bugs_of_this_release(engine)):
        raise ValueError(f"ds_moe_npu does not support {setting} for this model: {harm}. {cure}.")
    _check_ties(engine.module)


def require_adapter(model: nn.Module) -> None:
    """Raise if a model with packed experts is to be trained, and has no adapter. A frozen one needs none."""
    has_adapter = any("peft_config" in vars(module) or "base_layer" in module._modules for module in model.modules())
    if not has_adapter and any(weight.requires_grad for weight in model.parameters()):
        raise ValueError(
            "moe_npu.expert_bits freezes the experts, and this model has no adapter, so only its other weights would "
            "be trained. Add LoRA, or remove the key."
        )


def _check_ties(model: nn.Module) -> None:
    """Refuse a tie between weights that do not belong to the same expert on every rank."""

    def owner(name: str) -> tuple[int, int, int] | None:
        """Which expert has this weight. None if all ranks hold the same values."""
        if (key := ExpertKey.parse(name)) is None:
            return None
        layer: Any = model.get_submodule(key.layer.rstrip("."))
        return None if layer.ep_size == 1 else (layer.ep_size, layer.num_experts, key.number)

    for name, first in first_names(model.named_parameters(remove_duplicate=False)).items():
        if owner(name) != owner(first):
            raise ValueError(
                f"{name} is tied to {first}, but each rank trains its own experts, so the ranks' copies would drift "
                "apart. Untie them, or set ep_size to 1. Layers may share all their experts."
            )


def engine_config(engine: Any) -> dict[str, Any]:
    """The ds_config as a dict, also if the engine was given a path."""
    return DEEPSPEED.get("_param_dict", DEEPSPEED.get("_config", engine))


def _conflicts_at_stage_3(engine: Any) -> Iterator[str]:
    config = engine_config(engine)
    zero = config["zero_optimization"]
    yield from (f"zero_optimization.{key}" for key in _NOT_AT_STAGE_3 if zero.get(key) not in (None, False))
    if engine.zero_hpz_partition_size() > 1:
        yield "zero_optimization.zero_hpz_partition_size"
    if zero.get("mics_shard_size", -1) > 0:
        yield "zero_optimization.mics_shard_size"
    for key in ("offload_optimizer", "offload_param"):
        offload = zero.get(key) or {}
        if offload.get("device") == "nvme":
            yield f"zero_optimization.{key} to NVMe"
        if offload.get("super_offload") or offload.get("ratio", 1) != 1:
            yield f"super_offload or a ratio in zero_optimization.{key}"
    if engine.mpu is not None or engine.autotp_size() > 1 or config.get("sequence_parallel_size", 1) > 1:
        yield "tensor or sequence parallelism, or any other mpu"
    if (config.get("compile") or {}).get("deepcompile"):
        yield "compile.deepcompile"
    if engine.load_universal_checkpoint():
        yield "checkpoint.load_universal"
    if any(getattr(weight, "use_muon", False) for weight in engine.module.parameters()):
        yield "the optimizer Muon"


def _bugs_of_this_release(engine: Any) -> Iterator[tuple[str, str, str]]:
    """Yield (setting, harm, cure) for each setting that the installed DeepSpeed gets wrong."""
    release, steps = f"DeepSpeed {DEEPSPEED.version}", engine.gradient_accumulation_steps()
    stage, offloads = engine.zero_optimization_stage(), engine.zero_cpu_offload()
    loses_gradients = DEEPSPEED.is_before("0.18.3") and not DEEPSPEED.is_before("0.17.6")
    if stage == 2 and steps > 1 and not offloads and loses_gradients:
        yield (
            f"gradient_accumulation_steps {steps} at ZeRO stage 2",
            f"{release} would keep only the last micro-batch's gradients",
            "Install DeepSpeed 0.18.3 or later, or use stage 1",
        )
    # Before 0.19.2, Muon takes no parameter groups. Until later, only ZeRO's path on the device orthogonalises.
    needed = "0.19.8" if offloads else "0.19.2" if stage else "0.19.7"
    if engine.optimizer_name() == "muon" and engine.client_optimizer is None and DEEPSPEED.is_before(needed):
        yield (
            "the optimizer Muon",
            f"with these ZeRO settings, {release} would not give the experts Muon's update",
            f"Install DeepSpeed {needed} or later, or use Adam",
        )


def _conflicts(engine: Any, layers: Sequence[MoE]) -> Iterator[tuple[str, str, str]]:
    """Yield (setting, harm, cure) for each setting that no release of DeepSpeed gets right for these layers."""
    is_sharded = any(layer.ep_size > 1 for layer in layers)
    if engine.autotp_size() > 1 and (is_sharded or any(map(is_converted, layers))):
        yield (
            "AutoTP (tensor_parallel.autotp_size)",
            "the gradient norm would be too large, and saving would write rank 0's slices",
            "Remove it, and shard the experts with moe_npu.ep_size",
        )
    trained = [layer for layer in layers if any(w.requires_grad for w in expert_weights(engine.module, layer))]
    if tensor_parallel_size(engine.mpu) > 1 and any(map(is_converted, trained)):
        yield (
            "a tensor-parallel mpu",
            "the experts' gradients would count each token several times",
            "Pass no mpu, or freeze the experts",
        )
    if (
        is_ulysses(engine.mpu)
        and engine.mpu.get_sequence_parallel_world_size() > 1
        and trained
        and not engine.zero_optimization()
    ):
        yield (
            "a sequence-parallel mpu at ZeRO stage 0",
            "the experts' gradients would be too small",
            "Use stage 1 or 2",
        )
    config = engine_config(engine)
    if any(layer.ep_size > 1 for layer in trained):
        mixing = "it would average different experts' gradients"
        if isinstance(zero := config.get("zero_optimization"), dict) and zero.get("zenflow") is not None:
            yield "zero_optimization.zenflow", mixing, "Use offload_optimizer alone"
        if engine.zero_optimization() and (config.get("compile") or {}).get("deepcompile"):
            yield "compile.deepcompile", mixing, "Turn it off"
        if str(engine.optimizer_name()).lower() in _ONE_BIT:
            yield f"the optimizer {engine.optimizer_name()}", mixing, "Use Adam"
    tp_size = tensor_parallel_size(engine.mpu)
    ranks = dist.get_world_size() // bwc_pipeline_parallel_world_size(engine.mpu)
    # The first replica writes an expert under its own tensor-parallel rank, and every replica looks under its own.
    replicated = (layer for layer in layers if layer.ep_size < ranks and not layer.enable_expert_tensor_parallelism)
    if tp_size > 1 and any(layer.ep_size % tp_size or config.get(DATA_FIRST) for layer in replicated):
        yield (
            "this tensor-parallel mpu",
            "DeepSpeed would write checkpoints that it cannot load",
            f"Make each ep_size a multiple of {tp_size}, and leave {DATA_FIRST} off",
        )
    is_replicated = any(1 < layer.ep_size < dist.get_world_size() for layer in layers)
    if is_replicated and engine.zero_elastic_checkpoint() and config.get(DATA_FIRST):
        yield (
            "elastic_checkpoint with use_data_before_expert_parallelism",
            "a resumed rank would get another rank's experts",
            "Turn elastic_checkpoint off: `ds_moe_npu reshard` does its job",
        )
    writer = (config.get("checkpoint") or {}).get("writer") or {}
    if is_sharded and str(writer.get("data_parallel")).lower() in ("machine", "socket"):
        yield (
            f"checkpoint.writer.data_parallel {writer['data_parallel']!r}",
            "DeepSpeed cannot divide the experts' files that way",
            'Use "replica"',
        )
