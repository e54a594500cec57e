"""How alike two sets of pictures are. Both are (count, channels, height, width), in 0..1."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import gaussian_filter
from scipy.optimize import linear_sum_assignment

PATCH = 12
FOUND = 0.8  # The correlation at which a patch counts as recovered.
_MOST_PATCHES = 400


def _standardised(rows: np.ndarray) -> np.ndarray:
    rows = rows.reshape(len(rows), -1)
    centred = rows - rows.mean(1, keepdims=True)
    return centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-9)


def matched(pictures: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each picture, its partner among as many or more others, matched one to one, and their correlation."""
    correlations = _standardised(pictures) @ _standardised(others).T
    rows, partners = linear_sum_assignment(correlations, maximize=True)
    return partners, correlations[rows, partners]


def psnr(pictures: np.ndarray, partners: np.ndarray) -> float:
    return float(np.mean(-10 * np.log10(np.square(pictures - partners).mean((1, 2, 3)).clip(1e-10))))


def ssim(pictures: np.ndarray, partners: np.ndarray) -> float:
    """As Wang et al. (2004) define it, with a Gaussian window of deviation 1.5."""
    x, y = pictures.astype(float), partners.astype(float)
    mean_x, mean_y, xx, yy, xy = (gaussian_filter(values, 1.5, axes=(2, 3)) for values in (x, y, x * x, y * y, x * y))
    squares, product = mean_x**2 + mean_y**2, mean_x * mean_y
    light, structure = (2 * product + 1e-4) / (squares + 1e-4), (2 * (xy - product) + 9e-4) / (xx + yy - squares + 9e-4)
    return float((light * structure).mean())


def patches_found(pictures: np.ndarray, truth: np.ndarray) -> float:
    """The share of the truth's patches that are anywhere in any of the pictures."""
    side = min(PATCH, *truth.shape[2:])

    def patches(image: np.ndarray, stride: int) -> np.ndarray:
        windows = sliding_window_view(image, (len(image), side, side))[0, ::stride, ::stride]
        return _standardised(windows.reshape(-1, len(image) * side * side))

    wanted = np.concatenate([patches(image, max(1, side // 2)) for image in truth])
    wanted = wanted[:: 1 + len(wanted) // _MOST_PATCHES]
    return float((np.max([(wanted @ patches(image, 1).T).max(1) for image in pictures], 0) >= FOUND).mean())
