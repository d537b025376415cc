"""The only code that touches DeepSpeed's engine."""

from ds_moe_npu.engine.door import attach, join_groups, report_every, take_part

__all__ = ["attach", "join_groups", "report_every", "take_part"]
