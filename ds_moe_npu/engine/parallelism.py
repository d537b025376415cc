"""The job's other kinds of parallelism, which its model-parallel unit `mpu` describes."""

from typing import Any

from deepspeed.utils.bwc import bwc_tensor_model_parallel_world_size


def is_ulysses(mpu: Any) -> bool:
    """DeepSpeed's sequence parallelism passes its group off as a tensor-parallel one."""
    return mpu is not None and getattr(mpu, "get_model_parallel_group", 0) == getattr(
        mpu, "get_sequence_parallel_group", None
    )


def tensor_parallel_size(mpu: Any) -> int:
    """How many ranks hold the same tokens."""
    return 1 if is_ulysses(mpu) else bwc_tensor_model_parallel_world_size(mpu)
