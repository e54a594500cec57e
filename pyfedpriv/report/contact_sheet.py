"""A contact sheet: a few masks of each class side by side, on which a wrong layer or scale is seen at once."""

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from ..chips.layout.drawing import Request
from ..chips.layout.files import layers_text
from ..core import limits
from ..data.candidates import Priors
from ..data.images.files import size_text
from .figures import drawing, png

_SAMPLES = 8
_SIDE, _GAP, _TITLE = 1.4, 0.08, 0.35  # Inches.
_PIXELS = 512  # A larger mask is thinned to about this many a side, which is more than the sheet shows.
_LABELS = ListedColormap(["black", "white", *(f"C{i % 10}" for i in range(limits.LABELS - 1))])


def contact_sheet(priors: Priors, request: Request) -> bytes:
    """A PNG with a row for each class, of masks taken evenly from its first to its last."""
    wide, high = (_SIDE * side / max(request.shape) for side in request.shape[::-1])
    width, height = _SAMPLES * (_SIDE + _GAP) + _GAP, len(priors) * (high + _TITLE) + _GAP
    scale = f" at {request.nm_per_pixel:g} nm a pixel" if request.nm_per_pixel else ""
    step = max(1, max(request.shape) // _PIXELS)
    with drawing():
        figure = Figure(figsize=(width, height), facecolor="0.85")
        for row, (name, masks) in enumerate(priors.items()):
            layers, bottom = request.classes[name], height - (row + 1) * (high + _TITLE)
            shown = np.linspace(0, len(masks) - 1, min(_SAMPLES, len(masks))).astype(int)
            title = f"{name}: layer{'s' * (len(layers) > 1)} {layers_text(layers)}"
            title += f"   ({len(shown)} of {len(masks)}, {size_text(masks.shape)} pixels{scale})"
            figure.text(_GAP / width, (bottom + high + _GAP) / height, title, size=11)
            for column, index in enumerate(shown):
                left = _GAP + column * (wide + _GAP)
                axes = figure.add_axes((left / width, bottom / height, wide / width, high / height))
                axes.imshow(masks.pixels[index, ::step, ::step], _LABELS, vmin=0, vmax=limits.LABELS)
                axes.set_axis_off()
        return png(figure)
