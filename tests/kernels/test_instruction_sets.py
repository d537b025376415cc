"""Which instructions the cpu kernels are built with. test_builds.py runs them on each set."""

import pytest

from ds_moe_npu.op_builder.cpu import instruction_flags

AVX2 = {"-mavx2", "-mfma", "-mf16c"}
AVX512 = AVX2 | {"-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"}


@pytest.mark.parametrize(
    ("capability", "features", "expected"),
    [
        ("AVX512", "avx512_bf16 amx_bf16", AVX512 | {"-DMOE_AVX512_BF16", "-DMOE_AMX"}),
        ("AVX512", "avx512_bf16", AVX512 | {"-DMOE_AVX512_BF16"}),
        ("AVX512", "amx_bf16", AVX512),
        ("AVX512", "", AVX512),
        ("AVX2", "avx512_bf16 amx_bf16", AVX2),
        ("DEFAULT", "avx512_bf16", set()),
        ("NO AVX", "avx512_bf16", set()),
        ("SVE256", "avx512_bf16", set()),
    ],
)
def test_flags_follow_torchs_capability_and_the_processor(capability, features, expected):
    assert set(instruction_flags(capability, frozenset(features.split()))) == expected
