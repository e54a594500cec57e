"""Choosing where a secure mean is computed."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from ..core.update import State
from ..settings import Secure
from .local import local_mean

NOTICES = {
    "local": "The local back end is a simulation: one process holds every share, so it hides nothing.",
    "mp-spdz": "The mp-spdz back end is for measuring: the parties are real, but one process holds every update. "
    "`pyfedpriv mpc` keeps them apart.",
}


class SecureAggregator(Protocol):
    def __call__(self, states: Iterable[State], weights: Sequence[int], owners: Sequence[int] = ()) -> State:
        """The weighted mean, through shares. `owners` names states that come again, and need only one upload."""


def check_backend(settings: Secure) -> None:
    """Refuse a back end that cannot run here."""
    if settings.backend == "mp-spdz":
        from .spdz.parties import check_host

        check_host(settings)


@contextmanager
def secure_mean(settings: Secure, keeps: bool = False) -> Iterator[SecureAggregator]:
    """Start a back end, and yield its aggregator. Only one that `keeps` inputs takes `owners`."""
    if settings.backend == "local":
        yield lambda states, weights, owners=(): local_mean(states, weights, settings.protocol)
        return
    from .spdz.backend import SpdzMean
    from .spdz.parties import check_host
    from .spdz.workspace import temporary_workspace

    with temporary_workspace(check_host(settings)) as workspace:
        mean = SpdzMean(workspace, settings, keeps)
        try:
            yield mean
        finally:
            mean.stop()
