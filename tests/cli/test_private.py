"""All of a report but its private/ can be forwarded."""

import base64
import io
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image

import pyfedpriv
from pyfedpriv.chips.sem.imaging_fit import FittedImaging


def picture_sizes(page):
    pictures = re.findall(r"data:image/png;base64,([^\"]+)", Path(page).read_text())
    return [Image.open(io.BytesIO(base64.b64decode(picture))).size for picture in pictures]


def test_real_images_priors_and_reconstructions_are_only_in_private(cli, trained, priors):
    task, updates = trained
    settings = pyfedpriv.Inversion(iterations=1, per_class=2, engine="reference", tune=False)
    result = pyfedpriv.attack(task, updates[0], priors, settings, device="cpu")
    real = np.random.default_rng(0).random((3, 20, 20))
    pyfedpriv.write_report(replace(result, imaging=FittedImaging([SimpleNamespace(explained=1)], real, real)), "audit")

    files = {path.relative_to("audit").as_posix() for path in Path("audit").rglob("*.*")}
    assert files == {"report.html", "result.json", "scores.png", "private/report.html", "private/reconstructions.png"}
    private, public = picture_sizes("audit/private/report.html"), picture_sizes("audit/report.html")
    assert private.count((20, 20)) == 6 and private.count(task.image_shape[1:]) == 8
    assert all(width > 500 for width, _ in public)  # Plots alone.
    assert "Also some real pairs" in Path("audit/report.html").read_text()

    pyfedpriv.write_report(replace(result, imaging=None), "audit", force=True)
    assert (20, 20) not in picture_sizes("audit/private/report.html")
