"""One rank of the benchmark. `launch.py` starts it with a folder that holds the job and takes the results."""

import json
import os
import sys
import traceback
from pathlib import Path

from ds_moe_npu.bench.cases import Case, Shape
from ds_moe_npu.log import logger


def _run(folder: Path, rank: int) -> None:
    # Imported here, so that a broken installation is reported like any other failure.
    import torch

    from ds_moe_npu.bench import machine
    from ds_moe_npu.bench.measure import measure_case
    from ds_moe_npu.bench.workload import Workload

    job = json.loads((folder / "job.json").read_text())
    cases = [Case(**{**fields, "shape": Shape(**fields["shape"])}) for fields in job["cases"]]
    ranks = cases[0].ranks
    if obstacle := machine.obstacle(ranks, cases[0].slow_link):
        results = {case.name: {"not_run": obstacle} for case in cases}
    else:
        device = machine.join(folder / "meeting", rank, ranks)
        torch.set_num_threads(max((job["threads"] or torch.get_num_threads()) // ranks, 1))
        results = {}
        for case in cases:
            if rank == 0:
                logger.info("measuring %s, %s allocator", case.name, "warm" if job["warm"] else "default")
            results[case.name] = measure_case(Workload.make(case, device, rank), job["repeats"])
        torch.distributed.destroy_process_group()
    if rank == 0:
        (folder / "results.json").write_text(json.dumps([machine.describe(), results]))


def main() -> None:
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    try:
        _run(folder, rank)
    except KeyboardInterrupt:
        os._exit(130)
    except Exception as error:
        (folder / f"error-{rank}.txt").write_text(f"{str(error).strip() or repr(error)}\n{traceback.format_exc()}")
        # An orderly exit could wait for the other ranks.
        os._exit(1)


if __name__ == "__main__":
    main()
