"""The files that an attack leaves."""

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from ..outputs import json_bytes
from ..scoring.result import Result
from .figures import drawing, png

_COLUMNS = 8
_CLASSES = 12


def attack_files(result: Result) -> dict[str, bytes]:
    with drawing():
        pictures = {"reconstructions.png": png(_reconstructions(result)), "scores.png": png(_scores(result))}
    return {"result.json": json_bytes(result.to_dict()), **pictures}


def _reconstructions(result: Result) -> Figure:
    """For the best classes, priors spread evenly from the best score to the worst."""
    found, scores = result.reconstruction, result.scores
    names = sorted(scores, key=lambda name: -scores[name].mean())[:_CLASSES]
    figure = Figure((1.15 * _COLUMNS + 0.4, 3.8 * len(names) + 0.3), layout="constrained")
    figure.suptitle("Each reconstruction is guided by its prior. None of them is one of the client's images.")
    for name, part in zip(names, figure.subfigures(len(names), 1, squeeze=False).flat, strict=True):
        part.suptitle(f"{name}: mean Dice {scores[name].mean():.3f}, {result.verdicts[name]}", weight="bold")
        own, masks, axes = found.classes == name, found.priors[name], part.subplots(3, _COLUMNS)
        rows = {"prior": masks.pixels, "reconstruction": found.images[own].mean(1), "binarised": found.binarised[own]}
        ranks = np.unique(np.linspace(0, len(masks) - 1, _COLUMNS).round().astype(int))
        for axis in axes.flat:
            axis.set(xticks=[], yticks=[], frame_on=False)
        for column, index in enumerate(np.argsort(-scores[name])[ranks]):
            axes[0, column].set_title(f"{masks.names[index][-16:]}\n{scores[name][index]:.2f}", size=7)
            for row, (label, pictures) in enumerate(rows.items()):
                axes[row, column].imshow(pictures[index], cmap="gray", vmin=None if row == 1 else 0)
                axes[row, column].set_frame_on(True)
                axes[row, column].spines[:].set_visible(True)
                axes[row, 0].set_ylabel(label)
    return figure


def _scores(result: Result) -> Figure:
    metrics, scores = result.metrics, result.reconstruction.scores
    figure = Figure((8 if metrics else 5, 3.2), layout="constrained")
    axes = figure.subplots(1, 2 if metrics else 1, squeeze=False)[0]
    bins = np.histogram_bin_edges(scores, 24).tolist()
    bars = [axes[0].hist(values, bins, alpha=0.6)[2][0] for values in result.scores.values()]
    line = axes[0].axvline(scores.mean(), color="black", linestyle="--")
    axes[0].legend([*bars, line], [*result.scores, "pooled mean"], frameon=False)
    axes[0].set(xlabel="Dice score", ylabel="priors")
    if metrics:
        axes[1].plot(*roc_curve(result.members, scores)[:2])
        axes[1].plot([0, 1], [0, 1], ":", color="grey")
        axes[1].set(xlabel="false positive rate", ylabel="true positive rate", title=f"AUC {metrics['auc']:.3f}")
    return figure
