import copy
import dataclasses
import functools
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from pyfedpriv import InputError, Unmixing, make_task
from pyfedpriv.core.seeds import torch_stream
from pyfedpriv.core.update import snapshot
from pyfedpriv.models import load_model
from pyfedpriv.models.recipe_check import check_recipe
from pyfedpriv.models.recipes import run_recipe

IMAGES = torch.rand(6, 1, 24, 24, generator=torch.Generator().manual_seed(0))
LABELS = IMAGES.round()


def build():
    with torch_stream(0):
        return nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2), nn.Conv2d(2, 1, 1))


GLOBAL = build()


def sgd(model, images, labels, steps=4, rate=0.1, log=None):
    optimiser = torch.optim.SGD(model.parameters(), rate)
    for step in range(steps):
        nn.functional.mse_loss(model(images), labels).backward()
        if log is not None:
            log.append(step)
        optimiser.step()
        optimiser.zero_grad()


def same(one, other):
    return all(value.equal(other[name]) for name, value in one.items())


def generators():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        random.getstate(),
    )


def after(task, seed=0):
    task = dataclasses.replace(task, model=copy.deepcopy(task.model))
    with torch_stream(seed):
        run_recipe(task, IMAGES, LABELS)
        return snapshot(task.model), float(torch.rand(()))


def test_a_round_is_the_function_s_own_on_unnormalised_copies(priors, capsys):
    def train(model, images, labels):
        assert model.training
        print("epoch 1")
        sgd(model, images.sub_(0.5), labels.mul_(2))

    task, expected = make_task(build().eval(), priors, input_mean=0.3, train=train), build()
    images, labels = IMAGES.clone(), LABELS.clone()
    run_recipe(task, images, labels)
    sgd(expected, IMAGES.repeat(1, 3, 1, 1) - 0.5, 2 * LABELS)
    assert same(task.model.state_dict(), expected.state_dict())
    assert (images.equal(IMAGES), labels.equal(LABELS), task.about["train"]) == (True, True, "train")
    assert tuple(capsys.readouterr()) == ("", "epoch 1\n")


def test_it_may_move_cast_and_freeze_the_model(priors, device):
    def train(model, images, labels):
        model[0].requires_grad_(False)
        sgd(model.to(device, torch.float64), images.to(device, torch.float64), labels.to(device, torch.float64))
        torch.set_grad_enabled(False)

    task = make_task(build(), priors, train=train)
    assert check_recipe(task) == []
    run_recipe(task, IMAGES, LABELS)
    assert (task.model[0].weight.equal(build()[0].weight), task.model[2].weight.equal(build()[2].weight)) == (
        True,
        False,
    )
    assert {(p.device.type, p.dtype, p.requires_grad) for p in task.model.parameters()} == {
        ("cpu", torch.float32, True)
    }
    assert torch.is_grad_enabled()


DRAWS = {"torch": lambda: float(torch.rand(())), "NumPy": np.random.rand, "random": random.random}
SEEDS = {"torch": torch.manual_seed, "NumPy": np.random.seed, "random": random.seed}


@pytest.mark.parametrize("name", DRAWS)
def test_each_global_generator_follows_the_seed_and_seeding_it_is_noted(priors, name):
    def drawing(model, images, labels):
        sgd(model, images * DRAWS[name](), labels)

    def seeding(model, images, labels):
        SEEDS[name](1)
        drawing(model, images, labels)

    free, seeded = (make_task(build(), priors, train=train) for train in (drawing, seeding))
    before = generators()
    assert same(after(free)[0], after(free)[0])
    assert not same(after(free)[0], after(free, 1)[0])
    assert after(free)[1] == after(seeded)[1] != after(seeded, 1)[1]
    assert check_recipe(free) == []
    (note,) = check_recipe(seeded)
    assert f"seeds {name} itself" in note
    assert generators() == before


def test_the_check_stops_a_long_round_and_leaves_the_model(priors):
    task = make_task(build(), priors, train=functools.partial(sgd, steps=10**9, log=(log := [])))
    assert (check_recipe(task), log) == ([], [0, 1, 2] * 2)
    assert same(task.model.state_dict(), build().state_dict())
    sgd(build(), IMAGES.repeat(1, 3, 1, 1), LABELS, log=log)  # No hook is left on other optimisers.
    assert log[-1] == 3


def test_scoring_needs_to_be_told_the_recipe_s_normalisation(priors):
    def train(model, images, labels):
        sgd(model, (images - 0.5) / 0.25, labels)

    (note,) = check_recipe(make_task(build(), priors, train=train), scoring=True)
    assert "--input-mean" in note
    assert check_recipe(make_task(build(), priors, train=train, input_mean=0.5, input_std=0.25), scoring=True) == []
    assert check_recipe(make_task(build(), priors, train=sgd), scoring=True) == []


def on_a_copy(model, images, labels):
    sgd(trained := copy.deepcopy(model), images, labels)
    return trained


def by_hand(model, images, labels):
    nn.functional.mse_loss(model(images), labels).backward()
    for value in model.parameters():
        value.data -= value.grad


@pytest.mark.parametrize(
    "train", [by_hand, lambda model, *data: model.load_state_dict(on_a_copy(model, *data).state_dict())]
)
def test_the_check_waits_for_weights_that_change_late(priors, train):
    assert check_recipe(make_task(build(), priors, train=train)) == []


def both(model, images, labels):
    sgd(GLOBAL, images, labels, steps=1)
    sgd(model, images, labels)


def growing(model, images, labels):
    sgd(model.append(nn.Conv2d(1, 1, 1)), images, labels)


@pytest.mark.parametrize(
    ("train", "saying"),
    [
        (lambda model, images, labels: {}["rate"], r"line \d+ of test_recipes.py \(KeyError.*\(7, 3, 24, 24\)"),
        (lambda model, loader: None, r"takes \(model, loader\)"),
        (lambda model, images, labels, epochs: None, "further parameters defaults"),
        (lambda *_: sys.exit(0), r"calls sys.exit\(0\)"),
        (lambda model, images, labels: model(images), "changes no parameter, given 7 images"),
        (lambda model, *_: model.half(), "changes no parameter"),
        (functools.partial(sgd, rate=1e30), "infinite or NaN. Lower its learning rate"),
        (on_a_copy, "returns a new model"),
        (lambda *given: on_a_copy(*given).state_dict(), "returns a new model"),
        (lambda model, *data: sgd(GLOBAL, *data, steps=10**9), "another model, `GLOBAL`"),
        (both, "another model, `GLOBAL`"),
        (growing, "adds, removes or reshapes"),
    ],
)
def test_a_bad_recipe_is_refused_and_harms_nothing(priors, train, saying):
    with pytest.raises(InputError, match=saying):
        check_recipe(make_task(GLOBAL, priors, train=train), 7)
    assert same(GLOBAL.state_dict(), build().state_dict())


FILE = """
import torch
torch.manual_seed(0)
print("loading")
class Net(torch.nn.Conv2d): pass
def build(): return Net(1, 1, 1)
def train(model, images, labels):
    model.bias.data += isinstance(model, Net)
"""


def test_a_file_s_recipe_knows_the_model_s_classes(priors, tmp_path, capsys):
    (path := tmp_path / "lab.py").write_text(FILE)
    model, before = load_model(f"{path}:build"), generators()
    capsys.readouterr()
    assert check_recipe(make_task(model, priors, train=f"{path}:train")) == []
    assert (generators(), capsys.readouterr().out) == (before, "")
    path.write_text("raise SystemExit(2)")
    with pytest.raises(InputError, match="__main__"):
        make_task(model, priors, train=f"{path}:train")
    with pytest.raises(InputError, match="must name a function"):
        make_task(model, priors, train="adamw")


def test_the_folder_of_real_pairs_may_be_a_path():
    assert Unmixing(imaging_from=Path("real")) == Unmixing(imaging_from="real")
