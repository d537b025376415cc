"""Converting the models of a program that does not know of us: `hf.enable`, and the ranks of `ds_moe_npu run`."""
