"""Stores checkpoints that a release writes: `python -m tests.release.record CHECKOUT NEW_FOLDER JOB ...`.

Later releases must open these files, so never replace them. Add a job only for a layout that no folder has yet.

| Folder | Written by | Layout |
|---|---|---|
| `0.1.0` | 898790d | Format 1 without records: `NPUMoE` at stage 0, a converted model, and frozen weights left out |
| `21a2af0` | That commit | Format 1 with records, and frozen weights left out |
| `b687dc3` | That commit | Format 1 with whole LoRA factors, at stages 0 and 3 |
| `format2` | The release after `b687dc3` | Format 2, with and without LoRA |

`tests/checkpoint/format1` has `NPUMoE` under ZeRO-2, and `tests/zero3/fixture` has it under ZeRO-3.
"""

import json
import os
import sys
import tempfile
from pathlib import Path


def _run(release, folder, name):
    import ds_moe_npu
    from tests.release import jobs

    assert Path(ds_moe_npu.__file__).resolve().is_relative_to(release), ds_moe_npu.__file__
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
    from tests.support.ranks import Pools

    folder.mkdir()
    pools = Pools()
    try:
        for name in names:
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
