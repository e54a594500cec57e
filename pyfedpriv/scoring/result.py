"""What an attack found, and `result.json`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..attacks.inversion import Reconstruction
from .metrics import membership_metrics
from .verdicts import decide

FORMAT = 1


@dataclass(frozen=True)
class Result:
    """`held` names the classes that the client really held, where that is known. Only `metrics` depends on it."""

    reconstruction: Reconstruction
    settings: dict[str, Any]
    update: dict[str, Any] = field(default_factory=dict)
    held: list[str] | None = None

    @property
    def scores(self) -> dict[str, np.ndarray]:
        """The Dice score of each prior, by class."""
        found = self.reconstruction
        return {name: found.scores[found.classes == name] for name in found.priors}

    @property
    def verdicts(self) -> dict[str, str]:
        present, _ = decide(self.scores, self.reconstruction.resemblance)
        return {name: "present" if name == present else "undecided" for name in self.scores}

    @property
    def summary(self) -> str:
        return decide(self.scores, self.reconstruction.resemblance)[1]

    @property
    def members(self) -> np.ndarray:
        return np.isin(self.reconstruction.classes, self.held or [])

    @property
    def metrics(self) -> dict[str, float] | None:
        return membership_metrics(self.reconstruction.scores, self.members)

    def to_dict(self) -> dict[str, Any]:
        """The contents of `result.json`."""
        found, scores, verdicts = self.reconstruction, self.scores, self.verdicts
        return {
            "format": FORMAT,
            "method": "inversion",
            "summary": self.summary,
            "classes": {
                name: {
                    "score": float(values.mean()),
                    "share": None,
                    "verdict": verdicts[name],
                    "resemblance": found.resemblance[name],
                }
                for name, values in scores.items()
            },
            "threshold": float(found.scores.mean()),
            "metrics": self.metrics,
            "held": self.held,
            "update": self.update,
            "engine": found.engine,
            "engines_passed_over": found.passed_over,
            "iterations": found.iterations,
            "settings": self.settings,
            "priors": [
                {"class": name, "name": cell, "score": float(score)}
                for name, masks in found.priors.items()
                for cell, score in zip(masks.names, scores[name], strict=True)
            ],
        }
