"""FedLEx's guidance: how far each parameter moved while clients explored, scaled to 0..1."""

from collections.abc import Iterable

import torch

from ..core.errors import ComputationError
from ..core.update import Aggregator, State
from ..settings import Training
from .loop import Federation


def explore(federation: Federation, client: int, training: Training) -> State:
    """A client's matrix. Every explorer starts from the same weights, and the global model does not move."""
    state = federation.train(client, training)
    names = [name for name, value in federation.task.model.named_parameters() if value.requires_grad]
    matrix = {name: (state[name] - federation.state[name]).square_() for name in names}
    if not all(value.sum().isfinite() for value in matrix.values()):
        raise ComputationError(
            f"The exploration diverged on client {client}. Lower the explore_rate from {training.rate:g}."
        )
    return matrix


def normalised(matrix: State) -> State:
    """Each tensor from its least entry to its greatest. One with no range has no preference, and gets 1."""
    result = {}
    for name, value in matrix.items():
        low, high = value.aminmax()
        result[name] = torch.where(high > low, (value - low) / (high - low), 1)
    return result


def combined(matrices: Iterable[State], count: int, normalise: str, aggregate: Aggregator, like: State) -> State:
    """FedLEx's server normalises the mean. Under PPFLex each client normalises first, so the servers only add."""
    if normalise == "client":
        mean = aggregate(map(normalised, matrices), [1] * count)
    else:
        mean = normalised(aggregate(matrices, [1] * count))
    return {name: torch.empty_like(like[name]).copy_(value) for name, value in mean.items()}
