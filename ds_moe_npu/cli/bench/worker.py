"""One rank of the benchmark. `launch.py` starts it with a folder that holds the job and takes the results."""

import functools
import json
import os
import sys
import time
import traceback
from pathlib import Path

from ds_moe_npu.cli.bench import launch
from ds_moe_npu.cli.bench.cases import Case
from ds_moe_npu.cli.bench.launch import POLL_S
from ds_moe_npu.utils.log import inform_once, message_of


def _run(folder: Path, rank: int) -> None:
    # Imported here, so that a broken installation is reported like any other failure.
    import torch

    from ds_moe_npu.cli.bench import machine
    from ds_moe_npu.cli.bench.measure import measure_case
    from ds_moe_npu.cli.bench.steps import measure_steps
    from ds_moe_npu.cli.bench.workload import Workload

    job = json.loads((folder / "job.json").read_text())
    cases = [Case.from_json(fields) for fields in job["cases"]]
    ranks, launched = cases[0].ranks, cases[0].tuning
    local_ranks = launch.local_ranks() if launched else ranks
    if advice := machine.idle_device():
        inform_once(advice)
    if obstacle := machine.obstacle(local_ranks, cases[0].slow_link):
        if launched:
            raise RuntimeError(obstacle)
        results = {case.name: {"not_run": obstacle} for case in cases}
    else:
        device = machine.join(launch.Attempt(job["attempt"]).store if launched else folder / "meeting", rank, ranks)
        # A launcher that sets this variable has divided the threads already.
        if job["threads"] or not (launched and "OMP_NUM_THREADS" in os.environ):
            torch.set_num_threads(max((job["threads"] or torch.get_num_threads()) // local_ranks, 1))
        results = {}
        for case in cases:
            inform_once(f"measuring {case.name} on {device.type}, {'warm' if job['warm'] else 'default'} allocator")
            announce = functools.partial(_announce, folder / f"turn-{rank}.json", case)
            dropped = job["dropped"][case.name]
            if case.step:
                results[case.name] = measure_steps(case, device, job["repeats"], dropped, announce)
            else:
                results[case.name] = measure_case(Workload.make(case, device, rank), job["repeats"], dropped, announce)
        torch.distributed.destroy_process_group()
    if rank == 0:
        (folder / "results.json").write_text(json.dumps([machine.describe(), results]))


def _announce(file: Path, case: Case, name: str | None) -> None:
    """Leave word of whose turn it is. The file is replaced, so that it is never read half written."""
    draft = file.with_suffix(".draft")
    draft.write_text(json.dumps([case.name, name if name in (*case.settings, *case.baselines) else None]))
    draft.replace(file)


def main() -> None:
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    try:
        _run(folder, rank)
    except KeyboardInterrupt:
        os._exit(130)
    except Exception as error:
        (folder / f"error-{rank}.json").write_text(json.dumps([message_of(error), traceback.format_exc()]))
        # If the cause is another rank's death, that shall be noticed first.
        time.sleep(5 * POLL_S)
        # An orderly exit could wait for the other ranks.
        os._exit(1)
    # Engines keep their process groups alive, and a thread of one can abort Python as it shuts down.
    os._exit(0)


if __name__ == "__main__":
    main()
