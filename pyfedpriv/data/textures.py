"""Public samples for an observer who may have none: its priors' images, or else made-up textures with their masks."""

import cv2
import numpy as np

from .candidates import Batch, Priors


def _field(shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
    """Smooth noise, with a random grain along each axis."""
    coarse = generator.standard_normal([generator.integers(3, max(side // 2, 4)) for side in shape], np.float32)
    return cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC)


def _painted(mask: np.ndarray, channels: int, generator: np.random.Generator) -> np.ndarray:
    """An image in which each label has a tone, under some blur, stains and noise."""
    greys = generator.uniform(0.15, 0.45) + generator.uniform(0.05, 0.4, max(mask.max(), 0) + 1) * (
        np.arange(max(mask.max(), 0) + 1) > 0
    )
    flat = greys[mask.clip(0)].astype(np.float32)
    grey = flat + generator.random() * (cv2.blur(flat, (3, 3)) - flat)
    grey += generator.uniform(0, 0.08) * _field(mask.shape, generator)
    grey += generator.uniform(0.01, 0.08) / channels * generator.standard_normal(mask.shape)
    tints = [generator.uniform(0, 0.08) * _field(mask.shape, generator) * (channels > 1) for _ in range(channels)]
    return (grey + np.stack(tints)).clip(0, 1).astype(np.float32)


def public_samples(
    priors: Priors | None, count: int, shape: tuple[int, ...], labels: int, classes: int, generator: np.random.Generator
) -> Batch:
    """Images of that (channels, height, width), with masks up to `labels`, or a classifier's with so many `classes`."""
    images, targets = [], []
    for _ in range(count):
        mask = (_field(shape[1:], generator) > generator.uniform(-0.5, 0.5)) * generator.integers(1, labels + 1)
        image, target = None, generator.integers(max(classes, 2)) if classes else mask
        if priors:
            examples = list(priors.values())[generator.integers(len(priors))]
            prior = examples[[int(generator.integers(len(examples)))]]
            target = prior.pixels[0].astype(np.int64)
            image, mask = (prior.arrays()[1].reshape(shape), mask) if prior.real else (None, target)
        images.append(_painted(mask, shape[0], generator) if image is None else image)
        targets.append(target)
    return Batch(np.stack(images), np.stack(targets))
