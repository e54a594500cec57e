"""Deals made-up signs into out/data/NAME: skewed folders for the clients of fleet.toml, and one to score on."""

from pathlib import Path

import numpy as np
from PIL import Image

from pyfedpriv.data.partitions import dirichlet_partition
from pyfedpriv.data.signs import synthetic_signs

signs, names = synthetic_signs(), ["ada", "ben", "cy", "dee"]
parts = dirichlet_partition(signs.train.labels, len(names), 0.5, np.random.default_rng(0))
for name, split in [*zip(names, (signs.train[part] for part in parts), strict=True), ("test", signs.test)]:
    for index, (image, label) in enumerate(zip(split.images, split.labels, strict=True)):
        path = Path("out/data", name, str(label), f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
