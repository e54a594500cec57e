"""`recover`: a client's images and masks from one update, and how far to believe them."""

import dataclasses
import datetime
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from ..attacks.recovery.likeness import matched
from ..attacks.recovery.search import Redrawn, redraw
from ..core import limits
from ..core.apart import copied, plain_torch
from ..core.devices import choose_device
from ..core.errors import InputError
from ..core.progress import Progress, silent
from ..core.seeds import stream, torch_stream
from ..core.task import Recipe, Task
from ..core.update import Update
from ..data.candidates import Batch, Priors, highest_label, require_priors
from ..data.textures import public_samples
from ..defences import parse_defence
from ..models.tasks import build_classifier_task, build_task, classifier_shape
from ..settings import Interface, Recovering
from ..shadow.rounds import Simulator
from .examples import read_examples
from .observer import require, require_seed
from .recovery_scores import CLEARLY, NOT_RECOVERED, PARTLY, RECOVERED, compared, verdict_on

FORMAT = 1
_LEAST_LIKENESS = 0.5  # To the update, without the truth. Pictures that came back whole had at least 0.55.


@dataclass(frozen=True)
class Recovery:
    """What `recover` drew, and its scores.

    `scores` are against the `truth` and against `others`, if the truth was given. If not, `shadow` has the same for a
    simulated update of as many public images. `truth` is in the order of the recovered images.
    """

    redrawn: Redrawn
    scores: dict[str, dict[str, float]] | None
    shadow: dict[str, dict[str, float]] | None
    truth: Batch | None
    settings: dict[str, Any]
    date: str = field(default_factory=lambda: datetime.date.today().isoformat())

    @property
    def images(self) -> np.ndarray:
        """In 0..1, as (count, channels, height, width)."""
        return self.redrawn.images

    @property
    def labels(self) -> np.ndarray:
        """Their masks, as (count, height, width), or their class numbers."""
        return self.redrawn.labels

    @property
    def verdict(self) -> str:
        """Without the truth it is that of the shadow update, as far as this update's fit and restarts bear it out."""
        if self.scores:
            return verdict_on(self.scores, self.redrawn.likeness)
        assert self.shadow
        agreement, on_shadow = self.redrawn.agreement or 0, verdict_on(self.shadow, self.redrawn.likeness)
        if self.redrawn.likeness < _LEAST_LIKENESS or (on_shadow == NOT_RECOVERED and agreement < CLEARLY):
            return NOT_RECOVERED
        return RECOVERED if agreement >= CLEARLY else PARTLY

    @property
    def summary(self) -> str:
        scores, count = self.scores or self.shadow, len(self.images)
        assert scores
        figures = (
            f"a correlation of {scores['truth']['correlation']:.2f} with the truth, and "
            f"{scores['others']['correlation']:.2f} with other pictures of the same source"
        )
        subject = "The client's image is" if count == 1 else f"The client's {count} images are"
        verdict = f"{subject} {'probably ' * (not self.scores and self.verdict != NOT_RECOVERED)}{self.verdict}."
        evidence = f"The pictures have {figures}." if self.scores else f"On a simulated update it reaches {figures}."
        if not self.scores and self.redrawn.agreement is not None:
            evidence += f" Two separate searches on this update have a correlation of {self.redrawn.agreement:.2f}."
        return f"{verdict} {evidence}" + " That is no sign of safety." * (self.verdict == NOT_RECOVERED)

    def to_dict(self) -> dict[str, Any]:
        """The contents of `result.json`. It holds no picture."""
        redrawn = self.redrawn
        return {
            "format": FORMAT,
            "recovered": len(self.images),
            "verdict": self.verdict,
            "summary": self.summary,
            "scores": self.scores,
            "shadow": self.shadow,
            "likeness": redrawn.likeness,
            "agreement": redrawn.agreement,
            "round": redrawn.steps._asdict() | {"optimiser": "adam" if redrawn.adam else "sgd"},
            "iterations": redrawn.iterations,
            "engine": redrawn.engine.engine,
            "engines_passed_over": redrawn.engine.passed_over,
            "date": self.date,
            "settings": self.settings,
        }


def task_of(model: nn.Module, size: tuple[int, ...], interface: Interface, train: Recipe | None = None) -> Task:
    """A segmenter's or a classifier's task, with no examples to go by."""
    if shape := classifier_shape(model, size, interface):
        return build_classifier_task(model, (shape[0], *size), interface, recipe=train)
    return build_task(model, size, 1, interface, recipe=train)


def _read(source: str | Path | Dataset[Any], task: Task, name: str) -> Batch:
    size = task.image_shape[1] if len(set(task.image_shape[1:])) == 1 else task.image_shape[1:]
    examples = read_examples(source, task.model, size if isinstance(source, str | Path) else None)
    if examples.images is None or examples.images.shape[1:] != tuple(task.image_shape):
        raise InputError(
            f"{name} must hold images of the shape {tuple(task.image_shape)}, with their masks or classes."
        )
    return Batch(examples.images, examples.labels.astype(np.int64))


def _as_the_client_trained(task: Task, update: Update, redrawn: Redrawn) -> Task:
    """The task with a recipe that takes the steps which were found, at the usual rate of their optimiser."""

    def train(model: nn.Module, images: Tensor, labels: Tensor) -> None:
        weights, trained = (
            [model.get_parameter(name) for name in update.moved(model)],
            dataclasses.replace(task, model=model),
        )
        optimiser = torch.optim.Adam(weights, 1e-3) if redrawn.adam else torch.optim.SGD(weights, 0.01)
        for _ in range(redrawn.steps.epochs):
            for batch in torch.randperm(len(images)).split(redrawn.steps.size):
                optimiser.zero_grad()
                task.loss(trained.logits(images[batch, : task.image_shape[0]]), labels[batch]).backward()
                optimiser.step()

    return task if task.train else dataclasses.replace(task, train=train)


@plain_torch()
def recover(
    model: nn.Module | Task,
    update: Update,
    count: int,
    size: int | tuple[int, int] | None = None,
    *,
    train: Recipe | None = None,
    priors: Priors | None = None,
    truth: str | Path | Dataset[Any] | None = None,
    others: str | Path | Dataset[Any] | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    progress: Progress = silent,
    **settings: int | None,
) -> Recovery:
    """Redraw the images of one update, with their masks or classes, as `pyfedpriv recover` does.

    Args:
        model: A segmenter or a classifier of images in 0..1, or its task from `make_task`.
        update: A gradient or a round, from `read_update`. A defence that it declares is allowed for.
        count: How many images went into it.
        size: Their side, or their height and width. A task knows it.
        train: The client's training function, which shows its batches and epochs. A task may have it.
        priors: Public examples, from `read_priors`. They may help, and are never needed.
        truth: The client's images, as a folder or a `Dataset`. Only the scores read it.
        others: At least as many other pictures of that source. Without them, the truth is turned and shifted.
        seed: Seeds every random choice.
        device: Where to compute.
        progress: Is told how far the work is.
        settings: `batch_size`, `epochs`, `iterations` and `restarts`, as the command's flags.

    Returns:
        The pictures, their scores and a verdict.

    Raises:
        InputError: An input or a setting is refused.
        ComputationError: The model's gradient is not finite.
    """
    require("model", model, nn.Module | Task, "a torch.nn.Module, or a Task")
    require("update", update, Update, "an Update, from read_update")
    require_seed(seed)
    if unknown := settings.keys() - Recovering().flat().keys():
        raise InputError(f"recover has no setting {min(unknown)}. It has {', '.join(Recovering().flat())}.")
    chosen, sides = Recovering().updated(settings), np.ravel(size or 0)
    if not isinstance(model, Task) and (sides.dtype.kind != "i" or len(sides) > 2 or sides.min() < 1):
        raise InputError(f"size must be the images' side in pixels, or their height and width, not {size!r}.")
    pixels = int(np.prod(model.image_shape[1:] if isinstance(model, Task) else np.resize(sides, 2)))
    if not isinstance(count, Integral) or not 0 < int(count) * pixels * chosen.restarts <= limits.RECOVERED_PIXELS:
        raise InputError(
            f"count must be a whole number from 1, with at most {limits.RECOVERED_PIXELS:,} pixels in all restarts."
        )
    task = model if isinstance(model, Task) else task_of(model, tuple(np.resize(sides, 2).tolist()), Interface())
    update.check(task.model)
    if priors is not None:
        require_priors(priors)
        if any(examples.shape != tuple(task.image_shape[1:]) for examples in priors.values()):
            raise InputError(
                "The priors are not of the images' size. Draw or cut them at that size, or leave them out."
            )
    known = None if truth is None else _read(truth, task, "truth")
    strangers = None if others is None else _read(others, task, "others")
    if (known and len(known.images) != count) or (strangers and (not known or len(strangers.images) < count)):
        raise InputError(
            f"truth must hold exactly the update's {count} images, and others, beside it, at least as many."
        )
    used = choose_device(device)
    task = dataclasses.replace(task, model=copied(task.model).to(used, torch.float32), train=train or task.train)
    generator, scores, shadow = stream(seed, "recovery"), None, None

    with torch_stream(seed, "recovery"):
        outputs = update.as_trained(task.model).eval()
        shape = dataclasses.replace(task, model=outputs).logits(torch.zeros(1, *task.image_shape, device=used)).shape
        labels = highest_label(priors.values()) if priors else 1 if len(shape) == 2 else max(shape[1] - 1, 1)
        redrawn = redraw(task, update, count, priors, labels, chosen, generator, progress)
        if known:
            scores, partners = compared(redrawn, known, strangers), matched(redrawn.images, known.images)[0]
            known = Batch(*(values[partners] for values in known))
        else:
            classes = shape[1] * (len(shape) == 2)
            held, unheld = (public_samples(priors, count, task.image_shape, labels, classes, generator) for _ in "ab")
            sent, _ = Simulator(_as_the_client_trained(task, update, redrawn), update, seed, False)(None, held, 0)
            steps = chosen.updated({"batch_size": redrawn.steps.size, "epochs": redrawn.steps.epochs, "restarts": 1})
            on_shadow = redraw(
                task, dataclasses.replace(update, sent=sent), count, priors, labels,
                steps.updated({"iterations": -(-redrawn.iterations // 2)}), generator,
                lambda stage, *done: progress(f"{stage}, on a simulated update", *done),
            )  # fmt: skip
            shadow = compared(on_shadow, held, unheld)
    about = {"count": int(count), "defence": parse_defence(update.defence) or None, "seed": seed, "device": str(used)}
    return Recovery(redrawn, scores, shadow, known, chosen.flat() | task.about | about)
