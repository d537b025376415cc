"""The engine settings that touch gradients, norms, placement or saving."""

from functools import partial

import torch
from deepspeed.ops.adam import FusedAdam

from tests.engine.matrix import Setting
from tests.support.training import TensorParallel

BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 6, "hysteresis": 1}}
FP32_SUMS = {**BF16, "data_types": {"grad_accum_dtype": "fp32"}}
ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": 0.02, "eps": 1e-3, "torch_adam": True}}}
MUON = {"optimizer": {"type": "Muon", "params": {"lr": 0.02, "eps": 1e-3, "torch_adam": True}}}
DATA_FIRST = {"use_data_before_expert_parallelism": True}
UNCLIPPED = {"gradient_clipping": 0.0}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


def zero(stage, **more):
    return {"zero_optimization": {"stage": stage, **more}}


def autocast(dtype):
    return {"torch_autocast": {"enabled": True, "dtype": dtype}}


def writer(**more):
    return {"checkpoint": {"writer": {"type": "python", **more}}}


class Fused(torch.optim.AdamW):
    """The engine has a wrapper of its own for `FusedAdam`. This passes for one, and needs no compiler."""

    __class__ = FusedAdam

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.02, eps=1e-2)
        self.defaults["step"] = self.param_groups[0]["step"] = 0


def ulysses():
    from deepspeed.runtime.sequence_parallel import parallel_state_sp

    if parallel_state_sp._SEQUENCE_PARALLEL_GROUP is None:
        parallel_state_sp.initialize_sequence_parallel(2)
    return parallel_state_sp


def at_stages(stages, name, config, **more):
    own = config.get("zero_optimization", {})
    return {f"stage {n}, {name}": Setting(config | zero(n, **own), **more) for n in stages}


def under_zero(stages, name, options, config=(), **more):
    return at_stages(stages, name, {**dict(config), "zero_optimization": options}, **more)


TENSOR = {"mpu": partial(TensorParallel, 2), "same_batch": 2, "exported": False}
TENSOR_REFUSED = {**TENSOR, "refusal": "tensor-parallel mpu", "refused": ("converted",)}
TWO_MICRO_STEPS = {"gradient_accumulation_steps": 2}
NODE_LOCAL = {"checkpoint": {"use_node_local_storage": True}}
ELASTIC = {"elastic_checkpoint": True}
ZENFLOW = {"zenflow": {"select_strategy": "step", "select_interval": 2, "update_interval": 1}, **OFFLOAD}
AUTOEP = {"expert_parallel": {"enabled": True, "autoep_size": 2, "preset_model": "qwen3_moe"}}

SETTINGS = {
    **at_stages([0, 1, 2], "fp32", {}, ranks=4),
    **at_stages([0, 1, 2], "bf16", BF16, ranks=4),
    **at_stages([0, 1, 2], "fp16 overflow", FP16, overflow=True),
    **at_stages([0], "bf16, ep_size 1", BF16, ep_size=1),
    **at_stages([0, 2], "bf16, frozen experts", BF16, frozen=True),
    **at_stages([0], "bf16, FusedAdam", BF16, optimizer=Fused),
    **at_stages([0], "fp16, FusedAdam", FP16, optimizer=Fused, overflow=True),
    **at_stages([0, 2], "bf16 autocast", autocast("bf16")),
    **at_stages([0], "fp16 autocast overflow", autocast("fp16"), overflow=True, ranks=4),
    **at_stages([0, 2], "fp16 autocast overflow, unclipped", autocast("fp16") | UNCLIPPED, overflow=True),
    **at_stages([1, 2], "grad_accum_dtype", FP32_SUMS | TWO_MICRO_STEPS, ranks=4),
    **at_stages([1], "immediate_grad_update", FP32_SUMS | {"bf16": {"enabled": True, "immediate_grad_update": True}}),
    **at_stages([2], "check_grad_overflow", {"bf16": {"enabled": True, "check_grad_overflow": True}}, overflow=True),
    **at_stages(
        [2],
        "bf16 masters",
        {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}},
    ),
    **at_stages([2], "buffer_dtype", BF16 | {"data_types": {"buffer_dtype": "bf16"}}),
    **at_stages([0, 2], "unclipped", UNCLIPPED | {"optimizer": {"type": "SGD", "params": {"lr": 0.1}}}, ranks=4),
    **at_stages([0, 1, 2], "accumulation", TWO_MICRO_STEPS),
    **at_stages(
        [1, 2], "unmanaged accumulation", {"gradient_accumulation_steps": 2, "managed_gradient_accumulation": False}
    ),
    **at_stages([0], "prescale_gradients", {"prescale_gradients": True}, ranks=4),
    **at_stages([0], "gradient_predivide_factor", {"gradient_predivide_factor": 2.0}, ranks=4),
    **at_stages([0, 2], "gradient_allreduce_op", {"gradient_allreduce_op": "sum"}, ranks=4),
    **at_stages([0, 2], "communication_data_type", {"communication_data_type": "bf16"}),
    **under_zero([1, 2], "contiguous_gradients", {"contiguous_gradients": False}),
    **under_zero([1, 2], "contiguous_gradients, ep_size 1", {"contiguous_gradients": False}, ep_size=1),
    **under_zero(
        [2], "contiguous_gradients, frozen", {"contiguous_gradients": False, "reduce_scatter": False}, frozen=True
    ),
    **under_zero([1, 2], "reduce_scatter", {"reduce_scatter": False}),
    **under_zero([1, 2], "overlap_comm", {"overlap_comm": True, "reduce_bucket_size": 500}, ranks=4),
    **under_zero([2], "round_robin_gradients", {"round_robin_gradients": True}, ranks=4),
    **under_zero([1, 2], "small buckets", {"reduce_bucket_size": 100, "allgather_bucket_size": 100}, ranks=4),
    **under_zero([2], "use_multi_rank_bucket_allreduce", {"use_multi_rank_bucket_allreduce": False}, ranks=4),
    **under_zero([2], "allgather_partitions", {"allgather_partitions": False}),
    **under_zero([2], "parameter_alignment", {"parameter_alignment": True}, ranks=4),
    **under_zero([2], "compute_grad_norm", {"compute_grad_norm": False}, UNCLIPPED | ADAM),
    **under_zero([2], "ignore_unused_parameters", {"ignore_unused_parameters": False, **OFFLOAD}),
    **under_zero([2], "zero_quantized_gradients", {"zero_quantized_gradients": True}),
    **under_zero([1, 2], "offload_optimizer", OFFLOAD, TWO_MICRO_STEPS, ranks=4),
    **under_zero(
        [2],
        "retain",
        {"retain_gpu_grad_partition_until_step": True, **OFFLOAD},
        TWO_MICRO_STEPS,
        ranks=4,
    ),
    **under_zero([2], "zenflow", ZENFLOW, ADAM, refusal="zenflow"),
    **under_zero([2], "super_offload", {"offload_optimizer": {"device": "cpu", "super_offload": True}}),
    **at_stages([0, 2], "AdamW", ADAM),
    **at_stages([0], "Adagrad", {"optimizer": {"type": "Adagrad", "params": {"lr": 0.02, "eps": 1e-3}}}),
    **at_stages([0, 1, 2], "Muon", MUON, tolerance=0.06, ranks=4),
    **at_stages([1], "Muon, grad_accum_dtype", MUON | FP32_SUMS, refusal="BF16 Muon"),
    **at_stages([0, 2], "data before experts", DATA_FIRST, ranks=4),
    **at_stages([0, 2], "tensor-parallel mpu", {}, **TENSOR_REFUSED),
    **at_stages([0], "tensor-parallel mpu, bf16", BF16, **TENSOR_REFUSED),
    **at_stages([2], "tensor-parallel mpu, ep_size 1", {}, ep_size=1, **TENSOR, refusal="tensor-parallel mpu"),
    **at_stages([2], "tensor-parallel mpu, frozen", {}, frozen=True, **TENSOR),
    **at_stages([0], "sequence-parallel mpu", {}, mpu=ulysses, refusal="sequence-parallel mpu"),
    **at_stages([1, 2], "sequence-parallel mpu", {}, mpu=ulysses),
    **at_stages([0, 2], "sequence_parallel_size", {"sequence_parallel_size": 2, "data_parallel_size": 1}),
    **at_stages([2], "AutoTP", {"tensor_parallel": {"autotp_size": 2}}, refusal="AutoTP", kinds=("converted",)),
    **at_stages([2], "AutoEP", AUTOEP, refusal="AutoEP", kinds=("converted",)),
    **at_stages([2], "DeepCompile", {"compile": {"deepcompile": True}}, refusal="deepcompile"),
    **at_stages([2], "tensor-parallel mpu, data first", DATA_FIRST, ranks=4, **TENSOR, refusal="tensor-parallel mpu"),
    **at_stages([2], "hybrid_engine", {"hybrid_engine": {"enabled": True}}),
    **under_zero([2], "elastic_checkpoint", ELASTIC, optimizer=Fused, ranks=4),
    **under_zero([2], "elastic_checkpoint, data first", ELASTIC, DATA_FIRST, ranks=4, refusal="elastic_checkpoint"),
    **at_stages([2], "node-local storage, one node", NODE_LOCAL),
    **at_stages([0, 2], "node-local storage", NODE_LOCAL, nodes=2, refusal="use_node_local_storage"),
    **at_stages([2], "parallel_write", {"checkpoint": {"parallel_write": {"pipeline_stage": True}}}),
    **at_stages([2], "writer, replica", writer(data_parallel="replica"), ranks=4, exported=False),
    **at_stages([2], "writer, machine", writer(data_parallel="machine"), ranks=4, refusal="checkpoint.writer"),
}
