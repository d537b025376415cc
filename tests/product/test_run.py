"""`ds_moe_npu run` as a wrapper of commands. tests/hf/test_enable.py has what it does in a rank."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from ds_moe_npu.config import read_ds_config
from tests.product.commands import python, without

CONFIG = {"zero_optimization": {"stage": 2}, "moe_npu": {"ep_size": 2}}
RUN = ["-m", "ds_moe_npu", "run", "--config", "ds config.json", "--"]
WAIT = """
import os, signal, sys
asked = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
assert not signal.pthread_sigmask(signal.SIG_BLOCK, asked)
while True:
    os.write(1, b"waiting\\n")
    received = signal.sigwaitinfo(asked)
    os.write(1, f"{received.si_signo} from {received.si_pid}\\n".encode())
    if received.si_signo == signal.SIGTERM:
        sys.exit(7)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "ds config.json").write_text(json.dumps(CONFIG))
    return tmp_path


def test_arguments_stay_text_and_nothing_is_left_behind(folder):
    words = ["a b", "$HOME", "`id`;", "*", "", "--config", "--", "--help", "é\n"]
    code = "import json, sys; print(json.dumps(sys.argv[1:]))"
    (folder / "tmp").mkdir()
    result = python(*RUN, sys.executable, "-c", code, *words, cwd=folder, TMPDIR=folder / "tmp")
    assert json.loads(result.stdout) == words
    assert sorted(path.name for path in folder.rglob("*")) == ["ds config.json", "tmp"]


@pytest.mark.parametrize(("script", "status"), [("exit 3", 3), ("kill -TERM $$", -15), ("kill -KILL $$", -9)])
def test_the_command_decides_how_we_end(folder, script, status):
    assert python(*RUN, "sh", "-c", script, cwd=folder, status=status).stderr == ""


def test_a_command_that_converts_nothing_earns_a_warning(folder):
    assert "warning: nothing was converted" in python(*RUN, "true", cwd=folder).stderr


def test_signals_reach_the_command_once_whether_sent_or_typed(folder):
    terminal, theirs = pty.openpty()
    command = ["setsid", "--ctty", sys.executable, *RUN, sys.executable, "-c", WAIT]
    with subprocess.Popen(command, cwd=folder, stdin=theirs, stdout=subprocess.PIPE, text=True) as process:
        try:
            for number in (signal.SIGUSR1, signal.SIGINT, None, signal.SIGHUP, signal.SIGTERM):
                assert process.stdout.readline() == "waiting\n"
                process.send_signal(number) if number else os.write(terminal, b"\x03")
                expected = f"{number:d} from {process.pid}" if number else f"{signal.SIGINT:d} from 0"
                assert process.stdout.readline() == expected + "\n"
            assert process.wait(60) == 7
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            os.close(terminal)
            os.close(theirs)


def test_python_starts_light_and_keeps_the_users_own_sitecustomize(folder):
    site = without(folder, "hidden")
    code = (
        "import sys, sitecustomize; print(sitecustomize.__file__, 'hidden' in sys.modules,"
        "{'torch', 'deepspeed', 'transformers', 'pydantic'} & set(sys.modules))"
    )
    printed = python(*RUN, sys.executable, "-c", code, cwd=folder, PYTHONPATH=site).stdout
    assert printed == f"{site / 'sitecustomize.py'} True set()\n"


def test_a_rank_whose_python_lacks_us_says_so(folder):
    site = without(folder, "ds_moe_npu.enabling.hooks")
    words = ["sh", "-c", 'RANK=0 PYTHONPATH="$PYTHONPATH:$1" "$0" -c pass', sys.executable, site]
    assert f"{sys.executable} runs without us" in python(*RUN, *words, cwd=folder, PYTHONPATH="").stderr


@pytest.mark.slow
def test_deepspeeds_launcher_takes_our_variables_to_other_nodes(folder):
    """pdsh is stood in for by a script that runs its command here, in an empty environment, as ssh would."""
    (folder / "pdsh").write_text(
        '#!/bin/bash\nshift 5\nwords="$*"\nexec env -i /bin/bash -c "${words%% -u -m *} r.py"\n'
    )
    (folder / "pdsh").chmod(0o755)
    (folder / "hostfile").write_text("127.0.0.1 slots=1\n")
    (folder / "r.py").write_text("from ds_moe_npu.enabling import hooks\nprint('config:', hooks._config)\n")
    launcher = ["-m", "deepspeed.launcher.runner", "--hostfile", "hostfile", "--force_multi", "--no_ssh_check"]
    command = [sys.executable, *launcher, "--master_addr", "127.0.0.1", "r.py"]
    printed = python(*RUN, *command, cwd=folder, PATH=f"{folder}{os.pathsep}{os.environ['PATH']}").stdout
    assert read_ds_config(printed.partition("config: ")[2].split()[0]) == CONFIG


@pytest.mark.parametrize(
    ("config", "command", "message"),
    [
        (CONFIG, [], "there is no command"),
        (CONFIG, ["no-such-tool"], "no-such-tool"),
        ({"zero_optimization": {"stage": 2}}, ["touch", "ran"], "has no moe_npu section"),
        ({"moe_npu": {"ep_sise": 2}}, ["touch", "ran"], "ep_size"),
    ],
)
def test_bad_input_is_one_line_and_starts_nothing(folder, config, command, message):
    (folder / "ds config.json").write_text(json.dumps(config))
    (line,) = python(*RUN, *command, cwd=folder, status=1).stderr.splitlines()
    assert line.startswith("ds_moe_npu run: ")
    assert message in line
    assert not (folder / "ran").exists()
