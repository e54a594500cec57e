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
from ...settings import TUNED, Inversion
from . import stopping, tuning
from .descent import descend, starting_images
from .dice import binarise, dice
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
        return np.repeat(list(self.priors), [len(masks) for masks in self.priors.values()])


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


def _settle(
    objective: Objective, pixels: np.ndarray, masks: Tensor, seed: int, progress: Progress
) -> tuple[np.ndarray, dict[str, Any]]:
    """The images when their scores have settled, and how they came about."""
    settings, shape = objective.settings, objective.task.image_shape
    progress("Checking the engine", 0, 1)
    # Not on the grey start itself, where a normalisation divides by nearly nothing and no iteration looks.
    probes = starting_images(pixels, shape, "random", seed).to(masks.device)
    engine, passed_over = choose_engine(objective, probes, masks)
    progress("Checking the engine", 1, 1)

    images = starting_images(pixels, shape, settings.start, seed).to(masks.device)
    most, history = settings.iterations or stopping.MOST_ITERATIONS, []
    progress("Inverting", 0, most)
    for done, _ in zip(range(1, most + 1), descend(engine, images, masks, settings, seed), strict=False):
        if settings.iterations is None and done % stopping.EVERY == 0:
            history.append(dice(binarise(_finite(images), settings.blur, settings.morphology), pixels))
            if stopping.settled(history):
                progress("Inverting", done, done)
                break
        progress("Inverting", done, most)
    return _finite(images), {"engine": engine.engine.name, "iterations": done, "passed_over": passed_over}


def _finite(images: Tensor) -> np.ndarray:
    if not images.isfinite().all():
        raise ComputationError("The inversion diverged. Lower the weights of its terms, or raise the assumed rate.")
    return images.cpu().numpy()


def invert(
    task: Task,
    update: Update,
    priors: Priors,
    settings: Inversion,
    leading: list[str] | None = None,
    *,
    seed: int,
    device: torch.device,
    progress: Progress = silent,
) -> Reconstruction:
    """Reconstruct an image for each prior, and score it against that prior's mask.

    `leading` guides the tuning: classes that other evidence points to, or else the one with the nearest gradient.
    """
    priors = {name: masks.shuffled(seed, "priors") for name, masks in priors.items()}
    # Only a mask with both a foreground and a background has a Dice score worth comparing.
    inverted = {
        name: own[own.patterned() or slice(None)][: settings.per_class or _PER_CLASS] for name, own in priors.items()
    }
    pixels = np.concatenate([masks.pixels for masks in inverted.values()])
    masks = torch.from_numpy(pixels)[:, None].to(device, torch.float32)
    tried = []
    with torch_stream(seed, "attack"), torch.enable_grad():
        objective, resemblances = prepare(task, update, priors, settings, seed, device)
        for scorings in tuning.settings_to_try(settings):
            how: dict[str, Any] = {"engine": settings.attack}
            if settings.attack:
                images = _finite(_users_attack(settings.attack, task, update, masks))
            else:
                images, how = _settle(
                    dataclasses.replace(objective, settings=scorings[0]), pixels, masks, seed, progress
                )
            for scoring in scorings:
                found = binarise(images, scoring.blur, scoring.morphology)
                chosen = {name: getattr(scoring, name) for name in TUNED}
                tried.append(Reconstruction(inverted, images, found, dice(found, pixels), resemblances, chosen, **how))
    leaders = np.isin(
        tried[0].classes, [max(resemblances, key=resemblances.__getitem__)] if leading is None else leading
    )
    return dataclasses.replace(max(tried, key=lambda each: tuning.separation(each.scores, leaders)), tried=len(tried))
