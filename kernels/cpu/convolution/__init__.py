"""Convolutions and their two gradients. `layer.py` has the kernels, and the other files their parts."""

from .layer import Convolution

__all__ = ["Convolution"]
