"""The paper's post-processing, and the Dice score of what it leaves."""

import cv2
import numpy as np

from ...core.seeds import stream


def binarise(images: np.ndarray, blur: int, morphology: int) -> np.ndarray:
    """Blur, Otsu's threshold, opening and closing, for (priors, channels, height, width) in 0..1."""
    square = np.ones((morphology, morphology), np.uint8)
    masks = []
    for grey in np.rint(images.mean(1) * 255).astype(np.uint8):
        _, mask = cv2.threshold(cv2.GaussianBlur(grey, (blur, blur), 0), 0, 1, cv2.THRESH_BINARY | cv2.THRESH_OTSU)
        masks.append(cv2.morphologyEx(cv2.morphologyEx(mask, cv2.MORPH_OPEN, square), cv2.MORPH_CLOSE, square))
    return np.stack(masks).astype(bool)


def dice(predicted: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Each found mask's Dice score against its prior. Every label is foreground, and ignored pixels are left out."""
    predicted, masks = predicted & (masks >= 0), masks > 0
    return 2 * (predicted & masks).sum((1, 2)) / np.maximum(predicted.sum((1, 2)) + masks.sum((1, 2)), 1)


def trivial_scores(masks: np.ndarray, blur: int, morphology: int) -> dict[str, float]:
    """The mean Dice score on these masks of two pictures that know nothing of them: uniform noise, and all white."""
    noise = np.stack([stream(0, "noise", mask).random((1, *mask.shape)) for mask in masks])
    return {
        "noise": float(dice(binarise(noise, blur, morphology), masks).mean()),
        "white": float(dice(np.ones(masks.shape, bool), masks).mean()),
    }
