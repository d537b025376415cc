"""Records a release: `python -m tests.release.record CHECKOUT_OF_THE_RELEASE NEW_FOLDER [JOB ...]`.

The folder `0.1.0` came from commit 898790d, and the others are named after their commits. Later releases must open
their files and keep their promises, so never replace them. Add a folder instead.

Without names, every job is stored. Name only those whose files have something that no earlier folder has. In
`21a2af0` that is the record in each file: without ZeRO, with it, and with frozen weights left out. A checkpoint of its
ZeRO-3 is in `tests/zero3/fixture`. `b687dc3` has the last of format 1 for converted models: at stage 3, and with LoRA
at stage 0. Where a release stores nothing new, as `73a971e`, keep its `interface.txt` alone.
"""

import json
import os
import sys
import tempfile
from pathlib import Path


def _run(release, folder, name):
    import ds_moe_npu
    from tests.release import interface, jobs

    assert Path(ds_moe_npu.__file__).resolve().is_relative_to(release), ds_moe_npu.__file__
    if name is None:
        return interface.promises()
    job = jobs.JOBS[name]
    engine = jobs.start(job, seed=0)
    jobs.train(engine, 0, jobs.SAVED_AT)
    engine.save_checkpoint(str(folder / name), exclude_frozen_parameters=job.adapters_only)
    expected = {"losses": jobs.train(engine, jobs.SAVED_AT, jobs.FOLLOWING)}
    if job.adapters_only:
        expected["logits"] = jobs.logits(engine.module)
        engine.module.save_pretrained(folder / name / "adapter")
    return expected


def main(release, folder, names, scratch):
    # The ranks' server imports from its working folder first. It is to find the release's package, and these tests.
    Path(scratch, "ds_moe_npu").symlink_to(release / "ds_moe_npu")
    os.chdir(scratch)
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])
    sys.path.insert(0, scratch)
    from tests.release.jobs import JOBS
    from tests.support.ranks import Pools

    folder.mkdir()
    pools = Pools()
    try:
        (folder / "interface.txt").write_text("\n".join(pools.run(2, _run, release, folder, None)[0]) + "\n")
        for name in names or JOBS:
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
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3:], temporary)
