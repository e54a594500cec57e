"""Gradient inversion guided by layout priors: one image for each prior, whose gradient looks like the update."""

import copy
import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.errors import ComputationError, InputError
from ...core.plugins import blaming, load_function
from ...core.progress import Progress, silent
from ...core.seeds import torch_stream
from ...core.task import Task
from ...core.update import Update
from ...data.candidates import Priors, rendered_twins
from ...engine.race import Choice
from ...settings import TUNED, Inversion
from . import stopping, tuning
from .descent import descend, starting_images
from .dice import binarise, dice, trivial_scores
from .engines.chunks import Chunked
from .engines.selection import choose_engine
from .expected import centred, class_gradient, resemblance
from .objective import Objective, Term, build_objective, observed_task

_PER_CLASS = 25


@dataclass(frozen=True)
class Reconstruction:
    """The priors that were inverted, class after class, and what came of each. `chosen` is the best of `tried`."""

    priors: Priors
    images: np.ndarray
    binarised: np.ndarray
    scores: np.ndarray
    resemblance: dict[str, float]
    chosen: dict[str, float]
    engine: str
    iterations: int | None = None
    passed_over: dict[str, str] = field(default_factory=dict)
    tried: int = 1

    @property
    def classes(self) -> np.ndarray:
        return _classes(self.priors)

    def trivial(self, name: str) -> dict[str, float]:
        """What `noise` and an all-`white` picture score on a class's priors, under the same post-processing."""
        return trivial_scores(self.priors[name].pixels, int(self.chosen["blur"]), int(self.chosen["morphology"]))


def _classes(priors: Priors) -> np.ndarray:
    return np.repeat(list(priors), [len(masks) for masks in priors.values()])


def _checked_term(reference: str) -> Term:
    function = load_function(reference)

    def term(images: Tensor, masks: Tensor, logits: Tensor) -> Tensor:
        with blaming(f"{reference} failed when called with (images, masks, logits)"):
            value = function(images, masks, logits)
        if not isinstance(value, Tensor) or value.shape != (len(images),):
            raise InputError(f"{reference} must return a tensor with one loss for each image, of shape (priors,).")
        return value

    return term


def prepare(
    task: Task, update: Update, priors: Priors, settings: Inversion, seed: int, device: torch.device
) -> tuple[Objective, dict[str, float]]:
    """What to minimise, and how much the update resembles each class's own gradient."""
    mask = next(iter(priors.values())).pixels[:1]
    image = starting_images(mask, task.image_shape, "random", seed).to(device)
    term = _checked_term(settings.term) if settings.term else None
    objective = build_objective(task, update, settings, image, torch.from_numpy(mask)[:, None].to(image), term)
    twins = rendered_twins(priors.values())  # So that no class resembles the update merely by being real.
    trained = objective  # A class's gradient is the one that a client would get, in training mode.
    if settings.statistics == "running":
        trained = dataclasses.replace(objective, task=observed_task(task, update, device))
    expected = {name: class_gradient(trained, twins.get(at, priors[name]), seed) for at, name in enumerate(priors)}
    resemblances = {name: resemblance(objective.target, gradient) for name, gradient in expected.items()}
    if not np.isfinite(list(resemblances.values())).all():
        raise ComputationError("The model's gradient at the starting weights is not finite. Check the checkpoints.")
    if settings.centre:
        objective = dataclasses.replace(
            objective, target=centred(objective.target, list(expected.values()), settings.centre)
        )
    return objective, resemblances


def _users_attack(reference: str, task: Task, update: Update, masks: Tensor) -> Tensor:
    function, wanted = load_function(reference), (len(masks), *task.image_shape)
    with blaming(f"{reference} failed when called with (task, update, masks)"):
        images = function(observed_task(task, update, masks.device), copy.deepcopy(update), masks.clone())
    if not isinstance(images, Tensor) or images.shape != wanted or not images.isfinite().all():
        raise InputError(f"{reference} must return a finite tensor of shape {wanted}: an image for each mask.")
    return images.detach().float().clamp(0, 1)


class _Descents:
    """Inverts the same priors at any lambda_dummy. The engine for the latest one is kept."""

    def __init__(self, objective: Objective, pixels: np.ndarray, masks: Tensor, seed: int, progress: Progress) -> None:
        self._objective, self._pixels, self._masks, self._seed = objective, pixels, masks, seed
        self._progress, self._settings = progress, objective.settings
        self._engines: dict[float, tuple[Chunked, Choice]] = {}

    def _start(self, start: str) -> Tensor:
        return starting_images(self._pixels, self._objective.task.image_shape, start, self._seed).to(self._masks.device)

    def _engine(self, weight: float) -> tuple[Chunked, Choice]:
        if weight not in self._engines:
            self._engines.clear()
            settings = dataclasses.replace(self._settings, lambda_dummy=weight)
            self._progress("Checking the engine", 0, 1)
            # Not on the grey start itself, where a normalisation divides by nearly nothing and no iteration looks.
            self._engines[weight] = choose_engine(
                dataclasses.replace(self._objective, settings=settings), self._start("random"), self._masks
            )
            self._progress("Checking the engine", 1, 1)
        return self._engines[weight]

    def settle(self, settings: Inversion) -> tuple[np.ndarray, dict[str, Any]]:
        """The images when their scores have settled, and how they came about."""
        engine, choice = self._engine(settings.lambda_dummy)
        images, most, history = self._start(settings.start), settings.iterations or stopping.MOST_ITERATIONS, []
        steps = descend(engine, images, self._masks, settings, self._seed, engine.graphed)
        self._progress("Inverting", 0, most)
        for done, _ in zip(range(1, most + 1), steps, strict=False):
            if settings.iterations is None and done % stopping.EVERY == 0:
                history.append(dice(binarise(_finite(images), settings.blur, settings.morphology), self._pixels))
                if stopping.settled(history):
                    self._progress("Inverting", done, done)
                    break
            self._progress("Inverting", done, most)
        return _finite(images), {"engine": choice.engine, "iterations": done, "passed_over": choice.passed_over}


def _finite(images: Tensor) -> np.ndarray:
    if not images.isfinite().all():
        raise ComputationError("The inversion diverged. Lower the weights of its terms, or raise the assumed rate.")
    return images.cpu().numpy()


def invert(
    task: Task,
    update: Update,
    priors: Priors,
    settings: Inversion,
    *,
    seed: int,
    device: torch.device,
    progress: Progress = silent,
) -> Reconstruction:
    """Reconstruct an image for each prior, and score it against that prior's mask."""
    priors = {name: masks.shuffled(seed, "priors") for name, masks in priors.items()}
    # Only a mask with both a foreground and a background has a Dice score worth comparing.
    inverted = {
        name: examples[examples.patterned() or slice(None)][: settings.per_class or _PER_CLASS]
        for name, examples in priors.items()
    }
    pixels = np.concatenate([masks.pixels for masks in inverted.values()])
    masks = torch.from_numpy(pixels)[:, None].to(device, torch.float32)
    tried, classes = [], _classes(inverted)
    with torch_stream(seed, "attack"), torch.enable_grad():
        objective, resemblances = prepare(task, update, priors, settings, seed, device)
        leaders = np.isin(classes, [max(resemblances, key=resemblances.__getitem__)])
        descents = _Descents(objective, pixels, masks, seed, progress)
        for scorings in tuning.settings_to_try(settings):
            how: dict[str, Any] = {"engine": settings.attack}
            if settings.attack:
                images = _finite(_users_attack(settings.attack, task, update, masks))
            else:
                images, how = descents.settle(scorings[0])
            for scoring in scorings:
                binary = binarise(images, scoring.blur, scoring.morphology)
                chosen = {name: getattr(scoring, name) for name in TUNED}
                tried.append(
                    Reconstruction(inverted, images, binary, dice(binary, pixels), resemblances, chosen, **how)
                )
    best = max(tried, key=lambda candidate: tuning.separation(candidate.scores, leaders))
    return dataclasses.replace(best, tried=len(tried))
