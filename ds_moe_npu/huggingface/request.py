"""Which experts a rank holds. It has to be known before the engine has made its process groups."""

import os
from typing import NamedTuple

import torch.distributed as dist
from deepspeed.utils import groups

from ds_moe_npu.config import ConfigLike, MoEConfig, divisors_in_words, read_ds_config

DATA_FIRST = "use_data_before_expert_parallelism"


class Place(NamedTuple):
    ranks: tuple[int, ...]  # the global ranks of the expert-parallel group
    index: int  # type: ignore[assignment]  # this rank's position among them
    data_first: bool

    @classmethod
    def find(cls, size: int, data_first: bool) -> "Place":
        """This rank's place in the group that DeepSpeed has made, or else in the one that it is going to make."""
        rank, world = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        if dist.is_initialized():
            rank, world = dist.get_rank(), dist.get_world_size()
        if world % size:
            raise ValueError(
                f"moe_npu.ep_size is {size}, which does not divide the {world} ranks of this job. "
                f"Use {divisors_in_words(world)}."
            )
        if (group := groups._get_expert_parallel_group_dict().get(f"ep_size_{size}")) is not None:
            ranks = tuple(dist.get_process_group_ranks(group))
        elif data_first:
            ranks = tuple(range(rank % (world // size), world, world // size))
        else:
            ranks = tuple(range(rank - rank % size, rank - rank % size + size))
        return cls(ranks, ranks.index(rank), data_first)


class Request(NamedTuple):
    """What a ds_config asks of a conversion."""

    section: MoEConfig
    zero3: bool
    data_first: bool

    @classmethod
    def read(cls, config: ConfigLike) -> "Request":
        if isinstance(config, MoEConfig):
            return cls(config, False, False)
        whole = read_ds_config(config)
        zero = whole.get("zero_optimization")
        zero3 = isinstance(zero, dict) and zero.get("stage") in (3, "3")
        return cls(MoEConfig.load(whole), zero3, bool(whole.get(DATA_FIRST)))
