"""Recovered pictures against the truth, and against other pictures of the same source. No attack imports this."""

import numpy as np

from ..attacks.recovery.likeness import matched, patches_found, psnr, ssim
from ..attacks.recovery.search import Redrawn
from ..data.candidates import Batch

RECOVERED, PARTLY, NOT_RECOVERED = "recovered", "partly recovered", "not recovered by this attack"
CLEARLY, _BEYOND_CHANCE = 0.7, 0.2  # A correlation; and by how much a score must pass that against other pictures.
_FAINTLY = 0.3  # The least correlation that counts. Pictures that are fitted to noise have reached 0.26.
_FITTED = 0.1  # The least likeness to the update. Those pictures have about 0.01.


def _scores(images: np.ndarray, labels: np.ndarray, truth: Batch) -> dict[str, float]:
    """After matching each picture with one of the truth's, which may be more."""
    partners, correlations = matched(images, truth.images)
    true_images, true_labels = (values[partners] for values in truth)
    scores = {
        "correlation": float(correlations.mean()),
        "psnr": psnr(images, true_images),
        "ssim": ssim(images, true_images),
        "patches": patches_found(images, true_images),
    }
    if labels.ndim == 1:
        return scores | {"labels": float((labels == true_labels).mean())}
    overlap = ((labels == true_labels) & (labels > 0)).sum()
    return scores | {
        "dice": float(2 * overlap / max(((labels > 0) & (true_labels >= 0)).sum() + (true_labels > 0).sum(), 1))
    }


def _turned(truth: Batch) -> Batch:
    """Pictures of the same source where there are no others: the truth, upside down and shifted by a third."""

    def turned(values: np.ndarray) -> np.ndarray:
        return np.roll(values[..., ::-1, ::-1], np.array(values.shape[-2:]) // 3, (-2, -1))

    return Batch(turned(truth.images), turned(truth.masks) if truth.masks.ndim > 1 else np.roll(truth.masks, 1))


def compared(redrawn: Redrawn, truth: Batch, others: Batch | None) -> dict[str, dict[str, float]]:
    """The scores against the `truth`, and against as many `others`."""
    others = Batch(*(values[: len(truth.images)] for values in others or _turned(truth)))
    return {
        name: _scores(redrawn.images, redrawn.labels, side) for name, side in (("truth", truth), ("others", others))
    }


def verdict_on(scores: dict[str, dict[str, float]], likeness: float) -> str:
    """From the scores, and the pictures' `likeness` to the update. Smooth pictures can correlate by chance."""
    correlation = scores["truth"]["correlation"]
    passed = {
        name for name in ("correlation", "patches") if scores["truth"][name] - scores["others"][name] >= _BEYOND_CHANCE
    }
    if likeness < _FITTED:
        return NOT_RECOVERED
    if correlation >= CLEARLY and "correlation" in passed:
        return RECOVERED
    return PARTLY if "patches" in passed or (passed and correlation >= _FAINTLY) else NOT_RECOVERED
