"""FedLEx: its guidance, and the schedule that training and the label experiment both follow.

Clients first explore: each trains for a while, and its matrix is the square of how far each parameter moved. The
matrices are combined into the guidance, a factor in 0..1 for each parameter that multiplies every later local step.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch

from ..core.errors import ComputationError
from ..core.progress import Progress, silent
from ..core.update import Aggregator, State
from ..settings import Training
from .loop import Federation

Fetch = Callable[[], State]  # Gets the mean of what the clients give in the federation's present round.


def schedule(federation: Federation, rounds: int, guide: Fetch | None, refresh: bool = False) -> Iterator[int]:
    """Train up to round `rounds`. It yields 0 after each new guidance, and each round's number after that round.

    `guide` gives the guidance: once, or with `refresh` before each round but the first. Without it, this is FedAvg.
    """
    while federation.round < rounds:
        if guide and (federation.round > 0 if refresh else federation.guidance is None):
            federation.guidance = guide()
            yield 0
        federation.step()
        yield federation.round


def explore(
    federation: Federation, clients: Sequence[int], training: Training, progress: Progress = silent
) -> Iterator[State]:
    """Each client's matrix. Every explorer starts from the same weights, and the global model does not move."""
    names = [name for name, value in federation.task.model.named_parameters() if value.requires_grad]
    for done, client in enumerate(clients):
        progress("Exploring", done, len(clients))
        state = federation.train(client, training)
        matrix = {name: (state[name] - federation.state[name]).square_() for name in names}
        if not all(value.sum().isfinite() for value in matrix.values()):
            raise ComputationError(
                f"The exploration diverged on client {client}. Lower the explore_rate from {training.rate:g}."
            )
        yield matrix
    progress("Exploring", len(clients), len(clients))


def head_start(federation: Federation, clients: Sequence[int], training: Training, progress: Progress = silent) -> None:
    """Exploration as in FedLEx's public code: one client after another trains the global model itself."""
    for done, client in enumerate(clients):
        progress("Exploring", done, len(clients))
        federation.state = federation.trained(client, training)
    progress("Exploring", len(clients), len(clients))


def guide_from_drift(federation: Federation) -> Fetch:
    """The guide for a head start. Its explorers share one model, so the only matrix is that model's change from now."""
    trained = [name for name, value in federation.task.model.named_parameters() if value.requires_grad]
    first = federation.state
    return lambda: normalised({name: (federation.state[name] - first[name]).square_() for name in trained})


def normalised(matrix: State) -> State:
    """Each tensor scaled to 0..1. One whose entries are all equal has no preference, and gets 1."""
    result = {}
    for name, value in matrix.items():
        low, high = value.aminmax()
        result[name] = torch.where(high > low, (value - low) / (high - low), 1)
    return result


def combined(matrices: Iterable[State], count: int, normalise: str, aggregate: Aggregator, like: State) -> State:
    """The guidance. `normalise` says who scales to 0..1: each client its matrix, the server their mean, or both.

    Under PPFLex the clients must, so that their values suit fixed point. Their peaks lie in different places, so the
    mean of their matrices stays well below 1 unless it is scaled again once it is open.
    """
    mean = aggregate(matrices if normalise == "server" else map(normalised, matrices), [1] * count)
    if normalise != "client":
        mean = normalised(mean)
    return {name: torch.empty_like(like[name]).copy_(value) for name, value in mean.items()}


def guide_from(
    federation: Federation, matrices: Iterable[State], count: int, normalise: str, refresh: bool, owners: bool = False
) -> Fetch:
    """The guide for clients in this process. It combines all matrices, or after a round those of its clients.

    With `owners`, the aggregator is told whose matrices come again, so that secure ones are uploaded only once.
    """
    kept = list(matrices) if refresh else []

    def guide() -> State:
        if not federation.round:
            return combined(kept or matrices, count, normalise, federation.aggregate, federation.state)
        last = federation.participants(federation.round)
        aggregate = partial(federation.aggregate, **({"owners": last} if owners else {}))
        return combined((kept[client] for client in last), len(last), normalise, aggregate, federation.state)

    return guide
