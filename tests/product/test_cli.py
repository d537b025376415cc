import re
from pathlib import Path

import pytest

from ds_moe_npu.cli import COMMANDS, main
from tests.product.commands import python
from tests.support import accelerator

on_cpu = pytest.mark.skipif(accelerator.device().type != "cpu", reason="builds the cpu extension")


@pytest.fixture
def broken_torch(tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "torch.py").write_text("raise OSError('libtorch.so: cannot open shared object file')")
    return tmp_path / "broken"


@pytest.mark.parametrize("command", [(), *zip(COMMANDS)], ids=str)
def test_help_works_where_torch_does_not(command, tmp_path, broken_torch):
    printed = python("-m", "ds_moe_npu", *command, "--help", cwd=tmp_path, PYTHONPATH=broken_torch).stdout
    assert printed.startswith(" ".join(["usage: ds_moe_npu", *command]))


@pytest.mark.parametrize("command", ["build", "bench"])
def test_failure_is_one_line(command, tmp_path, broken_torch):
    (line,) = python("-m", "ds_moe_npu", command, cwd=tmp_path, status=1, PYTHONPATH=broken_torch).stderr.splitlines()
    assert line.startswith(f"ds_moe_npu {command}: ")
    assert line.endswith("libtorch.so: cannot open shared object file")


def test_failure_keeps_every_line_of_its_cause(capsys):
    assert main(["run", "--config", '{"moe_npu": {"k": 0, "chunks": 0}}', "--", "true"]) == 1
    assert re.search(r"moe_npu.k is 0.*\nmoe_npu.chunks is 0", capsys.readouterr().err)


def test_traceback_is_shown_on_request(tmp_path, broken_torch):
    result = python("-m", "ds_moe_npu", "bench", "--traceback", cwd=tmp_path, status=1, PYTHONPATH=broken_torch)
    assert str(broken_torch / "torch.py") in result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "COMMAND"),
        (["bench", "--cases", "finer"], "invalid choice"),
        (["bench", "--repeats", "0"], "not a whole number above 0"),
        (["bench", "--shape", "8,8,8"], "not five sizes"),
        (["bench", "--shape", "8,8,-8,4,2"], "not a whole number above 0"),
        (["bench", "--shape", "8,8,8,4,5"], "K is 5, more than the 4 experts"),
        (["bench", "--chunks", "17"], "17 is more than the 16"),
    ],
)
def test_bad_arguments_are_refused(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert message in capsys.readouterr().err


def test_experts_must_divide_among_the_ranks(capsys):
    assert main(["bench", "--cases", "loopback", "--shape", "8,8,8,3,2"]) == 1
    assert "2 ranks, which cannot share 3 experts" in capsys.readouterr().err


@on_cpu
@pytest.mark.slow
def test_build_says_where_the_extension_is(capsys):
    assert main(["build"]) == 0
    library = Path(re.search(r"The cpu extension is ready: (.+)", capsys.readouterr().out)[1])
    assert library.read_bytes().startswith(b"\x7fELF")


@on_cpu
def test_build_without_a_compiler_fails(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert main(["build"]) == 1
    assert "ds_moe_npu build: the C++ compiler 'no-such-compiler' was not found" in capsys.readouterr().err
