"""examples/generate.py and benchmarks/decode.py."""

import contextlib
import importlib
import io
import re
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ds_moe_npu import MoEConfig, initialize
from ds_moe_npu.decode import layers
from tests.product.commands import ROOT

CONFIG = str(ROOT / "configs" / "cpu_ep2.json")
PROMPTS = ["The ", "A prompt that is too long for the buffer", "If"]


def script(folder, name):
    with mock.patch.object(sys, "path", [str(ROOT / folder), *sys.path]):
        return importlib.import_module(name)


def _generated(out):
    """What the script prints, and what the model that was saved writes with whole forward passes."""
    layers._exchanges.clear()
    torch.manual_seed(dist.get_rank())
    model = script("examples", "tiny_lm").TinyLM(MoEConfig.load(CONFIG))
    engine, *_ = initialize(model=model, model_parameters=model.parameters(), config=CONFIG)
    engine.save_checkpoint(str(out / "checkpoint"))
    expected = []
    for prompt in PROMPTS:
        text = list(prompt.encode())
        for _ in range(5):
            with torch.no_grad():
                text.append(int(model.eval()(torch.tensor([text]))[0][0, -1].argmax()))
        expected.append(f"{prompt!r} -> {bytes(text[-5:]).decode(errors='replace')!r}")

    words = ["--deepspeed_config", CONFIG, "--out", str(out), "--bytes", "5", "--temperature", "0"]
    words += [f"--prompt={prompt}" for prompt in PROMPTS]
    with (
        mock.patch.object(sys, "argv", ["generate.py", *words]),
        mock.patch.object(dist, "destroy_process_group"),
        mock.patch.dict("os.environ", OMP_NUM_THREADS="1"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        script("examples", "generate").main()
    return printed.getvalue(), expected


def test_generation_from_a_checkpoint_equals_whole_forward_passes(ranks, tmp_path):
    printed, expected = ranks(2, _generated, tmp_path)[0]
    assert re.findall(r"^rank \d: (.*)$", printed, re.MULTILINE) == expected
    assert "9 of 10 steps: decode buffer over shared memory" in printed
    assert "1 of 10 steps: pipelined all-to-all (no decode buffer: rank 1 has 40 tokens" in printed


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "there is no checkpoint in"), (["--prompt", ""], "1 to 63 bytes"), (["--temperature", "-1"], "0 or more")],
)
def test_generation_explains_bad_arguments(tmp_path, monkeypatch, capsys, words, message):
    arguments = ["--local_rank=0", "--deepspeed_config", CONFIG, "--out", str(tmp_path), *words]
    monkeypatch.setattr(sys, "argv", ["generate.py", *arguments])
    with pytest.raises(SystemExit) as ended:
        script("examples", "generate").main()
    assert message in f"{ended.value} {capsys.readouterr().err}"


def _benchmark_rows():
    benchmark = script("benchmarks", "decode")
    args = mock.Mock(tokens=[1, 3], repeats=1, layer_repeats=1, ranks=2)
    with torch.no_grad(), mock.patch.multiple(benchmark, TURNS=1, LAYER=benchmark.Shape(1, 64, 8, 64, 8)):
        rows = benchmark.round_trips(args, torch.device("cpu")) + benchmark.layers(args, torch.device("cpu"))
    return [row[0].partition(", ")[2] for row in rows]


def test_benchmark_contenders_compute_the_same(ranks):
    trips = ["gloo all-to-alls", "buffer over shared memory", "buffer over torch.distributed"]
    assert ranks(2, _benchmark_rows)[0] == 2 * trips + 2 * ["stock MoE", "NPUMoE", "NPUMoE in decoding()"]
