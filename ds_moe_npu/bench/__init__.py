"""The benchmark: our layer beside its peers, on the same weights and routes. `cli/bench.py` is its command."""
