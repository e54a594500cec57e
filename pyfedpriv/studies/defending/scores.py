"""The scores that attacks gave to trials, and the AUCs that they come to."""

from collections import defaultdict

import numpy as np

from ...core.auc import Auc, auc_of
from ...core.errors import ComputationError


class BrokenScoreError(ComputationError):
    """An attack failed, which says nothing about the defence."""


class Scores:
    """For each attack and class: whether each trial held that class, and its score."""

    def __init__(self) -> None:
        self._pairs: defaultdict[tuple[str, str], list[tuple[bool, float]]] = defaultdict(list)

    def add(self, attack: str, label: str, member: bool, score: float) -> None:
        if not np.isfinite(score):  # It would tie with every other, and the defence would seem to hold.
            raise BrokenScoreError(f"The {attack} attack gave a score that is not finite. Try a weaker setting.")
        self._pairs[attack, label].append((member, score))

    def _each(self, among: int = 1) -> dict[tuple[str, str], Auc]:
        columns = {key: tuple(map(np.array, zip(*pairs, strict=True))) for key, pairs in self._pairs.items()}
        return {key: auc_of(held, scores, among) for key, (held, scores) in columns.items() if len(set(held)) > 1}

    def surely_above(self, level: float) -> bool:
        return any(auc.low > level for auc in self._each().values())

    def best(self) -> dict[str, tuple[Auc, str]]:
        """Each attack's AUC for the class on which it did best, and that class.

        Any attack on any class may show a leak, so the lower bounds allow for them all. Those that coincide count once.
        """
        among = len({round(auc.auc, 9) for auc in self._each().values()})
        by_attack = defaultdict[str, list[tuple[Auc, str]]](list)
        for (attack, label), auc in self._each(among).items():
            by_attack[attack].append((auc, label))
        return {name: max(found, key=lambda one: one[0].high + one[0].auc) for name, found in by_attack.items()}
