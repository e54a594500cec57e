"""When to stop inverting. The rule sees scores alone: no truth, and not even the priors' classes."""

import numpy as np

EVERY = 5
MOST_ITERATIONS = 300
_SETTLED = 0.02


def settled(history: list[np.ndarray]) -> bool:
    """Whether the last two checks each moved the priors' Dice scores by little, on average."""
    return len(history) >= 3 and bool(np.abs(np.diff(history[-3:], axis=0)).mean(1).max() < _SETTLED)
