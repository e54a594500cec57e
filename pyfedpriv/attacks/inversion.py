"""Gradient inversion guided by layout priors: one image for each prior, whose gradient looks like the update."""

import copy
import dataclasses
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..data.masks import Priors
from ..errors import ComputationError, InputError
from ..plugins import blaming, load_function
from ..progress import Progress, silent
from ..scoring.dice import binarise, dice
from ..seeds import torch_stream
from ..settings import Inversion
from ..task import Task
from ..update import Update
from . import stopping
from .descent import descend, starting_images
from .engines.selection import choose_engine
from .expected import centred, class_gradient, resemblance
from .objective import Objective, Term, build_objective, observed_task


@dataclass(frozen=True)
class Reconstruction:
    """The priors that were inverted, class after class, and what came of each."""

    priors: Priors
    images: np.ndarray
    binarised: np.ndarray
    scores: np.ndarray
    resemblance: dict[str, float]
    engine: str
    iterations: int | None = None
    passed_over: dict[str, str] = field(default_factory=dict)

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
    expected = {name: class_gradient(objective, masks, seed) for name, masks in priors.items()}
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
    priors = {name: masks.shuffled(seed, "priors") for name, masks in priors.items()}
    chosen = {name: masks[: settings.per_class] for name, masks in priors.items()}
    pixels = np.concatenate([masks.pixels for masks in chosen.values()])
    masks = torch.from_numpy(pixels)[:, None].to(device, torch.float32)

    def scored(images: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        found = images.cpu().numpy()
        if not np.isfinite(found).all():
            raise ComputationError("The inversion diverged. Lower the weights of its terms, or raise the assumed rate.")
        binarised = binarise(found, settings.blur, settings.morphology)
        return found, binarised, dice(binarised, pixels)

    with torch_stream(seed, "attack"), torch.enable_grad():
        progress("Checking the engine", 0, 1)
        objective, resemblances = prepare(task, update, priors, settings, seed, device)
        if settings.attack:
            images = _users_attack(settings.attack, task, update, masks)
            progress("Checking the engine", 1, 1)
            return Reconstruction(chosen, *scored(images), resemblances, settings.attack)
        # Not on the grey start itself, where a normalisation divides by nearly nothing and no iteration looks.
        probes = starting_images(pixels, task.image_shape, "random", seed).to(device)
        engine, passed_over = choose_engine(objective, probes, masks)
        progress("Checking the engine", 1, 1)

        images = starting_images(pixels, task.image_shape, settings.start, seed).to(device)
        most, history = settings.iterations or stopping.MOST_ITERATIONS, []
        progress("Inverting", 0, most)
        for done, _ in zip(range(1, most + 1), descend(engine, images, masks, settings, seed), strict=False):
            if settings.iterations is None and done % stopping.EVERY == 0:
                history.append(scored(images)[2])
                if stopping.settled(history):
                    progress("Inverting", done, done)
                    break
            progress("Inverting", done, most)
    return Reconstruction(chosen, *scored(images), resemblances, engine.engine.name, done, passed_over)
