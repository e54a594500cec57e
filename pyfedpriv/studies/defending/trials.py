"""Fresh one-round clients from one checkpoint, and the attacks on what they send.

The attacks get updates and priors. The classes that clients hold only label their scores afterwards.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...attacks.replay.replayer import Replayer
from ...attacks.unmixing.unmixer import Unmixer
from ...audit.verdicts import judge
from ...chips.sem.imaging_fit import require_paired
from ...chips.sem.learnt import LearntMicroscope
from ...core.auc import auc_of
from ...core.errors import InputError
from ...core.seeds import stream
from ...core.task import Task
from ...core.update import State, Update, rounded_like
from ...data.candidates import Pairs
from ...defences import DefenceChain, parse_defence
from ...federated.local import Client, train_locally
from ...federated.loop import Federation, plain_mean
from ...federated.simulation import fresh_client
from ...settings import Attack, Training, Trial
from .budget import Allowance
from .roles import Roles
from .scores import Scores

SIZES = (2, 5, 20, 50)
_GROUP = 24
_CLEAR_LEAK = 0.8
_WATCHED = 24  # Clients under cover who are watched over several rounds. An allowance may afford more.
WATCHED_ROUNDS = 10
_REPLAYS = (8, 24)  # For each class: the fewest, which each watched round gets, and the most.
_FOR_REPLAYS, _UNTIL = 0.3, 0.6  # Of the time that is left; and of the defence's allowance, for the trials.
_WITH_OVERHEAD = 1.5  # A shadow round's time over a client's.
_OBSERVER = 1  # Its place in a secure mean. The client under attack has place 0.


@dataclass(frozen=True)
class _Subject:
    label: str
    samples: int
    updates: list[Update]


def _as_recipe(task: Task, training: Training) -> Task:
    """The task, with the built-in training as a recipe that the observer can replay. Shadow rounds add the defence."""
    steps = parse_defence(training.defence).steps
    training = training.updated({"defence": DefenceChain(step for step in steps if step.trains)})

    def train(model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor) -> None:
        generator = np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))
        train_locally(dataclasses.replace(task, model=model), Client(images[:, :1], labels), training, generator)

    return task if task.train else dataclasses.replace(task, train=train)


class Trials:
    def __init__(
        self,
        federation: Federation,
        roles: Roles,
        settings: Trial,
        device: torch.device,
        allowance: Allowance,
        pace: float,
    ) -> None:
        """A client's round takes `pace` seconds."""
        self._allowance, self._pace = allowance, pace * _WITH_OVERHEAD
        self._federation, self._roles, self._settings, self._device = federation, roles, settings, device
        self._defence, self._labels = federation.defence, sorted({holding.label for holding in roles.training})
        self._generator = stream(federation.seed, "trials")
        self._attack = attack = Attack().knowing_size([len(client) for client in federation.clients])
        # The observer learns the imaging and the optimiser from an undefended update, which no trial reuses.
        self._join(0)
        bare = federation.trained(0, federation.training.updated({"defence": None}))
        lesson = Update(federation.state, bare)
        self._plain = Unmixer(federation.task, lesson, roles.priors, attack, federation.seed, device)
        self._fitted = self._plain.fit(lesson)[0]
        self._adapted, self._replayer = None, None
        declared = dataclasses.replace(lesson, defence=federation.training.defence)
        if self._defence.changes_entries and not self._defence.opaque:
            self._adapted = Unmixer(federation.task, declared, roles.priors, attack, federation.seed, device)
        if federation.task.train or self._defence.cover or self._defence.opaque:
            self._learnt: Sequence[LearntMicroscope] = ()
            if self._defence.cover:  # The observer has real pairs of its own, from the first client's microscope.
                lab = fresh_client(roles.training[0], settings.simulation, self._generator, "cpu")
                names, masks = tuple(map(str, range(len(lab)))), lab.labels[:, 0].to(torch.int8).numpy()
                with suppress(InputError):
                    self._learnt = require_paired(Pairs(names, masks, lab.images[:, 0].numpy()), "a client").microscopes
            affordable = _FOR_REPLAYS * allowance.left() / (self._pace * (len(roles.priors) + 1))
            self._replayer = self._new_replayer(
                federation.defended(bare, "lesson"), int(np.clip(affordable, *_REPLAYS))
            )

    def _new_replayer(self, sent: State, replays: int) -> Replayer:
        """For updates like that one, from the federation's present weights."""
        federation, attack = self._federation, self._attack.updated({"replays": replays})
        like = Update(federation.state, sent, defence=federation.training.defence)
        task = _as_recipe(federation.task, federation.training)
        return Replayer(
            Unmixer(task, like, self._roles.priors, attack, federation.seed, self._device), like, self._learnt
        )

    def _join(self, number: int) -> str:
        """Make a fresh client the federation's only one. Each has a round of its own, and so its own randomness."""
        holding, generator = self._roles.training[number % len(self._roles.training)], self._generator
        client = fresh_client(holding, self._settings.simulation, generator, self._device)
        self._federation.clients = [client.prepared(self._defence, self._roles.priors, generator)]
        self._federation.round += 1
        return holding.label

    def _subject(self, number: int, pool: int) -> _Subject:
        """A fresh client to attack, with `pool` updates from the checkpoint that differ in the defence's randomness."""
        federation, label, updates = self._federation, self._join(number), []
        trained = federation.trained(0, federation.training)
        for turn in range(pool):
            if turn and self._defence.having("wrap_training"):
                federation.round += 1
                trained = federation.trained(0, federation.training)
            sent = federation.defended(trained, turn)
            updates.append(Update(federation.state, sent, federation.round, (0,), federation.training.defence))
        return _Subject(label, len(federation.clients[0]), updates)

    def _shares(self, update: Update) -> np.ndarray:
        """Each class's share by the plain attack. They are not cut off at 0 and 1 here, or small ones would tie."""
        readings = self._plain.readings(update, self._fitted)
        weights = self._plain.calibrated(readings, self._fitted.adam).weights
        return np.sum([weights[one.evidence] * one.amounts / max(abs(one.amounts).sum(), 1e-30) for one in readings], 0)

    def _likelihoods(self, unmixer: Unmixer, updates: Sequence[Update]) -> np.ndarray:
        """The adapted attack on the mean of some updates: how much likelier each class is than the others."""
        sent = rounded_like(plain_mean((update.sent for update in updates), [1] * len(updates)), updates[0].sent)
        mean = dataclasses.replace(updates[0], sent=sent, clients=updates[0].clients * len(updates))
        return np.sum(
            [regression.contrasts(seen) for _, regression, seen in unmixer.regressions(mean, self._fitted)], 0
        )

    def _attacks(self, public: Update, known: Sequence[Update]) -> dict[str, np.ndarray]:
        """Each attack's scores by class. The plain one sees `public`, and the adapted one `known`, a round each."""
        scores = {"plain": self._shares(public)}
        if self._adapted is None:
            scores["adapted"] = scores["plain"] if known[0] is public else self._shares(known[0])
        else:
            scores["adapted"] = self._likelihoods(self._adapted, known[:1])
            scores |= {"pooled": self._likelihoods(self._adapted, known)} if len(known) > 1 else {}
        if self._replayer:
            scores["replayed"] = np.mean([self._replayer.shares(update) for update in known], 0)
        return scores

    def _mean(self, members: Sequence[_Subject], turn: int) -> Update:
        updates, state = [member.updates[turn] for member in members], self._federation.state
        mean = rounded_like(plain_mean((update.sent for update in updates), [m.samples for m in members]), state)
        sent = self._federation.payload.completed(state, mean)
        return dataclasses.replace(updates[0], sent=sent, clients=tuple(range(len(members))))

    def _attack_mean(self, members: Sequence[_Subject]) -> dict[str, np.ndarray]:
        """Attack a secure mean: plainly as an outsider, and adapted as a client that takes out its own update."""
        others = [member for place, member in enumerate(members) if place != _OBSERVER]
        known = [self._mean(others, turn) for turn in range(len(members[0].updates))]
        return self._attacks(self._mean(members, 0), known)

    def _score_secure(self, subject: _Subject, group: Sequence[_Subject], size: int, scores: Scores) -> None:
        """Score whether a class is in a secure mean at all and, if one client has it, whether that is the subject."""
        for label in self._labels:
            at, member = self._plain.names.index(label), subject.label == label
            holders, rest = (
                [s for s in group if s is not subject and (s.label == label) == has] for has in (True, False)
            )
            drawn = self._generator.choice(len(rest), size - 1, replace=size - 1 > len(rest))
            members = [subject, *(rest[index] for index in drawn)]
            by_attack = self._attack_mean(members)
            for attack, values in by_attack.items():
                scores.add(attack, label, member, values[at])
            if not member:
                members[self._generator.integers(1, size)] = holders[self._generator.integers(len(holders))]
                by_attack = self._attack_mean(members)
            scores.add(
                "which", label, member, by_attack.get("replayed", by_attack.get("pooled", by_attack["adapted"]))[at]
            )

    def _watched(self, label: str, most: int, checkpoints: list[State]) -> dict[str, Any] | None:
        """The AUC for one class, over fresh clients who send an update from each checkpoint of the training.

        The largest of all classes would be biased upwards. It is None if there is no time for it.
        """
        federation, at, clients, members = self._federation, self._plain.names.index(label), list[Client](), []
        each_round = min(self._allowance.left(_UNTIL + 0.25), 1e9) / (self._pace * len(checkpoints))
        count = min(most, int(each_round) - _REPLAYS[0] * (len(self._roles.priors) + 1))
        if count < min(most, _WATCHED):
            return None
        for number in range(count):
            members.append(self._join(number) == label)
            clients += federation.clients
        last, totals, federation.clients = federation.state, np.zeros(count), clients
        for federation.state in checkpoints:
            federation.round += 1
            sent = [federation.train(index, federation.training) for index in range(count)]
            replayer = self._new_replayer(sent[0], _REPLAYS[0])
            totals += [replayer.shares(Update(federation.state, state))[at] for state in sent]
        federation.state = last
        return auc_of(np.array(members), totals)._asdict() | {"clients": count, "rounds": len(checkpoints)}

    def run(self, checkpoints: list[State]) -> dict[str, Any]:
        """Attack fresh clients, and return the AUCs. They come in groups, from which secure means are drawn.

        Under cover, some clients are also watched over the `checkpoints`.
        """
        clients, secure = len(self._roles.training), self._defence.secure
        by_size = {size: Scores() for size in sorted({clients, *(SIZES if secure else ())})}
        per_group, total = max(_GROUP, 4 * clients), max(self._settings.trials, 2 * clients)
        if self._defence.cover:  # The worst of many classes misses the bound by chance, unless each has its trials.
            total = total * len(self._labels) // 2
        done, verdicts, out_of_time = 0, Counter[str](), False
        watching = self._defence.cover and not (secure or self._defence.random) and self._settings.pool > 1
        for numbers in np.array_split(np.arange(total), max(1, total // per_group)):
            # Pooling DP-SGD means training again, so the first group shows whether that is needed.
            pooling = self._defence.random and (done or not self._defence.having("wrap_training"))
            pool = self._settings.pool if pooling else 1
            group = [self._subject(int(number), pool) for number in numbers]
            for subject in group:
                for size, scores in by_size.items() if secure else ():
                    self._score_secure(subject, group, size, scores)
                for attack, values in () if secure else self._attacks(subject.updates[0], subject.updates).items():
                    for label in self._labels:
                        score = values[self._plain.names.index(label)]
                        by_size[clients].add(attack, label, subject.label == label, score)
                if self._adapted and not (secure or done):
                    unmixed = self._adapted.unmix(subject.updates[0], fit=(self._fitted, False))
                    called = {name for name, verdict in judge(unmixed).classes.items() if verdict == "present"}
                    verdicts.update(audits=1, right=subject.label in called, wrong=bool(called - {subject.label}))
            done += len(group)
            enough = not secure or 2 * done >= total
            if enough and by_size[clients].surely_above(_CLEAR_LEAK):
                watching = False
                break
            if out_of_time := done < total and self._allowance.left(_UNTIL) < 0:
                break
        count = max(total if self._allowance.seconds else min(total, _WATCHED), 2 * clients)
        tables = {
            size: {name: auc._asdict() for name, (auc, _) in scores.best().items()} for size, scores in by_size.items()
        }
        watched = self._watched(by_size[clients].best()["replayed"][1], count, checkpoints) if watching else None
        return {
            "trials": done,
            "cut_short": out_of_time or bool(watching and (not watched or watched["clients"] < count)),
            "attacks": tables[clients],
            "by_clients": [{"clients": size, "attacks": table} for size, table in tables.items()] if secure else None,
            "many_rounds": watched,
            "verdicts": {name: int(count) for name, count in verdicts.items()} or None,
        }
