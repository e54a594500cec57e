"""What an attack found, and `result.json`."""

import datetime
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..attacks.inversion.reconstruction import Reconstruction
from ..attacks.unmixing.cells import CellScores
from ..attacks.unmixing.unmixer import Unmixed
from ..chips.sem.imaging_fit import FittedImaging
from ..data.candidates import Pairs, Priors
from ..data.datasets import Items
from ..federated.truth import Held
from .metrics import cell_metrics, held_classes, membership_metrics
from .verdicts import NONE_STANDS_OUT, ONE_LIBRARY, Verdicts, cleared, decide, judge, next_step, objection

FORMAT = 1


@dataclass(frozen=True)
class Result:
    """What an audit found: its verdicts, and the evidence behind them.

    `held` and `held_masks` are the classes and the masks' fingerprints that the client really held, where they are
    known. Only the metrics depend on them. `kinds` says what each class's priors were, and `prior_layouts` what
    they are like.
    """

    reconstruction: Reconstruction | None
    unmixed: Unmixed | None
    cells: CellScores | None
    settings: dict[str, Any]
    update: dict[str, Any] = field(default_factory=dict)
    held: list[str] | None = None
    held_masks: list[str] | None = None
    notes: list[str] = field(default_factory=list)
    kinds: dict[str, str] = field(default_factory=dict)
    checkpoints: tuple[str, ...] = ()
    imaging: FittedImaging | None = None
    prior_layouts: dict[str, dict[str, float | None]] = field(default_factory=dict)
    date: str = field(default_factory=lambda: datetime.date.today().isoformat())

    def beside(self, held: list[Held] | None, priors: Priors) -> "Result":
        """With the truth of a run folder, if it has any."""
        masks = [fingerprint for client in held or [] for fingerprint in client.fingerprints]
        return replace(self, held=held_classes(held or [], priors) or None, held_masks=masks or None)

    @cached_property
    def _decision(self) -> Verdicts:
        if self.unmixed:
            return judge(self.unmixed)
        assert self.reconstruction
        present, summary = decide(self.scores, self.reconstruction.resemblance, self.reconstruction.tried)
        return Verdicts({name: "present" if name == present else "undecided" for name in self.scores}, summary)

    @property
    def verdicts(self) -> dict[str, str]:
        return self._decision.classes

    @property
    def summary(self) -> str:
        return self._decision.summary

    @property
    def _has_real_images(self) -> bool:
        return set(self.kinds.values()) in ({Pairs.kind}, {Items.kind})

    @property
    def _next_step(self) -> str:
        recipe = bool(self.settings.get("train"))
        return next_step(
            self.unmixed, self._decision, recipe=recipe, real=self._has_real_images, imaging=bool(self.imaging)
        )

    @property
    def shares(self) -> dict[str, float]:
        """Each class's estimated part of the client's images. Empty without unmixing."""
        return {name: estimate.share for name, estimate in self.unmixed.estimates.items()} if self.unmixed else {}

    @property
    def layouts(self) -> dict[str, float | None] | None:
        """The `fill`, `line_width` and `pitch` of the client's masks, listed or not. Only shadow rounds give them.

        Lengths are in pixels, and also in nanometres if all priors record one scale.
        """
        if not (self.unmixed and self.unmixed.layouts) or objection(self.unmixed):
            return None
        scales = {layouts["nm_per_pixel"] for layouts in self.prior_layouts.values()}
        return self.unmixed.layouts.described(scales.pop() if len(scales) == 1 else None)

    @property
    def scores(self) -> dict[str, np.ndarray]:
        """The Dice score of each prior, by class. Empty without an inversion."""
        inverted = self.reconstruction
        return {name: inverted.scores[inverted.classes == name] for name in inverted.priors} if inverted else {}

    @property
    def members(self) -> np.ndarray:
        return np.isin(self.reconstruction.classes if self.reconstruction else [], self.held or [])

    @property
    def metrics(self) -> dict[str, float] | None:
        return membership_metrics(self.reconstruction.scores, self.members) if self.reconstruction else None

    @property
    def cell_members(self) -> np.ndarray:
        return np.isin(self.cells.masks.fingerprints() if self.cells else [], self.held_masks or [])

    def to_dict(self) -> dict[str, Any]:
        """The contents of `result.json`."""
        inverted = self.reconstruction
        return {
            "format": FORMAT,
            "method": self.settings["method"],
            "summary": self.summary,
            "next_step": self._next_step,
            "nearest": self._decision.nearest,
            "layer": self._decision.layer,
            "like_its_cover": self.summary == NONE_STANDS_OUT,
            "warnings": [ONE_LIBRARY] * (not self._has_real_images) + self.notes,
            "classes": {name: self._class(name) for name in self.verdicts},
            "layouts": self.layouts,
            "unmixing": self._unmixing(),
            "threshold": inverted and float(inverted.scores.mean()),
            "metrics": self.metrics,
            "held": self.held,
            "update": self.update,
            "checkpoints": list(self.checkpoints),
            "date": self.date,
            "engine": inverted and inverted.engine,
            "engines_passed_over": inverted.passed_over if inverted else {},
            "iterations": inverted and inverted.iterations,
            "chosen": inverted and inverted.chosen,
            "settings": self.settings,
            "priors": [
                {"class": name, "name": cell, "score": float(score)}
                for name, masks in (inverted.priors if inverted else {}).items()
                for cell, score in zip(masks.names, self.scores[name], strict=True)
            ],
            "single_cells": self._single_cells(),
        }

    def _class(self, name: str) -> dict[str, Any]:
        inverted, estimate = self.reconstruction, self.unmixed and self.unmixed.estimates[name]
        return {
            "score": inverted and float(self.scores[name].mean()),
            "trivial_scores": inverted and inverted.trivial(name),
            "share": estimate and estimate.share,
            "verdict": self.verdicts[name],
            "cleared": name in cleared(self.unmixed, self._decision),
            "interval": estimate and [estimate.low, estimate.high],
            "present_above": estimate and estimate.present_above,
            "deviation": estimate and estimate.deviation,
            "lowest_threshold": estimate and estimate.lowest,
            "absent_below": estimate and estimate.absent_below,
            "absent_means": estimate and estimate.absent_means,
            "priors": self.kinds.get(name),
            "layouts": self.prior_layouts.get(name),
            "resemblance": inverted and inverted.resemblance[name],
        }

    def _unmixing(self) -> dict[str, Any] | None:
        if not (unmixed := self.unmixed):
            return None
        calibrated = unmixed.calibrated
        imaging = {} if Items.kind in self.kinds.values() else unmixed.fitted.conditions.values()
        return {
            "fitted": {"optimiser": "adam" if unmixed.fitted.adam else "sgd", **imaging},
            "engine": unmixed.engine and unmixed.engine.engine,
            "engines_passed_over": unmixed.engine.passed_over if unmixed.engine else {},
            "evidence": {
                name: {"weight": weight, "misfit": calibrated.ratios[name]}
                for name, weight in calibrated.weights.items()
            },
            "objection": objection(unmixed),
            "other": calibrated.other,
            "residual": unmixed.residual,
            "steps": unmixed.steps,
            "distance": unmixed.distance,
            "defence": unmixed.defence,
            "rounds": unmixed.rounds,
            "replays": unmixed.replays,
            "guessed_recipe": unmixed.recipe,
            "imaging_explained": self.imaging and self.imaging.explained,
        }

    def _single_cells(self) -> dict[str, Any] | None:
        if not (cells := self.cells):
            return None
        ranked = sorted(zip(cells.masks.names, cells.scores.tolist(), strict=True), key=lambda cell: -cell[1])
        return {
            "class": cells.label,
            "rounds": cells.rounds,
            "cell_metrics": cell_metrics(cells.scores, self.cell_members),
            "cells": [{"name": name, "weight": weight} for name, weight in ranked],
        }
