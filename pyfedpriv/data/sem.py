"""SEM-like images from masks. `docs/attack.md` gives the model and what it is based on."""

import cv2
import numpy as np

from ..settings import Imaging


def render(masks: np.ndarray, imaging: Imaging, generator: np.random.Generator) -> np.ndarray:
    """8-bit images for a stack of boolean masks: beam blur, Poisson shot noise, then Gaussian material noise."""
    cover = masks.astype(np.float32)
    if imaging.beam_width:
        cover = np.stack([cv2.GaussianBlur(mask, (0, 0), imaging.beam_width) for mask in cover])
    grey = imaging.background + (imaging.foreground - imaging.background) * cover
    exposure = imaging.dwell / 10
    if imaging.shot_noise > 1e-3:
        electrons = (100 / imaging.shot_noise) ** 2 * exposure
        grey = grey * generator.poisson(electrons, grey.shape) / electrons
    grey = grey + imaging.deviation / np.sqrt(exposure) * generator.standard_normal(grey.shape)
    return np.clip(np.rint(grey), 0, 255).astype(np.uint8)
