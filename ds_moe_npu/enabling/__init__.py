"""Converting the models of a program that does not know of us: `hf.enable`, and the ranks of `ds_moe_npu run`."""

from ds_moe_npu.enabling.hooks import enable

__all__ = ["enable"]
