"""`ds_moe_npu plan`, against the bytes that real engines hold and send."""

import contextlib
import importlib.util
import io
import json
import re
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
import yaml
from peft import LoraConfig, get_peft_model

from benchmarks import working_memory
from ds_moe_npu import convert, initialize
from ds_moe_npu.cli import plan as planner
from ds_moe_npu.cli.model_sizes import read_sizes
from ds_moe_npu.utils.private import DEEPSPEED
from tests.checkpoint.jobs import command
from tests.hf.models import VOCABULARY, build, train
from tests.product.commands import ROOT, python
from tests.support import accelerator
from tests.support.layers import bytes_held
from tests.support.training import ADAM, start

TOKENS = 96
SIZES = {"hidden_size": 64, "moe_intermediate_size": 96, "head_dim": 32, "num_experts": 16, "num_experts_per_tok": 4}
QWEN = ROOT / "configs" / "models" / "qwen3-30b-a3b.json"
LARGE = QWEN.with_name("qwen3-235b-a22b.json")


def _model():
    return build(**SIZES, output_router_logits=False, initializer_range=0.02)


@contextlib.contextmanager
def _counting(sent):
    """Collectives count as rings do. Of an all-to-all, what stays on the rank does not count."""

    def size(tensors):
        return sum(each.nbytes for each in tensors) if isinstance(tensors, list) else tensors.nbytes

    def ring(*args, **named):
        given = (*args, *named.values())
        group = next((each for each in given if isinstance(each, dist.ProcessGroup)), None)
        whole = max(size(each) for each in given if isinstance(each, torch.Tensor | list))
        return whole * (1 - 1 / dist.get_world_size(group))

    def all_to_all(_output, input, output_split_sizes=None, input_split_sizes=None, group=None, **_):
        return input.nbytes * (1 - input_split_sizes[dist.get_rank(group)] / max(len(input), 1))

    def counted(owner, name, count):
        stock = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *a, **k: (sent.append(count(*a, **k)), stock(*a, **k))[1])

    with contextlib.ExitStack() as stack:
        for name in ("all_gather", "reduce_scatter", "broadcast", "reduce"):
            stack.enter_context(counted(dist, name, ring))
        for name in ("all_gather_function", "reduce_scatter_function"):  # DeepSpeed has looked these up already.
            stack.enter_context(counted(deepspeed.comm.comm.cdb, name, ring))
        stack.enter_context(counted(dist, "all_reduce", lambda *a, **k: 2 * ring(*a, **k)))
        stack.enter_context(counted(dist, "all_to_all_single", all_to_all))
        yield


def _measure(job, chosen):
    model, sent = _model(), []
    model.gradient_checkpointing_enable()
    if job.lora:
        experts = ["experts.gate_up_proj", "experts.down_proj"]
        model = get_peft_model(
            model, LoraConfig(r=job.lora, target_modules=r".*attn\..*_proj", target_parameters=experts)
        )
    # As in a real job, what ZeRO-3 fetches ahead is a small part of the model.
    with mock.patch.object(planner, "BUCKET", 500 if chosen.stage == 3 else 10**5), _counting(sent):
        engine = start(model.train(), planner.ds_config(job, chosen) | {"optimizer": ADAM}, initialize)
        for step in range(3):
            sent.clear()
            ids = torch.randint(
                VOCABULARY, (1, TOKENS), generator=torch.Generator().manual_seed(step + dist.get_rank())
            )
            engine.backward(engine(input_ids=ids.to(engine.device), labels=ids.to(engine.device)).loss)
            engine.step()
    weights = [each for weight in model.parameters() for each in (weight, getattr(weight, "ds_tensor", weight))]
    state = engine.optimizer.optimizer.state
    optimizer = [*state, *(value for each in state.values() for value in each.values())]
    return bytes_held(weights), bytes_held(optimizer), sum(sent)


CASES = [
    *((planner.Job(world, TOKENS), stage, size) for world, size in [(2, 2), (4, 2), (8, 4)] for stage in (2, 3)),
    (planner.Job(4, TOKENS, lora=4), 2, 4),
    (planner.Job(4, TOKENS, lora=4), 3, 2),
    (planner.Job(2, TOKENS, lora=4, expert_bits=4), 2, 2),
    (planner.Job(2, TOKENS, lora=4, expert_bits=4), 3, 1),
    (planner.Job(2, TOKENS, bf16_optimizer=True), 2, 2),
    (planner.Job(2, TOKENS, bf16_optimizer=True), 3, 1),
]


@pytest.mark.parametrize(
    ("job", "stage", "ep_size"), CASES, ids=lambda each: str(tuple(each) if isinstance(each, tuple) else each)
)
def test_bytes_held_are_within_a_hundredth_of_the_plan_and_bytes_sent_within_a_tenth(
    ranks, tmp_path, job, stage, ep_size
):
    _model().config.save_pretrained(tmp_path)
    chosen = planner.plan(read_sizes(tmp_path), job, stage, ep_size)
    measured = torch.tensor(ranks(job.ranks, _measure, job, chosen), dtype=torch.float64).mean(0).tolist()
    planned = [chosen.weights, chosen.optimizer, chosen.sent]
    print("planned over measured:", *(f"{ours / theirs:.3f}" for ours, theirs in zip(planned, measured, strict=True)))
    assert planned[:2] == pytest.approx(measured[:2], rel=0.01)
    assert planned == pytest.approx(measured, rel=0.1)


def test_the_command_prints_each_layout_and_writes_the_config_that_fits(tmp_path):
    words = ["plan", QWEN, "--ranks", 16, "--output", tmp_path / "ds_config.json"]
    assert command(*words)[0] == 0
    written = (tmp_path / "ds_config.json").read_text()
    assert json.loads(written)["moe_npu"]["ep_size"] > 1
    assert "File exists" in command(*words, "--lora", 8)[1]
    assert (tmp_path / "ds_config.json").read_text() == written


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--ranks", 8, "--memory", 60], "lines:\n  --bf16-optimizer\n  --offload\n  --lora 16\n  --ranks 16\n"),
        (["--ranks", 1, "--memory", 3], "Only more --memory would help"),
        (["--ranks", 0, "--memory", 8], "--ranks is 0"),
        (["--ranks", 8, "--memory", "nan"], "--memory is nan"),
        (["--ranks", 8], "Nothing fits in 61 GiB"),
        (["--ranks", 10**400], "at most 1,048,576"),
        (["--ranks", 8, "--tokens", 10**400], "--tokens is 1000"),
        (["--ranks", 8, "--lora", -1], "--lora is -1"),
        (["--ranks", 8, "--expert-bits", 4], "--expert-bits is 4, but packed experts are frozen. Add --lora"),
    ],
)
def test_the_command_says_why_there_is_no_plan(words, message):
    assert message in command("plan", QWEN, *words)[1]


def _advice(*words):
    status, printed = command("plan", *words)
    assert status == 1
    return [line.split() for line in printed.partition("these lines:\n")[2].splitlines()]


def test_each_line_of_advice_fits_and_one_size_less_does_not():
    words = [QWEN, "--ranks", 8, "--tokens", 65536]
    lines = _advice(*words)
    assert ["--fused-loss", "--offload"] in lines
    assert {"--ranks", "--tokens"} < {word for line in lines for word in line}
    for line in lines:
        assert command("plan", *words, *line)[0] == 0
        for flag, tighter in [("--ranks", lambda ranks: ranks // 2), ("--tokens", lambda tokens: tokens + 128)]:
            if flag in line:
                assert command("plan", *words, *line, flag, tighter(int(line[line.index(flag) + 1])))[0] == 1


def test_more_ranks_are_no_advice_where_the_logits_do_not_fit():
    lines = _advice(QWEN, "--ranks", 8, "--tokens", 65536, "--offload")
    assert lines
    assert all(("--fused-loss" in line or "--tokens" in line) and "--offload" not in line for line in lines)


def test_advice_names_the_options_that_save_ranks():
    lines = _advice(QWEN.with_name("deepseek-v3.json"), "--ranks", 8)
    assert int(next(line for line in lines if line[:3] == ["--lora", "16", "--ranks"])[3]) < 256


def test_advice_packs_the_experts_no_further_than_it_must():
    words = [LARGE, "--ranks", 8]
    assert ["--lora", "16", "--expert-bits", "8"] in (lines := _advice(*words))
    assert all("--lora" in line and "4" not in line for line in lines if "--expert-bits" in line)
    assert ["--expert-bits", "4"] in _advice(*words, "--memory", 40, "--lora", 16, "--expert-bits", 8)
    assert all(
        "--expert-bits" not in line for line in _advice(*words, "--memory", 30, "--lora", 16, "--expert-bits", 4)
    )


def test_lora_on_4_bit_experts_of_qwen3_235b_fits_one_box(tmp_path):
    words = ["plan", LARGE, "--ranks", 8, "--lora", 16, "--output", tmp_path / "ds_config.json"]
    assert command(*words)[0] == 1
    assert command(*words, "--expert-bits", 4)[0] == 0
    assert json.loads((tmp_path / "ds_config.json").read_text())["moe_npu"] == {"ep_size": 8, "expert_bits": 4}


def test_a_quantised_model_is_planned_as_its_16_bit_form(tmp_path):
    plain = QWEN.with_name("deepseek-v3.json")
    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(json.loads(plain.read_text()) | {"quantization_config": fp8}))
    assert read_sizes(tmp_path) == read_sizes(plain)


def test_the_printed_parts_add_up_to_the_working_memory_as_the_command_says():
    def tables(*words):
        printed = command("plan", QWEN, "--ranks", 32, "--tokens", 16384, *words)[1]
        rows = [line.split() for line in printed.splitlines() if re.match(r"stage  |[23] ", line)]
        joined = [left + right for left, right in zip(rows, rows[len(rows) // 2 :], strict=False)]
        return re.search("working = (.*)", printed)[1], [dict(zip(joined[0], row, strict=True)) for row in joined[1:]]

    (formula, plain), (_, fused) = tables(), tables("--fused-loss")
    assert len(plain) == 12
    for row in plain + fused:
        parts = {name: float(row[name]) for name in planner.Working._fields}
        assert eval(formula, parts) == pytest.approx(float(row["working*"]), abs=0.25)
    assert 4 < float(fused[0]["loss"]) < 6 < 27 < float(plain[0]["loss"])


def test_an_older_deepspeed_gets_only_plans_that_it_can_run(monkeypatch):
    monkeypatch.setattr(DEEPSPEED, "version", "0.17.0")
    monkeypatch.delattr(deepspeed.DeepSpeedEngine, "bf16_optimizer_states")
    printed = command("plan", QWEN, "--ranks", 8)[1]
    assert set(re.findall(r"^3 +(\d+)", printed, re.MULTILINE)) == {"1"}
    assert "more needs DeepSpeed 0.19.3, and this is 0.17.0" in printed
    assert "--offload" in printed
    assert "--bf16-optimizer" not in printed
    assert "0.17.0 has no --bf16-optimizer" in command("plan", QWEN, "--ranks", 8, "--bf16-optimizer")[1]


def _train_in_a_loop(config):
    engine = start(convert(_model(), config).train(), config, deepspeed.initialize)
    train(engine, steps=4)
    return engine.global_steps


def test_the_written_config_needs_only_an_optimizer_and_a_batch_in_a_loop_of_ones_own(ranks, tmp_path):
    assert command("plan", QWEN, "--ranks", 2, "--memory", 400, "--output", tmp_path / "ds_config.json")[0] == 0
    config = json.loads((tmp_path / "ds_config.json").read_text()) | {"optimizer": ADAM, "train_batch_size": 4}
    assert ranks(2, _train_in_a_loop, config) == [2, 2]


SMALL = {
    **{"hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 1},
    **{"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 128, "vocab_size": 256},
}


@pytest.mark.skipif(accelerator.device().type != "cpu", reason="counts the tensors of CPU ranks")
@pytest.mark.parametrize(
    ("peak", "stage", "vocabulary", "job"),
    [
        ("loss", 2, 4096, planner.Job(2, 512)),
        ("layer", 2, 256, planner.Job(2, 512)),
        ("layer", 3, 256, planner.Job(2, 512)),
        ("layer", 2, 256, planner.Job(2, 128, lora=4, expert_bits=8)),
        ("layer", 3, 256, planner.Job(2, 128, lora=4, expert_bits=4)),
        ("step", 2, 256, planner.Job(2, 16)),
        ("layer", 2, 2048, planner.Job(2, 512, fused_loss=True)),
        ("layer", 3, 8192, planner.Job(2, 128, fused_loss=True)),
        ("loss", 3, 16384, planner.Job(2, 512, fused_loss=True)),
    ],
)
def test_the_working_memory_is_within_a_fifth_of_the_measured_peak(ranks, peak, stage, vocabulary, job):
    if job.fused_loss and not importlib.util.find_spec("liger_kernel"):
        pytest.skip("needs liger-kernel")
    plan, peaks = ranks(2, working_memory.measure, SMALL | {"vocab_size": vocabulary}, job, stage, 2)[0]
    assert max(peaks, key=peaks.get) == peak
    assert plan.working.total - planner.RESERVE == pytest.approx(peaks[peak], rel=0.2)


def _working_memory_script():
    with (
        mock.patch.dict(working_memory.MODELS, wide=SMALL),
        mock.patch("sys.argv", ["working_memory.py", "--cases", "6"]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        working_memory.main()
    return printed.getvalue()


@pytest.mark.skipif(accelerator.device().type != "cpu", reason="counts the tensors of CPU ranks")
def test_working_memory_script_prints_the_plan_beside_the_peak(ranks):
    first, second = ranks(2, _working_memory_script)
    number, *_, planned, measured, ratio = first.splitlines()[-1].split()
    assert number == "6"
    assert float(planned) == pytest.approx(float(ratio) * float(measured), abs=1.2)  # in whole MiB
    assert float(ratio) == pytest.approx(1, abs=0.2)
    assert "ratio" not in second


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_hidden_layers", 10**6),
        ("num_hidden_layers", 0),
        ("num_experts_per_tok", 0),
        ("num_experts_per_tok", 129),
        ("num_experts", 10**12),
        ("num_experts", -8),
        ("hidden_size", 0),
        ("moe_intermediate_size", 0),
        ("num_attention_heads", 0),
        ("vocab_size", -1),
        ("vocab_size", 10**30),
    ],
)
def test_an_impossible_size_is_refused_by_name(tmp_path, key, value):
    (tmp_path / "config.json").write_text(json.dumps(json.loads(QWEN.read_text()) | {key: value}))
    assert f"{key} is {value}, but it should be" in command("plan", tmp_path, "--ranks", 8, "--memory", 61)[1]


@pytest.mark.timeout(60)
def test_the_sizes_of_a_part_of_the_model_are_checked_too(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_vl_moe", "vision_config": {"depth": 1000000}}')
    assert "vision_config.depth is 1000000" in command("plan", tmp_path, "--ranks", 8, "--memory", 61)[1]


def test_stage_2_widens_the_gradients_of_one_group_at_a_time():
    """All of a rank's gradients in fp32 would be 14 GiB."""
    assert planner.plan(read_sizes(QWEN), planner.Job(8), stage=2, ep_size=8).working.step < 2 * planner.GIB


@pytest.mark.parametrize("tool", ["llamafactory", "swift", "trl"])
def test_the_ascend_recipes_fit_a_card(tool):
    """With sequences of 2,048 tokens, and LoRA of rank 16 on the experts too."""
    recipe = yaml.safe_load((ROOT / "configs" / "finetune" / f"{tool}_ascend.yaml").read_text())
    config = json.loads((ROOT / recipe["deepspeed"]).read_text())
    job = planner.Job(8, 2048 * recipe["per_device_train_batch_size"], lora=16)
    chosen = planner.plan(read_sizes(QWEN), job, config["zero_optimization"]["stage"], config["moe_npu"]["ep_size"])
    assert chosen.total < planner.CARD_GIB * planner.GIB


def test_a_model_without_experts_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 1}')
    assert "has no experts" in command("plan", tmp_path, "--ranks", 2, "--memory", 8)[1]


@pytest.mark.slow
def test_the_manuals_sizing_table_is_the_planners(tmp_path):
    table = "|" + python(ROOT / "benchmarks" / "sizing.py", cwd=tmp_path).stdout.partition("|")[2]
    assert table.count("\n") > 6
    assert table in (ROOT / "docs" / "zero-3.md").read_text()
