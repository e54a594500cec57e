"""The files that `recover` leaves. Every picture is in the private folder."""

import cv2
import numpy as np

from ..audit.recovery import Recovery
from ..core.output.folders import json_bytes
from ..core.output.written import PRIVATE
from ..data.images.mask_files import mask_bytes
from .templates import data_uri, render

_SHOWN = 64
_NAMES = {
    "correlation": "Correlation",
    "psnr": "PSNR in dB",
    "ssim": "SSIM",
    "dice": "The masks' Dice",
    "labels": "Share of labels right",
    "patches": "Share of patches found anywhere",
}


def _png(image: np.ndarray) -> bytes:
    """Of (channels, height, width) in 0..1."""
    pixels = np.moveaxis(image[::-1] if len(image) == 3 else image.mean(0, keepdims=True), 0, 2)
    return cv2.imencode(".png", np.rint(pixels.clip(0, 1) * 255).astype(np.uint8))[1].tobytes()


def scores_table(result: Recovery) -> list[list[str]]:
    """A heading, and a row for each score."""
    scores = result.scores or result.shadow or {}
    return [
        ["This update" if result.scores else "A simulated update", "against the truth", "against other pictures"],
        *(
            [title, *(f"{scores[side][name]:.2f}" for side in ("truth", "others"))]
            for name, title in _NAMES.items()
            if name in scores["truth"]
        ),
    ]


def recovery_files(result: Recovery, command: str | None = None) -> dict[str, bytes]:
    files, rows, is_segmenter = {"result.json": json_bytes(result.to_dict())}, [], result.labels.ndim > 1
    for index, (image, label) in enumerate(zip(result.images, result.labels, strict=True)):
        row = {"True image": _png(result.truth.images[index])} if result.truth else {}
        row["Recovered image" + f", class {label}" * (not is_segmenter)] = _png(image)
        files[f"{PRIVATE}/images/{index}.png"] = _png(image)
        if is_segmenter:
            row["Recovered mask"] = mask_bytes(label > 0 if result.labels.max() <= 1 else label.astype(np.int8))
            files[f"{PRIVATE}/masks/{index}.png"] = row["Recovered mask"]
        if is_segmenter and result.truth:
            mask = result.truth.masks[index].clip(0)
            row["True mask"] = mask_bytes(mask > 0 if result.truth.masks.max() <= 1 else mask.astype(np.int8))
        rows += [{title: data_uri(png) for title, png in row.items()}] * (index < _SHOWN)
    for name, shown in (("report.html", []), (f"{PRIVATE}/report.html", rows)):
        files[name] = render(
            "recovery.html", result=result.to_dict(), table=scores_table(result), rows=shown, command=command
        )
    return files
