import json
from itertools import tee
from pathlib import Path
from runpy import run_path

import numpy as np
import pytest
import torch
from torch import nn

from pyfedpriv.attacks.labels.guesses import forest_guesses
from pyfedpriv.attacks.labels.views import solved
from pyfedpriv.data.signs import synthetic_signs
from pyfedpriv.federated import fleet, guidance
from pyfedpriv.federated.loop import plain_mean
from pyfedpriv.mpc.local import local_mean
from pyfedpriv.settings import Fleet, Leak
from pyfedpriv.studies import labels as experiment
from pyfedpriv.studies.labels import measure_leak

DATA = synthetic_signs(8, 30)


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.ReLU(), nn.Linear(16, 12))


def leak(**settings):
    result = measure_leak(DATA, Leak(clients=60, samples=64, **settings), model=model())
    return {view["view"]: view for view in result["views"]}, result["commonest_class"]


def test_fedlex_leaks_and_ppflex_does_not(monkeypatch):
    opened = []

    def mean(states, weights, *rest):
        states, inputs = tee(states)
        found = local_mean(states, weights, *rest)
        opened.append((len(weights), dict(found), plain_mean(inputs, weights)))
        return found

    monkeypatch.setattr(experiment, "local_mean", mean)
    views, _ = leak()
    plain = views.pop("matrices")
    assert plain["direct"] >= 0.9
    assert plain["forest"] >= 0.6
    assert plain["histogram_error"] < 0.2
    # The guidance and the round are each opened once, as the mean of all clients, which sets none of them apart.
    assert [clients for clients, *_ in opened] == [60, 60]
    for _, found, expected in opened:
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-7)
    for name in ("guidance shares", "update shares"):  # Not seeded. By chance, 0.4 is rarer than one in a billion.
        assert max(views[name]["direct"], views[name]["forest"]) < 0.4


def test_means_over_few_sampled_clients_leak_and_the_guidance_of_all_does_not():
    views, guessing = leak(per_round=2, rounds=60)
    assert views["opened guidance"]["direct"] <= guessing < views["opened means"]["direct"] - 0.1


def test_adam_does_not_hide_the_labels():
    torch.manual_seed(0)
    wide = nn.Sequential(nn.Flatten(), nn.Linear(192, 256), nn.ReLU(), nn.Linear(256, 12))
    settings = Leak(clients=10, samples=100, batch_size=10, optimiser="adam", classes_per_client=2, ppflex=False)
    assert measure_leak(DATA, settings, model=wide)["views"][0]["direct"] >= 0.8


@pytest.mark.parametrize("optimiser", [torch.optim.SGD, torch.optim.Adam])
def test_the_histogram_of_ones_own_checkpoints(cli, optimiser):
    layers = "nn.Flatten(), nn.Linear(192, 256), nn.ReLU(), nn.Linear(256, 12)"
    Path("own.py").write_text(f"from torch import nn\ndef build():\n    return nn.Sequential({layers})\n")
    torch.manual_seed(0)
    own, labels = run_path("own.py")["build"](), torch.tensor([7] * 7 + [2] * 3)
    torch.save(own.state_dict(), "before.pt")
    steps = optimiser(own.parameters(), 1e-3)
    for _ in range(10):
        steps.zero_grad()
        nn.functional.cross_entropy(own(torch.rand(10, 3, 8, 8)), labels).backward()
        steps.step()
    torch.save(own.state_dict(), "after.pt")
    flags = "labels", "--model=own.py:build", "--size=8", "--out=out", "--before=before.pt"
    cli.fails(*flags, saying="all of --model, --before and --after")
    cli.fails(*flags, "--after=after.pt", "--clients=9", saying="--clients describes a simulation")
    assert "seems to be 7" in cli(*flags, "--after=after.pt").stdout
    found = json.loads(Path("out/result.json").read_text())["histogram"]
    assert [found["7"], found["2"]] == pytest.approx([0.7, 0.3], abs=0.15)


def test_refreshing_reopens_the_leak():
    views, _ = leak(refresh=True, per_round=6, rounds=80)
    assert views["opened guidance"]["direct"] >= 0.85


def test_the_forest_never_trains_on_the_client_it_guesses():
    labels = np.arange(20)
    guesses, test_fold = forest_guesses(labels[:, None].astype(np.float32), labels, 0)
    assert not (guesses == labels).any()
    assert len(test_fold) == 4


@pytest.mark.parametrize("refresh", [True, False])
def test_the_refreshing_schedule_gives_the_matrices_back(refresh, monkeypatch):
    secrets, groups, opened, combine = [], [], [], guidance.combined

    def explore(*arguments):
        secrets.extend(guidance.explore(*arguments))
        return secrets

    def combined(matrices, *arguments, **keywords):
        matrices = list(matrices)
        groups.append([i for i, secret in enumerate(secrets) if any(secret is matrix for matrix in matrices)])
        opened.append(combine(matrices, *arguments, **keywords))
        return opened[-1]

    def rows(matrices):
        return np.stack([torch.cat([value.flatten() for value in matrix.values()]) for matrix in matrices])

    monkeypatch.setattr(fleet, "explore", explore)
    monkeypatch.setattr(guidance, "combined", combined)
    # The servers see each mean before it is scaled again.
    settings = Fleet(algorithm="ppflex", normalise="client", per_round=4, rounds=40, refresh=refresh, every=99)
    fleet.train_fleet(DATA, settings, model=model())
    error = np.abs(solved(rows(opened), groups, 20) - rows(map(guidance.normalised, secrets))).max()
    if refresh:
        assert error < 1e-5
    else:
        assert groups == [list(range(20))]
        assert error > 0.5
