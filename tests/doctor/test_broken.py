"""The doctor on broken installations, made of small packages that shadow the real ones."""

import pytest

from tests.doctor.command import doctor, report_of
from tests.product.commands import ROOT, python

NO_LIBRARY = "raise ImportError('{}: cannot open shared object file: No such file or directory')"


def install(folder, name, version, source=""):
    (folder / f"{name}.py").write_text(source)
    (folder / f"{name}-{version}.dist-info").mkdir()
    (folder / f"{name}-{version}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def install_cuda_build(folder):
    """As on PyPI, the version does not give the build away."""
    install(folder, "torch", "2.9.0")
    (folder / "torch").mkdir()
    (folder / "torch.py").rename(folder / "torch" / "__init__.py")
    (folder / "torch" / "version.py").write_text("cuda: str | None = '13.0'\nhip: str | None = None\n")


def test_torch_that_cannot_be_imported_is_reported_with_its_error(tmp_path):
    install(tmp_path, "torch", "2.9.0", NO_LIBRARY.format("libgomp.so.1"))
    result = doctor(path=tmp_path)
    assert result.returncode == 1
    assert "2.9.0" in result.stdout
    assert "libgomp.so.1" in result.stdout
    assert result.stderr.startswith("ds_moe_npu doctor: ")
    assert "torch cannot be imported." in result.stderr


@pytest.mark.parametrize(
    ("source", "ending"),
    [("import os; os.kill(os.getpid(), 9)", "was killed"), ("import time; time.sleep(99)", "was stopped")],
)
def test_crash_or_hang_names_the_stage(tmp_path, source, ending):
    install(tmp_path, "torch", "2.9.0", source)
    result = doctor("--json", "--timeout", "60" if ending == "was killed" else "3", path=tmp_path)
    assert result.returncode == 1
    problem = report_of(result)["problems"][-1]["what"]
    assert ending in problem
    assert problem.endswith("while importing torch.")


@pytest.mark.parametrize(
    ("version", "source", "what", "way_out"),
    [
        (
            "2.7.1.post2",
            "raise ImportError('undefined symbol')",
            "does not match torch 2.9.0",
            "torch_npu 2.9 that is made for your CANN",
        ),
        ("2.9.0", NO_LIBRARY.format("libhccl.so"), "not on LD_LIBRARY_PATH", "set_env.sh"),
        ("2.9.0", NO_LIBRARY.format("libascend_hal.so"), "driver", "/usr/local/Ascend/driver"),
        ("2.9.0", "raise RuntimeError('Two accelerators cannot be used')", "another accelerator", "CPU build"),
    ],
)
def test_usual_causes_come_first_with_their_way_out(tmp_path, version, source, what, way_out):
    install(tmp_path, "torch", "2.9.0")
    install(tmp_path, "torch_npu", version, source)
    toolkit = tmp_path / "Ascend/ascend-toolkit/latest/aarch64-linux"
    toolkit.mkdir(parents=True)
    (toolkit / "ascend_toolkit_install.info").write_text("package_name=Ascend-cann-toolkit\nversion=8.3.RC1\n")
    result = doctor("--json", path=tmp_path, HOME=str(tmp_path), ASCEND_HOME_PATH=None, HCCL_BUFFSIZE="512")
    report = report_of(result)
    assert (result.returncode, report["ok"]) == (1, False)
    assert what in report["problems"][0]["what"]
    assert way_out in report["problems"][0]["detail"]
    assert report["facts"]["HCCL_BUFFSIZE"] == "512"


def test_torch_npu_that_aborts_beside_a_cuda_build_is_explained(tmp_path):
    install_cuda_build(tmp_path)
    install(tmp_path, "torch_npu", "2.9.0", "import os; os.kill(os.getpid(), 9)")
    report = report_of(doctor("--json", path=tmp_path))
    assert report["facts"]["torch build"] == "CUDA 13.0"
    cause, symptom = report["problems"]
    assert "CUDA 13.0" in cause["what"]
    assert "'torch==2.9.0+cpu' --index-url https://download.pytorch.org/whl/cpu" in cause["detail"]
    assert symptom["what"].endswith("while importing torch_npu.")


def test_ascend_tests_refuse_a_cuda_build(tmp_path):
    install_cuda_build(tmp_path)
    refusal = python("-m", "tests.ascend", cwd=ROOT, status=1, PYTHONPATH=tmp_path, PIP_NO_INDEX=1).stderr
    assert "CUDA 13.0" in refusal
    assert "make test-ascend TORCH_BUILD=cpu" in refusal
