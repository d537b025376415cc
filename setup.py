"""Packaging. Nothing is compiled here: the C++ sources ship in the wheel and are built on first use."""

from setuptools import find_packages, setup

setup(
    # ds_moe_npu/op_builder is a link to op_builder/. Installed at the top level, `import deepspeed` would run it.
    packages=find_packages(include=["ds_moe_npu", "ds_moe_npu.*"]),
    package_data={
        "ds_moe_npu": ["py.typed"],
        "ds_moe_npu.enabling": ["startup/sitecustomize.py"],
        "ds_moe_npu.op_builder": ["csrc/**/*.cpp", "csrc/**/*.h"],
    },
    include_package_data=False,
)
