"""Which torch the Makefile installs, shown with empty wheels in local folders. No index is contacted."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.product.commands import ROOT

VERSION = re.search(r"(?m)^torch==(.+)", (ROOT / "constraints.txt").read_text())[1]


def publish(index, *builds):
    """The build "" stands for PyPI's, which is for CUDA and has no label."""
    (index / "torch").mkdir(parents=True)
    for version in (f"{VERSION}+{build}".rstrip("+") for build in builds):
        files = {
            "METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\nRequires-Dist: not-in-this-index\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }
        with zipfile.ZipFile(index / "torch" / f"torch-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("torch.py", f"print({version!r}, 'from', {index.name!r})")
            for name, text in files.items():
                wheel.writestr(f"torch-{version}.dist-info/{name}", text)
    links = [f'<a href="{wheel.name}">{wheel.name}</a>' for wheel in (index / "torch").iterdir()]
    (index / "torch" / "index.html").write_text("<!DOCTYPE html>" + "".join(links))


@pytest.fixture
def make(tmp_path):
    for name in ("Makefile", "constraints.txt", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    environment = {"PATH": os.environ["PATH"], "PYTHON": sys.executable, "PIP_CONFIG_FILE": os.devnull}
    environment.update(PIP_INDEX_URL=(tmp_path / "configured").as_uri(), PIP_DISABLE_PIP_VERSION_CHECK="1")

    def run(*words):
        index = [] if "--dry-run" in words else [f"TORCH_INDEX={(tmp_path / 'pytorch').as_uri()}"]
        return subprocess.run(["make", *index, *words], cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def installed(folder):
    return subprocess.check_output([folder / ".venv/bin/python", "-Ic", "import torch"], text=True).strip()


@pytest.mark.slow
def test_cpu_build_comes_from_pytorchs_index_if_pip_has_only_the_cuda_build(make, tmp_path):
    publish(tmp_path / "configured", "")
    refused = make("torch")
    assert refused.returncode != 0
    assert "Set TORCH_INDEX" in refused.stderr
    assert not [*tmp_path.glob(".venv/lib/*/site-packages/torch*")]

    publish(tmp_path / "pytorch", "cpu", "cu130")
    result = make("torch")
    assert result.returncode == 0, result.stderr
    assert installed(tmp_path) == f"{VERSION}+cpu from pytorch"
    assert "ERROR" not in result.stdout + result.stderr


@pytest.mark.slow
def test_pips_sources_come_first_and_a_chosen_build_stays(make, tmp_path):
    publish(tmp_path / "configured", "", "cpu")
    publish(tmp_path / "pytorch", "cpu", "cu130")
    for words, expected in [
        ([], "+cpu from configured"),
        (["TORCH_BUILD=cu130"], "+cu130 from pytorch"),
        ([], "+cu130 from pytorch"),
        (["TORCH_BUILD=pypi"], " from configured"),
        (["TORCH_BUILD=cpu"], "+cpu from configured"),
    ]:
        result = make("torch", *words)
        assert result.returncode == 0, result.stderr
        assert installed(tmp_path) == VERSION + expected


@pytest.mark.parametrize("target", ["demo", "quick", "test-ascend", "lint"])
def test_torch_is_installed_before_anything_can_choose_its_build(make, target):
    commands = make("--dry-run", target).stdout
    assert f"torch=={VERSION}+cpu" in next(line for line in commands.splitlines() if "pip install" in line)
    assert commands.index("https://download.pytorch.org/whl/cpu") < commands.index("--editable")
