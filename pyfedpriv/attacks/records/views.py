"""Views: the candidates as the client's training would show them to the model, normalised and augmented."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...chips.sem.conditions import Conditions
from ...core.errors import InputError
from ...core.progress import Progress
from ...core.task import Task
from ...data.candidates import Candidates
from ...models.recipes import contained, recipe_title
from .constants import RENDERS, SAME_VIEW, VIEW_STEPS, VIEWS
from .observing import RecipeObserver

View = tuple[Tensor, Tensor]
"""One picture of every candidate, and the labels that go with them."""


def as_trained(view: View, chosen: Tensor, device: torch.device) -> View:
    """A batch of it. Masks are stored small, and a loss takes them as floats. Class numbers stay whole."""
    images, labels = (side[chosen].to(device) for side in view)
    return images.float(), labels if labels.ndim == 1 else labels.float()


def rendered(groups: list[Candidates], conditions: Conditions, generator: np.random.Generator) -> list[View]:
    """Masks under the fitted imaging, with fresh noise in each view."""
    draws = [[group.batches(generator)(len(group), conditions) for group in groups] for _ in range(RENDERS)]
    sides = [
        [torch.from_numpy(np.concatenate(side))[:, None] for side in zip(*batches, strict=True)] for batches in draws
    ]
    return [(images, masks) for images, masks in sides]


def _distinct(views: list[View]) -> list[View]:
    """Without those that repeat an earlier one at another brightness, or that have another size than the first."""
    views = [view for view in views if view[0].shape == views[0][0].shape]
    rows = torch.stack([inputs.flatten() for inputs, _ in views])
    rows = functional.normalize(rows - rows.mean(1, keepdim=True))
    repeats = (rows @ rows.T > SAME_VIEW).tril(-1).any(1).tolist()
    return [view for view, repeat in zip(views, repeats, strict=True) if not repeat]


def replayed(task: Task, views: list[View], size: int, seed: int, progress: Progress) -> list[View]:
    """Replay the task's recipe on each candidate, for a client of that `size`. The views are the model's own inputs."""
    observer, count, by_candidate = RecipeObserver(task), len(views[0][0]), []
    device, steps = next(task.model.parameters()).device, VIEW_STEPS
    with contained(recipe_title(task), seed):
        for index in range(count):
            progress("Replaying the training on each candidate", index, count)
            examples = (as_trained(view, torch.tensor([index]), device) for view in views[:VIEWS])
            shown = [
                observer.replay(image, label, size, steps if len(views) == 1 else 1) for (image,), (label,) in examples
            ]
            distinct = _distinct([view for some in shown for view in some])[:VIEWS]
            by_candidate.append([(inputs.cpu().half(), labels.cpu()) for inputs, labels in distinct])
            if index == VIEWS and max(map(len, by_candidate)) == 1:
                steps = 1  # The recipe does not augment.
    progress("Replaying the training on each candidate", count, count)
    if len({seen[0][0].shape for seen in by_candidate}) > 1:
        raise InputError(f"{recipe_title(task)} shows the model images of changing sizes. Leave out --train.")
    chosen = [[seen[number % len(seen)] for seen in by_candidate] for number in range(max(map(len, by_candidate)))]
    return [
        (torch.stack([inputs for inputs, _ in view]), torch.stack([labels for _, labels in view])) for view in chosen
    ]
