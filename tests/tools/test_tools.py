"""`llamafactory-cli train`, `swift sft` and `trl sft` under `ds_moe_npu run`, against the same commands without it."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

from tests.hf.models import close, reopen
from tests.support.ranks import free_port
from tests.tools.commands import RECIPES, TOOLS, Trl, losses, write_model

pytestmark = [pytest.mark.tools, pytest.mark.slow]
each_tool = pytest.mark.parametrize("tool", TOOLS, ids=lambda tool: tool.name)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("model"))
    return folder


def _zero_3(folder):
    config = json.loads((RECIPES / "cpu_ep2.json").read_text())
    config["zero_optimization"] |= {"stage": 3, "stage3_param_persistence_threshold": 0}
    (folder / "zero3.json").write_text(json.dumps(config))
    return folder / "zero3.json"


def _compare(tool, model, folder, options, resume=True, config=RECIPES / "cpu_ep2.json"):
    """Trains without us, with us, and with us from the middle. Returns the last checkpoints of the first two."""
    plain, ours, resumed = (folder / name for name in ("plain", "ours", "resumed"))
    with ThreadPoolExecutor() as pool:  # Much of a command's time is its launcher's, on one core.
        without_us = pool.submit(tool.train, model, plain, ours=False, options=options)
        printed = tool.train(model, ours, config=config, options=options).stderr
        if resume:
            resuming = options | {"resume_from_checkpoint": ours / "checkpoint-2"}
            tool.train(model, resumed, config=config, options=resuming, TORCHDYNAMO_DISABLE=0)
        assert "[ds_moe_npu]" not in without_us.result().stderr
    assert printed.count("[ds_moe_npu] converted 2 MoE layers: each rank holds 4 of 8 experts\n") == 1
    assert "nothing was converted" not in printed
    expected = losses(plain / "checkpoint-4")
    assert list(expected) == [1, 2, 3, 4]
    close(losses(ours / "checkpoint-4"), expected, atol=1e-4, rtol=1e-4)
    if resume:
        assert not (resumed / "checkpoint-2").exists()
        close(losses(resumed / "checkpoint-4"), losses(ours / "checkpoint-4"), atol=1e-6, rtol=1e-6)
    return plain / "checkpoint-4", ours / "checkpoint-4"


def _results(checkpoint, name):
    """The checkpoint and, with the tools that write one, the final folder."""
    return [folder for folder in (checkpoint, checkpoint.parent) if folder == checkpoint or (folder / name).exists()]


@pytest.mark.parametrize(
    ("tool", "options"),
    [
        (TOOLS[0], TOOLS[0].full),
        # accelerate gives the engine a CPU Adam over the optimizer's groups, and ms-swift schedules the first one.
        (TOOLS[1], TOOLS[1].full | {"deepspeed": "zero2_offload", "warmup_steps": 2}),
    ],
    ids=["llamafactory", "swift under its own zero2_offload, with warm-up"],
)
def test_full_tuning_matches_resumes_and_saves(tool, options, model, tmp_path):
    plain, ours = _compare(tool, model, tmp_path, options)
    for expected, found in zip(_results(plain, "config.json"), _results(ours, "config.json"), strict=True):
        close(reopen(found).state_dict(), reopen(expected).state_dict())
    assert len(list(ours.glob("global_step4/layer_*_shard_*"))) == 2 * 2


def test_full_tuning_under_zero_3_matches_resumes_and_saves(model, tmp_path):
    plain, ours = _compare(Trl(), model, tmp_path, Trl.full, config=_zero_3(tmp_path))
    assert list(ours.glob("global_step4/zero_pp_rank_1_*_model_states.pt"))
    for saved in (ours, ours.parent):
        close(reopen(saved).state_dict(), reopen(plain).state_dict())


def _adapter_config(folder):
    config = json.loads((folder / "adapter_config.json").read_text())
    return {key: sorted(value) if isinstance(value, list) else value for key, value in config.items()}


@each_tool
def test_lora_matches_and_saves(tool, model, tmp_path):
    """test_jobs.py resumes adapters, and has plain PEFT open them."""
    plain, ours = _compare(tool, model, tmp_path, {}, resume=False)
    name = "adapter_model.safetensors"
    for expected, found in zip(_results(plain, name), _results(ours, name), strict=True):
        close(load_file(found / name), load_file(expected / name))
        assert _adapter_config(found) == _adapter_config(expected)
    # LLaMA-Factory has no option for adapters on a Parameter.
    assert any(".experts." in key for key in load_file(ours / name)) == (tool.name != "llamafactory")


@pytest.mark.parametrize(
    ("tool", "options"),
    [
        (TOOLS[0], {"finetuning_type": "freeze", "freeze_trainable_layers": 1}),
        (TOOLS[1], {"tuner_type": "full", "freeze_parameters_regex": r"experts\.(gate_up|down)_proj"}),
    ],
    ids=["llamafactory", "swift"],
)
def test_a_tool_freezes_what_it_freezes_without_us(tool, options, model, tmp_path):
    before = reopen(model).state_dict()
    plain, ours = (reopen(each).state_dict() for each in _compare(tool, model, tmp_path, options, resume=False))
    frozen, found = ({name for name in before if before[name].equal(after[name])} for after in (plain, ours))
    assert "model.layers.0.mlp.experts.down_proj" in frozen
    assert found == frozen != set(before)
    close(ours, plain)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    sizes = {"hidden_size": 256, "num_experts": 128, "moe_intermediate_size": 1024, "vocab_size": 43_500}
    weights = dict(write_model(folder / "model", **sizes).named_parameters())
    size = sum(weight.nbytes for weight in weights.values())
    experts = sum(weight.nbytes for name, weight in weights.items() if ".experts." in name)
    assert experts / size == pytest.approx(0.9, abs=0.01)
    config = json.loads((RECIPES / "cpu_ep2.json").read_text()) | {"moe_npu": {"ep_size": 4}}
    (folder / "config.json").write_text(json.dumps(config))
    yield folder, size
    shutil.rmtree(folder)


@each_tool
def test_loading_takes_a_rank_less_than_half_the_model(tool, large, tmp_path):
    folder, size = large
    (peaks := tmp_path / "peaks").mkdir()
    options = {"ranks": 4, "config": folder / "config.json", "options": tool.full}
    tool.train(folder / "model", tmp_path / "out", **options, MEASURE_LOADING=peaks)
    shares = [int((peaks / str(rank)).read_text()) / size for rank in range(4)]
    print(f"{tool.name}: peaks of {[round(share, 2) for share in shares]} times the model")
    assert all(0.3 < share < 0.5 for share in shares), shares  # A rank's own weights are 0.325.


def test_preference_tuning_shards_the_reference_model_and_syncs_it_or_refuses(model, tmp_path):
    pairs = [{"prompt": f"{n} and {n} make", "chosen": f" {2 * n}.", "rejected": f" {n}, or so."} for n in range(16)]
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    recipe = (RECIPES / "trl_cpu.yaml").read_text()
    (tmp_path / "dpo.yaml").write_text(recipe.replace("configs/finetune/sample", str(tmp_path / "data" / "train")))
    tool, syncing = Trl("dpo", tmp_path / "dpo.yaml"), {"sync_ref_model": "true", "ref_model_sync_steps": 1}
    _compare(tool, model, tmp_path, tool.full | syncing, resume=False)
    held = {file.read_text() for file in (tmp_path / "ours").glob("experts-of-rank-*")}
    assert held == {"model: 8, ref_model: 8"}  # of the 16 in the two layers
    with pytest.raises(AssertionError, match="Under ZeRO-3, sync_ref_model"):
        tool.train(model, tmp_path / "refused", config=_zero_3(tmp_path), options=tool.full | syncing)


def test_the_grpo_example_has_the_losses_of_a_run_without_us_and_its_reward_rises(tmp_path):
    def run(name, *options):
        launcher = ["deepspeed", "--num_accelerators", 2, "--master_port", free_port()]
        printed = Trl().program(*launcher, "examples/grpo.py", "--steps", 20, "--out", tmp_path / name, *options)
        history = json.loads((tmp_path / name / "trainer_state.json").read_text())["log_history"][:-1]
        return printed, [{key: entry[key] for key in ("loss", "grad_norm", "kl", "reward")} for entry in history]

    with ThreadPoolExecutor() as pool:
        without_us = pool.submit(run, "plain", "--stock")
        printed, history = run("ours")
    close(history, without_us.result()[1], atol=1e-4, rtol=1e-3)
    assert history[-1]["kl"] > 0.01
    first, last = map(float, re.search(r"the reward went from (\S+) to (\S+)", printed.stdout).groups())
    assert last > 2 * first
    assert "do not use the decode buffer" not in printed.stderr
    assert {file.read_text() for file in (tmp_path / "ours").glob("experts-of-rank-*")} == {"model: 8, ref_model: 8"}
    close(reopen(tmp_path / "ours").state_dict(), reopen(tmp_path / "plain").state_dict(), atol=1e-3)


@pytest.mark.parametrize("tool", TOOLS[:2], ids=lambda tool: tool.name)
def test_the_package_passes_on_the_tools_older_libraries(tool):
    names = ("generate", "kernels", "lora", "named_weights", "private_names", "replay", "training")
    files = [f"tests/hf/test_{name}.py" for name in names]
    files.append(f"tests/tools/ascend_patches.py::test_{tool.name}")
    chosen = "whoever or plain_loop or every_name or lora_trains and 2- or 2-2-2 or zero3_runs or biases or patches"
    chosen += " or row_by_row or foreign_routes and mixtral or weights_whole and 2-True"
    printed = tool.program("python", "-m", "pytest", "-q", "-p", "no:cacheprovider", *files, "-k", chosen).stdout
    assert int(re.search(r"(\d+) passed", printed)[1]) >= 15
