"""Time the whole `cover` command on 1,000 made-up pairs of 256 pixels, with four classes of priors."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from pyfedpriv.chips.masks import write_masks
from pyfedpriv.chips.sem.microscope import Microscope
from pyfedpriv.chips.synthetic import synthetic_priors

PAIRS, SIZE, DISTINCT = 1000, 256, 50

with tempfile.TemporaryDirectory() as name:
    folder, generator = Path(name), np.random.default_rng(0)
    for seed in range(2):
        for label, masks in synthetic_priors(200, SIZE, seed=seed).items():
            write_masks(masks, folder / "priors" / f"{label}{seed}")
    own = synthetic_priors(DISTINCT, SIZE, seed=2)["metal"].pixels
    for part, pictures in (("images", Microscope.random(generator)(own, generator)), ("masks", own)):
        (folder / "client" / part).mkdir(parents=True)
        for number in range(PAIRS):
            picture = np.roll(255 * pictures[number % DISTINCT], number // DISTINCT, 1).astype(np.uint8)
            cv2.imwrite(str(folder / "client" / part / f"{number}.png"), picture)
    for keep in ("imaging", "layouts"):
        start, flags = time.perf_counter(), f"--client client --priors priors --keep {keep} --out {keep}".split()
        subprocess.run(
            [sys.executable, "-m", "pyfedpriv", "cover", *flags], cwd=folder, check=True, capture_output=True
        )
        print(f"{keep}: {len(list(folder.glob(f'{keep}/images/*'))):,} pairs in {time.perf_counter() - start:.0f} s")
