"""From scores to verdicts. Dice scores are not calibrated, so no class is ever called absent."""

import numpy as np
from scipy.stats import mannwhitneyu

_LEAST_RESEMBLANCE = 0.1
_SIGNIFICANCE = 0.05


def decide(scores: dict[str, np.ndarray], resemblance: dict[str, float]) -> tuple[str | None, str]:
    """The class that is present, if the evidence names one, and a sentence that says why or why not."""
    first, second = sorted(scores, key=lambda name: -scores[name].mean())[:2]
    if max(resemblance.values()) < _LEAST_RESEMBLANCE:
        return None, "Undecided: the update does not resemble the gradient of any class of priors."
    if not mannwhitneyu(scores[first], scores[second], alternative="greater").pvalue < _SIGNIFICANCE:
        return None, f"Undecided: the scores of {first} and {second} are too close, or too few, to tell apart."
    if (nearest := max(resemblance, key=resemblance.__getitem__)) != first:
        return None, f"Undecided: {first} reconstructs best, but the update is nearer the gradient of {nearest}."
    return first, f"The update points to {first}, the closest of these classes."
