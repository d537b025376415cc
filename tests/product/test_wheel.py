import shutil
import zipfile
from pathlib import Path

import pytest

from tests.product.commands import ROOT, python
from tests.product.test_example import losses, train

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of the source distribution, from a copy, so that the checkout stays clean."""
    source = tmp_path_factory.mktemp("wheel") / "source"
    ignore = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "out")
    shutil.copytree(ROOT, source, symlinks=True, ignore=ignore)
    python("-m", "build", "--no-isolation", "--outdir", source.parent, source, cwd=source.parent)
    shutil.rmtree(source)
    (path,) = source.parent.glob("*.whl")
    return path


def test_wheel_holds_all_sources_under_one_top_level_name(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {name.partition("/")[0] for name in names if ".dist-info/" not in name} == {"ds_moe_npu"}
    for folder, prefix in (("ds_moe_npu", ""), ("op_builder", "ds_moe_npu/")):
        files = [path for path in (ROOT / folder).rglob("*") if path.is_file() and "__pycache__" not in path.parts]
        assert {f"{prefix}{path.relative_to(ROOT)}" for path in files} <= names
    assert any(name.endswith(".cpp") for name in names)


def test_installed_wheel_trains_on_the_users_text_outside_the_checkout(wheel, tmp_path):
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-index", "--no-deps", "--target", site, wheel, cwd=tmp_path)
    assert "bench" in python(site / "bin" / "ds_moe_npu", "--help", cwd=tmp_path, PYTHONPATH=site).stdout

    script = shutil.copytree(ROOT / "examples", tmp_path / "examples") / "train_lm.py"
    with script.open("a") as file:
        # Into a file for each rank: what two ranks print at the same moment gets mixed.
        file.write("sources = str(sys.modules['ds_moe_npu.op_builder.jit'].CSRC)\n")
        file.write("Path('sources' + os.environ['RANK']).write_text(sources)\n")
    text = "Über allen Gipfeln ist Ruh. " * 20
    (tmp_path / "poem.txt").write_text(text, encoding="utf-8")
    printed = train(tmp_path, "--steps", 8, "--data", "poem.txt", script=script, PYTHONPATH=site)
    for rank in range(2):
        assert Path((tmp_path / f"sources{rank}").read_text()).is_relative_to(site)
    assert f"training on {len(text.encode())} bytes" in printed
    assert "sample:\nÜber allen" in printed
    assert losses(printed)[8] < 0.7 * losses(printed)[1]
