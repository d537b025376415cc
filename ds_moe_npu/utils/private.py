"""Other libraries' private names that we rely on: one table for each library, and the only way to look them up.

Any release may drop such a name. Then only what needs it fails, and says why. Imports nothing heavy.
"""

import functools
import inspect
import pkgutil
import re
from importlib import metadata
from typing import Any

from packaging.version import Version

from ds_moe_npu.utils.log import warn_once

_home = functools.cache(pkgutil.resolve_name)


class MissingNameError(RuntimeError):
    """The installed release of a library lacks a name in its table."""


class PrivateNames:
    """One library's table.

    Args:
        package: as pip knows it.
        tested: the oldest and the newest release. "2.13" stands for every 2.13.x.
        homes: for each module, or "module:Class", its private names, each with what needs it.
        since: for a name that we use only from some release on, that release.
        refuses_older: whether the releases before the tested ones are known not to work.
    """

    def __init__(
        self,
        package: str,
        tested: tuple[str, str],
        homes: dict[str, dict[str, str]],
        since: dict[str, str] | None = None,
        refuses_older: bool = False,
    ) -> None:
        self._refuses_older = refuses_older
        self.package, self.tested, self._since = package, tested, since or {}
        self.tested_range = " to ".join(dict.fromkeys(tested))
        self.advice = f"Install a tested release of {package}: {self.tested_range}."
        self.names = {name: (home, need) for home, names in homes.items() for name, need in names.items()}

    def get(self, name: str, owner: object = None) -> Any:
        """The name's value in its home, or on `owner`, which is usually an instance of that class."""
        home, _ = self.names[name]
        if self.untested:
            self.refuse_too_old()
            warn_once(self.untested)
        try:
            return getattr(_home(home) if owner is None else owner, name)
        except (ImportError, AttributeError) as error:
            raise MissingNameError(self.lacks(name)) from error

    def is_before(self, release: str) -> bool:
        return _numbers(self.version) < _numbers(release)

    def refuse_too_old(self) -> None:
        if self._refuses_older and self.is_before(self.tested[0]):
            raise ImportError(
                f"ds_moe_npu needs {self.package} {self.tested[0]} or later, but {self.version} is installed. "
                f"{self.advice}"
            )

    def offers(self, name: str) -> bool:
        """Whether the installed release is one in which we use this name."""
        return name not in self._since or not self.is_before(self._since[name])

    def set(self, name: str, owner: object, value: object) -> None:
        self.get(name, owner)
        setattr(owner, name, value)

    def lacks(self, name: str) -> str:
        """What to tell a user whose release does not have this name."""
        return self._problem("has no", name)

    def skips(self, name: str) -> str:
        """The same for a method that we have wrapped, and that the release has not called when it should have."""
        return self._problem("did not call", name)

    def _problem(self, what: str, name: str) -> str:
        home, need = self.names[name]
        full_name = f"{home.replace(':', '.')}.{name}"
        return f"{self.package} {self.version} {what} {full_name}, which ds_moe_npu needs for {need}. {self.advice}"

    def missing(self) -> list[str]:
        """The names that the installed release lacks. Imports their homes."""
        return [name for name in filter(self.offers, self.names) if not _defines(self.names[name][0], name)]

    @functools.cached_property
    def version(self) -> str:
        # A checkout on the path has no metadata.
        return installed_version(self.package) or getattr(_home(self.package), "__version__", "0")

    @functools.cached_property
    def untested(self) -> str | None:
        """A warning, if the installed release is outside the tested range."""
        oldest, newest, installed = map(_numbers, (*self.tested, self.version))
        if oldest <= installed and installed[: len(newest)] <= newest:
            return None
        return f"{self.package} {self.version} has not been tested. Run `ds_moe_npu doctor`. {self.advice}"


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def skip_cpu_all_reduce() -> None:
    """Keep DeepSpeed from spending minutes on compiling its all-reduce for CPU ranks. gloo's runs instead."""
    DEEPSPEED.get("__compatible_ops__")["deepspeed_shm_comm"] = False


@functools.cache
def _numbers(version: str) -> tuple[int, ...]:
    return Version(version).release


def _defines(home: str, name: str) -> bool:
    try:
        owner = _home(home)
        if hasattr(owner, name) or name in getattr(owner, "__annotations__", ()):
            return True
        # An attribute that only instances have shows in the source, as an assignment.
        return bool(re.search(rf"\.{name}(: [^=\n]+)? = ", inspect.getsource(owner)))
    except Exception:  # a library that cannot be imported has none of its names
        return False


DEEPSPEED = PrivateNames(
    "deepspeed",
    ("0.16.9", "0.20"),
    {
        "deepspeed:DeepSpeedEngine": {
            "_config": "recording the ds_config in checkpoints",
            "_configure_bf16_optimizer": "the optimizer groups of DeepSpeed's bf16 optimizer",
            "_configure_optimizer": "giving the experts to the optimizer",
            "_configure_zero_optimizer": "ZeRO's optimizer groups",
            "_get_all_zero_checkpoint_state_dicts": "refusing master weights of another placement",
            "_get_ckpt_name": "checking that a checkpoint fits",
            "_get_non_moe_state_dict": "saving shared experts and adapters",
            "_get_zero_param_shapes": "checking that a checkpoint of ZeRO-3 fits",
            "_muon_param_groups": "keeping the settings of the experts' groups under Muon",
            "_save_checkpoint": "raising on all ranks if one cannot save",
            "_save_moe_checkpoint": "saving converted experts, and recording tied weights",
            "_take_model_step": "moving balancing biases and monitoring routing statistics",
            "_zero3_consolidated_16bit_state_dict": "saving every rank's experts",
            # Public, but wrapped all the same.
            "load_checkpoint": "checking how a checkpoint is loaded",
            "load_module_state_dict": "resuming converted experts, frozen experts and shared layers",
            "save_16bit_model": "saving every rank's experts",
            "save_checkpoint": "recording what export and reshard read",
            "step": "checking that optimizer steps are seen",
        },
        "deepspeed:PipelineEngine": {"train_batch": "checking that optimizer steps are seen"},
        "deepspeed:PipelineModule": {"_synchronize_tied_weights": "resuming a pipeline that has a dense stage"},
        "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer": {
            "_grad_acc_hooks": "a faster backward pass",
            "_model_parallel_all_reduce": "the gradient norm of a pipeline",
            # Public, but wrapped or called out of turn.
            "copy_grads_in_partition": "a faster backward pass",
            "create_gradient_handling_hooks": "a faster backward pass",
            "independent_gradient_partition_epilogue": "a faster backward pass",
            "reduce_ready_partitions_and_remove_grads": "a faster backward pass",
        },
        "deepspeed.runtime.zero.parameter_offload:DeepSpeedZeRoOffload": {
            "_register_deepspeed_module": "keeping ZeRO-3's hooks off the experts"
        },
        "deepspeed.runtime.zero.partition_parameters:Init": {
            "_allgather_params_coalesced": "packed experts and CPU ranks under ZeRO-3",
            "_keep_in_fp32": "loading the weights that stay in fp32 under ZeRO-3",
        },
        "deepspeed.runtime.config:DeepSpeedConfig": {"_param_dict": "recording the ds_config in checkpoints"},
        # Public, but replaced all the same.
        "deepspeed.runtime.bf16_optimizer": {"get_norm_with_moe_layers": "the gradient norm of a pipeline"},
        "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3": {
            "get_grad_norm_direct": "a faster gradient norm under ZeRO-3"
        },
        "deepspeed.runtime.fp16.unfused_optimizer": {"get_global_norm": "the gradient norm at ZeRO stage 0"},
        "deepspeed.runtime.fp16.unfused_optimizer:FP16_UnfusedOptimizer": {
            "_shared_grads_norm": "the gradient norm at ZeRO stage 0",
            "unscale_and_clip_grads": "the gradient norm at ZeRO stage 0",
        },
        "deepspeed.moe.sharded_moe:MOELayer": {"_set_ep_group": "giving a layer its expert-parallel group"},
        "deepspeed.moe.sharded_moe": {"_capacity": "noticing a patched gate"},
        "deepspeed.ops": {"__compatible_ops__": "a quicker start of bench and doctor"},
        "deepspeed.utils.groups": {
            "_get_expert_parallel_group_dict": "finding the expert-parallel groups",
            "_get_expert_data_parallel_group_dict": "finding the ranks that hold the same experts",
            "_get_expert_model_parallel_world_size": "tensor parallelism",
            "_get_sequence_data_parallel_group": "giving all ranks the same balancing biases",
        },
    },
    since={
        "_keep_in_fp32": "0.20.4",
        "_muon_param_groups": "0.19.7",
        "_shared_grads_norm": "0.20.4",
        # Some earlier releases end the backward pass as the last hook runs, so they need every one.
        "create_gradient_handling_hooks": "0.19",
    },
)

TORCH = PrivateNames(
    "torch",
    ("2.7.1", "2.13"),
    {
        "torch": {"_grouped_mm": "the grouped matmul on GPUs"},
        "torch:Tensor": {
            "_base": "replaying routes, and releasing the weights that ZeRO-3 gathers",
            "_version": "saving adapters under a value head",
        },
        "torch._C._autograd": {
            "_get_current_graph_task_keep_graph": "replaying routes",
            "_get_sequence_nr": "replaying routes",
        },
        "torch._C": {
            "_are_functorch_transforms_active": "refusing tools that record operators",
            "_get_dispatch_mode": "refusing tools that record operators",
            "_TorchDispatchModeKey": "refusing tools that record operators",
            "_current_autograd_node": "replaying routes",
            "_current_graph_task_id": "not counting recomputed forward passes",
            "_functions": "keeping the experts' gradients in one order on all ranks",
            "_set_grad_enabled": "recognising experts",
            "_set_throw_on_mutable_data_ptr": "recognising experts",
            "PyTorchFileReader": "export and reshard",
        },
        "torch._utils": {"_rebuild_tensor_v3": "export and reshard"},
        "torch.autograd": {"_profiler_enabled": "profiler ranges"},
        "torch.autograd.forward_ad": {"_current_level": "refusing forward-mode AD"},
        "torch.fx.experimental.proxy_tensor": {"get_proxy_mode": "refusing tools that record operators"},
        "torch.utils._python_dispatch": {
            "TorchDispatchMode": "recognising experts",
            "_disable_current_modes": "recognising experts, and selective checkpointing",
            "is_in_torch_dispatch_mode": "refusing tools that record operators",
        },
        "torch._C:_FunctionBase": {
            "_sequence_nr": "replaying routes",
            "_set_sequence_nr": "keeping the experts' gradients in one order on all ranks",
        },
        "torch.nn:Module": {
            "_apply": "keeping the experts' marks and the routers' biases when a model is moved or cast",
            "_backward_hooks": "noticing hooks",
            "_backward_pre_hooks": "noticing hooks",
            "_buffers": "recognising experts",
            "_call_impl": "keeping the ranks' passes in step",
            "_forward_hooks": "noticing hooks",
            "_forward_pre_hooks": "noticing hooks",
            "_modules": "recognising and converting experts",
            "_parameters": "recognising and converting experts",
        },
        "torch.nn.modules.module": {
            "_global_backward_hooks": "noticing hooks",
            "_global_backward_pre_hooks": "noticing hooks",
            "_global_forward_hooks": "noticing hooks",
            "_global_forward_pre_hooks": "noticing hooks",
        },
        "torch:ops.aten": {"_to_copy": "recognising experts", "_unsafe_view": "recognising experts"},
        "torch._dynamo.eval_frame": {"_torchdynamo_orig_callable": "noticing a patched gate"},
        "torch._dynamo.eval_frame:OptimizedModule": {"_orig_mod": "saving a compiled model"},
        "torch.optim.lr_scheduler:SequentialLR": {"_schedulers": "resharding a chain of schedulers"},
        "torch.utils.cpp_extension": {"JIT_EXTENSION_VERSIONER": "building the extensions"},
        "torch.autograd:Variable": {"_execution_engine": "noticing a backward pass that was left half way"},
        "torch.utils.checkpoint": {"_StopRecomputationError": "noticing an exchange that was left half way"},
        "torch.utils.checkpoint:_CheckpointFrame": dict.fromkeys(
            ("early_stop", "forward_completed", "weak_holders"), "ending a recomputation early"
        ),
        "torch.distributed:ProcessGroup": {
            "_device_types": "passing on the job's timeout",
            "_get_backend": "passing on the job's timeout, the fused operators and decoding",
        },
        "torch.distributed:ProcessGroupGloo": {"_set_default_timeout": "passing on the job's timeout"},
        "torch.distributed:ProcessGroupGloo._Options": {"_timeout": "passing on the job's timeout"},
        "torch.distributed.distributed_c10d": {
            "_get_default_store": "Trainer's save_model, and going on after an error on all ranks",
            "_world": "decoding on Ascend",
        },
        "torch.distributed.fsdp._fully_shard._fsdp_param_group": {"FSDPParamGroup": "refusing fully_shard"},
        "torch.nn.parallel:DistributedDataParallel": {
            "_ddp_params_and_buffers_to_ignore": "seeing which weights DistributedDataParallel leaves alone"
        },
        "torch.utils._pytree": {
            "tree_leaves": "the doctor's checks, and replaying routes",
            "tree_map_only": "keeping the ranks' passes in step",
        },
    },
    since={"_grouped_mm": "2.9"},
)

TORCH_NPU = PrivateNames(
    "torch_npu",
    ("2.7.1", "2.13"),
    {"torch_npu._C": {"_npu_getDeviceWithoutSet": "giving each rank its own device"}},
)

TRANSFORMERS = PrivateNames(
    "transformers",
    ("5.6", "5.27"),
    {
        "transformers:PreTrainedConfig": {"_experts_implementation": "explain"},
        "transformers:PreTrainedModel": {
            "_finalize_model_loading": "refusing to load the first experts on every rank",
            "_gradient_checkpointing_func": "training when only some ranks have images",
            "_hf_peft_config_loaded": "loading and saving converted models",
            "_init_weights": "initialising a converted model",
            "_is_hf_initialized": "keeping loaded experts from being initialised again",
            "_keys_to_ignore_on_load_unexpected": "hf.from_pretrained",
            "_load_pretrained_model": "hf.from_pretrained",
        },
        "transformers.conversion_mapping": {"get_model_conversion_mapping": "loading and saving"},
        "transformers.core_model_loading": {
            "WeightConverter": "hf.from_pretrained",
            "WeightRenaming": "hf.from_pretrained",
            "_weight_conversions": "saving converted models",
            "dot_natural_key": "hf.from_pretrained",
            "rename_source_key": "hf.from_pretrained",
            "revert_weight_conversion": "saving converted models",
        },
        "transformers:GenerationMixin": {
            "_prefill": "recording the routes of generate",
        },
        "transformers.integrations.deepspeed": {"_hf_deepspeed_config_weak_ref": "loading under ZeRO-3"},
        "transformers.modeling_utils": {"get_hf_quantizer": "hf.from_pretrained"},
        "transformers.integrations.moe": {
            "_apply_gate": "running gated experts",
            "_default_apply_gate": "running gated experts",
            "_is_expert_parallel": "running under transformers' own expert parallelism",
        },
    },
    since={"_is_expert_parallel": "5.19"},
    refuses_older=True,
)

PEFT = PrivateNames(
    "peft",
    ("0.18", "0.22"),
    {
        "peft.tuners.lora": {"ParamWrapper": "LoRA on converted experts"},
        "peft.tuners.lora:LoraModel": {"_check_merge_allowed": "LoRA on packed experts"},
        "peft.tuners.lora:ParamWrapper": {
            "_check_forward_args": "LoRA on converted experts",
            "_did_swap_in_out_features": "the layout of LoRA's factors",
        },
        "peft.tuners.tuners_utils": {"check_adapters_to_merge": "merging LoRA into converted experts"},
    },
    since={"_did_swap_in_out_features": "0.20"},
    refuses_older=True,
)
