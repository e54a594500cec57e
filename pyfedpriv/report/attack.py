"""The files that an attack leaves."""

from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import roc_auc_score, roc_curve

from ..attacks.inversion.reconstruction import Reconstruction
from ..attacks.unmixing.unmixer import Unmixed
from ..audit.records import Records
from ..audit.recovery import Recovery
from ..audit.result import Result
from ..core.output.folders import json_bytes, staged, write_files
from ..core.output.written import PRIVATE
from .figures import drawing, png
from .page import page
from .records import records_files
from .recovery import recovery_files

_COLUMNS = 8
_CLASSES = 12
_PICTURES = (f"{PRIVATE}/reconstructions.png", "scores.png")


def attack_files(result: Result, command: str | None = None) -> dict[str, bytes]:
    """The files by name. Pictures of priors, of reconstructions and of real images are only in the private ones."""
    files, figures = {"result.json": json_bytes(result.to_dict())}, {}
    with drawing():
        if result.unmixed:
            figures["calibration"] = _calibration(result.unmixed)
        if reconstruction := result.reconstruction:
            files |= zip(
                _PICTURES,
                map(png, (_reconstructions(result, reconstruction), _scores(result, reconstruction))),
                strict=True,
            )
            figures["dice"] = _alone(_dice, result, reconstruction)
            if result.metrics and not result.unmixed:
                figures["roc"] = _alone(_roc, result.members, reconstruction.scores)
        if result.cells and np.unique(result.cell_members).size == 2:
            figures["cells"] = _alone(_roc, result.cell_members, result.cells.scores)
        drawn = {name: png(figure, dpi=160) for name, figure in figures.items()}
    if result.reconstruction or result.imaging:
        files[f"{PRIVATE}/report.html"] = page(result, drawn, command, private=True)
    return files | {"report.html": page(result, drawn, command, private=False)}


def write_report(result: Result | Records | Recovery, folder: str | Path, *, force: bool = False) -> None:
    """Write `report.html`, `result.json` and `private/` as the commands do. Only `force` replaces a result."""
    with staged(Path(folder), marker="result.json", force=force) as stage:
        if isinstance(result, Result):
            write_files(stage, attack_files(result))
        else:
            write_files(stage, records_files(result) if isinstance(result, Records) else recovery_files(result))


def _label(name: str) -> str:
    return name if len(name) <= 24 else f"{name[:11]}…{name[-12:]}"


def _alone(draw: Callable[..., None], *arguments: object) -> Figure:
    figure = Figure((4.4, 3.2), layout="constrained")
    draw(figure.subplots(), *arguments)
    return figure


def _calibration(unmixed: Unmixed) -> Figure:
    shown = sorted(unmixed.estimates.items(), key=lambda item: -item[1].share)[:_CLASSES]
    figure = Figure((4.4, max(3.2, 1 + 0.4 * len(shown))), layout="constrained")
    axes = figure.subplots()
    for row, (_, estimate) in enumerate(shown):
        marks: list[Artist] = []
        for values, colour in ((estimate.without, "grey"), (estimate.least, "C0")):
            counts, edges = np.histogram(values, 16)
            marks.append(axes.stairs(row - 0.7 * counts / counts.max(), edges, baseline=row, fill=True, alpha=0.55))
            marks[-1].set(color=colour)
        marks += axes.plot([min(estimate.present_above, 1)] * 2, [row, row - 0.7], color="black", linewidth=1)
        marks += axes.plot(estimate.share, row, "o", color="#b3261e")
    axes.set_yticks(range(len(shown)), [_label(name) for name, _ in shown])
    axes.set(xlabel="share found", xlim=(-0.15, 1.05), ylim=(len(shown) - 0.7, -0.9))
    labels = ["simulated without it", "with 0.10 added", "present above", "this update"]
    figure.legend(marks, labels, loc="outside upper center", ncols=2, frameon=False)
    return figure


def _reconstructions(result: Result, reconstruction: Reconstruction) -> Figure:
    """For the best classes, priors spread evenly from the best score to the worst.

    A class's pictures share one set of axes, since a set for each would take most of a repeated audit's time.
    """
    scores = result.scores
    names = sorted(scores, key=lambda name: -scores[name].mean())[:_CLASSES]
    figure = Figure((1.15 * _COLUMNS + 0.4, 4 * len(names) + 0.3), layout="constrained")
    figure.suptitle("Each reconstruction is guided by its prior. None of them is one of the client's images.")
    for name, axes in zip(names, figure.subplots(len(names), squeeze=False).flat, strict=True):
        trivial = "noise {noise:.3f}, all white {white:.3f}".format(**reconstruction.trivial(name))
        axes.set_title(
            f"{name}: mean Dice {scores[name].mean():.3f} ({trivial}), {result.verdicts[name]}", weight="bold"
        )
        of_class, masks = reconstruction.classes == name, reconstruction.priors[name]
        rows = {
            "prior": masks.pixels,
            "reconstruction": reconstruction.images[of_class].mean(1),
            "binarised": reconstruction.binarised[of_class],
        }
        ranks = np.unique(np.linspace(0, len(masks) - 1, _COLUMNS).round().astype(int))
        shown = np.argsort(-scores[name])[ranks]
        half_height, half_width = 0.46 * np.array(masks.shape) / max(masks.shape)
        for (column, index), (row, pictures) in product(enumerate(shown), enumerate(rows.values())):
            extent = (column - half_width, column + half_width, row + half_height, row - half_height)
            axes.imshow(pictures[index], cmap="gray", vmin=None if row == 1 else 0, extent=extent)
        axes.set_xticks(range(len(shown)), [f"{masks.names[i][-16:]}\n{scores[name][i]:.2f}" for i in shown], size=7)
        axes.set_yticks(range(len(rows)), list(rows), rotation=90, va="center")
        axes.set(xlim=(-0.5, _COLUMNS - 0.5), ylim=(len(rows) - 0.5, -0.5), facecolor="#c9d6e6")
        axes.tick_params(length=0, labeltop=True, labelbottom=False)
        axes.spines[:].set_visible(False)
    return figure


def _dice(axes: Axes, result: Result, reconstruction: Reconstruction) -> None:
    bins = np.histogram_bin_edges(reconstruction.scores, 24).tolist()
    bars = [axes.hist(values, bins, alpha=0.6)[2][0] for values in result.scores.values()]  # type: ignore[index]
    line = axes.axvline(reconstruction.scores.mean(), color="black", linestyle="--")
    axes.legend([line, *bars[:_CLASSES]], ["pooled mean", *map(_label, result.scores)][: _CLASSES + 1], frameon=False)
    axes.set(xlabel="Dice score", ylabel="priors")
    axes.locator_params("y", integer=True)
    axes.margins(y=0.5)


def _roc(axes: Axes, members: np.ndarray, scores: np.ndarray) -> None:
    axes.plot(*roc_curve(members, scores)[:2])
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.set(
        xlabel="false positive rate", ylabel="true positive rate", title=f"AUC {roc_auc_score(members, scores):.3f}"
    )


def _scores(result: Result, reconstruction: Reconstruction) -> Figure:
    ranks = bool(result.metrics and not result.unmixed)
    figure = Figure((8 if ranks else 5, 3.2), layout="constrained")
    axes = figure.subplots(1, 1 + ranks, squeeze=False)[0]
    _dice(axes[0], result, reconstruction)
    if ranks:
        _roc(axes[1], result.members, reconstruction.scores)
    return figure
