"""From the clients' states to the next global weights, for a simulated server and a deployed one alike."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..core.errors import InputError
from ..core.update import State, listing
from ..mpc.shares import LARGEST


def check_averageable(state: State, *, secure: bool) -> None:
    """Refuse first weights of which no right mean can be taken, and name the cause."""
    if names := [name for name, value in state.items() if value.is_complex()]:
        raise InputError(
            f"The model holds complex numbers in {listing(names)}, and only real ones are averaged. Store each as a "
            "real tensor with a last axis of 2, and read it with torch.view_as_complex."
        )
    limit = LARGEST if secure else torch.inf
    if names := [name for name, value in state.items() if not (value.double().abs() < limit).all()]:
        large = f", or a value of {LARGEST:,.0f} or more," if secure else ""
        raise InputError(
            f"The model holds NaN or infinity{large} in {listing(names)} before any training, which cannot be "
            "averaged. If that is a constant, such as a mask, register it with persistent=False."
        )


def plain_mean(states: Iterable[State], weights: Sequence[int]) -> State:
    """The weighted mean in float64, holding one state at a time."""
    total: State = {}
    for state, weight in zip(states, weights, strict=True):
        for name, value in state.items():
            total.setdefault(name, torch.zeros_like(value, dtype=torch.float64)).add_(value, alpha=weight)
    return {name: value / sum(weights) for name, value in total.items()}


def momentum_step(weights: Tensor, mean: Tensor, velocity: Tensor | None, momentum: float) -> tuple[Tensor, Tensor]:
    """One parameter's next weights and velocity, under the server's momentum.

    Each operation rounds once, so every host gets the same bits. `lerp` would fuse two on some processors.
    """
    change = (weights - mean).to(weights)
    velocity = torch.zeros_like(change) if velocity is None else velocity
    velocity = velocity + (change - velocity) * (1 - momentum)
    return weights - velocity, velocity
