"""Models that use transformers' experts interface. Only this package and `callback` import transformers."""

from ds_moe_npu.private import TRANSFORMERS

TRANSFORMERS.refuse_too_old()  # before the imports that it would fail in

from ds_moe_npu.huggingface.registration import register  # noqa: E402

register()
