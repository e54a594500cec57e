"""The federated loop."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..core.errors import ComputationError
from ..core.seeds import stream, torch_stream
from ..core.task import Task
from ..core.update import Aggregator, State, Update, listing, rounded_like, snapshot
from ..defences import parse_defence
from ..defences.payload import Payload
from ..defences.randomness import Source
from ..defences.step import RandomBytes
from ..mpc.shares import UnshareableError
from ..settings import Training
from .averaging import check_averageable, momentum_step, plain_mean
from .local import Client, train_locally


@dataclass
class Federation:
    """A server and its clients. It trains the task's model in place; `state` holds the global weights."""

    task: Task
    clients: Sequence[Client]
    training: Training
    seed: int
    aggregate: Aggregator = plain_mean
    per_round: int | None = None
    server_momentum: float = 0.0
    rate_decay: float = 1.0
    guidance: State | None = None
    guide: str = "step"
    prepared: bool = False
    """Whether the defence has prepared the clients' data already."""
    secret: RandomBytes | None = None
    """Where the defence's random numbers come from. Without it they follow the seed, and protect nobody."""

    def __post_init__(self) -> None:
        self.defence = parse_defence(self.training.defence)
        self.defence.check(self.task.model, bool(self.task.train))
        self.payload = Payload(self.task.model, self.defence)
        if not self.prepared and self.defence.having("prepare_data"):
            self.defence.refuse_cover()
            self.clients = [
                client.prepared(self.defence, {}, self._source("data", index))
                for index, client in enumerate(self.clients)
            ]
        self.state = snapshot(self.task.model)
        check_averageable(self.state, secure=self.aggregate is not plain_mean)
        self.velocity: State = {}
        self.round = 0

    def _source(self, *purpose: object) -> Source:
        return self.secret or stream(self.seed, *purpose)

    def participants(self, round: int) -> list[int]:
        return sorted(stream(self.seed, "sampling", round).permutation(len(self.clients))[: self.per_round].tolist())

    def step(self, observe: Callable[[Update], None] = lambda update: None) -> None:
        """Run the next round. `observe` sees what each client sends."""
        self.round += 1
        chosen = self.participants(self.round)

        def sent() -> Iterator[State]:
            for index in chosen:
                state = self.train(index, self.decayed())
                observe(Update(self.state, state, self.round, (index,), self.defence or None))
                yield state

        try:
            mean = self._combined(sent(), [len(self.clients[index]) for index in chosen])
        except UnshareableError as error:
            raise ComputationError(f"Training diverged in round {self.round}: {error} Lower the rate.") from error
        self.accept(mean)

    def _combined(self, states: Iterable[State], weights: list[int]) -> State:
        if not self.defence.having("aggregate"):
            return self.aggregate(states, weights)
        states = list(states)
        mean = plain_mean(states, weights)
        return self.payload.aggregated(self.state, states, weights, mean, self._source("aggregate", self.round))

    def decayed(self) -> Training:
        """How clients train in this round."""
        rate = max(self.training.rate * self.rate_decay ** (self.round - 1), 1e-300)
        return dataclasses.replace(self.training, rate=rate)

    def accept(self, mean: State) -> None:
        """Move the global weights, given the mean of the clients'."""
        if self.server_momentum:
            # Buffers are statistics and counters, which momentum would only make lag.
            for name, _ in self.task.model.named_parameters(remove_duplicate=False):
                mean[name], self.velocity[name] = momentum_step(
                    self.state[name], mean[name], self.velocity.get(name), self.server_momentum
                )
        state = rounded_like(mean, self.state)
        if self.defence:
            state = self.payload.fitted(self.state, state).completed(self.state, state)
        self.state = state

    def train(self, index: int, training: Training) -> State:
        """What one client sends, starting from the global weights. Round 0 is FedLEx's exploration."""
        return self.defended(self.trained(index, training, self.secret), index)

    def defended(self, state: State, *purpose: object) -> State:
        if not self.defence:
            return state
        return self.payload.defended(self.state, state, self._source("defence", self.round, *purpose))

    def trained(self, index: int, training: Training, secret: RandomBytes | None = None) -> State:
        """A client's own weights after its training."""
        self.task.model.load_state_dict(self.state)
        with torch_stream(self.seed, "dropout", self.round, index):
            batches = stream(self.seed, "batches", self.round, index)
            train_locally(self.task, self.clients[index], training, batches, self.guidance, secret, self.guide)
        state = snapshot(self.task.model)
        # The sum is quicker to take, and a finite one settles it.
        if broken := [name for name, v in state.items() if not v.sum().isfinite() and not v.isfinite().all()]:
            when, rate = (f"round {self.round}", "rate") if self.round else ("the exploration", "explore_rate")
            raise ComputationError(
                f"Training diverged in {when} on client {index}: {listing(broken, 2)} are no longer finite. "
                + (
                    "Lower the rate in your function."
                    if self.task.train
                    else f"Lower the {rate} from {training.rate:g}."
                )
            )
        return state
