"""The suite runs on whatever device DeepSpeed's accelerator names."""

import os

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

# Otherwise the first init_distributed on a CPU spends 90 s compiling a shared-memory all-reduce.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def device():
    accelerator = get_accelerator()
    if accelerator.device_name() == "cpu":
        return torch.device("cpu")
    return torch.device(accelerator.device_name(int(os.environ.get("LOCAL_RANK", "0"))))


def backend_names():
    return {"cpu": ["cpu", "torch"], "cuda": ["cuda", "torch"], "npu": ["ascend", "torch"]}.get(
        device().type, ["torch"]
    )


def has_devices(count):
    return device().type == "cpu" or get_accelerator().device_count() >= count
