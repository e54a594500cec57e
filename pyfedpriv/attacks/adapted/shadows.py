"""Updates simulated from the priors, and passed through the client's own defence."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from ...core.errors import ComputationError
from ...core.seeds import stream
from ...core.task import Task
from ...core.update import Update
from ...data.masks import Masks
from ...federated.defences import Payload
from ...federated.private import image_gradients
from ...settings.defences import Defence, Noise, PrivateSgd, Quantise, TopK
from ..unmixing.bank import FOLDS, fold_sources
from ..unmixing.conditions import Conditions

# Under SGD a few entries carry nearly all of an update. Under Adam all carry the same.
_ENTRIES = {False: 2**14, True: 2**17}
_QUIET_ENTRIES = 2**14


def changes_entries(defence: Defence) -> bool:
    """Against the other defences, plain unmixing of what was sent already is the adapted attack."""
    return any(isinstance(step, Noise | PrivateSgd | Quantise | TopK) for step in defence.steps)


class Shadows:
    """`rows` has one simulated batch's part of an update in each row, by fold, class and batch; decoys come last.

    Its columns are the `loud` entries of the parameters, where a class stands out most from noise, and then all
    buffers. Steps that are right on average leave the rows alone: they count as the variance in `rounding`.
    """

    def __init__(
        self,
        task: Task,
        updates: Sequence[Update],
        folds: list[list[Masks]],
        conditions: Conditions,
        shape: tuple[int, int],
        seed: int,
        adaptive: bool | None = None,
    ) -> None:
        """`shape` is the batches for each fold and class, and the images in each."""
        self._task, before = dataclasses.replace(task, model=updates[0].as_trained(task.model)), updates[0].before
        self._state = self._task.model.state_dict(keep_vars=True)
        self._buffers = {name: value.clone() for name, value in self._task.model.named_buffers() if name in before}
        self.payload = Payload(self._task.model, defence := Defence.parse(updates[0].defence))
        self._conditions, self._generator, (batches, self._size) = conditions, stream(seed, "shadows"), shape
        kinds, trained = [type(step) for step in defence.steps], self.payload.trained
        # Noise after the selection hides which entries were chosen. Then we choose as the client did.
        self.sparse = TopK in kinds and Noise not in kinds[kinds.index(TopK) :]
        sources = [fold_sources(folds, fold, self._generator) for fold in range(FOLDS)]

        first = torch.stack([self._trace(source)[:trained] for source in sources[0][:-1] for _ in range(2)])
        if adaptive is None:
            seen = self.change(updates)[:trained]
            adaptive = bool(_closest(first.sign(), seen) > _closest(first, seen))
        self.adaptive, order = adaptive, first.square().sum(0).argsort(descending=True)
        self.loud, self.quiet = order[: _ENTRIES[adaptive]], order[trained // 2 :][-_QUIET_ENTRIES:]

        rows, self.rounding = [], torch.zeros_like(first[0, self.loud])
        for source in (source for fold in sources for source in fold for _ in range(batches)):
            trace = self._trace(source)
            if adaptive:
                trace[:trained].sign_()
            if TopK in kinds and not self.sparse:
                trace = self.payload.stepped(trace, defence.find(TopK), self._generator.bytes)
            if quantise := defence.find(Quantise):
                self.rounding += (self.payload.stepped(trace, quantise, self._generator.bytes) - trace)[self.loud] ** 2
            rows.append(torch.cat([trace[self.loud], trace[trained:]]))
        self.rounding /= len(rows)
        self.rows = torch.stack(rows).unflatten(0, (FOLDS, len(folds) + 1, batches))

    def change(self, updates: Sequence[Update]) -> Tensor:
        """The mean of what was sent."""
        device = next(self._task.model.parameters()).device
        changes = (self.payload.change(each.before, each.before | each.sent) for each in updates)
        return reduce(torch.add, changes).to(device, torch.float32) / len(updates)

    def _trace(self, source: Callable[[Conditions], np.ndarray]) -> Tensor:
        """The direction in which one batch moves the parameters, and how it moves the buffers."""
        task, parameters = self._task, [self._state[name] for name in self.payload.parameters]
        near = self._conditions.jittered(self._generator)
        masks = np.stack([source(near) for _ in range(self._size)])
        pictures = near.pictures(masks, self._generator)
        images, labels = (torch.from_numpy(value)[:, None].to(parameters[0]) for value in (pictures, masks))
        images = images.expand(-1, *task.image_shape)
        with torch.enable_grad():
            if private := self.payload.defence.find(PrivateSgd):
                each = torch.cat([rows.flatten(1) for rows in image_gradients(task, images, labels, parameters)], 1)
                gradient = (each * (private.clip / each.norm(dim=1, keepdim=True)).clamp(max=1)).mean(0)
            else:
                found = torch.autograd.grad(task.loss(task.logits(images), labels), parameters, materialize_grads=True)
                gradient = torch.cat([part.flatten() for part in found])
        now = self._task.model.state_dict()
        trace = torch.cat([-gradient, *((now[name] - self._buffers[name]).flatten() for name in self.payload.buffers)])
        self._task.model.load_state_dict(self._buffers, strict=False)
        if not trace.isfinite().all():
            raise ComputationError("The model's gradient at the starting weights is not finite. Check the checkpoints.")
        return trace


def _closest(rows: Tensor, target: Tensor) -> Tensor:
    return (torch.nn.functional.normalize(rows) @ target).max()
