"""SEM-like images from masks. The package says what it is based on."""

from collections.abc import Sequence

import cv2
import numpy as np

from ...core import limits
from ...data.candidates import Renderer
from ...settings import Imaging

LEVELS = (0.0, 1.0, *(np.resize([2.0, 1.5, 0.5, 2.5], limits.LABELS - 1).tolist()))
"""How bright each label's material is, where the background is 0 and the foreground 1."""


def renderer(imaging: Imaging, levels: Sequence[float] = LEVELS) -> Renderer:
    return lambda masks, generator: render(masks, imaging, generator, levels).astype(np.float32) / 255


def render(
    masks: np.ndarray, imaging: Imaging, generator: np.random.Generator, levels: Sequence[float] = LEVELS
) -> np.ndarray:
    """8-bit images for a stack of masks: beam blur, Poisson shot noise, then Gaussian material noise."""
    cover = masks.astype(np.float32) if masks.dtype == bool else np.array(levels, np.float32)[masks.clip(0)]
    if imaging.beam_width:
        cover = np.stack([cv2.GaussianBlur(mask, (0, 0), imaging.beam_width) for mask in cover])
    grey = imaging.background + (imaging.foreground - imaging.background) * cover
    exposure = imaging.dwell / 10
    if imaging.shot_noise > 1e-3:
        electrons = (100 / imaging.shot_noise) ** 2 * exposure
        grey = grey * generator.poisson(electrons, grey.shape) / electrons
    grey = grey + imaging.deviation / np.sqrt(exposure) * generator.standard_normal(grey.shape)
    return np.clip(np.rint(grey), 0, 255).astype(np.uint8)
