"""The attack as a whole: from an update and the number of its images to pictures."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...core.errors import ComputationError
from ...core.progress import Progress
from ...core.task import Task
from ...core.update import State, Update
from ...data.candidates import Batch, Priors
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


@torch.no_grad()
def redraw(
    task: Task, update: Update, count: int, priors: Priors | None, labels: int, settings: Recovering,
    generator: np.random.Generator, progress: Progress,
) -> Redrawn:  # fmt: skip
    """Recover `count` images, with masks of labels up to `labels`. The task's model is on the device to compute on."""
    device = next(task.model.parameters()).device
    observed = observed_task(task, update, device)
    moved = {name: observed.model.get_parameter(name) for name in update.moved(task.model)}
    outputs = observed.logits(torch.rand(2, *task.image_shape, device=device))
    classes = outputs.shape[1] if outputs.ndim == 2 else 0

    def public(number: int) -> tuple[Tensor, Tensor]:
        samples: Batch = public_samples(priors, number, task.image_shape, labels, classes, generator)
        return samples.tensors(device)

    steps = find_steps(task, update, settings, *public(count))
    target, restarts = _row(update.difference(task.model), moved), settings.restarts
    weights = (_row(update.before, moved) - steps.fractions.to(target)[:, None] * target).repeat(restarts, 1)
    copies = (restarts * steps.batches, steps.size)

    def public_batches() -> tuple[Tensor, Tensor]:
        images, targets = (values.unflatten(0, copies) for values in public(copies[0] * copies[1]))
        pairs = zip(images, targets, strict=True)
        return images, torch.stack([errors_for(task, observed.logits(batch), wanted) for batch, wanted in pairs])

    progress("Whitening", 0, 1)
    slopes, engine = choose_slopes(observed, moved, weights, *public_batches())
    samples = torch.cat([slopes.at(weights, *public_batches())[0] for _ in range(-(-_SAMPLES // copies[0]))])
    if not samples.isfinite().all():
        raise ComputationError("The model's gradient is not finite. Check the checkpoints.")
    payload = Payload(task.model, parse_defence(update.defence))
    defended = payload.defence.changes_entries and not payload.defence.opaque
    noise = _row(payload.variance(update) if defended else {}, moved)
    if adam := not defended and looks_like_adam(target, samples, False):  # It divided each entry by about this.
        target = target * samples.square().mean(0).sqrt()
        noise = _LOST_TO_ADAM * target.square()
    match = Match(target, [value.shape for value in moved.values()], samples, noise, _OWN_PART[bool(classes)])
    progress("Whitening", 1, 1)

    greys = target.new_tensor(np.resize(_STARTS, restarts).repeat(steps.batches)).view(-1, 1, 1, 1, 1)
    images = greys * (1 + 0.12 * torch.randn(*copies, *task.image_shape, device=device))
    errors = 0.01 * torch.randn(*copies, *outputs.shape[1:], device=device)
    if classes:
        numbers = class_numbers(task, update, classes, steps.batches * steps.size).view(steps.batches, -1).to(device)
        errors = torch.stack([errors_for(task, outputs.new_zeros(steps.size, classes), row) for row in numbers])
        errors = (errors / errors.abs().max()).repeat(restarts, 1, 1)
    scales = torch.cat([value.norm().clamp_min(1).expand(value.numel()) for value in moved.values()])
    smoothing = _FOR_CLASSIFIERS if classes else _FOR_SEGMENTERS
    descent = Descent(
        slopes, match, weights, scales, images, errors, restarts, smoothing, _hidden_gain(observed, images[0])
    )
    most, done = _most_iterations(settings, images[: steps.batches]), 0
    for last in [int(_FIRST_CYCLE * most) + 1, most] if restarts > 1 and not settings.iterations else [most]:
        for iteration in range(done, last):
            likeness, outputs = descent.step((iteration - done) / (last - done))
            progress("Redrawing", iteration + 1, most)
        done, order = last, likeness.argsort(descending=True).tolist()
        by_restart = images.unflatten(0, (restarts, -1)).flatten(1, 2).numpy(force=True)
        agreement = float(matched(*by_restart[order[:2]])[1].mean()) if restarts > 1 else None
        if agreement and agreement > _SETTLED:
            break
    progress("Redrawing", done, done)

    best = slice(order[0] * steps.batches, (order[0] + 1) * steps.batches)
    pictures = (images[best] * _contrast(observed, update, steps, images[best])).clamp(0, 1).flatten(0, 1)
    errors, outputs = errors[best].flatten(0, 1), outputs[best].flatten(0, 1)
    found = (
        (functional.pad(errors, (1, 0)) if classes == 1 else errors).argmin(1)
        if classes
        else masks_from(task, outputs, errors, labels)
    )
    kept = errors.flatten(1).norm(dim=1).argsort(descending=True)[:count].sort().values  # A last batch may be short.
    return Redrawn(
        pictures[kept].numpy(force=True), found[kept].numpy(force=True), float(likeness.max()), agreement, steps, adam,
        done, engine,
    )  # fmt: skip
