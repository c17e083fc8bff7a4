"""Checking and timing kernels, in worker processes."""
