"""What a client has spent under DP-SGD. It is kept on the client's own disk, and outlasts restarts and trainings."""

from filelock import FileLock

from ...core.errors import InputError
from ...core.output.folders import json_bytes, read_versioned, write_whole
from ...defences.dpsgd import PrivateSgd, Spending
from ...settings import Training
from ..config import Deployment

FORMAT = 1


class BudgetSpentError(Exception):
    """One more update would take the client past its budget."""


class Budget:
    """The limit is the `epsilon` in the client's own file, or else what that file's rounds spend."""

    def __init__(self, deployment: Deployment, name: str, dpsgd: PrivateSgd, samples: int, training: Training) -> None:
        self._dpsgd, self.path = dpsgd, deployment.ledgers / f"{name}.json"
        self._round = dpsgd.spending(samples, training)
        explorations = int(deployment.fleet.algorithm == "ppflex")
        self._exploration = dpsgd.spending(samples, deployment.fleet.exploration(), explorations)
        self.limit = deployment.trust.epsilon or dpsgd.epsilon(self._rounds_before(deployment.fleet.rounds + 1))
        try:
            self.charge({})
        except OSError as error:
            raise InputError(
                f"{self.path} cannot be written ({error.strerror}). Set ledgers to a folder on this host that lasts."
            ) from error

    def _rounds_before(self, round: int) -> list[Spending]:
        return [self._exploration, self._round._replace(steps=self._round.steps * (round - 1))]

    def _read(self) -> dict[str, Spending]:
        entries = read_versioned(self.path, FORMAT)["spent"] if self.path.exists() else {}
        return {key: Spending(*spent) for key, spent in entries.items()}

    def summary(self) -> str:
        spent, delta = self._dpsgd.epsilon(self._read().values()), self._dpsgd.delta
        return f"DP-SGD has spent epsilon {spent:.3g} of {self.limit:.3g} at delta {delta:g}, as {self.path} records."

    def charge(self, entries: dict[str, Spending], *, past: bool = False) -> None:
        """Write the entries down, if the budget allows them or they are `past`. One key counts once."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_suffix(".lock")):
            history = self._read()
            new = not past and entries.keys() - history.keys()
            if new and self._dpsgd.epsilon((history | entries).values()) > self.limit * (1 + 1e-9):
                raise BudgetSpentError
            write_whole(self.path, json_bytes({"format": FORMAT, "spent": history | entries}), durable=True)

    def charge_update(self, round: int, digest: str) -> None:
        """Pay for an update before it leaves. The very same update tells nothing more, and is paid for once."""
        self.charge({digest: self._round if round else self._exploration})

    def charge_unrecorded(self, training: str, first_round: int) -> None:
        """Pay for the rounds of a training that came before its record begins, as an earlier release kept none."""
        exploration, rounds = self._rounds_before(first_round)
        self.charge({f"{training} exploration": exploration, f"{training} before {first_round}": rounds}, past=True)
