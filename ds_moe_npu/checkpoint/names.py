"""What things are called in a checkpoint."""

import re
from typing import NamedTuple

FORMAT = 2  # Only what holds a converted model's stacks needs this one. All else is still written as format 1.
FORMAT_KEY = "ds_moe_npu_format"
# In a saved parameter group: the state-dict names of its parameters, which DeepSpeed records under ZeRO only.
NAMES_KEY = "ds_moe_npu_names"
# Under ZeRO-3, in each rank's model file: for each layer's prefix, its num_experts, ep_size and expert-parallel rank.
LAYERS_KEY = "ds_moe_npu_layers"
# In the model file of format 2: a `Stack` for each sharded weight of a converted model, by its name.
STACKS_KEY = "ds_moe_npu_stacks"
# By this entry of a model file, zero_to_fp32 knows that it would join the pieces of different experts.
NOT_FOR_ZERO_TO_FP32 = {"ds_autoep_layers": [{"checkpoint_format": "zero3_partitioned"}]}
DATA_FIRST = "use_data_before_expert_parallelism"  # in the ds_config

MODEL_FILE = "mp_rank_00_model_states.pt"
TIED = "tied_modules."  # how the names of a pipeline's tied layers begin

_EXPERTS = "deepspeed_moe.experts.deepspeed_experts."
_EXPERT_KEY = re.compile(rf"(|.*\.){re.escape(_EXPERTS)}(\d+)\.(.+)")


class ExpertKey(NamedTuple):
    layer: str  # the layer's prefix in the state dict, with its final dot
    number: int
    weight: str

    @classmethod
    def parse(cls, name: str) -> "ExpertKey | None":
        match = _EXPERT_KEY.fullmatch(name)
        return cls(match[1], int(match[2]), match[3]) if match else None

    def __str__(self) -> str:
        return f"{self.layer}{_EXPERTS}{self.number}.{self.weight}"


def of_part(name: str, part: int) -> str:
    """What a model-parallel rank calls the file that rank 0 calls `name`."""
    return name.replace("mp_rank_00", f"mp_rank_{part:02d}")


def expert_file(layer: int | str, expert: int | str) -> str:
    return f"layer_{layer}_expert_{expert}_mp_rank_00_model_states.pt"


def shard_file(layer: int | str, ep_rank: int | str) -> str:
    return f"layer_{layer}_shard_{ep_rank}_mp_rank_00_model_states.pt"


def shard_name(name: str, ep_rank: int) -> str:
    """How export and reshard tell the ranks' shards of a stack apart. No file has these names."""
    return f"{name}@{ep_rank}" if ep_rank else name


def zero_file(rank: int | str, prefix: str) -> str:
    return f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def stage_3_model_file(rank: int | str) -> str:
    return f"zero_pp_rank_{rank}_{MODEL_FILE}"


def unpartitioned_file(ep_rank: int | str) -> str:
    return f"expp_rank_{ep_rank}_mp_rank_00_optim_states.pt"
