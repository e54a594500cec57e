"""Writing a folder of real pairs."""

from pathlib import Path

import numpy as np
from PIL import Image


def write_pairs(folder, images, masks):
    for part, pictures in (("images", images), ("masks", masks)):
        Path(folder, part).mkdir(parents=True)
        for index, picture in enumerate(pictures):
            Image.fromarray(np.rint(picture * 255).astype(np.uint8)).save(Path(folder, part, f"{index}.png"))
