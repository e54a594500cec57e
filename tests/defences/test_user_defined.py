"""A user's own defence: its four hooks, its random numbers, and when its file is run."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from pyfedpriv import ComputationError, Defence, InputError, Task, apply_defence, read_update
from pyfedpriv.defences import load_defence, parse_defence
from pyfedpriv.defences.payload import defended_round
from pyfedpriv.defences.randomness import Randomness, keyed_bytes
from pyfedpriv.federated.local import Client
from pyfedpriv.federated.loop import Federation
from pyfedpriv.federated.runs import Run
from pyfedpriv.settings import Training

SIGNS = """
import pathlib, pyfedpriv
pathlib.Path("ran").touch()

class Signs(pyfedpriv.Defence):
    def transform_update(self, change, generator):
        return {name: value.sign() * value.abs().mean() for name, value in change.items()}

class Misspelt(pyfedpriv.Defence):
    def transform(self, change, generator): ...

class Needy(Signs):
    def __init__(self, strength): ...

class Unrelated: ...
"""


class Transform(Defence):
    def __init__(self, function):
        self.function = function

    def transform_update(self, change, generator):
        return self.function(change, generator)


class Scaled(Defence):
    def __init__(self, factor):
        self.factor = factor

    def transform_update(self, change, generator):
        return {name: value.mul_(self.factor) for name, value in change.items()}


class FirstHalf(Defence):
    def prepare_data(self, images, labels, priors, generator):
        return images[: len(images) // 2], labels[: len(images) // 2]


class FrozenBias(Defence):
    def wrap_training(self, train, generator):
        def without_bias(model, images, labels):
            model.bias.requires_grad_(False)
            train(model, images, labels)

        return without_bias


class Median(Defence):
    def aggregate(self, changes, weights, generator):
        return {name: torch.stack([change[name] for change in changes]).median(0).values for name in changes[0]}


@pytest.fixture
def round():
    torch.manual_seed(0)
    model = nn.Linear(100, 50)
    before = copy.deepcopy(model.state_dict())
    return model, before, {name: value + 0.01 * torch.randn_like(value) for name, value in before.items()}


def federation(defence, half=False):
    torch.manual_seed(0)
    task = Task(nn.Linear(3, 2), (3,), nn.functional.mse_loss)
    data = [(torch.randn(8, 3), torch.randn(8, 2)) for _ in range(3)]
    clients = [Client(images[: 4 if half else 8], labels[: 4 if half else 8]) for images, labels in data]
    return Federation(task, clients, Training(defence=load_defence(defence)), 0)


@pytest.mark.parametrize("file", ["own.py", "c++/Own.py", "noise.py"])
def test_a_class_in_a_file_defends_an_update_beside_ours(cli, round, file):
    _, before, after = round
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(SIGNS)
    sent = apply_defence(f"topk:keep=0.5 + {file}:Signs", *round)["weight"] - before["weight"]
    assert (sent == 0).float().mean() == pytest.approx(0.5, abs=0.01)
    assert sent[sent != 0].abs().std() < 1e-7
    assert (sent * (after["weight"] - before["weight"]) >= 0).all()


def test_objects_are_named_by_their_strength_and_survive_copies(round):
    model, before, after = round
    update = read_update(model, before, after, defence=[Scaled(2), "noise:sigma=1"])
    assert json.dumps(update.defence) == '"object:Scaled(factor=2)+noise:sigma=1"'
    for twin in (copy.deepcopy(update), pickle.loads(pickle.dumps(update))):
        assert twin.defence.opaque and twin.defence.steps[0].defence.factor == 2
    sent = apply_defence(Scaled(2), *round)
    torch.testing.assert_close(sent["bias"], 2 * after["bias"] - before["bias"])


def test_a_tensor_that_is_left_out_is_not_sent(round):
    sent = apply_defence(Transform(lambda change, _: {"bias": change["bias"]}), *round)
    assert sent["weight"].equal(round[1]["weight"])


def test_prepare_data_replaces_each_client_s_data():
    ours, expected = federation(FirstHalf()), federation(None, half=True)
    ours.step()
    expected.step()
    torch.testing.assert_close(ours.state, expected.state, rtol=0, atol=0)


def test_wrap_training_changes_a_round_and_leaves_the_model_clean():
    ours = federation(FrozenBias())
    before = ours.state
    ours.step()
    assert ours.state["bias"].equal(before["bias"]) and not ours.state["weight"].equal(before["weight"])
    assert ours.task.model.bias.requires_grad


def test_aggregate_moves_the_global_model():
    ours, updates = federation(Median()), []
    ours.step(updates.append)
    torch.testing.assert_close(ours.state["weight"], torch.stack([u.sent["weight"] for u in updates]).median(0).values)
    assert not ours.defence.opaque
    assert Defence().aggregate([{"a": torch.tensor(1.0)}, {"a": torch.tensor(5.0)}], [3, 1], None)["a"] == 2


def test_a_shadow_round_runs_the_three_hooks_of_a_client():
    def train(model, images, labels):
        for value in model.parameters():
            value.data += len(images) * value.requires_grad

    model = nn.Linear(3, 2)
    before, defence = copy.deepcopy(model.state_dict()), load_defence([FirstHalf(), FrozenBias(), Scaled(2)])
    sent = defended_round(defence, train, model, torch.zeros(6, 3), torch.zeros(6), {}, np.random.default_rng(0))
    torch.testing.assert_close(sent, {"weight": before["weight"] + 6, "bias": before["bias"]})


DRAWS = {
    "randn": (lambda like, g: torch.randn(like.shape, generator=g), stats.norm()),
    "global": (lambda like, g: torch.randn_like(like), stats.norm()),
    "normal": (lambda like, g: torch.normal(like * 0 + 1, 2, generator=g), stats.norm(1, 2)),
    "normal_": (lambda like, g: like.normal_(3, generator=g), stats.norm(3)),
    "rand": (lambda like, g: torch.rand(like.shape, generator=g), stats.uniform()),
    "uniform_": (lambda like, g: like.uniform_(-1, 3, generator=g), stats.uniform(-1, 4)),
    "exponential_": (lambda like, g: like.exponential_(generator=g), stats.expon()),
}


@pytest.mark.parametrize("name", DRAWS)
def test_real_noise_follows_no_seed_and_simulated_noise_does(round, name):
    draw, distribution = DRAWS[name]
    defence = Transform(lambda change, generator: {key: draw(value, generator) for key, value in change.items()})
    real = []
    for _ in range(2):
        torch.manual_seed(0)
        real.append((apply_defence(defence, *round)["weight"] - round[1]["weight"]).flatten())
    assert torch.corrcoef(torch.stack(real))[0, 1].abs() < 0.1
    assert stats.kstest(real[0], distribution.cdf).statistic < 0.05
    first, second = federation(defence), federation(defence)
    assert first.train(0, first.training)["weight"].equal(second.train(0, second.training)["weight"])
    assert not first.defended(first.state, 0)["weight"].equal(first.defended(first.state, 1)["weight"])


def test_secret_noise_comes_from_the_bytes_and_not_from_the_twister():
    generator, twin = (Randomness(keyed_bytes(b"key", [])) for _ in range(2))
    with generator.serving("hook"):
        drawn = torch.randn(9, generator=generator, dtype=torch.float64)
        public = torch.randn(9, generator=torch.Generator().manual_seed(1))
    with twin.serving("hook"):
        assert drawn.equal(twin.normal(drawn))
    assert public.equal(torch.randn(9, generator=torch.Generator().manual_seed(1)))


@pytest.mark.parametrize(
    ("defence", "saying"),
    [
        ("own.py:Misspelt", "overrides none of prepare_data"),
        ("own.py:Needy", "cannot be made without arguments"),
        ("own.py:Unrelated", "subclass of pyfedpriv.Defence"),
        ("lost.py:Signs", "lost.py does not exist"),
        ("object:Scaled", "only names an object"),
        (Scaled, "is a class"),
        (len, "not of type builtin_function"),
        (FirstHalf(), "cannot apply to a finished update"),
        (FrozenBias(), "cannot apply to a finished update"),
        ([Median(), "secure"], "would each combine"),
        (Transform(lambda change, _: None), "must return a dict"),
        (Transform(lambda change, _: {"other": 1}), "'other', which it was not given"),
        (Transform(lambda change, _: {"bias": torch.ones(1)}), r"shape \(50,\) for bias"),
        (Transform(lambda change, _: 1 / 0), "Transform.transform_update fails .ZeroDivisionError"),
        (Scaled(float("nan")), "NaN or infinity for weight"),
    ],
)
def test_a_faulty_defence_is_refused_with_the_cause(cli, round, defence, saying):
    Path("own.py").write_text(SIGNS)
    with pytest.raises((InputError, ComputationError), match=saying):
        apply_defence(defence, *round)


def test_dpsgd_claims_no_epsilon_for_data_that_a_user_s_code_changed():
    pytest.importorskip("opacus")
    with pytest.raises(InputError, match="epsilon would not hold"):
        load_defence([FirstHalf(), "dpsgd"])


def test_a_run_folder_never_loads_the_defence_that_it_names(cli, priors_folder):
    Path("own.py").write_text(SIGNS)
    small = "--size=16", "--images=4", "--rounds=1", "--width=2", "--depth=1"
    cli("simulate", "--client", priors_folder / "metal", *small, "--defence=own.py:Signs", "--out=run")
    Path("ran").unlink()
    cli.fails(
        "attack",
        "--priors",
        priors_folder,
        "--size=16",
        "--run=run",
        "--out=out",
        saying="Name it again with --defence",
    )
    with pytest.raises(InputError, match="runs only where you name it"):
        parse_defence("own.py:Signs").check(nn.Linear(1, 1))
    assert not Path("ran").exists()
    Path("own.py").rename("moved.py")
    run = Run(Path("run"), load_defence("moved.py:Signs"))
    update = run.update(run.model())
    assert update.defence.opaque
    assert all(value.abs().std(correction=0) < 1e-6 for value in update.difference(run.model()).values())
