"""A search for the conditions under which the priors explain an update best."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from ...chips.sem.conditions import REACH, Conditions, starts
from .constants import WORTH_A_STEP, WORTH_LEAVING

_GREYS = (-1.0, -0.5, 0.3, 0.5, 0.75, 1.0, 1.5, 2.0, 2.5)  # Tried for each further label of a label map.


def search(unexplained: Callable[[Conditions], float], axes: Collection[str], labels: int = 1) -> Conditions:
    """From the best start, walk along one axis after another while that leaves less unexplained."""
    best = usual = starts(labels)[0]

    def improve(candidates: Sequence[Conditions]) -> bool:
        nonlocal best
        nearest = min(candidates, key=unexplained, default=best)
        if better := unexplained(nearest) < WORTH_A_STEP * unexplained(best):
            best = nearest
        return better

    def along(axis: str, steps: Sequence[int]) -> list[Conditions]:
        (low, high), here = REACH[axis], getattr(best, axis)
        return [replace(best, **{axis: here + step}) for step in steps if low <= here + step <= high]

    def with_best_greys(point: Conditions) -> Conditions:
        for at in range(labels - 1):
            tries = (replace(point, levels=(*point.levels[:at], level, *point.levels[at + 1 :])) for level in _GREYS)
            point = min(tries, key=unexplained)
        return point

    def sweep() -> bool:
        return any([improve(along(axis, (-1, 1))) for axis in axes] + [improve([with_best_greys(best)])])

    improve(list(map(with_best_greys, starts(labels))))  # With the wrong greys, the wrong polarity can fit better.
    if (
        "scale" in axes
    ):  # One class at the wrong scale can resemble another, so the nearest dip need not be the deepest.
        improve(along("scale", (-3, -2, -1, 1, 2, 3)))
    while sweep() or improve([replace(best, inverted=not best.inverted)]):
        pass
    return best if unexplained(best) < WORTH_LEAVING * unexplained(usual) else usual
