"""What must not become a verdict, with or without a declared defence."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from pyfedpriv import Attack, ComputationError, InputError, Observer, Task, Unmixing, Update, read_priors
from pyfedpriv.attacks.unmixing.unmixer import Unmixer
from pyfedpriv.audit.verdicts import MOST_DISTANCE
from pyfedpriv.chips.sem.plain import render
from pyfedpriv.chips.synthetic import synthetic_priors
from pyfedpriv.core.output.folders import json_bytes
from pyfedpriv.core.seeds import torch_stream
from pyfedpriv.core.update import snapshot
from pyfedpriv.defences import parse_defence
from pyfedpriv.defences.payload import Payload
from pyfedpriv.federated.local import Client, train_locally
from pyfedpriv.settings import Imaging, Training
from pyfedpriv.shadow.features import some_channels

QUICK = Unmixing(batches=3, replays=0)
PRIORS, HELD = synthetic_priors(16, 16), synthetic_priors(20, 16, seed=1)["metal"].pixels


def small(width=8):
    with torch_stream(0, "test"):
        layers = nn.Conv2d(1, width, 3, padding=1), nn.GroupNorm(4, width), nn.ReLU(), nn.Conv2d(width, 1, 5, padding=2)
        return Task(nn.Sequential(*layers), (1, 16, 16))


def round_of(task, change=lambda images: images, **training):
    before, images = snapshot(task.model), change(render(HELD, Imaging(), np.random.default_rng(0)) / 255)
    client = Client(*(torch.from_numpy(each)[:, None].float() for each in (images, HELD)))
    train_locally(task, client, Training(epochs=1, **training), np.random.default_rng(0))
    after = snapshot(task.model)
    task.model.load_state_dict(before)
    return before, after


def defended(task, defence, before, after):
    sent = Payload(task.model, parse_defence(defence)).defended(before, after, np.random.default_rng(0).bytes)
    return Update(before, sent, defence=defence)


@pytest.fixture(scope="module")
def task():
    return small()


@pytest.mark.parametrize("defence", [None, "noise:sigma=0", "topk:keep=1", "topk:keep=0.1", "quantise:bits=2"])
def test_a_swapped_or_scaled_update_stays_undecided_under_a_defence(task, defence):
    observer, (before, after) = Observer(task, PRIORS, QUICK, device="cpu"), round_of(task)
    scaled = {name: before[name] + 150 * (value - before[name]) for name, value in after.items()}
    assert observer.attack(defended(task, defence, before, after)).verdicts["metal"] == "present"
    for states, saying in (((before, scaled), "the weights moved by"), ((after, before), "look swapped")):
        result = observer.attack(defended(task, defence, *states))
        assert set(result.verdicts.values()) == {"undecided"}
        assert saying in result.summary


def test_noise_neither_hides_a_long_move_nor_makes_one(task):
    before, after = round_of(task)
    scaled = {name: before[name] + 150 * (value - before[name]) for name, value in after.items()}
    short, long = (defended(task, "noise:sigma=0.1", before, state) for state in (after, scaled))
    unmixer = Unmixer(task, short, PRIORS, Attack(), 0, torch.device("cpu"))
    assert unmixer.distance(short) < MOST_DISTANCE < unmixer.distance(long)
    assert unmixer.distance(Update(before, scaled, defence=short.defence)) > MOST_DISTANCE  # Declared, not added.


def test_the_order_of_a_bright_and_a_dark_client_changes_nothing(task):
    bright = defended(task, "topk:keep=0.5", *round_of(task, optimiser="adam", rate=1e-3))
    dark = defended(task, "topk:keep=0.5", *round_of(task, lambda images: 1 - images))
    found = []
    for order in ((bright, dark), (dark, bright)):
        observer = Observer(task, PRIORS, QUICK, device="cpu")
        found.append([observer.attack(update) for update in order])
    assert [each.to_dict() for each in found[0]] == [each.to_dict() for each in found[1][::-1]]
    assert [each.unmixed.fitted.conditions.inverted for each in found[0]] == [False, True]
    assert found[0][1].verdicts["metal"] == "present"


def test_a_model_whose_first_channels_are_pruned_still_gives_its_class():
    task = small(48)
    with torch.no_grad():
        task.model[1].weight[:32] = 0
    task.model[1].requires_grad_(False)
    task.model[1].bias[:32] = -1
    task.model[0].requires_grad_(False)
    before, after = round_of(task)
    assert after["3.weight"][:, :32].equal(before["3.weight"][:, :32])
    assert Observer(task, PRIORS, QUICK, device="cpu").attack(Update(before, after)).verdicts["metal"] == "present"


@pytest.mark.parametrize("channels", [48, 64, 96, 1024])
def test_the_sample_has_both_halves_of_a_concatenation_and_of_an_interleaving(channels):
    chosen = some_channels(torch.arange(channels), 0, most=32)
    assert (len(chosen.unique()), int((chosen < channels // 2).sum())) == (32, 16)
    assert int((chosen % 2).sum()) == 16


def test_earlier_updates_are_checked_and_never_ignored(task):
    states = round_of(task)
    plain, noisy, other = Update(*states), *(defended(task, f"noise:sigma={sigma}", *states) for sigma in (0.1, 0.2))
    observer = Observer(task, PRIORS, QUICK, device="cpu")
    for update, earlier, saying in [
        (plain, ["garbage"], "must be an Update"),
        (plain, iter(["garbage"]), "must be an Update"),
        (plain, plain, "must be a list"),
        (plain, [Update(*round_of(task, rate=0.02))], "help with --single-cells"),
        (noisy, [other, "garbage"], "must be an Update"),
        (noisy, [plain], "the same defence"),
        (noisy, [other, dataclasses.replace(noisy)], "given twice"),
    ]:
        with pytest.raises(InputError, match=saying):
            observer.attack(update, earlier, progress=lambda *_: pytest.fail("Work began."))
    with pytest.raises(InputError, match="with unmixing against a defence"):
        Observer(task, PRIORS, Attack(method="inversion")).attack(noisy, [other])


def test_python_takes_the_seed_and_the_size_as_the_flags_do(task, priors_folder):
    with pytest.raises(InputError, match="seed must be a whole number from 0"):
        Observer(task, PRIORS, seed=-1)
    assert {masks.shape for masks in read_priors(priors_folder, 16).values()} == {(16, 16)}


@pytest.mark.parametrize("states", [[0], [1], [0, 1]])
def test_a_huge_weight_is_refused_by_name_before_any_work(task, states):
    update = round_of(task)
    for index in states:
        update[index]["3.weight"][0, 0, 0, 0] *= 1e20
    with pytest.raises(InputError, match=r"past the limit of 1e\+09 in 3\.weight"):
        Observer(task, PRIORS, QUICK).attack(Update(*update), progress=lambda *_: pytest.fail("Work began."))


def test_a_figure_that_is_not_finite_is_a_failure_and_no_verdict(task, monkeypatch):
    monkeypatch.setattr(Unmixer, "distance", lambda *_: float("nan"))  # It would pass every comparison with a limit.
    with pytest.raises(ComputationError, match=r"unmixing\.distance is nan"):
        Observer(task, PRIORS, QUICK, device="cpu").attack(Update(*round_of(task)))
    with pytest.raises(ComputationError, match=r"curve\.1 is inf"):
        json_bytes({"curve": (0.5, np.inf)})
