"""Averaging checkpoint files."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ..core.errors import InputError
from ..core.update import Aggregator, State, check_state, listing, rounded_like
from ..models.checkpoints.files import read_tensors
from .shares import LARGEST


def _named(path: Path) -> State:
    tensors = read_tensors(path)
    if isinstance(tensors, list):
        raise InputError(f"{path} lists arrays without names, and the mean is saved by name. Save a state dict.")
    return {name: value.detach() for name, value in tensors.items()}


def mean_of_files(paths: Sequence[Path], weights: Sequence[int], aggregate: Aggregator) -> State:
    """The weighted mean of checkpoints, in their own types. Memory holds only the first and one other."""
    first = _named(paths[0])
    if not first or any(value.is_complex() for value in first.values()):
        raise InputError(f"{paths[0]} holds {'complex' if first else 'no'} tensors. Give checkpoints of real weights.")

    def states() -> Iterator[State]:
        for path in paths:
            state = _named(path)
            check_state(state, first, str(path), other=str(paths[0]))
            if types := [
                f"{k} is {v.dtype}, not {first[k].dtype}" for k, v in state.items() if v.dtype != first[k].dtype
            ]:
                raise InputError(f"{path} does not fit {paths[0]}: {listing(types, 2)}. Save all in one precision.")
            if large := [name for name, value in state.items() if (value.double().abs() >= LARGEST).any()]:
                raise InputError(
                    f"{path}: {listing(large)} holds a value of {LARGEST:,.0f} or more, which could overflow the sum. "
                    "Check that training did not diverge."
                )
            yield state

    return rounded_like(aggregate(states(), weights), first)
