"""The federated loop."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from ..errors import ComputationError
from ..seeds import stream, torch_stream
from ..settings import Training
from ..task import Task
from ..update import State, Update, listing, snapshot
from .local import Client, train_locally


def plain_mean(states: Iterable[State], weights: Sequence[int]) -> State:
    """The weighted mean in float64, holding one state at a time."""
    total: State = {}
    for state, weight in zip(states, weights, strict=True):
        for name, value in state.items():
            total.setdefault(name, torch.zeros_like(value, dtype=torch.float64)).add_(value, alpha=weight)
    return {name: value / sum(weights) for name, value in total.items()}


def rounded_like(mean: State, like: State) -> State:
    """Back to each tensor's own type. Counters go to the nearest whole number."""
    return {
        name: (value if like[name].is_floating_point() else value.round()).to(like[name])
        for name, value in mean.items()
    }


class Federation:
    """A server and its clients. It trains the task's model in place; `state` holds the global weights."""

    def __init__(self, task: Task, clients: Sequence[Client], training: Training, seed: int) -> None:
        self.task, self.clients, self.training, self.seed = task, clients, training, seed
        self.state = snapshot(task.model)
        self.round = 0

    def step(self, observe: Callable[[Update], None] = lambda update: None) -> None:
        """Run the next round. `observe` sees what each client sends."""
        self.round += 1

        def sent() -> Iterator[State]:
            for index in range(len(self.clients)):
                state = self._train(index)
                observe(Update(self.state, state, self.round, (index,)))
                yield state

        self.state = rounded_like(plain_mean(sent(), [len(client) for client in self.clients]), self.state)

    def _train(self, index: int) -> State:
        self.task.model.load_state_dict(self.state)
        with torch_stream(self.seed, "dropout", self.round, index):
            train_locally(
                self.task, self.clients[index], self.training, stream(self.seed, "batches", self.round, index)
            )
        state = snapshot(self.task.model)
        if broken := [name for name, value in state.items() if not value.isfinite().all()]:
            raise ComputationError(
                f"Training diverged in round {self.round} on client {index}: {listing(broken, 2)} are no longer "
                f"finite. Lower the rate from {self.training.rate:g}."
            )
        return state
