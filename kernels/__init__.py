"""Triton kernels, one operation a file. Installed as `pyfedpriv.kernels`."""
