"""Building kernels, with no GPU."""
