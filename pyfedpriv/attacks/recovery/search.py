"""The attack as a whole: from an update and the number of its images to pictures."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...core.errors import ComputationError
from ...core.progress import Progress
from ...core.task import Task
from ...core.update import State, Update
from ...data.candidates import Priors
from ...data.textures import public_samples
from ...defences import parse_defence
from ...defences.payload import Payload
from ...engine.race import Choice
from ...settings import Recovering
from ..inversion.objective import observed_task
from ..unmixing.regression import looks_like_adam
from .descent import LEVEL, Descent, Smoothing
from .labels import class_numbers, errors_for, masks_from
from .likeness import matched
from .slopes import choose_slopes
from .steps import Steps, find_steps
from .whitening import Match

_SAMPLES = 24  # Gradients of public images that the whitening is fitted to.
_FIRST_CYCLE = 0.3  # Of the iterations. If the restarts agree after it, the rest is not needed.
_SETTLED = 0.97  # The correlation between two restarts' images.
_ITERATIONS, _MOST_WORK = 1100, 8800  # For one image; and at most so many iterations times images of 32 pixels.
_OWN_PART = (2.0, 0.0)  # In the whitening of a segmenter and of a classifier.
_LOST_TO_ADAM = 0.1  # It keeps little of an entry's size, which counts as noise of this share.
_STARTS = (LEVEL, 0.15, 0.7)  # The greys that restarts begin with, by turns.
_FOR_SEGMENTERS, _FOR_CLASSIFIERS = Smoothing(0.4, 0.1), Smoothing(0.5, 0, 0.1)


@dataclass(frozen=True)
class Redrawn:
    """The best restart's images in 0..1, as (count, channels, height, width), and their masks or class numbers.

    `likeness` is its whitened cosine with the update. `agreement` is its correlation with the next best, if there is
    one.
    """

    images: np.ndarray
    labels: np.ndarray
    likeness: float
    agreement: float | None
    steps: Steps
    adam: bool
    iterations: int
    engine: Choice


def _row(state: State, like: State) -> Tensor:
    parts = [
        state[name].to(value).flatten() if name in state else value.new_zeros(value.numel())
        for name, value in like.items()
    ]
    return torch.cat(parts).detach()


def _contrast(task: Task, update: Update, steps: Steps, images: Tensor) -> float:
    """What to multiply the images by. A normalisation hides that from the gradient, but not from its statistics."""
    first = next(((name, m) for name, m in task.model.named_modules() if isinstance(m, nn.BatchNorm2d)), None)
    if not first or (key := f"{first[0]}.running_var") not in update.sent or not first[1].momentum:
        return 1.0
    kept, seen = (1 - first[1].momentum) ** (steps.batches * steps.epochs), []
    variances = (update.sent[key] - kept * update.before[key]).to(images) / (1 - kept)
    with first[1].register_forward_pre_hook(lambda _, given: seen.append(given[0].var((0, 2, 3)))):
        for batch in images:
            task.logits(batch)
    return float((variances / torch.stack(seen).mean(0)).median().nan_to_num(1).clamp(0.04, 4).sqrt()) if seen else 1.0


def _hidden_gain(task: Task, like: Tensor) -> tuple[int, ...]:
    """The axes of a stack of batches over which one factor changes no output: each image's, each batch's, or none."""
    images = torch.rand(2, *like.shape[1:], device=like.device)
    outputs = task.logits(images)
    for axes, factors in (((2, 3, 4), [0.5, 0.8]), ((1, 2, 3, 4), [0.5, 0.5])):
        change = task.logits(images * images.new_tensor(factors).view(2, 1, 1, 1)) - outputs
        if change.norm() < 0.02 * outputs.std() * outputs.numel() ** 0.5:
            return axes
    return ()


def _most_iterations(settings: Recovering, images: Tensor) -> int:
    pieces = images[..., 0, :, :].numel() / 32**2
    return settings.iterations or int(max(150, min(_ITERATIONS * pieces**0.5, _MOST_WORK / pieces)))


class _Search:
    """One update's search. A copy of the model is one batch of one restart."""

    def __init__(
        self, task: Task, update: Update, count: int, priors: Priors | None, labels: int, settings: Recovering,
        generator: np.random.Generator,
    ) -> None:  # fmt: skip
        self._task, self._update, self._count, self._settings = task, update, count, settings
        self._priors, self._labels, self._generator = priors, labels, generator
        self._device = next(task.model.parameters()).device
        self._observed = observed_task(task, update, self._device)
        self._moved: State = {name: self._observed.model.get_parameter(name) for name in update.moved(task.model)}
        self._output_shape = self._observed.logits(torch.rand(2, *task.image_shape, device=self._device)).shape[1:]
        self._classes = self._output_shape[0] if len(self._output_shape) == 1 else 0
        """A classifier's number of outputs, and 0 for a segmenter."""

        self._steps = find_steps(task, update, settings, *self._public(count))
        self._copies = (settings.restarts * self._steps.batches, self._steps.size)
        self._change = _row(update.difference(task.model), self._moved)
        on_the_way = _row(update.before, self._moved) - self._steps.fractions.to(self._change)[:, None] * self._change
        self._weights = on_the_way.repeat(settings.restarts, 1)
        self._slopes, self._engine = choose_slopes(self._observed, self._moved, self._weights, *self._public_batches())
        self._match, self._adam = self._whitened()

    def _public(self, count: int) -> tuple[Tensor, Tensor]:
        shape = self._task.image_shape
        samples = public_samples(self._priors, count, shape, self._labels, self._classes, self._generator)
        return samples.tensors(self._device)

    def _public_batches(self) -> tuple[Tensor, Tensor]:
        """Images for every copy, and their errors."""
        images, targets = (values.unflatten(0, self._copies) for values in self._public(math.prod(self._copies)))
        pairs = zip(images, targets, strict=True)
        return images, torch.stack(
            [errors_for(self._task, self._observed.logits(batch), wanted) for batch, wanted in pairs]
        )

    def _whitened(self) -> tuple[Match, bool]:
        """The match with the update, and whether that looks like Adam's."""
        turns = math.ceil(_SAMPLES / len(self._weights))
        samples = torch.cat([self._slopes.at(self._weights, *self._public_batches())[0] for _ in range(turns)])
        if not samples.isfinite().all():
            raise ComputationError("The model's gradient is not finite. Check the checkpoints.")
        payload = Payload(self._task.model, parse_defence(self._update.defence))
        defended = payload.defence.changes_entries and not payload.defence.opaque
        target, noise = self._change, _row(payload.variance(self._update) if defended else {}, self._moved)
        if adam := not defended and looks_like_adam(target, samples, False):
            target = target * samples.square().mean(0).sqrt()  # Adam divided each entry by about this.
            noise = _LOST_TO_ADAM * target.square()
        shapes = [value.shape for value in self._moved.values()]
        return Match(target, shapes, samples, noise, _OWN_PART[bool(self._classes)]), adam

    def _first_errors(self) -> Tensor:
        """Noise for a segmenter. For a classifier, those of the labels that its last layer shows."""
        errors, steps = 0.01 * torch.randn(*self._copies, *self._output_shape, device=self._device), self._steps
        if not self._classes:
            return errors
        numbers = class_numbers(self._task, self._update, self._classes, steps.batches * steps.size).to(self._device)
        errors = torch.stack(
            [errors_for(self._task, 0 * errors[0], batch) for batch in numbers.view(steps.batches, -1)]
        )
        return (errors / errors.abs().max()).repeat(self._settings.restarts, 1, 1)

    def _descent(self) -> Descent:
        restarts = self._settings.restarts
        greys = self._change.new_tensor(np.resize(_STARTS, restarts).repeat(self._steps.batches)).view(-1, 1, 1, 1, 1)
        images = greys * (1 + 0.12 * torch.randn(*self._copies, *self._task.image_shape, device=self._device))
        scales = torch.cat([value.norm().clamp_min(1).expand(value.numel()) for value in self._moved.values()])
        return Descent(
            self._slopes, self._match, self._weights, scales, images, self._first_errors(), restarts,
            _FOR_CLASSIFIERS if self._classes else _FOR_SEGMENTERS, _hidden_gain(self._observed, images[0]),
        )  # fmt: skip

    def _pictures(self, images: Tensor, errors: Tensor, outputs: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """The images and labels of one restart. Its last batch may have more places than the client filled."""
        images = (images * _contrast(self._observed, self._update, self._steps, images)).clamp(0, 1).flatten(0, 1)
        errors, outputs = errors.flatten(0, 1), outputs.flatten(0, 1)
        if self._classes:
            labels = functional.pad(errors, (int(self._classes == 1), 0)).argmin(1)
        else:
            labels = masks_from(self._task, outputs, errors, self._labels)
        filled = errors.flatten(1).norm(dim=1).argsort(descending=True)[: self._count].sort().values
        return images[filled].numpy(force=True), labels[filled].numpy(force=True)

    def run(self, progress: Progress) -> Redrawn:
        descent, restarts, done = self._descent(), self._settings.restarts, 0
        most = _most_iterations(self._settings, descent.images[: self._steps.batches])
        may_settle = restarts > 1 and not self._settings.iterations
        for last in [int(_FIRST_CYCLE * most) + 1, most] if may_settle else [most]:
            for iteration in range(done, last):
                likeness, outputs = descent.step((iteration - done) / (last - done))
                progress("Redrawing", iteration + 1, most)
            done, order = last, likeness.argsort(descending=True).tolist()
            by_restart = descent.images.unflatten(0, (restarts, -1)).flatten(1, 2).numpy(force=True)
            agreement = float(matched(*by_restart[order[:2]])[1].mean()) if restarts > 1 else None
            if agreement and agreement > _SETTLED:
                break
        progress("Redrawing", done, done)
        best = (values.unflatten(0, (restarts, -1))[order[0]] for values in (descent.images, descent.errors, outputs))
        return Redrawn(
            *self._pictures(*best), float(likeness.max()), agreement, self._steps, self._adam, done, self._engine
        )


@torch.no_grad()
def redraw(
    task: Task, update: Update, count: int, priors: Priors | None, labels: int, settings: Recovering,
    generator: np.random.Generator, progress: Progress,
) -> Redrawn:  # fmt: skip
    """Recover `count` images, with masks of labels up to `labels`. The task's model is on the device to compute on."""
    progress("Whitening", 0, 1)
    search = _Search(task, update, count, priors, labels, settings, generator)
    progress("Whitening", 1, 1)
    return search.run(progress)
