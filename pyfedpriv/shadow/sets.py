"""A shadow set: the rounds of one population under one recipe, from one checkpoint. Each is trained at most once."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from ..core.release import release
from ..core.update import State
from ..data.population import Mixture, Population, mixtures
from ..data.traits import set_traits
from .recipes import StandardRecipe
from .rounds import Order
from .runner import Runner
from .store import Store, code_digest, state_digest

TRAITS = "traits of the masks"  # Its place in a round's tensors. No model's tensor has such a name.


class ShadowSet:
    """`summary` takes what a client sent to what is kept of it. The recipe is a standard one, or else the task's own.

    No digest can cover all that a user's code reads, such as its imports, settings and files. So the first round is
    always trained anew, and its result is part of the key under which the others are stored.
    """

    def __init__(
        self,
        runner: Runner,
        population: Population,
        recipe: StandardRecipe | None,
        classes: int,
        folds: int,
        summary: Callable[[State], State],
    ) -> None:
        self._runner, self._population, self._recipe, self._summary = runner, population, recipe, summary
        self._layout = classes, folds
        ((self._first, steps),) = self._train([0])
        self.steps = steps
        """How many an optimiser takes in a round."""
        simulator = runner.simulator
        self._store = Store(
            release(),
            code_digest(simulator.task),
            state_digest(simulator.like.before),
            simulator.defence.fingerprint(),
            simulator.seed,
            population.fingerprint(),
            self._layout,
            recipe,
            state_digest(self._first),
        )

    def mixtures(self, count: int) -> list[Mixture]:
        """What the first clients hold."""
        return list(islice(mixtures(*self._layout), count))

    def _train(self, numbers: Sequence[int]) -> Iterator[tuple[State, int]]:
        held, traits = self.mixtures(max(numbers, default=0) + 1), deque[Tensor]()

        def order(number: int) -> Order:
            batch = self._population.draw(held[number], number)
            traits.append(torch.tensor(set_traits(batch.masks)) if batch.masks.ndim > 1 else torch.zeros(0))
            return batch, number

        for sent, steps in self._runner(self._recipe, map(order, numbers), len(numbers)):
            yield self._summary(sent) | {TRAITS: traits.popleft()}, steps

    def rounds(self, first: int, last: int) -> Iterator[State]:
        """The summaries of the rounds with these numbers, on the host. Each has the `TRAITS` too."""
        kept = {number: self._store.read(number) if number else self._first for number in range(first, last)}
        trained = self._train([number for number, tensors in kept.items() if tensors is None])
        for number, tensors in kept.items():
            if tensors is None:
                self._store.write(number, tensors := next(trained)[0])
                tensors = self._store.read(number) or tensors
            yield {name: values.cpu() for name, values in tensors.items()}
        next(trained, None)  # It then lets its workers go.
