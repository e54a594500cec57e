"""The kernels for a GPU, in Triton. Channels come last, images are 16 bits wide, and all sums are 32."""

from .addition import add
from .convolution import Convolution
from .copying import gather
from .matching import LayerPasses
from .normalisation import Normalisation
from .pooling import Pooling
from .program import Program
from .resampling import resample
from .total_variation import add_total_variation

__all__ = [
    "Convolution",
    "LayerPasses",
    "Normalisation",
    "Pooling",
    "Program",
    "add",
    "add_total_variation",
    "gather",
    "resample",
]
