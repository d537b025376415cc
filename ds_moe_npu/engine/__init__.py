"""The only code that touches DeepSpeed's engine."""

from ds_moe_npu.engine.door import attach, join_groups, report_every, take_part
from ds_moe_npu.engine.pipelines import confirm_all_stages

__all__ = ["attach", "confirm_all_stages", "join_groups", "report_every", "take_part"]
