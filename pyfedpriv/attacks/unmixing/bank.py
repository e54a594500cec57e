"""The bank: batches drawn from each class of priors, and the effect that each would have on an update."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import cycle

import numpy as np
import torch

from ...chips.sem.conditions import Conditions
from ...core.devices import on_device
from ...core.seeds import stream
from ...data.candidates import Appearance, Batch, Candidates, Draw, bent, rendered_twins
from ...shadow.features import Effects
from .constants import BATCH
from .probe import Probe, joined
from .rendering import rendering_on


@dataclass(frozen=True)
class Bank:
    """Simulated effects, with each row's class and fold. No source of priors is in two folds.

    A row stands for `images` images. The decoys, if any, are the class after the priors'. Where only some classes
    have real images, those have `twins`: rows rendered from their masks, under the class -1.
    """

    effects: Effects
    classes: np.ndarray
    folds: np.ndarray
    twins: list[int] = field(default_factory=list)
    images: int = 1


def decoys(draws: list[Draw], generator: np.random.Generator) -> Draw:
    """Priors turned and bent until they are no layouts. Pictures of something else then have a class to go to."""
    turns = cycle(draws)

    def draw(count: int, conditions: Appearance) -> Batch:
        masks = np.stack([bent(next(turns)(1, conditions).masks[0], generator) for _ in range(count)])
        return Batch(conditions.fed(conditions.render(masks, generator)), masks)

    return draw


def sketch(probe: Probe, classes: list[Candidates], conditions: Conditions, seed: int) -> Bank:
    """A bank of one batch for each class, enough to compare conditions. All conditions see the same priors."""
    twins = rendered_twins(classes)
    draws = [
        examples.batches(stream(seed, "sketch", index)) for index, examples in (*enumerate(classes), *twins.items())
    ]
    labels = np.repeat([*range(len(classes)), *[-1] * len(twins)], BATCH)
    conditions = rendering_on(probe.device, conditions)
    effects = joined(list(probe.each(draw(BATCH, conditions) for draw in draws)))
    return Bank(effects, labels, 0 * labels, list(twins))


def simulate(
    probe: Probe, folds: list[list[Candidates]], conditions: Conditions, batches: int, whole: bool, seed: int,
    progress: Callable[[int, int], None],
) -> Bank:  # fmt: skip
    """A bank of that many batches for each fold and class, with a row for each image or for each `whole` batch.

    An image's effect depends on its company under BatchNorm, so a class's last batch is half of another class.
    """
    generator, count, plans = stream(seed, "bank"), len(folds[0]), []
    for fold, classes in enumerate(folds):
        draws, twins = [examples.batches(generator) for examples in classes], rendered_twins(classes)
        plans += [
            [(label, draw)] for label, draw in enumerate([*draws, decoys(draws, generator)]) for _ in range(batches - 1)
        ]
        plans += [[(-1, draw)] for twin in twins.values() for draw in [twin.batches(generator)] * (batches - 1)]
        for first in () if whole else range(count):
            plans.append([(index, draws[index]) for index in (first, (first + 1 + fold % (count - 1)) % count)])

    def drawn(plan: list[tuple[int, Draw]]) -> Batch:
        near = rendering_on(probe.device, conditions.jittered(generator))
        parts = zip(*(draw(BATCH // len(plan), near) for _, draw in plan), strict=True)
        return Batch(*(torch.cat([on_device(values, probe.device).float() for values in part]) for part in parts))  # type: ignore[arg-type]

    rows = []
    for effects in probe.each(map(drawn, plans)):
        rows.append(Effects(*(part.mean(0, keepdim=True) for part in effects)) if whole else effects)
        progress(len(rows), len(plans))
    labels = [index for plan in plans for index, _ in plan for _ in range(1 if whole else BATCH // len(plan))]
    places = np.arange(len(folds)).repeat(len(labels) // len(folds))
    return Bank(joined(rows), np.array(labels), places, list(twins), BATCH if whole else 1)
