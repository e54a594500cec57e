"""What each image of a batch adds to an update: to a sample of the weights, and to BatchNorm's running statistics."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from ...core.devices import memory_budget, on_device
from ...core.errors import ComputationError, InputError
from ...core.seeds import stream
from ...core.task import Task
from ...core.update import State, Update
from ...data.candidates import Batch
from ...defences import parse_defence
from ...engine.race import Choice
from ...engine.tracing import forked_generators
from ...shadow.features import Effects
from ..inversion.objective import observed_task
from ..per_sample.by_rules import ImageGradients, sample
from ..per_sample.runners import Part, Runner, fastest, trial
from .constants import BATCH, ENTRIES


def joined(parts: list[Effects]) -> Effects:
    return Effects(*map(torch.cat, zip(*parts, strict=True)))


class Probe:
    """The model at an update's starting weights, watched at a sample of the weights that the update moved.

    The first normalisation's statistics show the images' own brightness and contrast, and the later ones their shapes.
    So the first counts only where `brightness_tells` the class, and is not an accident of the microscope.
    """

    def __init__(
        self,
        task: Task,
        update: Update,
        device: torch.device,
        memory: float | None = None,
        entries: int = ENTRIES,
        brightness_tells: bool = False,
    ) -> None:
        self.task, self.device = observed_task(task, update, device), device
        for parameter, given in zip(self.task.model.parameters(), task.model.parameters(), strict=True):
            parameter.requires_grad_(False)
            if device.type == "cpu":  # The model's own layout. A GPU sets clients side by side, in the plain one.
                parameter.data = torch.empty_like(given, dtype=parameter.dtype, device=device).copy_(parameter)
        self._momenta = {
            name: module.momentum
            for name, module in task.model.named_modules()
            if isinstance(module, _BatchNorm)
            and module.track_running_stats
            and self.task.model.get_submodule(name).training
        }
        self._defence = parse_defence(update.defence)
        self._plain = ImageGradients(
            self.task, update.moved(task.model), [*self._momenta], self._defence.changes_entries
        )
        self._plain.check(self.task.image_shape)
        images = on_device(stream(0, "probe").random((2, *self.task.image_shape), "f"), device)
        with torch.no_grad(), forked_generators(device):
            is_classifier = self.task.logits(images).ndim == 2
        self._trial = trial(
            self._plain, (images, torch.arange(2, device=device) if is_classifier else images[:, :1].round())
        )
        if not any(update.before[name].ndim > 1 for name in self._trial.gradients):
            raise InputError(
                "Unmixing reads the weights of layers, and not their biases and scales alone. This update moved no "
                "such weight that affects the loss. Try --method inversion."
            )
        self._budget = memory_budget(memory, device)
        self.batch = int(np.clip(self._budget // self._trial.image_bytes, 2, BATCH))
        self._columns = self._plain.columns = _chosen_columns(self._trial.gradients, entries)
        self._runner: Runner | None = None  # Chosen when it is first needed.
        self._norms = list(self._trial.moments)[0 if brightness_tells else 1 :]
        self._keys = [(name, f"{name}.running_{moment}") for name in self._norms for moment in ("mean", "var")]
        self.start, self.running = self.sampled(update.before)

    @property
    def watched(self) -> list[str]:
        """The names of the parameters that it reads."""
        return list(self._columns)

    @property
    def engine(self) -> Choice | None:
        """What computes the effects, once there have been any."""
        return self._runner.choice if self._runner else None

    @property
    def in_layers(self) -> Tensor:
        """Which columns are weights of convolutions and linear layers, and not biases or scales."""
        model = self.task.model
        return torch.cat(
            [torch.full_like(at, model.get_parameter(name).ndim) > 1 for name, at in self._columns.items()]
        )

    def narrow(self, entries: Tensor) -> None:
        """From now on, watch only these columns."""
        kept = torch.zeros_like(self.start, dtype=torch.bool).index_fill_(0, entries, True)
        parts = kept.split([len(columns) for columns in self._columns.values()])
        self._columns = {
            name: columns[part] for (name, columns), part in zip(self._columns.items(), parts, strict=True)
        }
        self.start, self._plain.columns, self._runner = self.start[kept], self._columns, None

    def __call__(self, batch: Batch) -> Effects:
        """The effects of each image. They go through the model together, in the order given."""
        (effects,) = self.each([batch])
        return effects

    def each(self, batches: Iterable[Batch]) -> Iterator[Effects]:
        """The effects of one batch after another. Several may be under way, and none waits for a GPU."""
        self._runner = self._runner or fastest(self._plain, self._trial, self.batch, self._budget)
        counts: deque[int] = deque()

        def parts() -> Iterator[Part]:
            for batch in batches:
                images, labels = batch.tensors(self.device)
                counts.append(count := min(-(-len(images) // self.batch), len(images) // 2))
                images = images.expand(-1, *self.task.image_shape)
                yield from zip(images.tensor_split(count), labels.tensor_split(count), strict=True)

        rows, total = [], self.start.new_zeros(())
        for gradients, moments in self._runner(parts()):
            weights = torch.cat([gradients[name] for name in self._columns], 1)
            rows.append(Effects(weights, torch.cat([weights[:, :0], *(moments[name] for name in self._norms)], 1)))
            if len(rows) == counts[0]:
                (weights, statistics), rows, _ = joined(rows), [], counts.popleft()
                total += weights.sum()
                for step in self._defence.steps:
                    weights = step.simulate(weights)
                yield Effects(weights, statistics - self.running)
        if not total.isfinite():
            raise ComputationError("The model's gradient at the starting weights is not finite. Check the checkpoints.")

    def sampled(self, state: State) -> Effects:
        """A whole state's values in the watched columns."""
        weights = torch.cat([sample(state[name]).to(self.device).float()[at] for name, at in self._columns.items()])
        return Effects(
            weights, torch.cat([weights[:0], *(state[key].to(weights) for _, key in self._keys if key in state)])
        )

    def steps(self, update: Update) -> int | None:
        """How many batches the client ran, if BatchNorm's counter tells."""
        keys = [f"{name}.num_batches_tracked" for name in self._momenta]
        counts = {round(float(update.sent[key] - update.before[key])) for key in keys if key in update.sent}
        return min(counts) if counts and min(counts) > 0 else None

    def read(self, update: Update) -> Effects:
        """An update's effects. With the count of steps, its statistics are the mean of the client's batches.

        Under a defence that keeps that count back, they are an unknown multiple of the mean, even if the count was
        sent after all. Otherwise they are left out.
        """
        sent = self.sampled(update.before | update.sent)
        steps = 0 if self._defence.keeps_counters else self.steps(update) or 0
        weights, statistics = self.start - sent.weights, sent.statistics - self.running
        moved = all(key in update.sent and not update.sent[key].equal(update.before[key]) for _, key in self._keys)
        if not moved or not (steps or self._defence.keeps_counters):
            return Effects(weights, statistics[:0])
        parts = statistics.split([update.before[key].numel() for _, key in self._keys]) if steps else ()
        for (name, _), part in zip(self._keys, parts, strict=False):  # Undo the moving average.
            momentum, count = self._momenta[name], float(update.before[f"{name}.num_batches_tracked"])
            part /= 1 - (count / (count + steps) if momentum is None else (1 - momentum) ** steps)
        return Effects(weights, statistics)


def _chosen_columns(gradients: State, entries: int) -> State:
    """Columns of each layer, as many from each as its size allows."""
    columns = {}
    for done, (name, rows) in enumerate(sorted(gradients.items(), key=lambda item: item[1].shape[1])):
        chosen = stream(0, "columns", done).permutation(rows.shape[1])[: max(1, entries // (len(gradients) - done))]
        columns[name], entries = torch.from_numpy(np.sort(chosen)).to(rows.device), entries - len(chosen)
    return columns
