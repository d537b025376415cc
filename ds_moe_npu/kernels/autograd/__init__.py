"""Autograd nodes over the kernel interface. Every derivative is written here once, for all back ends."""
