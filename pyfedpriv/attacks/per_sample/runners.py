"""Ways to run many batches through the model for their per-sample gradients, and the choice between them.

The engine's kernels take a batch for each core, or many on a GPU. There, torch's own operations on many batches in one
pass are their rival. Either is used only if it agrees with the plain way on this very model.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby, islice
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.devices import tensor_float
from ...core.update import State
from ...engine.plan import kernels_name
from ...engine.race import Choice, Entrant, race, require_agreement, seconds_of, shapes_of
from ...engine.tracing import UnsupportedError, saved_bytes
from .by_rules import ImageGradients
from .planned import PlannedGradients

Part = tuple[Tensor, Tensor]
"""The images that a client takes one step on, and their labels."""

PLAIN = "plain autograd"
MOST_TOGETHER = 32  # Batches in one pass on a GPU. Not tuned on a card.


class Trial(NamedTuple):
    """A few images, what the plain way makes of them, and the memory that one needs."""

    part: Part
    gradients: State
    moments: State
    image_bytes: float


@tensor_float(False)  # Its rounding would hide whether another way agrees.
def trial(plain: ImageGradients, part: Part) -> Trial:
    # Besides what torch saves, the taps keep each layer's input, and the backward pass needs room.
    return Trial(part, *plain(*part), 1.5 * saved_bytes(plain.task.logits, part[0]) / len(part[0]) + 1)


def in_one_pass(plain: ImageGradients, images: Tensor, labels: Tensor) -> tuple[State, State]:
    """The plain way on several batches at once, with the arguments and results of `PlannedGradients`."""
    count = len(images)
    gradients, moments = (
        {name: rows.unflatten(0, (-1, count)).transpose(0, 1) for name, rows in result.items()}
        for result in plain(images.transpose(0, 1).flatten(0, 1), labels.transpose(0, 1).flatten(0, 1), count)
    )
    return gradients, moments


class Runner:
    """Gives the result of `ImageGradients` for each part, in order. Up to `most` parts of one size go through `way`."""

    def __init__(self, way: Callable[[Tensor, Tensor], tuple[State, State]], most: int) -> None:
        self.way = way
        self.most = most
        self.choice = Choice(PLAIN)

    def __call__(self, parts: Iterable[Part]) -> Iterator[tuple[State, State]]:
        for _, alike in groupby(parts, lambda part: len(part[0])):
            while group := list(islice(alike, self.most)):
                results = self.way(*map(torch.stack, zip(*group, strict=True)))
                for index in range(len(group)):
                    gradients, moments = ({name: rows[index] for name, rows in result.items()} for result in results)
                    yield gradients, moments

    def reload(self) -> None:
        """Call it when the model's weights have changed."""
        if isinstance(self.way, PlannedGradients):
            self.way.reload()


def _checked(runner: Runner, plain: ImageGradients, trial: Trial) -> Runner:
    """The trial's images must not notice the company of very different ones."""
    images, labels = trial.part
    (gradients, moments), _ = runner([trial.part, (3 * images.flip(3) - 4, labels.flip(0))])
    expected = trial.gradients
    if plain.columns is not None:
        expected = {name: expected[name][:, columns] for name, columns in plain.columns.items()}
    require_agreement(gradients, expected)
    require_agreement(moments, trial.moments)
    return runner


def fastest(plain: ImageGradients, trial: Trial, batch: int, budget: float, steady: bool = True) -> Runner:
    """For parts of `batch` images, within `budget` bytes. Weights that are not `steady` may be reloaded."""
    device = trial.part[0].device
    room = max(1, int(budget // (batch * trial.image_bytes)))  # For so many parts at once.
    most = min(room, MOST_TOGETHER if device.type == "cuda" else torch.get_num_threads())

    def on_kernels() -> Runner:
        if plain.general:
            raise UnsupportedError(f"there is no kernel for the per-sample gradients of {plain.general[0]}")
        return _checked(Runner(PlannedGradients(plain, list(trial.gradients), most, steady), most), plain, trial)

    def seconds(runner: Runner) -> float:
        images, labels = (values[torch.arange(batch) % len(values)] for values in trial.part)
        return seconds_of(lambda: list(runner([(images, labels)] * most)), device)

    rivals: list[Entrant[Runner]] = [(kernels_name(device), on_kernels)]
    if device.type == "cuda":
        rivals.append(("cuDNN in TF32", partial(_checked, Runner(partial(in_one_pass, plain), most), plain, trial)))
    job = ("per-sample gradients", shapes_of(plain.task.model), batch, tuple(trial.part[0].shape[1:]))
    winner = race(rivals, [], device, seconds, job, PLAIN)
    runner = winner.way or Runner(partial(in_one_pass, plain), 1)
    runner.choice = winner.choice
    return runner
