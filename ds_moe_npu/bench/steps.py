"""Running the contenders of a whole step: how long does each phase take, and do they reach the same losses?"""

import itertools
import re
import statistics
import time
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from ds_moe_npu import explain
from ds_moe_npu.bench import engines
from ds_moe_npu.bench.cases import OURS, PHASES, SEQUENCE, Case
from ds_moe_npu.bench.measure import Announce, largest_of_ranks, median_seconds

WARM_UP = 2  # steps, in which the optimizers make their state and ZeRO-3 learns the order of the layers
TOLERANCE = 0.05  # for the difference of two losses


class Run:
    """Each call trains on the next batch, and notes its loss and the seconds of its phases."""

    def __init__(self, engine: Any, batches: Tensor) -> None:
        self.engine, self.batches = engine, batches
        self.losses: list[Tensor] = []
        self.seconds: list[list[float]] = []

    def __call__(self) -> None:
        ids = self.batches[len(self.losses)]
        marks = [time.perf_counter()]
        loss = self.engine(input_ids=ids, labels=ids).loss
        marks.append(_when_all_have_finished())
        self.engine.backward(loss)
        marks.append(_when_all_have_finished())
        self.engine.step()
        marks.append(_when_all_have_finished())
        self.losses.append(loss.detach())
        self.seconds.append([end - start for start, end in itertools.pairwise(marks)])

    def figures(self) -> dict[str, float]:
        by_phase = zip(PHASES, zip(*self.seconds[WARM_UP:], strict=True), strict=True)
        medians = {f"{phase}_ms": 1000 * statistics.median(seconds) for phase, seconds in by_phase}
        return {**medians, "loss": self.losses[-1].nan_to_num().item()}


def measure_steps(
    case: Case, device: torch.device, repeats: int, dropped: Mapping[str, str], announce: Announce = lambda _: None
) -> dict[str, Any]:
    """What `measure_case` gives for one layer. All ranks call this together."""
    try:
        model = engines.make_model(case)
    except ImportError as error:
        return {"not_run": f"it needs ds_moe_npu[hf]: {error}"}
    length, generator = min(case.shape.tokens, SEQUENCE), torch.Generator().manual_seed(dist.get_rank())
    sizes = (WARM_UP + repeats, case.shape.tokens // length, length)
    batches = torch.randint(engines.VOCABULARY, sizes, generator=generator).to(device)

    runs, figures = {}, dict[str, dict[str, Any]]()
    for name in (*case.peers, OURS):
        if name in dropped:
            figures[name] = {"not_run": dropped[name]}
            continue
        announce(name)
        try:
            runs[name] = Run(engines.start(name, case, model), batches)
        except ImportError as error:
            if case.needs(name):
                raise
            figures[name] = {"not_run": str(error)}
    del model
    median_seconds(runs, WARM_UP, announce=announce)
    for name, seconds in median_seconds(runs, repeats, announce=announce).items():
        figures[name] = {"ms": 1000 * seconds, **runs[name].figures()}
        if len(runs) > 1:
            figures[name] |= _compared(runs[name], next(iter(runs.values())))
    return {
        "threads": torch.get_num_threads(),
        "repeats": repeats,
        "explain": re.split(r"\n(?! )", explain(runs[OURS].engine))[0],  # of the first layer
        **dict.fromkeys(("imbalance", "dense_size", "dense_gflops")),
        "contenders": {name: figures[name] for name in (OURS, *case.peers)},
    }


def _compared(run: Run, reference: Run) -> dict[str, Any]:
    """By the worst step of the worst rank."""
    gaps = (torch.stack(run.losses).float() - torch.stack(reference.losses).float()).abs()
    (difference,) = largest_of_ranks(gaps.nan_to_num(torch.finfo(torch.float32).max).amax(0, keepdim=True))
    return {"difference": difference, "agrees": difference <= TOLERANCE}


def _when_all_have_finished() -> float:
    get_accelerator().synchronize()
    dist.barrier()
    return time.perf_counter()
