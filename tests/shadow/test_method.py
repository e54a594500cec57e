"""A user's own attack is calibrated and reported as ours is, and their own defence runs in the shadow rounds."""

import copy
import json
import random
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import RidgeCV

import pyfedpriv
from pyfedpriv import InputError, Method
from pyfedpriv.core.seeds import torch_stream
from pyfedpriv.defences import load_defence
from pyfedpriv.defences.payload import defended_round
from pyfedpriv.studies.layers import as_noise


def present(result):
    return [name for name, verdict in result.verdicts.items() if verdict == "present"]


class Linear(Method):
    """Its scores are on a scale of their own."""

    def fit(self, shadows):
        self.classes = list(shadows[0][1])
        self.model = RidgeCV((1e-4, 1e-3, 1e-2)).fit(
            [self.row(update) for update, _ in shadows], [list(held.values()) for _, held in shadows]
        )

    def row(self, update):
        return np.concatenate([layer.flatten().abs() for layer in update.change.values()])

    def score(self, update):
        return dict(zip(self.classes, 1000 * self.model.predict([self.row(update)])[0] - 7, strict=True))


def test_a_method_names_each_class_and_no_class_in_noise(world):
    observer = world.observer(Linear(), replays=64)
    for name, update in world.updates.items():
        result = observer.attack(update)
        assert (present(result), result.to_dict()["method"]) == ([name], "Linear")
        assert 0.6 < result.shares[name] <= 1
    assert present(observer.attack(as_noise(update, 0))) == []


class Memorising(Method):
    """Perfect on what it was fitted on, and wild on all else."""

    def fit(self, shadows):
        assert not hasattr(self, "known"), "Each fit gets a new copy."
        self.known = {id(update.sent): shares for update, shares in shadows}

    def score(self, update):
        assert (update.clients, update.files, update.round) == ((), (), None)
        wild = random.Random(float(next(iter(update.change.values())).sum()))
        return self.known.get(id(update.sent)) or {"day": 100 * wild.random(), "night": 100 * wild.random()}


def test_thresholds_come_from_updates_that_a_fit_did_not_see(world):
    result = world.observer(Memorising()).attack(world.updates["day"])
    assert (set(result.verdicts.values()), result.to_dict()["method"]) == ({"undecided"}, "Memorising")


@pytest.mark.parametrize(
    ("score", "saying"),
    [
        ({"day": 1}, "a finite number for each class"),
        ({"day": 1, "night": float("nan")}, "a finite"),
        (None, "fails in score"),
    ],
)
def test_a_faulty_method_is_named(world, score, saying):
    class Faulty(Method):
        def fit(self, shadows):
            pass

        def score(self, update):
            return score or 1 / 0

    with pytest.raises(InputError, match=f"The method Faulty .*{saying}"):
        world.observer(Faulty(), replays=8).attack(world.updates["day"])


def test_what_is_no_method_is_refused(world, example):
    for method, saying in (
        (f"{example.folder / 'own_attack.py'}:direction", "subclass"),
        (Memorising, "instance"),
        (world, "instance"),
    ):
        with pytest.raises(InputError, match=saying):
            world.observer(method)
    with pytest.raises(InputError, match="shadow rounds alone"):
        world.observer(Memorising(), replays=0)


def test_a_method_can_stand_for_the_settings(world):
    observer = pyfedpriv.Observer(pyfedpriv.make_task(world.model, world.priors), world.priors, method := Linear())
    assert observer._settings == pyfedpriv.Attack(method=method)


def test_the_command_takes_a_class(cli, priors_folder, example):
    flags = ["--size=16", "--width=4", "--depth=1", "--rounds=3", "--replays=48", "--client-size=20", "--client=1"]
    cli("attack", f"--priors={priors_folder}", f"--method={example.folder / 'own_attack.py'}:Nearest", *flags)
    result = json.loads(Path("audit/result.json").read_text())
    assert (result["classes"]["metal"]["verdict"], result["engine"]) == ("present", None)
    assert result["method"].endswith(":Nearest")
    assert len((example.folder / "own_attack.py").read_text().splitlines()) <= 30


class Reversed(pyfedpriv.Defence):
    def transform_update(self, change, generator):
        return {name: -value for name, value in change.items()}


def swapped(images):
    """Day as dark as night is, and night as bright as day."""
    return images * (0.4 if images.mean() > 0.18 else 2.5)


class SwappedInTheData(pyfedpriv.Defence):
    def prepare_data(self, images, labels, *_):
        return swapped(images), labels


class SwappedInTraining(pyfedpriv.Defence):
    def wrap_training(self, train, *_):
        return lambda model, images, labels: train(model, swapped(images), labels)


@pytest.mark.parametrize(
    "defence", [Reversed(), SwappedInTheData(), SwappedInTraining()], ids=lambda defence: type(defence).__name__
)
def test_shadow_rounds_run_a_users_defence_so_the_observer_adapts(world, example, defence):
    """To an observer who is not told, each of these makes day look like night, or like nothing."""
    with torch_stream(0, "client"):
        model, data = copy.deepcopy(world.model), example.photographs(1.0, 30).tensors
        sent = defended_round(load_defence(defence), example.train, model, *data, {}, np.random.default_rng(0))
    observer, before = world.observer(replays=40), world.updates["day"].before
    assert present(observer.attack(pyfedpriv.read_update(world.model, before, sent, defence=defence))) == ["day"]
    assert "day" not in present(observer.attack(pyfedpriv.read_update(world.model, before, sent)))
