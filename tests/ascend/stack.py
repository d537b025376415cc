"""The real torch_npu wheel over a stand-in for CANN, in a folder of its own.

torch_npu must stay out of the main environment: where it is installed without CANN, `import torch` fails.
"""

import functools
import hashlib
import importlib.metadata
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from filelock import FileLock

# torch_npu's releases follow torch's. The variable names one with a suffix, such as 2.7.1.post8.
VERSION = os.environ.get("TORCH_NPU_VERSION") or importlib.metadata.version("torch").partition("+")[0]
ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / ".cache" / "ascend"
WHEEL = CACHE / f"torch_npu-{VERSION}-{sys.implementation.cache_tag}"
SOURCES = Path(__file__).with_name("cann")
SOC_NAMES = {"A2": "Ascend910B3", "A3": "Ascend910_9391"}
# The wheel asks once for the chip and the CANN release, so at level 3 each wheel has one machine.
CHIP, CANN = ("A3", "8.3.RC1") if VERSION == "2.7.1" else ("A2", "9.1.0")

# torch_npu looks these up by name as it starts a device.
LOOKED_UP = (
    "HcclSetConfig",
    "aclSetCompileopt",
    "aclrtCtxSetSysParamOpt",
    "aclrtDestroyStreamForce",
    "aclrtSetDeviceSatMode",
    "aclrtSetOpExecuteTimeOut",
    "aclrtSetSysParamOpt",
)
# Descriptors that no kernel here reads.
OPAQUE = ("Scalar", "ScalarList", "FloatArray", "BoolArray")
COMPILER_LABEL = re.compile(rb"_gcc_libstdcpp_cxxabi\d{4}__")
RUNTIME_ALIASES = ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel")


def cann_home():
    sources = b"".join(path.read_bytes() for path in [Path(__file__), *sorted(SOURCES.iterdir())])
    return CACHE / f"cann-{VERSION}-{hashlib.sha256(sources).hexdigest()[:12]}"


def prepare():
    unpacked(VERSION)
    _fill_once(cann_home(), _build_cann)


def unpacked(version):
    """The folder of this release's wheel."""
    folder = CACHE / f"torch_npu-{version}-{sys.implementation.cache_tag}"
    _fill_once(folder, functools.partial(_unpack_wheel, version))
    return folder


def _fill_once(folder, fill):
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "lock"), tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        if not folder.exists():
            fill(Path(scratch, "new"))
            Path(scratch, "new").rename(folder)


def environment(level):
    """Level 1 has no device, and computes on CPU tensors. The others have devices in host memory."""
    home = cann_home()

    def extended(name, *paths):
        return os.pathsep.join([*map(str, paths), *filter(None, [os.environ.get(name)])])

    variables = {
        **os.environ,
        "STANDIN_LEVEL": str(level),
        "STANDIN_DEVICES": str(level - 1),
        "STANDIN_SOC": SOC_NAMES["A2"],
        "ASCEND_HOME_PATH": str(home),
        "ASCEND_OPP_PATH": str(home / "opp"),
        "LD_LIBRARY_PATH": extended("LD_LIBRARY_PATH", home / "lib64"),
        "PYTHONPATH": extended("PYTHONPATH", WHEEL, ROOT),
        "TORCH_EXTENSIONS_DIR": str(CACHE / "extensions"),
        "DS_ACCELERATOR": "cpu",
        "OMP_NUM_THREADS": "1",
    }
    if level > 1:
        del variables["DS_ACCELERATOR"]
    if level == 3:
        # Without the task queue, an operator has been launched by the time that it returns.
        variables.update(TASK_QUEUE_ENABLE="0", STANDIN_DEVICES="8", STANDIN_SOC=SOC_NAMES[CHIP], STANDIN_CANN=CANN)
    return variables


def _unpack_wheel(version, folder):
    download = folder.with_name("download")
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary", ":all:"]
    subprocess.run([*pip, "--dest", download, f"torch_npu=={version}"], check=True)
    with zipfile.ZipFile(next(download.glob("*.whl"))) as wheel:
        wheel.extractall(folder)
    # pybind11 modules share their types only under one label, which holds the compiler's version. conda-forge builds
    # torch with a newer g++ than PyTorch does, and beside it the wheel would crash on import.
    bindings = importlib.metadata.distribution("torch").locate_file("torch/lib/libtorch_python.so")
    if label := COMPILER_LABEL.search(bindings.read_bytes()):
        for binary in _binaries(folder):
            binary.write_bytes(COMPILER_LABEL.sub(label[0], binary.read_bytes()))


def _binaries(wheel):
    return [*wheel.glob("torch_npu/_C*.so"), *wheel.glob("torch_npu/lib/*.so")]


def _build_cann(home):
    for name in ("lib64", "include", "opp", "runtime", "compiler"):
        (home / name).mkdir(parents=True)
    (home / "ascend_toolkit_install.info").write_text("version=0.0.standin\n")
    libraries = home / "lib64"

    undefined = subprocess.check_output(["nm", "-D", "--undefined-only", *_binaries(WHEEL)], text=True)
    names = {*re.findall(r" ((?:acl|rt|Msprof|Hccl)[A-Za-z0-9]+)$", undefined, re.MULTILINE), *LOOKED_UP}
    idle = _defaults(home / "idle.cpp", dict.fromkeys(names, "0"))

    library = (WHEEL / "torch_npu/lib/libtorch_npu.so").read_bytes()
    kernels = {name.decode() for name in re.findall(rb"(aclnn\w+?)(?:GetWorkspaceSize)?\0", library)}
    results = {name: f'standin_record("{name}")' for name in kernels}
    results |= {f"{name}GetWorkspaceSize": "0" for name in kernels}
    results |= {f"aclCreate{kind}": "1" for kind in OPAQUE} | {f"aclDestroy{kind}": "0" for kind in OPAQUE}
    recorded = _defaults(home / "recorded.cpp", results)

    compiler = ["c++", "-std=c++17", "-shared", "-fPIC"]
    runtime = SOURCES / "runtime.cpp"
    operators = [recorded, *(path for path in SOURCES.glob("*.cpp") if path != runtime)]
    subprocess.run([*compiler, runtime, idle, "-o", libraries / "libascendcl.so"], check=True)
    subprocess.run([*compiler, *operators, f"-L{libraries}", "-lascendcl", "-o", libraries / "libopapi.so"], check=True)
    for alias in RUNTIME_ALIASES:
        (libraries / f"lib{alias}.so").symlink_to("libascendcl.so")
    (libraries / "libnnopbase.so").symlink_to("libopapi.so")


def _defaults(path, results):
    """Write a source file of functions that ignore their arguments. A function of the same name in cann/ wins."""
    lines = [f'extern "C" __attribute__((weak)) long {name}() {{ return {value}; }}' for name, value in results.items()]
    path.write_text("\n".join(['extern "C" int standin_record(const char*);', *lines]))
    return path
