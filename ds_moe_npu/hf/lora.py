"""PEFT's LoRA on converted experts. This file imports without PEFT too.

PEFT wraps the experts once for each of its `target_parameters`. It makes the factors for all E experts, so that they
start as in the unconverted model. They then shrink to those of this rank's experts, and stay PEFT's own Parameters.

With `moe_npu.lora_experts`, the experts' projections are added to the targets of every new LoRA.
"""

import contextvars
import copy
import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import wrapt
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from ds_moe_npu.engine import save_guards, shards
from ds_moe_npu.experts.module import tag
from ds_moe_npu.hf.block import ParallelExperts, blocks
from ds_moe_npu.hf.compute import LoRADelta, matrix_names
from ds_moe_npu.hf.expert_bits import stack_of
from ds_moe_npu.kernels.indices import shape_of
from ds_moe_npu.utils.private import PEFT

_COPIED_EXPERTS = (
    "PEFT's modules_to_save covers routed experts, of which its adapter file would hold one rank's only. "
    "Name them in target_parameters instead."
)
_keep_factors_whole = contextvars.ContextVar("keep_factors_whole", default=False)
_NOT_ON_PARAMETERS = ("lora_dropout", "lora_bias", "use_dora")  # PEFT has none of them for a stacked weight
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal")  # the other values of init_lora_weights need a linear layer


class _ShardedParamWrapper:
    """Overrides those methods of PEFT's `ParamWrapper` that need the whole stack."""

    def update_layer(self: Any, *args: Any, **kwargs: Any) -> None:
        """Add an adapter. The wrapper is checked here, since in some releases it does not know its weight earlier."""
        _check_wrapper(self, next(iter(blocks(self).values())))
        self.num_experts = self.get_base_layer().num_experts
        PEFT.get("ParamWrapper").update_layer(self, *args, **kwargs)
        if not _keep_factors_whole.get():
            self.shard_factors(are_new=not is_loading_adapter())

    def shard_factors(self: Any, *, are_new: bool = False) -> None:
        """Cut the factors that are still whole down to this rank's experts. For new ones this is a collective."""
        shard = self.get_base_layer().shard
        self.num_experts = len(shard.held)
        for factors, interleaved in ((self.lora_A, False), (self.lora_B, True)):
            for factor in factors.values():
                if not shards.is_registered(factor):
                    if are_new and shard.ep_size > 1:
                        _copy_from_rank_0(factor.weight)
                    shards.register(factor, shard, ["weight"], interleaved=interleaved)
                    shards.cut_to_shards(factor)
                    factor.out_features, factor.in_features = shape_of(factor.weight)
                    tag(factor, shard.group_name)
        save_guards.guard()
        if self.get_base_layer().bits:
            _guard_merging()

    def get_param(self: Any) -> Tensor:
        """The stack, or a tensor of its shape if it is partitioned or packed. PEFT reads the shape from it."""
        stack = stack_of(self.get_base_layer(), self.parameter_name)
        return stack if stack.numel() else stack.new_empty(()).expand(shape_of(stack))

    def forward(self: Any, x: Tensor, *args: Any, deltas: Sequence[LoRADelta] = (), **kwargs: Any) -> Tensor:
        PEFT.get("_check_forward_args", self)(x, *args, **kwargs)
        kwargs.pop("adapter_names", None)
        if self.disable_adapters and self.merged:
            self.unmerge()
        return self.base_layer(x, *args, deltas=(*deltas, *self.pending()), **kwargs)

    def pending(self: Any) -> list[LoRADelta]:
        """What a forward pass adds to the weights as they are now."""
        return [self._delta(name, sign) for name, sign in self.pending_adapters()]

    def pending_adapters(self: Any) -> list[tuple[str, int]]:
        return [(name, sign) for name, sign in adapters_to_apply(self) if name in self.lora_A]

    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        for name in PEFT.get("check_adapters_to_merge")(self, adapter_names):
            if name in self.lora_A:
                delta = self._delta(name, 1)
                if safe_merge and not (delta.left.isfinite().all() and delta.right.isfinite().all()):
                    raise ValueError(f"The adapter {name!r} is not finite, so it cannot be merged.")
                self._add(delta)
                self.merged_adapters.append(name)

    def unmerge(self: Any) -> None:
        while self.merged_adapters:
            if (name := self.merged_adapters.pop()) in self.lora_A:
                self._add(self._delta(name, -1))

    def _delta(self: Any, adapter: str, sign: int) -> LoRADelta:
        """Factors [e, rows, r] and [e, r, columns]. A's rows go expert by expert, and B's columns rank by rank."""
        dtype, count = self.get_param().dtype, self.num_experts
        a = self.lora_A[adapter].weight.to(dtype).unflatten(0, (count, -1))
        b = self.lora_B[adapter].weight.to(dtype).unflatten(1, (-1, count)).permute(2, 0, 1)
        # 0.18 takes every stack for [experts, in, out].
        left, right = (b, a) if getattr(self, "_did_swap_in_out_features", False) else (a.mT, b.mT)
        return LoRADelta(self.parameter_name, left, right, sign * self.scaling[adapter])

    @torch.no_grad()
    def _add(self: Any, delta: LoRADelta) -> None:
        _refuse_merging_into_packed(self)
        stack = getattr(self.get_base_layer(), delta.name)
        stack.baddbmm_(delta.left, delta.right, alpha=delta.scale)


def _refuse_merging_into_packed(model: nn.Module) -> None:
    wrappers: list[Any] = [module for module in model.modules() if isinstance(module, _ShardedParamWrapper)]
    if any(wrapper.get_base_layer().bits for wrapper in wrappers):
        raise ValueError(
            "An adapter cannot be merged into experts that moe_npu.expert_bits has packed, since rounding would "
            "lose it. ds_moe_npu.hf.save_pretrained and named_weights give the merged weights in 16 bits."
        )


@functools.cache
def _guard_merging() -> None:
    """Make PEFT refuse before it merges any layer. The layers that it had unloaded would be lost to the adapter."""

    def check(stock: Any, tuner: nn.Module, args: Any, kwargs: Any) -> None:
        _refuse_merging_into_packed(tuner)
        stock(*args, **kwargs)

    PEFT.get("_check_merge_allowed")
    wrapt.wrap_function_wrapper("peft.tuners.lora", "LoraModel._check_merge_allowed", check)


def adapters_to_apply(layer: Any) -> list[tuple[str, int]]:
    """The adapters that PEFT's forward pass adds to this layer's weights (1), or takes out of them (-1).

    Once any adapter is merged, no other is added. `save_pretrained` and `named_weights` follow this rule too.
    """
    if layer.disable_adapters:
        return [(name, -1) for name in layer.merged_adapters]
    return [] if layer.merged else [(name, 1) for name in layer.active_adapters]


def is_loading_adapter() -> bool:
    """Whether PEFT is loading an adapter. That must need no collective, since ranks often load one after another."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    loaders = (frame for frame in frames if frame.f_code.co_name in ("from_pretrained", "load_adapter"))
    return any("peft" in frame.f_globals.get("__name__", "").split(".") for frame in loaders)


def _copy_from_rank_0(weight: Tensor) -> None:
    """Broadcast a new factor, as the engine would if it were not sharded. ms-swift seeds each rank differently."""
    if dist.is_initialized() and not weight.is_meta and not hasattr(weight, "ds_id"):
        values = weight.detach().to(get_accelerator().current_device_name())
        dist.broadcast(values, 0)
        weight.detach().copy_(values)


@functools.cache
def _wrapper_class() -> type:
    """Our subclass of PEFT's wrapper. It keeps the name, by which PEFT recognises it."""
    return type("ParamWrapper", (_ShardedParamWrapper, PEFT.get("ParamWrapper")), {"__module__": __name__})


def __getattr__(name: str) -> type:
    if name != "ParamWrapper":  # which is what pickle asks for
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _wrapper_class()


def watch_for_wrappers() -> None:
    """From now on, take over or refuse each wrapper that PEFT puts around converted experts."""
    register_module_module_registration_hook(_on_new_submodule)


def _on_new_submodule(parent: Any, name: str, child: nn.Module | None) -> None:
    if child is None or not any(kind.__module__.startswith("peft.") for kind in type(parent).__mro__):
        return
    if name == "original_module" and blocks(child):
        raise ValueError(_COPIED_EXPERTS)
    if name == "base_layer" and blocks(child):
        if type(parent) is not PEFT.get("ParamWrapper"):
            _check_wrapper(parent, next(iter(blocks(child).values())))
        parent.__class__ = _wrapper_class()


def shard_after_loading(model: Any) -> None:
    """Make transformers' `load_adapter`, which bypasses `load_state_dict`, fill whole factors and then shard them."""
    model.load_adapter = functools.partial(_load_adapter, model)


def _load_adapter(model: Any, *args: Any, **kwargs: Any) -> Any:
    token = _keep_factors_whole.set(True)
    try:
        return type(model).load_adapter(model, *args, **kwargs)
    finally:
        _keep_factors_whole.reset(token)
        adopt_wrappers(model)


def check_wrappers(model: nn.Module, path: str) -> None:
    """Refuse what PEFT has put around the experts at `path`, if it would not run once they are converted."""
    if "modules_to_save" in path.split("."):
        raise ValueError(_COPIED_EXPERTS)
    experts = model.get_submodule(path)
    while path := f"{path}.".rpartition(".base_layer.")[0]:
        _check_wrapper(model.get_submodule(path), experts)


def _check_wrapper(wrapper: Any, experts: nn.Module) -> None:
    names = matrix_names(experts)
    if type(wrapper) not in (PEFT.get("ParamWrapper"), _wrapper_class()) or wrapper.parameter_name not in names:
        raise ValueError(f"Of PEFT's adapters, only LoRA on {' and '.join(names)} runs on or around converted experts.")


def adopt_wrappers(model: nn.Module) -> None:
    """Take over the wrappers that PEFT has put around the experts, and shard their factors."""
    for _, wrapper in outermost_wrappers(model):
        while blocks(wrapper) and not isinstance(wrapper, ParallelExperts):
            wrapper.__class__ = _wrapper_class()
            wrapper.shard_factors()
            wrapper = wrapper.base_layer


def is_wrapper(module: nn.Module) -> bool:
    return "base_layer" in module._modules or "original_module" in module._modules


def plain_path(path: str) -> str:
    """A module's name without PEFT's wrappers."""
    return path.replace(".base_layer", "")


def pending_deltas(model: nn.Module, block: ParallelExperts) -> list[LoRADelta]:
    """What a forward pass would add to the block's weights, by the wrappers that `model` has around it."""
    return [delta for wrapper in _wrappers_on(model, block) for delta in wrapper.pending()]


def pending_deltas_on_meta(model: nn.Module, block: ParallelExperts) -> list[LoRADelta]:
    """`pending_deltas` with empty factors, since ZeRO-3 may not have gathered the real ones."""
    factor = torch.empty(block.num_local_experts, 0, 0, device="meta")
    names = (wrapper.parameter_name for wrapper in _wrappers_on(model, block) for _ in wrapper.pending_adapters())
    return [LoRADelta(name, factor, factor, 1) for name in names]


def _wrappers_on(model: nn.Module, block: ParallelExperts) -> list[Any]:
    wrappers: list[Any] = [module for module in model.modules() if isinstance(module, _ShardedParamWrapper)]
    return [wrapper for wrapper in wrappers if wrapper.get_base_layer() is block]


def outermost_wrappers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, child in module.named_children():
        if is_wrapper(child):
            yield prefix + name, child
        else:
            yield from outermost_wrappers(child, f"{prefix}{name}.")


@functools.cache
def adapt_experts_too() -> None:
    """From now on, PEFT's LoRA also targets the experts that were converted with `lora_experts`."""

    def wrap(module: Any) -> None:
        wrapt.wrap_function_wrapper(module, "LoraModel.inject_adapter", _inject)

    wrapt.register_post_import_hook(wrap, "peft.tuners.lora")


def _inject(inject: Callable[..., None], tuner: Any, args: Any, kwargs: Any) -> None:
    """Add the targets to a copy of the adapter's config. PEFT saves that, so the adapter opens without us."""
    given = dict(zip(("model", "adapter_name"), args, strict=False)) | kwargs
    targets = {
        f"{plain_path(path).rpartition('.')[2]}.{name}"
        for path, block in blocks(given["model"]).items()
        if block.dispatcher.settings.lora_experts
        for name in matrix_names(block)
    }
    if targets and not is_loading_adapter():
        config = tuner.peft_config[given["adapter_name"]] = copy.deepcopy(tuner.peft_config[given["adapter_name"]])
        for key, cure in _unsupported(config):
            raise ValueError(
                f"moe_npu.lora_experts is true, but PEFT cannot adapt experts while {key} is {getattr(config, key)}. "
                f"Set {key} to {cure}."
            )
        config.target_parameters = sorted(targets.union(config.target_parameters or ()))
    inject(*args, **kwargs)


def _unsupported(config: Any) -> Iterator[tuple[str, object]]:
    """Each setting of the adapter that PEFT cannot apply to a stacked weight, with a value that it can."""
    if config.peft_type != "LORA":
        yield "peft_type", "LORA"
    if config.init_lora_weights not in _PLAIN_STARTS:
        yield "init_lora_weights", True
    yield from ((key, type(value)()) for key in _NOT_ON_PARAMETERS if (value := getattr(config, key)))


def refuse_earlier_adapters(model: nn.Module, paths: list[str]) -> None:
    """Raise if an adapter is trained, but not on the experts at `paths`."""
    wrappers = ((path, each) for path, each in model.named_modules() if "base_layer" in each._modules)
    weights = (weight for path, each in wrappers for weight in each.named_parameters(path))
    trained = [plain_path(name) for name, weight in weights if weight.requires_grad]
    for path in map(plain_path, paths):
        if trained and not any(name.startswith(f"{path}.") for name in trained):
            raise ValueError(
                f"moe_npu.lora_experts is true, but the adapter that is trained does not adapt {path!r}. It is no "
                "LoRA, or was loaded from a file, or was made before the model was converted with that key. Start a "
                "new LoRA on the converted model, or remove the key."
            )
