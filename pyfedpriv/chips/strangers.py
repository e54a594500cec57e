"""Strangers: plausible layouts that are none of the priors. An update that leans to them is of no listed class."""

from collections.abc import Callable, Sequence
from functools import partial

import cv2
import numpy as np

from ..data.candidates import Candidates, resampled

_Change = Callable[[np.ndarray, np.random.Generator], np.ndarray]
_SMALLER, _LARGER = (0.5, 0.75), (1.35, 2.2)  # Nearer to 1, a class would pass for its own stranger.


def _zoom(generator: np.random.Generator) -> float:
    """Mostly larger, since the priors' finest lines would vanish if they shrank."""
    return float(generator.uniform(*(_LARGER if generator.random() < 0.7 else _SMALLER)))


def _zoomed(masks: np.ndarray, zooms: Sequence[float], generator: np.random.Generator) -> np.ndarray:
    size = masks.shape[:0:-1]
    moves = (np.column_stack([np.diag(zooms), -generator.random(2) * size]) for _ in masks)
    warps = (partial(cv2.warpAffine, M=move, dsize=size, borderMode=cv2.BORDER_REFLECT) for move in moves)
    return np.stack([resampled(mask, warp) for mask, warp in zip(masks, warps, strict=True)])


def _rescaled(masks: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    return _zoomed(masks, [_zoom(generator)] * 2, generator)


def _stretched(masks: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    return _zoomed(masks, generator.permutation([_zoom(generator), 1]).tolist(), generator)


def _thickened(masks: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Or thinned. Wide shapes change by more pixels, as they would not differ otherwise."""
    solid = masks > 0
    outline = sum(np.diff(solid, axis=axis).mean() for axis in (1, 2))
    width, gap = (2 * share / max(outline, 1e-3) for share in (solid.mean(), 1 - solid.mean()))
    grows = generator.random() < gap / (width + gap) or width < 2.5
    side = 1 + max(1, round(min(width, gap) * generator.uniform(0.3, 0.6)))
    morph = partial(cv2.dilate if grows else cv2.erode, kernel=np.ones((side, side), np.uint8))
    return np.stack([morph(mask) for mask in masks.clip(0).astype(np.uint8)]).astype(masks.dtype)


def _inverted(masks: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    return (masks <= 0).astype(masks.dtype)


def _crossed(masks: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Each is joined with another that runs across it, or is cut by that."""
    others = generator.permutation(masks)
    others = others.transpose(0, 2, 1) if masks.shape[1] == masks.shape[2] else others[:, ::-1]
    return np.maximum(masks, others) if (masks > 0).mean() < 0.4 else np.where(others > 0, masks, 0).astype(masks.dtype)


def _wires(masks: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Pieces of wire on tracks of one pitch, along one axis or both."""
    pitch = np.exp(generator.uniform(np.log(2.5), np.log(14)))
    duty, length = generator.uniform(0.3, 0.65), pitch * generator.uniform(1, 6)
    wires: np.ndarray = np.zeros(masks.shape, bool)
    for view, used in zip(
        (wires, wires.transpose(0, 2, 1)), generator.permutation([0.8, 0.6 * generator.random()]), strict=True
    ):
        count, height, width = view.shape
        tracks, within = np.divmod(np.arange(height) / pitch + generator.random((count, 1)), 1)
        starts = generator.random((count, int(tracks.max()) + 1, 1))
        stretches = (np.arange(width) / length + starts).astype(int)
        drawn = np.take_along_axis(generator.random((*starts.shape[:2], stretches.max() + 1)) < used, stretches, 2)
        view |= np.take_along_axis(drawn, tracks.astype(int)[..., None], 1) & (within < duty)[..., None]
    return wires.astype(masks.dtype)


_CHANGES: tuple[_Change, ...] = (_rescaled, _rescaled, _stretched, _stretched, _thickened, _inverted, _crossed, _wires)


def strangers(like: Candidates, generator: np.random.Generator) -> np.ndarray:
    """The masks of one library that nobody listed: these priors, all changed in one way."""
    return _CHANGES[generator.integers(len(_CHANGES))](like.pixels, generator)
