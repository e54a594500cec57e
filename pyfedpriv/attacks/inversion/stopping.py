"""When to stop inverting. The rule sees scores alone: no truth, and not even the priors' classes."""

import numpy as np

EVERY = 5
MOST_ITERATIONS = 300
_SETTLED = 0.03


def settled(history: list[np.ndarray]) -> bool:
    """Whether the priors' Dice scores have moved little, on average, since the last check."""
    return len(history) >= 2 and bool(np.abs(history[-1] - history[-2]).mean() < _SETTLED)
