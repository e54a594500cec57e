"""The run folder: what an observer sees in `manifest.json`, and what it does not in `truth.json`."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from ..errors import InputError
from ..models import build_segmenter
from ..outputs import json_bytes, read_versioned
from ..scoring.truth import Held
from ..settings import Network
from ..task import Task
from ..update import Update, listing, read_checkpoint, write_checkpoint
from .loop import rounded_like
from .simulation import Simulated

FORMAT = 1
MANIFEST = "manifest.json"
_TRUTH = "truth.json"
_FINAL = "final.safetensors"


class RunWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._updates: list[dict[str, Any]] = []
        self._own: list[dict[str, Any]] = []

    def remember(self, update: Update, weight: float) -> None:
        """What one client of a secure mean knows, and an outsider does not."""
        name = f"own/round-{update.round:04}-client-{update.clients[0]}.safetensors"
        (self._folder / "own").mkdir(exist_ok=True)
        write_checkpoint(update.sent, self._folder / name)
        self._own.append({"round": update.round, "client": update.clients[0], "weight": weight, "sent": name})

    def add(self, update: Update) -> None:
        name, who = f"round-{update.round:04}", "mean" if len(update.clients) > 1 else f"client-{update.clients[0]}"
        before, sent = f"{name}/before.safetensors", f"{name}/{who}.safetensors"
        if not (self._folder / name).exists():
            (self._folder / name).mkdir()
            write_checkpoint(update.before, self._folder / before)
        write_checkpoint(update.sent, self._folder / sent)
        self._updates.append(
            {
                "round": update.round,
                "clients": update.clients,
                "defence": update.defence,
                "before": before,
                "sent": sent,
            }
        )

    def finish(self, simulated: Simulated, network: Network | None) -> None:
        """`network` is None for a model of the user's own."""
        write_checkpoint(simulated.final, self._folder / _FINAL)
        (self._folder / _TRUTH).write_bytes(json_bytes({"format": FORMAT, **dataclasses.asdict(simulated.truth)}))
        manifest = {
            "format": FORMAT,
            "network": network and network.flat(),
            "image_shape": simulated.task.image_shape,
            "final": _FINAL,
            "updates": self._updates,
            "own": self._own,
            "privacy": simulated.privacy,
        }
        (self._folder / MANIFEST).write_bytes(json_bytes(manifest))


@contextmanager
def _intact(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Restore it, or simulate again.") from error


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / MANIFEST).is_file():
            raise InputError(f"{folder} has no {MANIFEST}. Give a folder that `pyfedpriv simulate` finished writing.")
        manifest = read_versioned(folder / MANIFEST, FORMAT)
        with _intact(folder / MANIFEST):
            self.network = None if manifest["network"] is None else Network(**manifest["network"])
            self.image_shape = tuple(map(int, manifest["image_shape"]))
            self._updates = {
                (int(entry["round"]), client): entry for entry in manifest["updates"] for client in entry["clients"]
            }
            self._own = {(int(entry["round"]), entry["client"]): entry for entry in manifest.get("own", [])}
            self.last_round = max(number for number, _ in self._updates)

    def task(self, model: nn.Module | None = None) -> Task:
        """A run folder never names code to run, so a model of the user's own has to be given again."""
        if model is None and self.network is not None:
            model = build_segmenter(self.network)
        if model is None:
            raise InputError(f"{self.folder} was trained with a model of your own. Name it again with --model.")
        return Task(model, self.image_shape)

    def rounds(self, client: int, last: int | None = None, count: int = 1) -> list[int]:
        """The client's `count` rounds up to `last`, the latest first."""
        last = self.last_round if last is None else last
        clients = sorted(index for number, index in self._updates if number == last)
        if not clients:
            kept = listing(map(str, sorted({number for number, _ in self._updates}, reverse=True)))
            raise InputError(f"{self.folder} has no round {last}. It keeps: {kept}. `simulate --keep` keeps more.")
        if client not in clients:
            raise InputError(f"{self.folder} has no client {client}. Its clients are {listing(map(str, clients), 10)}.")
        own = sorted((number for number, index in self._updates if index == client and number <= last), reverse=True)
        if len(own) < count:
            raise InputError(
                f"{self.folder} keeps {len(own)} of client {client}'s rounds up to {last}, not {count}. "
                "`simulate --keep` keeps more."
            )
        return own[:count]

    def update(self, model: nn.Module, client: int = 0, round: int | None = None) -> Update:
        (round,) = self.rounds(client, round)
        entry = self._updates[round, client]
        with _intact(self.folder / MANIFEST):
            before, sent, defence = self.folder / entry["before"], self.folder / entry["sent"], entry["defence"]
        update = Update(read_checkpoint(before), read_checkpoint(sent), round, tuple(entry["clients"]), defence)
        update.check(model, str(before), str(sent))
        return update

    def less_own(self, mean: Update, participant: int) -> Update:
        """The mean of the others, as one client of a secure mean can work it out."""
        if (entry := self._own.get((mean.round or 0, participant))) is None:
            raise InputError(
                f"{self.folder} has no secure mean in which client {participant} took part. "
                "--participant is for runs of `simulate --defence secure`."
            )
        with _intact(self.folder / MANIFEST):
            weight, own = float(entry["weight"]), read_checkpoint(self.folder / entry["sent"])
            moved = {name: value.double() - mean.before[name] for name, value in mean.sent.items()}
            rest = {
                name: mean.before[name] + (change - weight * (own[name].double() - mean.before[name])) / (1 - weight)
                for name, change in moved.items()
            }
        others = tuple(client for client in mean.clients if client != participant)
        return dataclasses.replace(mean, sent=rounded_like(rest, mean.before), clients=others)

    def held(self, clients: tuple[int, ...]) -> list[Held] | None:
        """What those clients held, unless the truth was taken away."""
        if not (self.folder / _TRUTH).exists():
            return None
        truth = read_versioned(self.folder / _TRUTH, FORMAT)
        with _intact(self.folder / _TRUTH):
            return [Held(**truth["clients"][client]) for client in clients]
