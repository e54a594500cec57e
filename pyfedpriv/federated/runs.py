"""The run folder: what an observer sees in `manifest.json`, and what it does not in `truth.json`."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from ..core.errors import InputError
from ..core.output.folders import json_bytes, read_versioned
from ..core.output.written import MANIFEST, TRUTH
from ..core.update import Update, listing, read_checkpoint, write_checkpoint
from ..data.images.files import size_text
from ..defences import DefenceChain, parse_defence
from ..defences.user_defined import UserDefined
from ..defences.withholding import SecureAggregation
from ..models import build_segmenter
from ..settings import Interface, Network
from ..settings.interface import names_code
from .simulation import Simulated
from .truth import Held

FORMAT = 1
_FINAL = "final.safetensors"


def as_seen(defence: str | None, clients: int) -> str | None:
    """The defence of an update that comes from that many clients. It is `secure` just if they are several."""
    steps = parse_defence(defence).without(SecureAggregation).steps
    return DefenceChain([*steps, *[SecureAggregation()] * (clients > 1)]) or None


def _step_names(defence: DefenceChain) -> list[str]:
    """A user's defence goes by its class, since its file may have moved."""
    return [step.class_name if isinstance(step, UserDefined) else str(step) for step in defence.steps]


class RunWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.updates: list[dict[str, Any]] = []
        self._own: list[dict[str, Any]] = []

    def remember(self, update: Update, weight: float) -> None:
        """What one client of a secure mean knows, and an outsider does not."""
        name = f"own/round-{update.round:04}-client-{update.clients[0]}.safetensors"
        (self._folder / "own").mkdir(exist_ok=True)
        write_checkpoint(update.sent, self._folder / name)
        self._own.append({"round": update.round, "client": update.clients[0], "weight": weight, "sent": name})

    def add(self, update: Update) -> None:
        name, who = f"round-{update.round:04}", "mean" if update.clients[1:] else f"client-{update.clients[0]}"
        before, sent = f"{name}/before.safetensors", f"{name}/{who}.safetensors"
        if not (self._folder / name).exists():
            (self._folder / name).mkdir()
            self._start = update.before
            write_checkpoint(update.before, self._folder / before)
        elif update.before is not self._start and not all(v.equal(self._start[k]) for k, v in update.before.items()):
            write_checkpoint(update.before, self._folder / (before := f"{name}/before-{who}.safetensors"))
        write_checkpoint(update.sent, self._folder / sent)
        about = {"round": update.round, "clients": update.clients, "defence": update.defence}
        self.updates.append(about | {"before": before, "sent": sent})

    def write_manifest(self, **about: Any) -> None:
        unknown = dict.fromkeys(["network", "image_shape", "interface", "final", "privacy"])
        manifest = {"format": FORMAT, **unknown, **about, "updates": self.updates, "own": self._own}
        (self._folder / MANIFEST).write_bytes(json_bytes(manifest))

    def finish(self, simulated: Simulated, network: Network | None) -> None:
        """`network` is None for a model of the user's own."""
        write_checkpoint(simulated.final, self._folder / _FINAL)
        (self._folder / TRUTH).write_bytes(json_bytes({"format": FORMAT, **dataclasses.asdict(simulated.truth)}))
        self.write_manifest(
            network=network and network.flat(),
            image_shape=simulated.task.image_shape,
            interface=simulated.task.about,
            final=_FINAL,
            privacy=simulated.privacy,
        )


@contextmanager
def _intact(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Restore it, or simulate again.") from error


class Run:
    """A run folder. `defence` declares what its clients applied, which a Flower server cannot see for itself."""

    def __init__(self, folder: Path, defence: str | None = None) -> None:
        self.folder = folder
        self._declared = defence
        if not (folder / MANIFEST).is_file():
            raise InputError(f"{folder} has no {MANIFEST}. Give a folder that `pyfedpriv simulate` or Flower wrote.")
        manifest = read_versioned(folder / MANIFEST, FORMAT)
        with _intact(folder / MANIFEST):
            self.network = None if manifest["network"] is None else Network(**manifest["network"])
            self.image_shape = manifest["image_shape"] and tuple(map(int, manifest["image_shape"]))
            self._interface = Interface().updated(manifest.get("interface") or {})
            self._updates = {
                (int(entry["round"]), client): entry for entry in manifest["updates"] for client in entry["clients"]
            }
            self._own = {(int(entry["round"]), entry["client"]): entry for entry in manifest.get("own", [])}
            self._simulated = manifest.get("final") is not None
            self.last_round = max(number for number, _ in self._updates)

    def model(self, given: nn.Module | None = None) -> nn.Module:
        """A run folder never runs code, so a model of the user's own has to be given again."""
        if given is not None:
            return given
        if self.network is None:
            raise InputError(f"{self.folder} was trained with a model of your own. Name it again with --model.")
        return build_segmenter(self.network)

    def interface(self, given: Interface) -> Interface:
        """How the model was fed and scored, except where that is given. Only a recipe that is given is run."""
        if names_code(self._interface.loss) and given.loss is None:
            raise InputError(f"{self.folder} was trained with a loss of your own. Name it again with --loss.")
        told = {name: value for name, value in given.flat().items() if value is not None}
        return self._interface.updated(told | {"train": given.train})

    @property
    def mask_shape(self) -> tuple[int, ...] | None:
        """The height and width of its images, unless Flower recorded it."""
        return self.image_shape and self.image_shape[1:]

    def check_size(self, shape: tuple[int, ...]) -> None:
        if self.image_shape and self.image_shape[1:] != shape:
            size = size_text(self.image_shape)
            raise InputError(
                f"The priors are {size_text(shape)} pixels, but the model was trained on {size}. Give priors of that "
                f"size: draw them with `cells --size {size}`."
            )

    def rounds(self, client: int, last: int | None = None, count: int = 1) -> list[int]:
        """The client's `count` rounds up to `last`, the latest first."""
        last = self.last_round if last is None else last
        clients = sorted(index for number, index in self._updates if number == last)
        if not clients:
            kept = listing(map(str, sorted({number for number, _ in self._updates}, reverse=True)))
            raise InputError(f"{self.folder} has no round {last}. It keeps: {kept}. `simulate --keep` keeps more.")
        if client not in clients:
            raise InputError(f"{self.folder} has no client {client}. Its clients are {listing(map(str, clients), 10)}.")
        rounds = sorted((number for number, index in self._updates if index == client and number <= last), reverse=True)
        if len(rounds) < count:
            raise InputError(
                f"{self.folder} keeps {len(rounds)} of client {client}'s rounds up to {last}, not {count}. "
                "`simulate --keep` keeps more."
            )
        return rounds[:count]

    def _defence(self, recorded: str | None, clients: int) -> str | None:
        """A run folder never runs code, so a defence of the user's own has to be declared again."""
        stored = parse_defence(recorded)
        if self._declared is None:
            if stored.user_defined:
                raise InputError(
                    f"{self.folder} was trained with a defence of your own, {stored}. Name it again with --defence."
                )
            return stored or None
        if self._simulated and _step_names(parse_defence(self._declared)) != _step_names(stored):
            advice = "Give that as --defence." if stored.user_defined else "Leave out --defence."
            raise InputError(f"{self.folder} was simulated with the defence {stored}. {advice}")
        return as_seen(self._declared, clients)

    def update(self, model: nn.Module, client: int = 0, round: int | None = None) -> Update:
        (round,) = self.rounds(client, round)
        entry = self._updates[round, client]
        with _intact(self.folder / MANIFEST):
            before, sent, defence = self.folder / entry["before"], self.folder / entry["sent"], entry["defence"]
        files, defence = (str(before), str(sent)), self._defence(defence, len(entry["clients"]))
        update = Update(read_checkpoint(before), read_checkpoint(sent), round, tuple(entry["clients"]), defence, files)
        update.check(model, *files)
        return update

    def kept(self) -> list[tuple[int, tuple[int, ...]]]:
        """The round and the clients of every update, in order."""
        return sorted({(number, tuple(entry["clients"])) for (number, _), entry in self._updates.items()})

    def updates(self, model: nn.Module, client: int, round: int | None = None) -> Iterator[Update]:
        """The client's update of that round, or else all of its updates, each read when it is asked for."""
        client_rounds = [number for number, clients in self.kept() if client in clients and round in (None, number)]
        return (self.update(model, client, number) for number in client_rounds or self.rounds(client, round))

    def less_own(self, mean: Update, participant: int) -> Update:
        """The mean of the others, as one client of a secure mean can work it out."""
        if (entry := self._own.get((mean.round or 0, participant))) is None:
            raise InputError(
                f"{self.folder} has no secure mean in which client {participant} took part. "
                "--participant is for runs of `simulate --defence secure`."
            )
        with _intact(self.folder / MANIFEST):
            rest = mean.less_own(read_checkpoint(self.folder / entry["sent"]), float(entry["weight"]))
        return dataclasses.replace(rest, clients=tuple(client for client in mean.clients if client != participant))

    def held(self, clients: tuple[int, ...]) -> list[Held] | None:
        """What those clients held, unless the truth was taken away."""
        if not (self.folder / TRUTH).exists():
            return None
        truth = read_versioned(self.folder / TRUTH, FORMAT)
        with _intact(self.folder / TRUTH):
            return [Held(**truth["clients"][client]) for client in clients]
