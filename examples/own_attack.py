"""An attack of your own: the nearest class mean, by cosine.

pyfedpriv attack --priors scll/ --method examples/own_attack.py:Nearest
"""

from collections.abc import Sequence

import torch
from torch.nn import functional

import pyfedpriv


def direction(update: pyfedpriv.Update) -> torch.Tensor:
    """Each layer counts alike, however far it moved."""
    return torch.cat(
        [functional.normalize(layer.flatten(), dim=0) for layer in update.change.values() if layer.ndim > 1]
    )


class Nearest(pyfedpriv.Method):
    def fit(self, shadows: Sequence[tuple[pyfedpriv.Update, dict[str, float]]]) -> None:
        rows = torch.stack([direction(update) for update, _ in shadows])
        self.centre = rows.mean(0)
        shares = {name: rows.new_tensor([held[name] for _, held in shadows]) for name in shadows[0][1]}
        self.means = {name: weights @ (rows - self.centre) for name, weights in shares.items()}

    def score(self, update: pyfedpriv.Update) -> dict[str, float]:
        row = direction(update) - self.centre
        return {name: float(functional.cosine_similarity(row, mean, 0)) for name, mean in self.means.items()}
