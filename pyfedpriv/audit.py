"""One update and some priors in, a result out."""

import copy
import dataclasses

import torch

from .attacks.inversion import invert
from .data.masks import Priors, size_text
from .devices import choose_device
from .errors import InputError
from .progress import Progress, silent
from .scoring.result import Result
from .settings import Inversion
from .task import Task, check_segmenter
from .update import Update


def attack(
    task: Task,
    update: Update,
    priors: Priors,
    settings: Inversion | None = None,
    *,
    seed: int = 0,
    device: str | torch.device = "auto",
    progress: Progress = silent,
) -> Result:
    """Infer which class of priors the update was trained on. The model and random state are left as they were."""
    settings, device = settings or Inversion(), choose_device(device)
    if len(priors) < 2:
        raise InputError("The attack compares classes of priors. Give at least two.")
    for name, masks in priors.items():
        if masks.shape != task.image_shape[1:]:
            raise InputError(
                f"The priors of {name} are {size_text(masks.shape)} pixels, but the model was trained on "
                f"{size_text(task.image_shape)}. Give priors of that size, or --size {task.image_shape[-1]}."
            )
    update.check(task.model)
    task = dataclasses.replace(task, model=copy.deepcopy(task.model).to(device, torch.float32))
    check_segmenter(task)
    found = invert(task, update, priors, settings, seed=seed, device=device, progress=progress)
    about = {"round": update.round, "clients": list(update.clients), "simulated": False}
    return Result(found, {**settings.flat(), "seed": seed, "device": str(device)}, about)
