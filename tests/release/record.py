"""Records a release: `python -m tests.release.record CHECKOUT_OF_THE_RELEASE NEW_FOLDER`.

The folder `0.1.0` came from commit 898790d. Later releases must open its files and keep its promises, so never replace
them. Add a folder instead.
"""

import json
import sys
import tempfile
from pathlib import Path


def _run(release, folder, name):
    import torch.distributed as dist

    import ds_moe_npu
    from tests.release import interface, jobs

    assert Path(ds_moe_npu.__file__).is_relative_to(release), ds_moe_npu.__file__
    if name is None:
        return interface.promises()
    job = jobs.JOBS[name]
    engine = jobs.start(job, seed=0)
    jobs.train(engine, 0, jobs.SAVED_AT)
    engine.save_checkpoint(str(folder / name), exclude_frozen_parameters=job.adapters_only)
    expected = {"losses": jobs.train(engine, jobs.SAVED_AT, jobs.FOLLOWING)}
    if job.adapters_only:
        expected["logits"] = jobs.logits(engine.module)
        if dist.get_rank() == 0:
            engine.module.save_pretrained(folder / name / "adapter")
    return expected


def main(release, folder):
    sys.path.insert(0, str(release))
    from tests.release.jobs import JOBS
    from tests.support.ranks import Pools

    folder.mkdir()
    pools = Pools()
    try:
        (folder / "interface.txt").write_text("\n".join(pools.run(2, _run, release, folder, None)[0]) + "\n")
        for name in JOBS:
            expected = pools.run(2, _run, release, folder, name)
            (folder / name / "expected.json").write_text(json.dumps(expected) + "\n")
    finally:
        pools.close()
    for file in [*folder.rglob("*.py"), *folder.rglob("README.md")]:
        file.unlink()
    for file in filter(Path.is_file, folder.rglob("*")):
        for path in (release, folder, Path.home(), sys.prefix, tempfile.gettempdir()):
            assert str(path).encode() not in file.read_bytes(), f"{file} names {path}"


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
