"""The only code that touches DeepSpeed's engine."""
