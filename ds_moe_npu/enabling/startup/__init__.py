"""The folder that `ds_moe_npu run` puts on PYTHONPATH. Its modules hide others of their names, so it has only one."""
