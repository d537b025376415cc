"""The only code that touches DeepSpeed's engine. Start at `attach.py`."""
