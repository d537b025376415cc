"""What every expert-parallel module owns, be it an `NPUMoE` or the experts of a converted model."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from deepspeed.utils import groups
from torch import Tensor, nn

from ds_moe_npu.config import MoEConfig
from ds_moe_npu.dispatch.batch import Batch
from ds_moe_npu.dispatch.link import Link
from ds_moe_npu.dispatch.schedule import Outcome, run
from ds_moe_npu.dispatch.tally import Tally

Schedule = Callable[[Batch, Link, Callable[[], None]], tuple[Tensor, Outcome]]
_numbers: "weakref.WeakKeyDictionary[torch.distributed.ProcessGroup, Iterator[int]]" = weakref.WeakKeyDictionary()


class ExpertParallel:
    """A module's group, settings and statistics. The module holds it as `core`."""

    def __init__(self, settings: MoEConfig, label: str) -> None:
        self.settings = settings
        self.label = label  # names the module in errors
        self.group: torch.distributed.ProcessGroup | None = None
        self.number = 0
        self.outcome: Outcome | None = None  # of the last forward pass
        self.tally = Tally()
        self.decoder: Schedule | None = None  # set while the ranks have agreed to decode
        self.decoder_link: Link | None = None  # takes the group's place if that schedule exchanges no counts

    def join(self, group: torch.distributed.ProcessGroup) -> None:
        """All ranks of the group join their layers in one order, which so gives each layer one number on all."""
        self.group, self.number = group, next(_numbers.setdefault(group, itertools.count(1)))

    def link(self) -> Link | None:
        size = self.settings.ep_size
        if size == 1 or self.decoder_link is not None:
            return self.decoder_link
        group = self.group or groups._get_expert_parallel_group_dict().get(f"ep_size_{size}")
        if group is None:
            raise RuntimeError(
                f"{self.label}: ep_size is {size}, but the expert-parallel groups do not exist yet. Call "
                "deepspeed.initialize first, or, without an engine, the layer's set_deepspeed_parallelism()."
            )
        return Link(group, self.label)

    def run(
        self, batch: Batch, link: Link | None, training: bool, meanwhile: Callable[[], None] = lambda: None
    ) -> Tensor:
        """Each token's weighted sum of its experts' outputs. `meanwhile` is called once, as tokens travel."""
        batch = batch._replace(layer=self.number)
        # Reentrant checkpointing also runs without gradients, but in training mode.
        if self.decoder is not None and link is not None and not training and not torch.is_grad_enabled():
            output, self.outcome = self.decoder(batch, link, meanwhile)
        else:
            output, self.outcome = run(batch, link, meanwhile)
        return output

    def __getstate__(self) -> dict[str, Any]:
        # A process group cannot be copied. A copy finds it again by name.
        return {**vars(self), "group": None, "decoder": None, "decoder_link": None}


def cores(model: nn.Module) -> Iterator[tuple[str, nn.Module, ExpertParallel]]:
    """The model's expert-parallel modules, with their names."""
    for path, module in model.named_modules():
        if isinstance(core := vars(module).get("core"), ExpertParallel):
            yield path, module, core
