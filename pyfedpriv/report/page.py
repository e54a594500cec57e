"""`report.html`: one self-contained page for someone who did not run the audit."""

from typing import Any

import cv2
import numpy as np

from ..audit.result import Result
from ..audit.verdicts import MEANINGS
from .templates import data_uri, render
from .wording import headline, is_ranked, layouts_table, meaning, subject

_EXAMPLES = 4
_CELLS = 20


def _picture(pixels: np.ndarray, stretched: bool = True) -> str:
    grey = cv2.normalize(pixels.astype(np.float32), np.empty(0), 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    grey = grey if stretched else np.rint(pixels * 255).astype(np.uint8)
    return data_uri(cv2.imencode(".png", grey)[1].tobytes())


def _examples(result: Result, name: str) -> list[dict[str, Any]]:
    """Priors of one class, spread evenly from the best score to the worst."""
    if not (reconstruction := result.reconstruction):
        return []
    scores, masks, images = (
        result.scores[name],
        reconstruction.priors[name],
        reconstruction.images[reconstruction.classes == name].mean(1),
    )
    ranks = np.unique(np.linspace(0, len(masks) - 1, _EXAMPLES).round().astype(int))
    return [
        {
            "name": masks.names[i],
            "score": scores[i],
            "prior": _picture(masks.pixels[i].clip(0)),
            "image": _picture(images[i]),
        }
        for i in np.argsort(-scores)[ranks]
    ]


def page(result: Result, figures: dict[str, bytes], command: str | None, *, private: bool) -> bytes:
    """Only the `private` page has pictures that come from a user's data."""
    data = result.to_dict()
    entries, key = list(data["classes"].items()), "share" if result.unmixed else "score"
    if ranked := is_ranked(data):
        entries.sort(key=lambda item: -item[1][key])
    pairs = zip(result.imaging.real, result.imaging.rendered, strict=True) if result.imaging and private else ()
    return render(
        "page.html",
        result=data,
        classes=[
            {"name": name, "examples": _examples(result, name) if private else [], **entry} for name, entry in entries
        ],
        figures={name: data_uri(png) for name, png in figures.items()},
        meanings={verdict: text for verdict, text in MEANINGS.items() if result.unmixed or verdict != "absent"},
        ranked=ranked,
        headline=headline(data),
        meaning=meaning(data),
        subject=subject(data),
        layouts=layouts_table(data),
        imaging=[[_picture(image, stretched=False) for image in pair] for pair in pairs],
        fitted_imaging=bool(result.imaging),
        explained=result.imaging and result.imaging.explained,
        private=private,
        tuned=bool(result.reconstruction and result.reconstruction.tried > 1),
        most_cells=_CELLS,
        command=command,
    )
