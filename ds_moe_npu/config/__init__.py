"""The `moe_npu` section of ds_config."""

from ds_moe_npu.config.section import (
    MAX_EXPERTS,
    MOE_ARGUMENTS,
    RUNTIME_KEYS,
    SECTION,
    ConfigLike,
    MoEConfig,
    RouterConfig,
    divisors_in_words,
    find_config,
    load_section,
    read_with_section,
)
from ds_moe_npu.config.source import read_ds_config

__all__ = [
    "MAX_EXPERTS",
    "MOE_ARGUMENTS",
    "RUNTIME_KEYS",
    "SECTION",
    "ConfigLike",
    "MoEConfig",
    "RouterConfig",
    "divisors_in_words",
    "find_config",
    "load_section",
    "read_ds_config",
    "read_with_section",
]
