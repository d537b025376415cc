"""Making other libraries save the whole model, and not one rank's experts.

Their functions write whatever `state_dict()` gives, and have no hook. So each is wrapped for the whole process, and
does as before for any other model. No library is imported for that. All ranks call the function, the experts are
gathered, and rank 0 runs it with the whole state dict.
"""

import contextlib
import functools
import inspect
import os
import sys
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import deepspeed
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.utils import groups
from deepspeed.utils.bwc import bwc_pipeline_parallel_world_size
from torch import Tensor, nn

from ds_moe_npu.checkpoint.format import ExpertKey
from ds_moe_npu.dispatch import dispatchers
from ds_moe_npu.engine import shards, zero3
from ds_moe_npu.engine.balancing import moved_biases
from ds_moe_npu.utils.collective_errors import together
from ds_moe_npu.utils.patching import replaced, wrap_in_place
from ds_moe_npu.utils.private import TORCH

State = Mapping[str, Any]
Arguments = dict[str, Any]
ROLL_CALL_S = 20.0
_gathered_by_trainer: "weakref.WeakKeyDictionary[nn.Module, Any]" = weakref.WeakKeyDictionary()
_GUARDED = "_moe_npu_guarded"


def guard() -> None:
    """Wrap the savers of the libraries that have been imported by now."""
    for (module, kind, name), wrapper in _WRAPPERS.items():
        owner = vars(sys.modules[module]).get(kind) if kind and module in sys.modules else sys.modules.get(module)
        if not (stock := getattr(owner, name, None)) or hasattr(stock, _GUARDED):
            continue
        if inspect.isfunction(stock) and stock.__closure__ is None:
            wrap_in_place(stock, functools.partial(_wrapped, wrapper=wrapper))
        else:
            setattr(owner, name, _wrapped(stock, wrapper))
        setattr(getattr(owner, name), _GUARDED, True)


def roll_call(saver: str, cure: str = "Call it on all ranks, and rank 0 will write") -> None:
    """Raise on rank 0 unless the other ranks call this too. Scripts often save on rank 0 alone, which would hang."""
    deepspeed.init_distributed(verbose=False)
    if bwc_pipeline_parallel_world_size(groups.mpu) > 1:
        raise RuntimeError(
            f"{saver} would save only the first pipeline stage. Use engine.save_checkpoint and `ds_moe_npu export`."
        )
    store, key, others = TORCH.get("_get_default_store")(), "ds_moe_npu/save_model", dist.get_world_size() - 1
    if dist.get_rank() > 0:
        store.add(key, 1)
        return
    deadline = time.monotonic() + ROLL_CALL_S
    while store.add(key, 0) < others:
        if time.monotonic() > deadline:
            raise RuntimeError(
                f"{saver} needs the other ranks' experts, but they have not called it within {ROLL_CALL_S:g} s. "
                f"{cure}. Nothing has been written."
            )
        time.sleep(0.05)
    store.add(key, -others)


def is_partial(model: nn.Module, state: State | None = None, *, adapters_only: bool = False) -> bool:
    """Whether this state dict, by default the model's own, has only some of a layer's experts.

    Args:
        adapters_only: look only at the entries that PEFT may save.
    """
    layers = _layers(model)
    if not (parallel := [layer for layer in layers.values() if layer.ep_size > 1]):
        return False
    state, sharded = model.state_dict() if state is None else state, shards.sharded_by_key(model)
    if shards.stray_marks(state, sharded):
        return True
    numbers = defaultdict(set)
    for name in _adapter_keys(model, state) if adapters_only else state:
        if name in sharded and state[name].shape != sharded[name].whole_shape and sharded[name].shard.ep_size > 1:
            return True
        if key := ExpertKey.parse(name):
            numbers[key.layer].add(key.number)
    found = ((_layer_at(layers, prefix) or parallel[0], present) for prefix, present in numbers.items())
    return any(layer.ep_size > 1 and len(present) < layer.num_experts for layer, present in found)


def gather(
    model: nn.Module, state: State | None = None, *, adapters_only: bool = False, on_all_ranks: bool = False
) -> dict[str, Any]:
    """The state dict as it would be with `ep_size` 1, in rank 0's host memory. A collective. Other ranks get `{}`.

    Args:
        state: this rank's state dict, if it is not to be the model's own.
        adapters_only: gather only the entries that PEFT may save.
        on_all_ranks: give every rank the result, on the device of each weight.
    """
    for layer in filter(shards.is_converted, model.modules()):
        layer.join()  # type: ignore[operator]
    state, sharded = model.state_dict(keep_vars=True) if state is None else state, shards.sharded_by_key(model)
    if stray := shards.stray_marks(state, sharded):
        raise RuntimeError(f"The state dict has shards beside {stray[0]}, a name that this model lacks. Pass its own.")
    needed = _adapter_keys(model, state) if adapters_only else state
    # PEFT saves the embeddings too, for instance if the vocabulary has been resized.
    embeddings = set(map(id, _embeddings(model))) if adapters_only else set()
    layers, whole = _layers(model), {}
    for name, value in state.items():
        if name.endswith(f".{shards.MARK}"):
            continue
        if isinstance(value, Tensor) and (name in needed or id(value) in embeddings):
            with zero3.gathered(value):
                for key, part in _from_all_ranks(name, value.detach(), sharded, layers).items():
                    if on_all_ranks or dist.get_rank() == 0:
                        whole[key] = part.to(value.device if on_all_ranks else "cpu", copy=True)
        elif name not in sharded and not hasattr(value, "ds_id"):
            whole[name] = value.detach() if isinstance(value, Tensor) else value
    return whole if on_all_ranks or dist.get_rank() == 0 else {}


def refuse_more_experts(experts: Any, prefix: str, keys: Iterable[str]) -> None:
    """Raise if `keys` name more experts than this sharded `Experts` module has. Every rank would load the first."""
    count = len(experts.deepspeed_experts)
    if any(key.startswith(f"{prefix}deepspeed_experts.{count}.") for key in keys):
        raise ValueError(
            f"The weights for {prefix.rstrip('.')} have more than the {count} experts that each rank holds, so every "
            "rank would get the first ones. To load all experts, build the model with ep_size=1. To load at a larger "
            "ep_size, use engine.save_checkpoint and engine.load_checkpoint."
        )


def _with_other_experts(selected: State, whole: State) -> dict[str, Any]:
    """Complete a selection from `whole`: for each expert weight in it, add that weight of the layer's other experts.

    The selection may have renamed its entries, so they are recognised by their tensors.
    """
    alike: dict[tuple[str, str], dict[int, Tensor]] = defaultdict(dict)  # one weight of all experts, by their numbers
    sources = {}
    for name, value in whole.items():
        if key := ExpertKey.parse(name):
            sources[id(value)] = alike[key.layer, key.weight]
            alike[key.layer, key.weight][key.number] = value
    return dict(selected) | {
        str(key._replace(number=number)): other
        for name, value in selected.items()
        if (key := ExpertKey.parse(name))
        for number, other in sources.get(id(value), {}).items()
    }


def _from_all_ranks(
    name: str, own: Tensor, sharded: Mapping[str, shards.ShardedWeight], layers: Mapping[str, MoE]
) -> dict[str, Tensor]:
    """Gather one entry of the state dict. An `NPUMoE`'s expert gives one for each rank, under its global number."""
    if name in sharded:
        return {name: sharded[name].gather(own)}
    if not (key := ExpertKey.parse(name)):
        return {name: own}
    if (layer := _layer_at(layers, key.layer)) is None:
        raise RuntimeError(f"The state dict has experts under {name}, a name that this model lacks. Pass its own.")
    parts = shards.all_gather(own, layer.ep_size)
    numbers = range(key.number, layer.num_experts, layer.num_local_experts)
    return {str(key._replace(number=number)): part for number, part in zip(numbers, parts, strict=True)}


def _layers(model: nn.Module) -> dict[str, MoE]:
    """The MoE layers under every path that they have, each path with a dot at both ends."""
    modules = model.named_modules(remove_duplicate=False)
    return {f".{path}." if path else ".": module for path, module in modules if isinstance(module, MoE)}


def _layer_at(layers: Mapping[str, MoE], prefix: str) -> MoE | None:
    """The layer whose keys start with `prefix`. A wrapper may have added to the start of its name, or cut it."""
    renamed = (each for path, each in layers.items() if f".{prefix}".endswith(path) or path.endswith(f".{prefix}"))
    return layers.get(f".{prefix}") or next(renamed, None)


def _adapter_keys(model: Any, state: State) -> set[str]:
    """The keys that contain an adapter's name, and those of other trained weights, such as biases."""
    adapters = set(getattr(model, "peft_config", ()))
    trained = {key for key, value in model.state_dict(keep_vars=True).items() if getattr(value, "requires_grad", False)}
    return {key for key in state if key in trained or not adapters.isdisjoint(key.split("."))}


def _embeddings(model: Any) -> list[Tensor]:
    try:
        modules = model.get_input_embeddings(), model.get_output_embeddings()
    except (AttributeError, NotImplementedError):  # It is no language model.
        return []
    return [weight for module in modules if module is not None for weight in module.parameters()]


def _wrapped(stock: Callable[..., Any], wrapper: Callable[[Callable[..., Any], Arguments], Any]) -> Callable[..., Any]:
    """Wrap `stock`. `wrapper(run, given)` gets the arguments by name, and `run(**changes)` calls `stock` with them."""
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        def run(**changes: Any) -> Any:
            first = [changes.pop(name, value) for name, value in zip(signature.parameters, args, strict=False)]
            return stock(*first, *args[len(first) :], **kwargs | changes)

        return wrapper(run, kwargs | signature.bind(*args, **kwargs).arguments)

    return call


def _is_ours(model: object) -> bool:
    return isinstance(model, nn.Module) and any(dispatchers(model))


def _saves_adapters(model: nn.Module) -> bool:
    """Whether the model's `save_pretrained` writes only PEFT's adapters."""
    return hasattr(type(model), "get_base_model") or getattr(model, "_hf_peft_config_loaded", False)


def _write_whole(
    saver: str, model: nn.Module, write: Callable[[State], Any], state: State | None = None, adapters_only: bool = False
) -> Any:
    """All ranks call this, and rank 0 calls `write` with the whole state dict. If that fails, all raise."""
    roll_call(saver)
    whole = gather(model, state, adapters_only=adapters_only)
    with together("save the model"):
        return write(whole) if dist.get_rank() == 0 else None


def _save_pretrained(save: Callable[..., Any], given: Arguments) -> Any:
    """Wrap the method of transformers and PEFT. Rank 0 may call it alone if Trainer has just gathered the weights."""
    model, state = given["self"], given.get("state_dict")
    packed = {
        name for name, weight in shards.sharded_weights(model).items() if not weight.parameter.is_floating_point()
    }
    if packed and not _saves_adapters(model) and (state is None or not packed.isdisjoint(state)):
        raise ValueError(
            "transformers could not open experts that moe_npu.expert_bits has packed. Call "
            "ds_moe_npu.hf.save_pretrained on all ranks, which writes them in 16 bits."
        )
    if not _is_ours(model) or not is_partial(model, state, adapters_only=_saves_adapters(model)):
        return save()
    stamp, expected, gathered = _gathered_by_trainer.get(model, (None, None, None))
    if stamp and stamp() == expected:
        return save(state_dict=gathered) if dist.get_rank() == 0 else None
    return _write_whole("save_pretrained", model, lambda whole: save(state_dict=whole), state, _saves_adapters(model))


def _select_adapter(select: Callable[..., Any], given: Arguments) -> Any:
    """PEFT's `get_peft_model_state_dict`, which also chooses what `save_pretrained` writes.

    The routers' biases are added if the engine moves them. They are part of what was trained, and PEFT loads them.
    """
    model, state = given["model"], given.get("state_dict")
    if not _is_ours(model):
        return select()
    if given.get("unwrap_compiled"):
        model = dict(model.named_children()).get("_orig_mod", model)
    if is_partial(model, state, adapters_only=True):
        roll_call("get_peft_model_state_dict", "Call it on all ranks, each of which gets the whole adapter")
        state = gather(model, state, adapters_only=True, on_all_ranks=True)
    selected = select(state_dict=state)
    if state is not None:  # PEFT selects only for the modules that this rank has.
        selected = _with_other_experts(selected, state)
    return selected | moved_biases(model)


def _save_with_the_hub(save: Callable[..., Any], given: Arguments) -> Any:
    if not _is_ours(model := given["self"]) or not is_partial(model):
        return save()
    return _write_whole("save_pretrained", model, functools.partial(_call_with_state, save, model, "state_dict"))


def _save_with_accelerate(save: Callable[..., Any], given: Arguments) -> Any:
    if not _is_ours(model := given["model"]) or not is_partial(model):
        return save()
    write = functools.partial(_call_with_state, save, given["self"], "get_state_dict")
    return _write_whole("accelerator.save_model", given["self"].unwrap_model(model), write)


def _call_with_state(save: Callable[[], Any], owner: object, getter: str, state: State) -> Any:
    """Call `save` while the method `getter` of `owner` returns `state`."""
    with replaced(owner, getter, lambda *_, **__: state):
        return save()


def _save_with_openrlhf(save: Callable[..., Any], given: Arguments) -> Any:
    """Write what OpenRLHF's `save_model` does. All ranks call that, but only rank 0 would reach `save_pretrained`."""
    model = next((module for module in given["model"].modules() if hasattr(type(module), "save_pretrained")), None)
    if model is None or not _is_ours(model) or not is_partial(model):
        return save()
    folder = given["output_dir"]

    def write(whole: State) -> None:
        model.save_pretrained(folder, state_dict=whole, **given.get("kwargs", {}))
        model.config.to_json_file(os.path.join(folder, "config.json"))
        given["tokenizer"].save_pretrained(folder)

    return _write_whole("OpenRLHF's save_model", model, write, adapters_only=_saves_adapters(model))


def _save_with_trainer(save: Callable[[], Any], given: Arguments) -> Any:
    """Trainer's `save_model`, which its checkpoints call too. It gets the whole state dict in place of the engine's."""
    trainer = given["self"]
    model = trainer.model
    # `MoECallback` replaces `get_state_dict` once it has written a converted model's weights itself.
    if not _is_ours(model) or "get_state_dict" in vars(trainer.accelerator):
        return save()
    if not shards.has_sharded_adapters(model) and not is_partial(model, adapters_only=_saves_adapters(model)):
        return save()
    if not given.get("_internal_call"):
        roll_call("trainer.save_model")
    _gather_wrapped_adapters(trainer)
    whole = gather(model, adapters_only=_saves_adapters(model))
    with contextlib.ExitStack() as stack:
        if engine := getattr(trainer, "deepspeed", None):
            stack.enter_context(replaced(engine, "_zero3_consolidated_16bit_state_dict", lambda *_, **__: whole))
        if dist.get_rank() > 0:  # Under save_on_each_node, other ranks would write too.
            stack.enter_context(replaced(model, "save_pretrained", lambda *_, **__: None))
        return _call_with_state(save, trainer.accelerator, "get_state_dict", whole)


def _gather_wrapped_adapters(trainer: Any) -> None:
    """Gather the adapters under a value head. After Trainer's save, LLaMA-Factory saves them on rank 0 alone."""
    inner = next((module for module in trainer.model.modules() if hasattr(type(module), "get_base_model")), None)
    if inner is None or inner is trainer.model:
        return
    owner, model = weakref.ref(trainer), weakref.ref(inner)

    def stamp() -> object:
        """A value that changes on all ranks with each step, and when adapters are loaded or added."""
        factors = shards.sharded_weights(model() or nn.Module()).values()
        state = getattr(owner(), "state", None)
        return (
            id(state),
            getattr(state, "global_step", None),
            [TORCH.get("_version", weight.parameter) for weight in factors],
        )

    _gathered_by_trainer[inner] = stamp, stamp(), gather(inner, adapters_only=True)


def _finish_loading(finish: Callable[[], Any], given: Arguments) -> Any:
    """The end of transformers' `from_pretrained`, which sets the weights without running the modules' load hooks."""
    for path, layer in shards.moe_layers(given["model"]).items():
        if layer.ep_size > 1 and _is_ours(layer) and not shards.is_converted(layer):
            prefix, experts = f"{path}.deepspeed_moe.experts.", layer.deepspeed_moe.experts
            refuse_more_experts(experts, prefix, given["loading_info"].unexpected_keys)
    return finish()


_WRAPPERS: dict[tuple[str, str | None, str], Callable[..., Any]] = {
    ("accelerate.accelerator", "Accelerator", "save_model"): _save_with_accelerate,
    ("huggingface_hub.hub_mixin", "ModelHubMixin", "save_pretrained"): _save_with_the_hub,
    ("openrlhf.utils.deepspeed.deepspeed", "DeepspeedStrategy", "save_model"): _save_with_openrlhf,
    ("peft.peft_model", "PeftModel", "save_pretrained"): _save_pretrained,
    ("peft.utils.save_and_load", None, "get_peft_model_state_dict"): _select_adapter,
    ("transformers.modeling_utils", "PreTrainedModel", "_finalize_model_loading"): _finish_loading,
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained"): _save_pretrained,
    ("transformers.trainer", "Trainer", "save_model"): _save_with_trainer,
}
