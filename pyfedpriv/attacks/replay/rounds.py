"""Running simulated rounds, on every core where that pays."""

import dataclasses
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import cloudpickle
import joblib
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ...core.apart import plain_torch
from ...core.plugins import MODULE_PREFIX
from ...core.seeds import stream, torch_stream
from ...core.task import Task
from ...core.update import State, Update
from ...data.candidates import Batch
from ...defences import Defence
from ...defences.payload import Payload
from ...models.recipes import run_recipe
from .constants import WORTH_WORKERS
from .recipes import Usual

Order = tuple[Usual | None, Batch, int]
"""A round to run: a usual recipe or else the task's own, the client's data, and a number that fixes its randomness."""


@dataclass(frozen=True)
class Simulator:
    """Takes a client's data and a recipe to the update that it would send, with the start and defence of `like`."""

    task: Task
    like: Update
    seed: int

    @plain_torch()
    def __call__(self, recipe: Usual | None, batch: Batch, number: int) -> tuple[State, int]:
        """What the client sends, and how many steps its optimiser took."""
        task, steps = dataclasses.replace(self.task, model=self.like.as_trained(self.task.model)), []
        device = next(task.model.parameters()).device
        images, labels = (torch.from_numpy(each.copy())[:, None].to(device, torch.float32) for each in batch)
        with torch_stream(self.seed, "replay", number), register_optimizer_step_post_hook(lambda *_: steps.append(1)):
            if recipe:
                moved = self.like.moved(self.task.model)
                for name, value in task.model.named_parameters():
                    value.requires_grad_(name in moved)
                recipe.train(task, images, labels)
            else:
                run_recipe(task, images, labels)
        payload, random = Payload(self.task.model, Defence.parse(self.like.defence)), stream(self.seed, "noise", number)
        sent = payload.defended(self.like.before, task.model.state_dict(), random.bytes)
        return {name: sent[name].to(self.like.before[name].device) for name in self.like.sent}, len(steps)


def _run_packed(packed: bytes, paths: list[str], order: Order) -> tuple[State, int] | None:
    """In a worker. It returns nothing if the user's code cannot run there, and the caller then tries it itself."""
    sys.path += [path for path in paths if path not in sys.path]
    torch.set_num_threads(1)
    try:
        return cloudpickle.loads(packed)(*order)
    except Exception:
        return None


class Runner:
    """Runs rounds in order. Small models gain little from threads, so on a CPU each core gets a process of its own."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator, self._workers = simulator, min(torch.get_num_threads(), joblib.cpu_count())
        self._packed: bytes | None = None
        if next(simulator.task.model.parameters()).is_cuda:
            self._workers = 1

    def _pack(self) -> bytes | None:
        """Workers cannot import a FILE.py by its module's name, so its code travels with the task."""
        for name, module in list(sys.modules.items()):
            if name.startswith(MODULE_PREFIX):
                cloudpickle.register_pickle_by_value(module)
        try:
            return cloudpickle.dumps(self._simulator)
        except Exception:  # A recipe may hold anything, such as an open file.
            self._workers = 1
            return None

    def __call__(self, orders: Iterable[Order], count: int) -> Iterator[tuple[State, int]]:
        """The results of the first `count` orders."""
        orders = islice(orders, count)
        while not self._packed and (order := next(orders, None)):
            start, count = time.monotonic(), count - 1
            yield self._simulator(*order)
            if self._workers > 1 and (time.monotonic() - start) * count > WORTH_WORKERS:
                self._packed = self._pack()
        with joblib.Parallel(self._workers, return_as="generator", max_nbytes=None, batch_size=1) as parallel:
            while some := list(islice(orders, 16 * self._workers)):
                results = parallel(joblib.delayed(_run_packed)(self._packed, sys.path, order) for order in some)
                yield from (result or self._simulator(*order) for result, order in zip(results, some, strict=True))
