"""Numba kernels for the CPU. They take contiguous float32 tensors, and give each thread whole priors."""
