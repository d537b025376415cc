"""The exchange on CPUs and CUDA, and its two transports."""
