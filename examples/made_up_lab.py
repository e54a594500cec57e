"""Make up a lab: python examples/made_up_lab.py FOLDER [PAIRS SIDE]

FOLDER/pairs gets images of wiring with their masks, and FOLDER/priors pieces of two classes: wires, and wide plates.
The labels are 0 for the ground, 1 for the layer and 2 for its contacts.
"""

import sys
from pathlib import Path

import cv2
import numpy as np

rng = np.random.default_rng(0)


def layout(side: int, width: int) -> np.ndarray:
    """Shapes of that width on tracks, each with a contact."""
    mask = np.zeros((side, side), np.uint8)
    for top in range(rng.integers(width), side, 2 * width):
        left = rng.integers(8)
        while left < side:
            length = rng.integers(8, 24)
            mask[top : top + width, left : left + length] = 1
            mask[top : top + 3, left + 2 : left + 5] = 2
            left += length + rng.integers(3, 8)
    return mask


def write(path: Path, pixels: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), pixels)


folder = Path(sys.argv[1])
pairs, side = map(int, sys.argv[2:] or (8, 128))
for number in range(pairs):
    mask = layout(side, 3)
    image = cv2.GaussianBlur(np.array([70.0, 140, 200])[mask], (0, 0), 0.6) + rng.normal(0, 12, mask.shape)
    write(folder / f"pairs/images/{number}.png", image.clip(0, 255).astype(np.uint8))
    write(folder / f"pairs/masks/{number}.png", mask)
for name, width in (("wires", 3), ("plates", 8)):
    for number in range(160):
        write(folder / f"priors/{name}/{number}.png", layout(32, width))
