"""The folder that `cover` writes: the pairs, a record, and a picture of real images above drawn ones."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import joblib
import numpy as np

from ..chips.holdings import Holding
from ..core.errors import InputError
from ..core.output.folders import contents, json_bytes, staged, write_files
from ..core.output.written import PRIVATE, RESULT, cover_name, written
from ..core.progress import Progress, silent
from ..data.candidates import Pairs, Priors
from ..data.images import hints
from ..data.images.files import read_image
from ..data.images.mask_files import mask_bytes, read_mask
from ..defences.cover.planning import plan_cover
from ..defences.cover.step import GIVES_AWAY

FORMAT = 1
_SHOWN = 8
_SHARE = 32  # Pairs that a thread draws and writes at a time.
_LEAST_SIDE = 128  # Of a picture in the preview.


def _png(image: np.ndarray) -> bytes:
    return cv2.imencode(".png", np.rint(image * 255).astype(np.uint8))[1].tobytes()


def _preview(pairs: Pairs, stage: Path, count: int) -> bytes:
    """Three rows: real images, the first of the images that were written, and their masks."""
    real = pairs[pairs.patterned()[: min(_SHOWN, count)]].photographs
    names = list(map(cover_name, range(len(real))))
    images = [read_image(stage / "images" / name) for name in names]
    masks = [read_mask(stage / "masks" / name) for name in names]
    zoom = -(-_LEAST_SIDE // max(pairs.shape))
    rows = np.block([list(real), images, [mask / max(mask.max(), 1) for mask in masks]])
    return _png(rows.repeat(zoom, 0).repeat(zoom, 1))


def _refuse_mixing(out: Path) -> None:
    """A real image that stayed among the drawn ones would undo the cover."""
    ours = {out / path for path in written(out, RESULT)}
    for part in filter(Path.is_dir, (out / "images", out / "masks")):
        if other := next((path for path in contents(part) if path not in ours), None):
            raise InputError(f"{other} is not from an earlier cover, and would mix with this one. Give another --out.")


def write_cover(
    holding: Holding, priors: Priors, out: Path, *, keep: str, count: int | None, size: int | None = None,
    force: bool = False, progress: Progress = silent,
) -> dict[str, Any]:  # fmt: skip
    """Write a client's cover to `images/` and `masks/`, and return the contents of `result.json`."""
    _refuse_mixing(out)
    secret = plan_cover(holding, priors, keep, count, size)
    masks = secret.cover.masks
    with staged(out, marker=RESULT, force=force) as stage, ThreadPoolExecutor(joblib.cpu_count()) as threads:

        def write(start: int, generator: np.random.Generator) -> int:
            some = masks[start : start + _SHARE]
            for at, image in enumerate(secret.cover.images(generator, slice(start, start + _SHARE)), start):
                (stage / "images" / cover_name(at)).write_bytes(_png(image))
                (stage / "masks" / cover_name(at)).write_bytes(mask_bytes(masks[at]))
            return start + len(some)

        for part in ("images", "masks"):
            (stage / part).mkdir()
        starts = range(0, len(masks), _SHARE)
        for done in threads.map(write, starts, secret.generator.spawn(len(starts))):
            progress("Drawing", done, len(masks))
        labels = [0, 255] if masks.dtype == bool else list(range(int(masks.max()) + 1))
        # One in the folder above would apply otherwise.
        (stage / hints.FILE).write_text(f"labels = {labels}\ndata_bar = 0\n")
        if real := isinstance(secret.examples, Pairs):
            write_files(stage, {f"{PRIVATE}/preview.png": _preview(secret.examples, stage, len(masks))})
        result = {
            "format": FORMAT,
            "covered": len(masks),
            "keep": keep,
            "classes": list(priors),
            "own_pairs": len(secret.examples),
            "own_layouts_kept": len(secret.cover.kept),
            "own_priors_left_out": secret.left_out,
            "fitted_to_real_images": real,
            "warnings": secret.warnings,
            "gives_away": GIVES_AWAY[keep],
        }
        (stage / RESULT).write_bytes(json_bytes(result))
    return result
