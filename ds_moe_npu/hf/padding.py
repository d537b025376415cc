"""`moe_npu.skip_padding`: keeping a batch's padding from the experts, with no wait for the device.

1. As the *backbone* starts, which is the model that has the layers, a hook works out which positions to skip.
2. Each converted layer sets those positions' expert ids to -1, so they are not sent, computed or counted.
3. The layer stores the positions on each enclosing activation checkpoint, where its recomputation finds them.

The labels go to the *head*, which is the causal LM around the backbone. PEFT calls its `forward` directly, so hooks
do not run, and Liger replaces that `forward`. So the head's arguments are read from the call stack.
"""

import sys
import threading
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationMixin, PreTrainedModel

from ds_moe_npu.dispatch.deferred import when_on_host
from ds_moe_npu.dispatch.recomputation import enclosing_checkpoints, has_saved_tensors_hooks, is_recomputation
from ds_moe_npu.kernels.indices import numbers
from ds_moe_npu.utils.log import inform_once

_IGNORED_LABEL = -100
_PREFILL = "_prefill", GenerationMixin.__module__  # the function in which `generate` runs the model on the prompts
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


class _Pass(NamedTuple):
    """A running call of the backbone that skips padding."""

    skipped: Tensor  # [tokens, 1] bool
    outer_checkpoints: int  # how many enclose the whole call. Their recomputation runs the hook again


class Padding:
    """One backbone's padding. Its converted layers hold this object as `padding`."""

    def __init__(self, backbone: Any) -> None:
        self.setting: bool | None = None
        self._passes: dict[int, _Pass | None] = {}  # by thread, while the backbone runs
        self._has_skipped = False
        # A convolution or a recurrence may carry a masked position into later ones.
        self._mixes_by_attention_alone = not any(
            isinstance(module, nn.Conv1d) for module in backbone.modules()
        ) and _ATTENTION_LAYERS.issuperset(getattr(backbone.config, "layer_types", None) or ())
        backbone.register_forward_pre_hook(self._begin, with_kwargs=True)
        backbone.register_forward_hook(self._end, always_call=True)

    def drop(self, ids: Tensor) -> Tensor:
        """The expert ids [T, K], with -1 at the positions to skip."""
        if self.setting and threading.get_ident() not in self._passes and not is_recomputation():
            _inform("the backbone's hooks have not run, as when PEFT wraps a bare backbone, such as AutoModel's")
        if not self._has_skipped or (skipped := self._find()) is None:
            return ids
        if len(skipped) != len(ids):
            _inform("some layers do not get the attention_mask's tokens one for one")
            return ids
        return ids.masked_fill(skipped.to(ids.device), -1)

    def _find(self) -> Tensor | None:
        """The positions that the running pass skips, or that a recomputation's first pass did."""
        if (thread := threading.get_ident()) in self._passes:
            if (running := self._passes[thread]) is None:
                return None
            skipped, checkpoints = running.skipped, enclosing_checkpoints()
            if not checkpoints and has_saved_tensors_hooks():
                _inform("hooks on saved tensors are active, outside any activation checkpoint that we know")
                return None
            inner = checkpoints[: len(checkpoints) - running.outer_checkpoints]
        else:
            checkpoints = enclosing_checkpoints() if is_recomputation() else []
            if (depth := next((index for index, each in enumerate(checkpoints) if self in each), None)) is None:
                return None
            skipped, inner = checkpoints[depth][self], checkpoints[:depth]
        for checkpoint in inner:
            checkpoint[self] = skipped
        return skipped

    @torch.compiler.disable
    def _begin(self, backbone: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        skipped = None if self.setting is False else self._to_skip(backbone, args, kwargs)
        self._has_skipped |= skipped is not None
        running = None if skipped is None else _Pass(skipped.reshape(-1, 1), len(enclosing_checkpoints()))
        self._passes[threading.get_ident()] = running

    @torch.compiler.disable
    def _end(self, *_: Any) -> None:
        self._passes.pop(threading.get_ident(), None)

    def _to_skip(self, backbone: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """[batch, length] bool, or None if this call has no mask that fits its tokens."""
        given = dict(zip(("input_ids", "attention_mask"), args, strict=False)) | kwargs
        tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        if tokens is None or (mask := given.get("attention_mask")) is None:
            return None
        if not isinstance(mask, Tensor):  # A multimodal head has made a mask for each kind of layer.
            mask = _read_stack()[0].get("attention_mask")
        if not isinstance(mask, Tensor) or mask.shape != tokens.shape[:2] or not mask.numel():
            if self.setting and backbone.training:
                _inform("the attention_mask is not 2-D, or also covers a cache or a prefix")
            return None
        hidden = mask == 0
        if self.setting:
            return hidden
        is_read = given.get("output_hidden_states") or backbone.config.output_hidden_states
        unread = None if is_read else self._unread(hidden)
        when_on_host((hidden if unread is None else hidden & ~unread).any().view(1), _inform_if_computed)
        return unread

    def _unread(self, hidden: Tensor) -> Tensor | None:
        """Those of the `hidden` positions that nothing can read, or None if any may be read."""
        head, is_prefill = _read_stack()
        if not head or not head["self"].can_generate() or head["self"].config.is_encoder_decoder:
            return None
        length, needed = hidden.shape[1], ~hidden
        positions = numbers(length, hidden.device) + 1
        if is_prefill:  # The last position gives the first new token.
            return hidden & (positions < length) if self._mixes_by_attention_alone else None
        targets = head.get("labels"), head.get("shift_labels", head.get("kwargs", {}).get("shift_labels"))
        if all(each is None for each in targets) or isinstance(head.get("logits_to_keep"), Tensor):
            return None
        for labels in (each for each in targets if each is not None):
            if labels.dim() != 2 or len(labels) != len(hidden) or labels.shape[1] > length:
                return None
            # With `logits_to_keep`, they are those of the last positions.
            has_loss = labels.to(hidden.device) != _IGNORED_LABEL
            needed = needed | functional.pad(has_loss, (length - labels.shape[1], 0))
        unread = positions > (positions * needed).amax(dim=1, keepdim=True)
        # Padding on the left has nothing to attend to, so eager attention lets it attend to the whole row.
        return unread & (unread[:, :1] | ~hidden[:, :1])


def watch(model: nn.Module, layers: dict[str, Any]) -> None:
    """Give the converted `layers`, by path, their backbone's `Padding`, with the setting that they have now."""
    for path, layer in layers.items():
        outer = (model.get_submodule(path.rsplit(".", up)[0]) for up in range(1, path.count(".") + 1))
        backbone = next((each for each in (*outer, model) if isinstance(each, PreTrainedModel)), None)
        if backbone is not None:
            if "_moe_npu_padding" not in vars(backbone):
                vars(backbone)["_moe_npu_padding"] = Padding(backbone)
            layer.padding = vars(backbone)["_moe_npu_padding"]
            layer.padding.setting = layer.dispatcher.settings.skip_padding
        elif layer.dispatcher.settings.skip_padding and layer.padding is None:
            _inform(f"{type(model).__name__} is not a model of transformers, which would have an attention_mask")


def _read_stack() -> tuple[dict[str, Any], bool]:
    """The variables of the nearest running model that takes labels, and whether `generate` runs it on a prompt."""
    head: dict[str, Any] = {}
    frame: Any = sys._getframe()
    while frame and (frame.f_code.co_name, frame.f_globals.get("__name__")) != _PREFILL:
        takes_labels = "labels" in frame.f_code.co_varnames
        if takes_labels and not head and isinstance(frame.f_locals.get("self"), PreTrainedModel):
            head = dict(frame.f_locals)
        frame = frame.f_back
    return head, frame is not None


def _inform(cause: str) -> None:
    inform_once(f"moe_npu.skip_padding cannot apply, so the experts compute any padding: {cause}")


def _inform_if_computed(has_computed_padding: np.ndarray) -> None:
    if has_computed_padding.any():
        inform_once(
            "the experts compute padding that something may read: a reward head, a loss outside the model, or the "
            "loss of a token that follows padding. If nothing reads masked positions, set moe_npu.skip_padding to true"
        )
