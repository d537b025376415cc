"""Exporting and resharding DeepSpeed's MoE checkpoints, offline: from files to files, with no engine."""
