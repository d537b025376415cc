"""Under tensor parallelism, all ranks of a slice hold the same tokens. Each sends only its share to the experts.

Experts that are tensor-parallel themselves need every token on every rank of the slice, so then nothing is split.
"""

from deepspeed.moe.mappings import drop_tokens, gather_tokens
from deepspeed.utils import groups
from torch import Tensor
from torch.nn import functional

from ds_moe_npu.engine.parallelism import tensor_parallel_size
from ds_moe_npu.private import DEEPSPEED


def _shares() -> int:
    shares = tensor_parallel_size(groups.mpu)
    return 1 if shares == 1 or DEEPSPEED.get("_get_expert_model_parallel_world_size")() > 1 else shares


def take_share(tokens: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if (shares := _shares()) == 1:
        return tokens, ids, weights

    def share(values: Tensor, filler: int) -> Tensor:
        # The shares are gathered later, so they must be equal, and flat for gloo. A filler token never travels.
        padded = functional.pad(values, (0, 0, 0, -values.shape[0] % shares), value=filler)
        return drop_tokens(padded.flatten()).view(-1, values.shape[1])

    return share(tokens, 0), share(ids, -1), share(weights, 0)


def join_shares(output: Tensor, tokens: int) -> Tensor:
    if _shares() == 1:
        return output
    return gather_tokens(output.flatten()).view(-1, output.shape[1])[:tokens].clone()
