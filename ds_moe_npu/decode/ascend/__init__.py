"""All that the decode path knows of Ascend. Only `sizes` can be imported without torch_npu."""
