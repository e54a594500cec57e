"""Shadow clients whose images come from masks under a microscope, or are real pairs."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ...core.seeds import digest, stream
from ...core.task import Task
from ...core.update import Update
from ...data.candidates import Batch, Candidates, Masks, rendered_twins
from ...data.population import Mixture
from ..redrawing import redrawn
from ..strangers import strangers
from .conditions import Conditions, starts
from .families import FAMILIES, Instrument, on_another_day, unknown_instrument
from .learnt import LearntMicroscope

# `python -m benchmarks verdicts --split tune` set these.
TRIAL_IMAGES, TRIAL_INSTRUMENTS = 16, 8  # On which the model's polarity and normalisation are judged.
BETTER_READ = 0.7  # Of the loss. Another polarity or normalisation must do this well, as a young model reads all badly.
TURNED_BELOW = 0.3  # How often the layer that shows through runs the other way.
PHOTO_GAIN, PHOTO_OFFSET = 0.15, 0.05  # How far real images' contrast and brightness differ between sittings.


class SemPopulation:
    """Draws clients from the priors. `folds` has, for each fold, its part of each class.

    Each client has a microscope of its own, and no two folds share a kind. It is one of those `learnt` from the lab's
    pairs, on another day, or without them one of the `FAMILIES`. `conditions` are the polarity and normalisation that
    the starting model reads best, as it has learnt from the federation's own images.
    """

    one_source = False
    """Whether a client's real pairs all come from one image. A cover fits one microscope to them."""

    def __init__(
        self,
        task: Task,
        update: Update,
        folds: list[list[Candidates]],
        size: int,
        learnt: Sequence[LearntMicroscope],
        seed: int,
    ) -> None:
        self.folds, self.size, self.learnt, self._seed = folds, size, learnt, seed
        self.conditions, drawn = Conditions(), [examples for examples in folds[0] if not examples.real]
        if not drawn:  # Only the strangers are rendered.
            return
        generator = stream(seed, "microscopes")
        masks = np.concatenate(
            [examples.like_a_client(-(-TRIAL_IMAGES // len(drawn)), generator).pixels for examples in drawn]
        )
        loss = _reader(task, update, masks)
        some = [self._instrument(0, generator)(masks, generator) for _ in range(TRIAL_INSTRUMENTS)]
        losses = {
            start: np.mean([loss(start.fed(images)) for images in some])
            for start in starts()
            if not (learnt and start.inverted)
        }
        best = min(losses, key=lambda start: losses[start] * (BETTER_READ if start == Conditions() else 1))
        # A recipe gets images in 0..1, and normalises them itself.
        self.conditions = Conditions(best.inverted) if task.train else best

    def _instrument(self, fold: int, generator: np.random.Generator) -> Instrument:
        """With fewer folds than families, each has several."""
        family = int(generator.choice(range(fold % len(FAMILIES), len(FAMILIES), len(self.folds))))
        if self.learnt:
            return on_another_day(self.learnt[family % len(self.learnt)], family, generator)
        return unknown_instrument(family, generator)

    def draw(self, mixture: Mixture, number: int) -> Batch:
        """The images and masks of the client with that mixture. Its `number` fixes them."""
        generator, classes = stream(self._seed, "client", number), self.folds[mixture.fold]
        microscope = self._instrument(mixture.fold, generator)
        # Where only some classes have real images, half their clients are rendered, so being real tells nothing.
        twins = rendered_twins(classes) if mixture.turn % 2 else {}
        counts = mixture.counts(self.size)
        parts = []
        for index in np.flatnonzero(counts).tolist():
            examples = (
                twins.get(index, classes[index]) if index < len(classes) else classes[generator.integers(len(classes))]
            )
            if examples.real and self.one_source:
                sources = np.array(examples.sources())
                examples = examples[
                    np.flatnonzero(sources == sources[generator.choice(examples.patterned() or len(examples))]).tolist()
                ]
            examples = examples.like_a_client(counts[index], generator)
            if index == len(classes):
                examples = Masks(examples.names, strangers(examples, generator))
            if not examples.real:
                examples = Masks(examples.names, redrawn(examples.pixels, stream(self._seed, "redrawn", number)))
            parts.append(Batch(self._images(examples, microscope, classes, generator), examples.pixels))
        order = generator.permutation(self.size)
        return Batch(*(np.concatenate(side)[order] for side in zip(*parts, strict=True)))

    def fingerprint(self) -> str:
        classes = [[examples.fingerprint() for examples in fold] for fold in self.folds]
        learnt = [microscope.fingerprint() for microscope in self.learnt]
        return digest(classes, self.size, self._seed, learnt, self.conditions, self.one_source)

    def _images(
        self, examples: Candidates, microscope: Instrument, classes: list[Candidates], generator: np.random.Generator
    ) -> np.ndarray:
        def render(masks: np.ndarray, generator: np.random.Generator) -> np.ndarray:
            """Any class may be the layer below. If it were always the same, it would give the class away."""
            below = generator.choice(classes[generator.integers(len(classes))].pixels, len(masks))
            turned = below.shape[1] == below.shape[2] and generator.random() < TURNED_BELOW
            return self.conditions.fed(microscope(masks, generator, below.transpose(0, 2, 1) if turned else below))

        images = examples.images(render, generator)
        if examples.real:
            gain, offset = generator.lognormal(0, PHOTO_GAIN), generator.normal(0, PHOTO_OFFSET)
            images = np.clip((images - 0.5) * gain + 0.5 + offset, 0, 1)
            # They show their own polarity, but the model takes them normalised like the others.
            return dataclasses.replace(self.conditions, inverted=False).fed(images)
        return images.clip(0, 1) if self.conditions == Conditions(self.conditions.inverted) else images


def _reader(task: Task, update: Update, masks: np.ndarray) -> Callable[[np.ndarray], float]:
    """The starting model's loss on images of these masks."""
    device = next(task.model.parameters()).device
    task = dataclasses.replace(task, model=update.as_trained(task.model).eval())
    labels = torch.from_numpy(masks)[:, None].to(device, torch.float32)

    @torch.no_grad()
    def loss(images: np.ndarray) -> float:
        inputs = torch.from_numpy(images)[:, None].to(labels).expand(-1, *task.image_shape)
        return float(task.loss(task.logits(inputs), labels).nan_to_num(torch.inf))

    return loss
