"""Running many shadow rounds: side by side for a standard recipe, and otherwise on every core where that pays."""

import dataclasses
import sys
import time
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice

import cloudpickle
import joblib
import torch

from ..core.devices import memory_budget
from ..core.plugins import MODULE_PREFIX
from ..engine.race import Choice, Winner
from ..engine.tracing import saved_bytes
from ..engine.training.side_by_side import SideBySide
from .constants import BATCH, MOST_SIDE_BY_SIDE, ROW_COPIES, WORTH_WORKERS
from .recipes import StandardRecipe
from .rounds import Order, Round, Simulator


@lru_cache(1)
def _unpacked(packed: bytes) -> Simulator:
    """A worker keeps its simulator, and so its plans, from one round to the next."""
    return cloudpickle.loads(packed)


def _run_packed(packed: bytes, paths: list[str], recipe: StandardRecipe | None, order: Order) -> Round | None:
    """In a worker. It returns nothing if the user's code cannot run there, and the caller then tries it itself."""
    sys.path += [path for path in paths if path not in sys.path]
    torch.set_num_threads(1)
    try:
        return _unpacked(packed)(recipe, *order)
    except Exception:
        return None


class Runner:
    """Runs rounds in order. `memory` is the setting of that name, and `choice` tells the latest round's engine."""

    def __init__(self, simulator: Simulator, memory: float | None = None) -> None:
        self.simulator, self._memory = simulator, memory
        self._workers = 1 if simulator.device.type == "cuda" else min(torch.get_num_threads(), joblib.cpu_count())
        self._packed: bytes | None = None
        self._trainer: tuple[object, Winner[SideBySide]] | None = None
        self.choice = simulator.choice

    def __call__(self, recipe: StandardRecipe | None, orders: Iterable[Order], count: int) -> Iterator[Round]:
        """The results of the first `count` orders."""
        orders, passed_over = islice(orders, count), {}
        if recipe and self.simulator.trains_side_by_side and (first := next(orders, None)):
            winner, orders = self._side_by_side(recipe, first, count), chain([first], orders)
            self.choice, passed_over = winner.choice, winner.choice.passed_over
            while winner.way and (some := list(islice(orders, winner.way.count))):
                yield from self.simulator.together(winner.way, recipe, some)
        for result in self._in_turn(recipe, orders, count):
            self.choice = Choice(self.simulator.choice.engine, passed_over | self.simulator.choice.passed_over)
            yield result

    def _room(self) -> int:
        """How many copies fit in memory."""
        task, device = self.simulator.task, self.simulator.device
        model = self.simulator.like.as_trained(task.model)
        images = torch.zeros((2, *task.image_shape), device=device)
        activations = BATCH * saved_bytes(dataclasses.replace(task, model=model).logits, images)  # Twice what is saved.
        weights = ROW_COPIES * sum(value.nbytes for value in model.parameters())
        return max(1, int(memory_budget(self._memory, device) // (activations + weights)))

    def _side_by_side(self, recipe: StandardRecipe, order: Order, count: int) -> Winner[SideBySide]:
        """A CPU gives each core a copy. The latest trainer is kept."""
        on_a_gpu = self.simulator.device.type == "cuda"
        wanted = min(count, MOST_SIDE_BY_SIDE) if on_a_gpu else torch.get_num_threads()
        key = (recipe.optimiser, recipe.rate, len(order[0].masks), wanted)
        if self._trainer is None or self._trainer[0] != key:
            self._trainer = None
            self._trainer = key, self.simulator.trainer(recipe, order[0], min(wanted, self._room()))
        return self._trainer[1]

    def _pack(self) -> bytes | None:
        """Workers cannot import a FILE.py by its module's name, so its code travels with the task."""
        for name, module in list(sys.modules.items()):
            if name.startswith(MODULE_PREFIX):
                cloudpickle.register_pickle_by_value(module)
        try:
            return cloudpickle.dumps(dataclasses.replace(self.simulator))  # A new one, which has no plans yet.
        except Exception:  # A recipe may hold anything, such as an open file.
            self._workers = 1
            return None

    def _in_turn(self, recipe: StandardRecipe | None, orders: Iterator[Order], count: int) -> Iterator[Round]:
        """Small models gain little from threads, so on a CPU each core gets a process of its own."""
        while not self._packed and (order := next(orders, None)):
            start, count = time.monotonic(), count - 1
            yield self.simulator(recipe, *order)
            if self._workers > 1 and (time.monotonic() - start) * count > WORTH_WORKERS:
                self._packed = self._pack()
        with joblib.Parallel(self._workers, return_as="generator", max_nbytes=None, batch_size=1) as parallel:
            while some := list(islice(orders, 16 * self._workers)):
                results = parallel(joblib.delayed(_run_packed)(self._packed, sys.path, recipe, order) for order in some)
                for result, order in zip(results, some, strict=True):
                    yield result or self.simulator(recipe, *order)
