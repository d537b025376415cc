"""Small results that stay on the device until the host has to wait anyway.

Checks and statistics that need a pass's counts are put off: until the next optimizer step, until someone reads the
statistics, or until the process ends. So that inference does not put them off for ever, they are also read in batches.
"""

import atexit
import functools
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ds_moe_npu.dispatch.recomputation import find_checkpoint

MAX_PENDING = 1024
Use = Callable[[np.ndarray], None]
_pending: list[tuple[Tensor, Use]] = []


def when_on_host(values: Tensor, use: Use) -> None:
    """Call `use` with `values` [n]: at once on a CPU, and otherwise in `read_pending`. Never write to them again."""
    if _is_on_host(values):
        use(values.numpy())
        return
    _read_before_optimizer_steps()
    _pending.append((values, use))
    # Selective checkpointing needs the same operators in both passes.
    if len(_pending) >= MAX_PENDING and find_checkpoint() is None:
        read_pending()


def raise_if_any(make_error: Callable[[np.ndarray], Exception], flags: np.ndarray) -> None:
    """Raise if a flag is set. With `make_error` bound, this is a `use` for `when_on_host`."""
    if flags.any():
        raise make_error(flags)


def read_pending(*_hook_arguments: object) -> None:
    """Copy all pending values to the host and call each `use`. Then raise the first error, if there was one."""
    by_kind, errors = defaultdict(list), []
    pending, _pending[:] = _pending[:], []
    for values, use in pending:
        by_kind[values.device, values.dtype].append((values, use))
    for entries in by_kind.values():
        tensors, uses = zip(*entries, strict=True)
        joined = torch.cat(tensors).cpu().numpy()
        for use, part in zip(uses, np.split(joined, np.cumsum(list(map(len, tensors)))), strict=False):
            try:
                use(part)
            except (RuntimeError, ValueError) as error:
                errors.append(error)
    if errors:
        raise type(errors[0])(f"In an earlier pass of an MoE layer: {errors[0]}")


def _is_on_host(values: Tensor) -> bool:
    return values.is_cpu


@functools.cache
def _read_before_optimizer_steps() -> None:
    register_optimizer_step_pre_hook(read_pending)
    atexit.register(read_pending)
