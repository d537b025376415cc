"""Training goes on unchanged after `reshard`, and `export` gives the weights that all ranks held."""

import pytest
import torch
from safetensors.torch import load_file

from ds_moe_npu.checkpoint.format import NAMES_KEY
from tests.checkpoint.jobs import FP32_SUMS, Job, Net, batch, contents, resume, succeed, train_and_save
from tests.oldest.recording import deepspeed_at_most

DATA_FIRST = {"use_data_before_expert_parallelism": True}
ROUND_ROBIN = {"round_robin_gradients": True}
# The job, its ep_size on 4 ranks, and the (ep_size, world size) pairs that it moves to.
CASES = {
    **{f"zero{stage}": (Job(stage), 4, [(2, 4), (2, 2), (1, 1)]) for stage in (0, 2)},
    **{f"zero{stage}-stock": (Job(stage, stock=True), 2, [(4, 4)]) for stage in (0, 2)},
    "zero2-from-ep1": (Job(2), 1, [(2, 2)]),
    "zero0-bf16": (Job(0, "bf16", frozen=("w2.",)), 4, [(2, 2)]),
    "zero0-fp16-stock-decay": (Job(0, "fp16", stock=True, groups="decay", frozen=("w1.weight",)), 4, [(2, 2)]),
    "zero0-fp16-fused": (Job(0, "fp16", fused=True), 4, [(2, 2)]),
    "zero0-fp16-fused-stock-cut": (Job(0, "fp16", stock=True, fused=True, groups="cut", limit=150), 2, [(1, 2)]),
    "zero0-stock-unsplit": (Job(0, stock=True, groups="unsplit"), 4, [(2, 2)]),
    "zero0-stock-decay": (Job(0, stock=True, groups="decay"), 2, [(1, 2)]),
    "zero0-stock-cut": (Job(0, stock=True, groups="cut", limit=200), 2, [(4, 4)]),
    "zero1-bf16-fp32-sums": (Job(1, "bf16", more=FP32_SUMS), 2, [(1, 2)]),
    "zero2-bf16-stock": (Job(2, "bf16", stock=True), 4, [(2, 4)]),
    "zero2-fp16": (Job(2, "fp16"), 2, [(2, 2)]),
    "zero2-decay": (Job(2, groups="decay"), 4, [(2, 4)]),
    "zero1-cut": (Job(1, groups="cut", limit=150), 2, [(1, 2), (4, 4)]),
    "zero2-frozen": (Job(2, frozen=("w2.", "norm.")), 4, [(2, 4)]),
    "zero2-router-only": (Job(2, frozen=("experts.",)), 4, [(2, 2)]),
    "zero2-shared-mlp-and-bias": (Job(2, rich=True), 4, [(2, 2)]),
    "zero2-data-first": (Job(2, more=DATA_FIRST, from_file=True), 4, [(2, 4)]),
    "zero2-aligned": (Job(2, zero={"parameter_alignment": True}), 2, [(1, 2)]),
    "zero2-stock-from-file": (Job(2, stock=True, zero=ROUND_ROBIN, more=DATA_FIRST, from_file=True), 2, [(1, 4)]),
}


@pytest.mark.parametrize("case", CASES)
def test_export_and_reshard_keep_the_run(ranks, tmp_path, case):
    job, ep_size, targets = CASES[case]
    if deepspeed_at_most("0.18.9") and "parameter_alignment" in job.zero:
        pytest.skip("this DeepSpeed has no parameter_alignment")
    if deepspeed_at_most("0.16.9") and (job.fused or (job.dtype == "bf16" and job.stage < 2)):
        pytest.skip("this DeepSpeed's 16-bit wrappers fail in their own MoE gradient norm")
    source = tmp_path / "source"
    results = ranks(4, train_and_save, job, ep_size, source)
    before, (_, outputs, expected) = contents(source), results[0]

    succeed("export", source, tmp_path / "export")
    exported = load_file(tmp_path / "export/model.safetensors")
    held = {name: value for saved, *_ in reversed(results) for name, value in saved.items()}
    assert_is_the_model(job, exported, held, outputs)

    for new_ep_size, world_size in targets:
        target, again = (tmp_path / f"{name}-{new_ep_size}-{world_size}" for name in ("target", "again"))
        succeed("reshard", source, target, "--ep-size", new_ep_size, "--world-size", world_size)
        if job.stage == 0 and job.dtype == "fp32" and deepspeed_at_most("0.18.9"):
            continue  # that engine cannot resume even its own checkpoint
        for losses in ranks(world_size, resume, job, new_ep_size, target, again):
            assert losses == pytest.approx(expected, rel=1e-5 if job.dtype == "fp32" else 3e-3)
        assert_same_optimizer_files(target, again)
        succeed("export", target, target.with_suffix(".export"))
        torch.testing.assert_close(
            load_file(target.with_suffix(".export") / "model.safetensors"), exported, rtol=0, atol=0
        )
    assert contents(source) == before


def assert_is_the_model(job, exported, held, outputs):
    assert exported.keys() == held.keys()
    model = Net(job, ep_size=1).eval()
    trained = {name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter.requires_grad}
    for name, value in held.items():
        assert torch.equal(exported[name].to(value.dtype), value), name
        assert exported[name].dtype == (torch.float32 if name in trained else value.dtype), name
    assert torch.equal(exported["head.weight"], exported["embed.weight"])
    if job.dtype != "fp32":
        assert not torch.equal(exported["embed.weight"], held["embed.weight"].float())
    elif not job.stock:
        model.load_state_dict(exported)
        torch.testing.assert_close(model(batch(9)), outputs)


def assert_same_optimizer_files(ours, engines):
    """What the engine saves straight after loading is what it was given, down to paddings and fragment addresses."""
    paths = list(ours.glob("*/*_optim_states.pt"))
    assert paths
    for path in paths:
        written, saved = (
            plain(torch.load(file, "cpu", weights_only=False)) for file in (path, engines / path.relative_to(ours))
        )
        key = "optimizer" if "optimizer" in written else "optimizer_state_dict"
        assert written[key] == saved[key]


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items() if key != NAMES_KEY}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return plain(vars(value)) if type(value).__name__.endswith("Scaler") else value
