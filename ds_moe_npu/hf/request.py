"""What a ds_config asks of a conversion. It has to be known before the engine has made its process groups."""

import os
from typing import NamedTuple

import torch.distributed as dist

from ds_moe_npu.checkpoint.format import DATA_FIRST
from ds_moe_npu.config import ConfigLike, MoEConfig, divisors_in_words, read_ds_config
from ds_moe_npu.utils.private import DEEPSPEED


def expected_group(size: int, data_first: bool) -> tuple[list[int], int]:
    """The ranks of the expert-parallel group that DeepSpeed has made or will make, and this one's index among them."""
    rank, world = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    if dist.is_initialized():
        rank, world = dist.get_rank(), dist.get_world_size()
    if world % size:
        raise ValueError(
            f"moe_npu.ep_size is {size}, which does not divide the {world} ranks of this job. "
            f"Use {divisors_in_words(world)}."
        )
    if (group := DEEPSPEED.get("_get_expert_parallel_group_dict")().get(f"ep_size_{size}")) is not None:
        ranks = dist.get_process_group_ranks(group)
    elif data_first:
        ranks = list(range(rank % (world // size), world, world // size))
    else:
        ranks = list(range(rank - rank % size, rank - rank % size + size))
    return ranks, ranks.index(rank)


class Request(NamedTuple):
    section: MoEConfig
    zero3: bool
    data_first: bool

    @property
    def experts_are_dense(self) -> bool:
        """Whether ZeRO-3 is to partition the stacks over all ranks and gather them whole, like any dense weight."""
        return self.zero3 and self.section.ep_size == 1

    @classmethod
    def read(cls, config: ConfigLike) -> "Request":
        if isinstance(config, MoEConfig):
            return cls(config, False, False)
        whole = read_ds_config(config)
        if isinstance(autoep := whole.get("expert_parallel"), dict) and autoep.get("enabled"):
            raise ValueError("AutoEP (expert_parallel.enabled) would shard the experts too. Use moe_npu.ep_size alone.")
        zero = whole.get("zero_optimization")
        zero3 = isinstance(zero, dict) and zero.get("stage") in (3, "3")
        return cls(MoEConfig.load(whole), zero3, bool(whole.get(DATA_FIRST)))
