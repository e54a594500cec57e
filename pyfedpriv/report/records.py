"""The files that `records` leaves."""

from functools import partial
from typing import Any

import cv2
import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from ..audit.records import Records
from ..core.output.folders import json_bytes
from .figures import drawing, png
from .templates import data_uri, render

_SHOWN = 24
_SIDE = 128  # Of a picture on the page, at most.


def headline(result: dict[str, Any]) -> str:
    if not (metrics := result["metrics"]):
        return f"{len(result['records']):,} candidates, ranked by how likely it is that the client trained on them"
    if metrics["intervals"]["auc"][0] <= 0.5:
        return "The audit could not tell the client's images from the others, which is no sign of safety"
    found = f"{metrics['tpr_at_1_percent']:.0%} of the client's images at 1% false positives"
    if metrics["tpr_at_1_percent"] >= 0.5:
        return f"An observer finds {found}"
    # A low rate would sound safe, and few non-members leave it vague.
    return f"The update leaks which images it was trained on (AUC {metrics['auc']:.2f}). This attack finds {found}"


def findings(metrics: dict[str, Any]) -> dict[str, str]:
    """Each metric with its 90% interval, by its title."""
    spans = metrics["intervals"]
    figures = {"AUC": "{:.3f} ({:.3f} to {:.3f})".format(metrics["auc"], *spans["auc"])}
    for rate in ("1", "0.1"):
        key = f"tpr_at_{rate}_percent"
        figures[f"Found at {rate}% false positives"] = (
            f"{metrics[key]:.0%} ({spans[key][0]:.0%} to {spans[key][1]:.0%}). With {metrics['others']:,} others, the "
            f"true rate of false positives may be up to {spans[f'fpr_at_{rate}_percent'][1]:.1%}."
        )
    return figures


def share_text(share: float | None) -> str:
    return "cannot tell" if share is None else f"{share:.2f}"


def _picture(result: Records, index: int) -> str:
    candidates = result.candidates
    pixels = (
        candidates.labels[index, None].clip(0) / max(candidates.labels.max(), 1)
        if candidates.images is None
        else candidates.images[index]
    )
    image = np.rint(pixels[::-1].transpose(1, 2, 0) * 255).astype(np.uint8)  # OpenCV writes blue first.
    scale = min(1, _SIDE / max(image.shape[:2]))
    return data_uri(cv2.imencode(".png", cv2.resize(image, None, None, scale, scale, cv2.INTER_AREA))[1].tobytes())


def _histogram(scores: np.ndarray, members: np.ndarray | None) -> Figure:
    axes = (figure := Figure((4.4, 3.2), layout="constrained")).subplots()
    bins = np.histogram_bin_edges(scores, 30).tolist()
    if members is None:
        axes.hist(scores, bins)
    else:
        axes.hist(scores[~members], bins, alpha=0.6, color="grey", label="others")
        axes.hist(scores[members], bins, alpha=0.6, color="#b3261e", label="held")
        axes.legend(frameon=False)
    axes.set(xlabel="score", ylabel="candidates")
    axes.locator_params("y", integer=True)
    return figure


def _roc(scores: np.ndarray, members: np.ndarray) -> Figure:
    """A rate of 0 is drawn at the edge."""
    axes = (figure := Figure((4.4, 3.2), layout="constrained")).subplots()
    least = 0.5 / max(members.sum(), (~members).sum())
    axes.loglog(*np.clip(roc_curve(members, scores)[:2], least, 1), color="#b3261e", clip_on=False)
    axes.plot([least, 1], [least, 1], ":", color="grey")
    axes.set(xlabel="false positive rate", ylabel="true positive rate", xlim=(least, 1), ylim=(least, 1))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
        axis.set_minor_formatter(lambda *_: "")
    return figure


def records_files(result: Records, command: str | None = None) -> dict[str, bytes]:
    """By name. Only the page in `private/` shows the candidates."""
    data, scores = result.to_dict(), result.scores
    with drawing():
        figures = {"scores": _histogram(scores, result.members)}
        figures |= {} if result.members is None else {"roc": _roc(scores, result.members)}
        drawn = {name: data_uri(png(figure, dpi=160)) for name, figure in figures.items()}
    page = partial(
        render,
        "records.html",
        result=data,
        headline=headline(data),
        findings=data["metrics"] and findings(data["metrics"]),
        exposed=[data["records"][i] | {"picture": _picture(result, i)} for i in np.argsort(-scores)[:_SHOWN]],
        figures=drawn,
        share_text=share_text,
        command=command,
    )
    return {
        "result.json": json_bytes(data),
        "report.html": page(private=False),
        "private/report.html": page(private=True),
    }
