"""Keeping ranks in lockstep: in `generate`, and in any pass of a model with experts that only images reach.

1. Before each pass, every rank says which one it needs: the module, how many layers, and which kinds of input.
2. All ranks choose the same one of these. Those that need it run it on their own inputs.
3. The others run it as a dummy pass, which serves their experts and joins ZeRO-3's gathers. Then they ask again.

A rank that has finished goes on with dummy passes until all have.

transformers' `synced_gpus` is not enough. Trainers turn it off, it takes each step for one pass of one model, and it
goes on with the finished sequences, which lengthens their cache and fails without one. So importing this module wraps
`generate` and `generate_batch` in their class, where tools call them. The calls of other models pass through.
"""

import contextlib
import functools
import inspect
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache, GenerationMixin, PreTrainedModel

from ds_moe_npu.decode import decoding
from ds_moe_npu.dispatch import ExpertGroup, dispatchers
from ds_moe_npu.dispatch.agreement import OPERATORS, Header, agree, gather_counts
from ds_moe_npu.engine.zero3 import is_partitioned
from ds_moe_npu.hf.block import blocks
from ds_moe_npu.kernels.indices import to_device
from ds_moe_npu.utils.patching import replaced
from ds_moe_npu.utils.private import TORCH

# transformers declares neither which inputs carry images or audio, nor which experts only those reach.
_MEDIA_INPUT = re.compile(r"pixel_values|input_features|(^|_)mm_")
_MEDIA_MODULE = re.compile(r"vision|visual|audio")
_TOKEN_INPUTS = ("decoder_input_ids", "input_ids", "inputs_embeds")
_HEADER = Header(operator=OPERATORS.index("the choice of the next forward pass"))
_NEW, _FINISHED = -1, -2  # in place of a module's index: one that has none yet, and no more passes
_non_reentrant = functools.partial(checkpoint, use_reentrant=False)
_stock_generate: Any = GenerationMixin.generate
_stock_generate_batch: Any = GenerationMixin.generate_batch
_PARAMETERS = list(inspect.signature(_stock_generate).parameters)[1:]
_SYNCED = _PARAMETERS.index("synced_gpus")
_active: list["Lockstep"] = []  # at most one


class ForwardPass(NamedTuple):
    """The forward pass that a rank needs next. The ranks choose the greatest in tuple order.

    So towers, drafts and passes with images run before the plain pass over text, which the ranks can then share.
    """

    module: int  # an index into the known modules
    minus_layers: int = 0  # negated, so that a draft with fewer layers is greater
    inputs: int = 0  # a checksum of the inputs' names, or 0 for token ids alone


class Lockstep:
    """Runs the steps above on this rank, for one call of `generate` or of a model."""

    def __init__(self, modules: Sequence[nn.Module], label: str, *, whole_job: bool) -> None:
        """`modules` are those that may be called, in the same order on all ranks. The first contains or calls all."""
        self.is_in_pass = False
        self.dummy_outputs: list[Tensor] = []  # one from each dummy pass that needs a backward pass
        self._blocks = {module: list(blocks(module).values()) for module in modules}
        self._padding: dict[nn.Module, Tensor] = {}
        self._have_run: set[nn.Module] = set()
        self._ranks_have_differed = self._failure_is_known = False
        self._device = next(modules[0].parameters()).device
        for layers in self._blocks.values():
            for block in layers:
                block.join()
        is_zero3 = any(map(is_partitioned, modules))
        self._media_matters = is_zero3 or any(map(has_media_experts, modules))
        ep_groups = (dispatcher.expert_group() for module in modules for *_, dispatcher in dispatchers(module))
        groups = {each.process_group for each in ep_groups if each}
        # Whether the ranks wait for each other only in this group, and so see a failure wherever they are in a pass.
        self._is_only_group = len(groups) == 1 and not is_zero3
        if self._is_only_group and whole_job:
            self._is_only_group = next(iter(groups)).size() == dist.get_world_size()
        group: Any = groups.pop() if self._is_only_group else dist.group.WORLD
        self._group = ExpertGroup(group, label)

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Enclose all of this rank's own passes. Afterwards, serve the other ranks, or tell them of an error."""
        try:
            yield
            self._serve_until(ForwardPass(_FINISHED), None)
        except Exception:
            self._share_failure()
            raise

    @contextlib.contextmanager
    def own_pass(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Iterator[None]:
        """Enclose one call of the module, which starts once the ranks have chosen it."""
        names = self._input_names(module, args, kwargs)
        inputs = 0 if names == ["input_ids"] else zlib.crc32(repr(names).encode()) >> 1 | 1
        if module not in self._blocks:
            self._serve_until(ForwardPass(_NEW), None)
            self._blocks[module] = list(blocks(module).values())
        self._serve_until(ForwardPass(list(self._blocks).index(module), -_depth(module), inputs), (args, kwargs))
        with self._running(module, names, args, kwargs):
            yield

    def _serve_until(self, needed: ForwardPass, own_inputs: Any) -> None:
        """Run dummy passes until the ranks choose `needed`."""
        while True:
            passes = self._gather(needed)
            chosen, inputs = max(passes), None
            self._ranks_have_differed |= min(passes) != chosen
            if chosen.inputs and min(passes) != chosen:
                inputs = self._broadcast(own_inputs, passes.index(chosen))
            if chosen == needed:
                return
            self._dummy_pass(chosen, inputs)

    def _gather(self, needed: ForwardPass) -> list[ForwardPass]:
        """Gather the pass that each rank needs. That is a count message, so a rank that waits in a layer raises too."""
        message = to_device(np.array([len(self._blocks), *needed], np.int32), self._device)
        self._failure_is_known = True  # If the next lines raise, they do so on all ranks.
        headers, table = gather_counts(self._group, _HEADER, message)
        agree(self._group, headers)
        known, modules = table[:, 0], table[:, 1]
        if known.min() != known.max() or (modules.max() == _NEW and modules.min() != _NEW):
            raise ValueError(
                f"{self._group.label}: some ranks use a model that the others have not been given, so those cannot "
                "serve its experts. Pass assistant_model, or a logits processor that calls a model, on all ranks."
            )
        self._failure_is_known = False
        return [ForwardPass(*row) for row in table[:, 1:].tolist()]

    def _broadcast(self, inputs: Any, source: int) -> Any:
        """Give all ranks the arguments of rank `source`, without its cache and the mask that goes with that."""
        message = [None]
        if self._group.rank == source:
            args, kwargs = inputs
            if any(isinstance(value, Cache) for value in kwargs.values()):
                kwargs = {name: value for name, value in kwargs.items() if not isinstance(value, Cache)}
                kwargs |= {name: None for name in kwargs if name.endswith("attention_mask")} | {"use_cache": False}
            message = [TORCH.get("tree_map_only")(Tensor, lambda tensor: tensor.detach().cpu(), (args, kwargs))]
        dist.broadcast_object_list(message, self._group.global_rank(source), self._group.process_group, self._device)
        return TORCH.get("tree_map_only")(Tensor, lambda tensor: tensor.to(self._device), message[0])

    def _dummy_pass(self, chosen: ForwardPass, inputs: Any) -> None:
        """Run the chosen pass on a peer's inputs, or on one token of padding. It leaves no trace in the model."""
        module: Any = list(self._blocks)[chosen.module]
        if module not in self._padding:
            self._padding[module] = torch.zeros(_dummy_batch_size(module), 1, dtype=torch.long, device=self._device)
        args, kwargs = inputs or ((), {"input_ids": self._padding[module], "use_cache": False})
        with contextlib.ExitStack() as stack:
            for each in self._blocks:  # Multimodal models keep a prompt's positions in an attribute.
                state = {name: value for name, value in vars(each).items() if isinstance(value, Tensor | None)}
                stack.callback(vars(each).update, state)
            for block in self._blocks[module]:  # so that statistics, balancing and recorded routes leave it out
                stack.enter_context(replaced(block, "training", False))
                stack.enter_context(replaced(block, "is_in_dummy_pass", True))
            if _depth(module) != -chosen.minus_layers:
                stack.callback(setattr, module.base_model.config, "num_hidden_layers", _depth(module))
                module.base_model.config.num_hidden_layers = -chosen.minus_layers
            with self._running(module, self._input_names(module, args, kwargs), args, kwargs):
                outputs = TORCH.get("tree_leaves")(module(*args, **kwargs))
        self.dummy_outputs += [each for each in outputs if isinstance(each, Tensor) and each.requires_grad][:1]

    @contextlib.contextmanager
    def _running(self, module: nn.Module, names: list[str], args: Any, kwargs: dict[str, Any]) -> Iterator[None]:
        """Enclose a real or a dummy pass. After the prefill, passes over text use the decode buffer, if it is on."""
        layers, self.is_in_pass = self._blocks[module], True
        is_text = bool(names) and names[0] in _TOKEN_INPUTS
        is_step = is_text and module in self._have_run and isinstance(module, GenerationMixin)
        self._have_run.add(module)
        with contextlib.ExitStack() as stack:
            if self._ranks_have_differed and torch.is_grad_enabled():
                # Reentrant checkpoints would give ZeRO each gradient once for each pass, and it takes only one.
                for layer in (each for each in module.modules() if "_gradient_checkpointing_func" in vars(each)):
                    stack.enter_context(replaced(layer, "_gradient_checkpointing_func", _non_reentrant))
            if is_step and any(each.dispatcher.settings.decode and not each.dispatcher.decoder for each in layers):
                for block in layers:
                    stack.enter_context(replaced(block, "training", False))  # Trainers generate in training mode.
                tokens = args[0] if args else kwargs[names[0]]
                stack.enter_context(decoding(module, tokens.shape[:2].numel()))
            yield
        self.is_in_pass = False  # After an error it stays set, and tells where that happened.

    def _input_names(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> list[str]:
        """The names of the inputs that decide which parts of the module run: first the media, then the tokens."""
        given = kwargs | ({"input_ids": args[0]} if args and isinstance(module, GenerationMixin) else {})
        media = [name for name in given if self._media_matters and _is_media(name, given[name])]
        kinds = sorted(name.removesuffix("_videos") for name in media)  # Videos and images take the same path.
        return kinds + [name for name in _TOKEN_INPUTS if given.get(name) is not None]

    def _share_failure(self) -> None:
        """Make the other ranks raise too. Those that hear of it inside a layer answer with a message of their own."""
        if self._failure_is_known or (self.is_in_pass and not self._is_only_group):
            return
        nothing = torch.zeros(0, dtype=torch.int32, device=self._device)
        with contextlib.suppress(RuntimeError):
            for _ in range(2 if self.is_in_pass else 1):
                headers, _ = gather_counts(self._group, _HEADER._replace(failed=1), nothing)
                if all(Header(*header).operator == _HEADER.operator for header in headers):
                    return


def has_media_experts(model: nn.Module) -> bool:
    """Whether sharded experts lie in a part of the model for images or audio, which text does not reach."""
    return any(block.ep_size > 1 and _MEDIA_MODULE.search(path) for path, block in blocks(model).items())


def _depth(module: Any) -> int:
    """How many layers a generating model runs. `assistant_early_exit` lowers that for the drafts."""
    return getattr(module.base_model.config, "num_hidden_layers", 0) if issubclass(type(module), GenerationMixin) else 0


def _dummy_batch_size(model: nn.Module) -> int:
    """A dummy pass's batch size: 1, unless PEFT's hooks name an adapter for each sequence of this rank's batch."""
    hooks = (hook for module in model.modules() for hook in module._forward_pre_hooks.values())
    return max((len(getattr(hook, "keywords", {}).get("adapter_names", ())) for hook in hooks), default=0) or 1


def _is_media(name: str, value: Any) -> bool:
    """Whether this input brings any image or audio. Token types that are all 0 mark only text."""
    if not _MEDIA_INPUT.search(name):
        return False
    tensors = [each for each in TORCH.get("tree_leaves")(value) if isinstance(each, Tensor)]
    return any(each.is_floating_point() or each.any() for each in tensors)


def sync_forward_passes(model: Any) -> None:
    """Make each call of the model join a running lockstep. If only images reach some experts, a call starts one."""
    starts_lockstep = model.base_model is model and has_media_experts(model)
    TORCH.set("_call_impl", model, functools.partial(_call, model, starts_lockstep))
    if own := vars(model).get("generate"):  # A tool has set it, and may call the method as it was before our import.
        model.generate = functools.update_wrapper(functools.partial(_generate, own, model), own)


@functools.wraps(_stock_generate)
def _generate_of_class(self: Any, *args: Any, **kwargs: Any) -> Any:
    return _generate(functools.partial(_stock_generate, self), self, *args, **kwargs)


@functools.wraps(_stock_generate_batch)
def _generate_batch(self: Any, *args: Any, **kwargs: Any) -> Any:
    with _in_lockstep([self], synced=None):
        return _stock_generate_batch(self, *args, **kwargs)


def _generate(stock: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `stock`, with the ranks in lockstep in place of `synced_gpus`."""
    args, kwargs = args[:_SYNCED], kwargs | dict(zip(_PARAMETERS[_SYNCED:], args[_SYNCED:], strict=False))
    models = [each for each in (model, kwargs.get("assistant_model")) if isinstance(each, nn.Module)]
    with _in_lockstep(models, kwargs.get("synced_gpus")):
        return stock(*args, **(kwargs | {"synced_gpus": False} if _active else kwargs))


@contextlib.contextmanager
def _in_lockstep(models: list[nn.Module], synced: bool | None) -> Iterator[None]:
    """Inside, the ranks are in lockstep, if these models need that. Within an assistant's call they already are."""
    layers = (block for model in models for block in blocks(model).values())
    with contextlib.ExitStack() as stack:
        if not _active and any(each.ep_size > 1 or (is_partitioned(each) and synced is not False) for each in layers):
            modules = _callable_parts(models)
            for module in modules:
                if "_call_impl" not in vars(module):
                    stack.enter_context(replaced(module, "_call_impl", functools.partial(_call, module, False)))
            stack.enter_context(torch.no_grad())
            stack.enter_context(_activated(Lockstep(modules, "generate", whole_job=bool(synced))))
        yield


def _callable_parts(models: list[nn.Module]) -> list[nn.Module]:
    """The models, and the towers, encoders and embeddings that `generate` may call, if they need other ranks."""
    inner = (each for model in models for each in model.modules() if isinstance(each, PreTrainedModel))
    parts = dict.fromkeys(part for model in inner for part in (model, *model.children()))
    return [part for part in parts if blocks(part) or is_partitioned(part)]


@contextlib.contextmanager
def _activated(lockstep: Lockstep) -> Iterator[None]:
    _active.append(lockstep)
    try:
        with lockstep.session():
            yield
    finally:
        _active.clear()


def _call(module: Any, starts_lockstep: bool, /, *args: Any, **kwargs: Any) -> Any:
    """Call the module, once the ranks have chosen it. This encloses its hooks, since ZeRO-3's are collectives."""
    stock = TORCH.get("_call_impl", type(module))
    must_agree = not _active[0].is_in_pass if _active else starts_lockstep
    if not must_agree:
        return stock(module, *args, **kwargs)
    with contextlib.ExitStack() as stack:
        lockstep = _enter_pass(stack, module, args, kwargs)
        output = stock(module, *args, **kwargs)
    if not lockstep.dummy_outputs:
        return output
    # The dummy passes get a gradient of zero, so that all ranks run the same backward passes.
    zero = sum(each[:0].sum() for each in lockstep.dummy_outputs)
    return TORCH.get("tree_map_only")(Tensor, lambda each: each + zero if each.requires_grad else each, output)


@torch.compiler.disable
def _enter_pass(stack: contextlib.ExitStack, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Lockstep:
    if not _active:
        # ZeRO reduces gradients in the order of their arrival, so in training all ranks must run the same passes.
        whole_job = module.training and torch.is_grad_enabled()
        stack.enter_context(_activated(Lockstep([module], type(module).__name__, whole_job=whole_job)))
    stack.enter_context(_active[0].own_pass(module, args, kwargs))
    return _active[0]


GenerationMixin.generate = _generate_of_class  # type: ignore[method-assign]
GenerationMixin.generate_batch = _generate_batch  # type: ignore[method-assign]
