"""Clients with a model and a loop of their own, and the defences of a real client."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from runpy import run_path

import numpy as np
import pytest
import torch
from pair_folders import write_pairs
from safetensors.torch import load_file
from torch import nn

from pyfedpriv import InputError, join_fleet
from pyfedpriv.core.task import Task
from pyfedpriv.core.update import rounded_like, snapshot
from pyfedpriv.deployment.clients.contributor import Contributor
from pyfedpriv.deployment.config import read_deployment
from pyfedpriv.deployment.messages import packed, unpacked
from pyfedpriv.federated.averaging import plain_mean
from pyfedpriv.federated.guidance import combined
from pyfedpriv.federated.local import Client, train_locally
from pyfedpriv.mpc.local import local_mean
from pyfedpriv.mpc.vectors import VectorLayout
from pyfedpriv.settings import Training

OWN = """
import torch
from torch import nn
def build():
    first = nn.Conv2d(1, 12, 3, padding=1, bias=False)  # A bias here would move by rounding errors alone.
    return nn.Sequential(first, nn.BatchNorm2d(12), nn.ReLU(), nn.Conv2d(12, 1, 1))
def train(model, images, labels):
    optimiser = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(20):
        optimiser.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(images), labels).backward()
        optimiser.step()
"""
SAMPLES = {"ada": 2, "ben": 5, "cy": 9}


@pytest.fixture
def build(cli):
    Path("own.py").write_text(OWN)
    return run_path("own.py")["build"]


def coordinator(hosts, *flags):
    return hosts.start(
        "coordinator", f"--model={Path('own.py').absolute()}:build", "--out", Path("out").absolute(), *flags
    )


def test_each_round_returns_the_plain_mean_of_guided_steps(installation, hosts, build):
    hosts.serve(rounds=2)
    running = coordinator(hosts)

    def client(name):
        model, images, steps, means = build(), torch.randn(SAMPLES[name], 1, 4, 4), [], []

        def train():
            before, optimiser = snapshot(model), torch.optim.SGD(model.parameters(), 0.5)
            assert fleet.guided(fleet.guided(optimiser)) is optimiser
            model.zero_grad()
            model(images).square().mean().backward()
            optimiser.step()
            steps.append((before, snapshot(model), {k: -0.5 * v.grad for k, v in model.named_parameters()}))

        with join_fleet("fleet.toml", name, model, np.int64(len(images))) as fleet:
            with pytest.raises(InputError, match="Call explore"):
                next(fleet.rounds())
            fleet.explore(train)
            with pytest.raises(InputError, match=r"lacks 0\.weight"):
                fleet.mean({})
            with pytest.raises(InputError, match="the very model"):
                fleet.guided(torch.optim.SGD(build().parameters()))
            with pytest.raises(InputError, match="without a call of mean"):
                list(fleet.rounds())
            for _ in fleet.rounds():
                train()
                means.append(fleet.mean(model.state_dict()))
                model.load_state_dict(means[-1])
            with pytest.raises(InputError, match="training is over"):
                fleet.mean(model.state_dict())
        return steps, means

    with ThreadPoolExecutor(3) as threads:
        steps, means = zip(*threads.map(client, SAMPLES), strict=True)
    running.ends()
    explored, *rounds = zip(*steps, strict=True)
    matrices = [{key: (after[key] - before[key]).square() for key in plain} for before, after, plain in explored]
    guidance = combined(matrices, 3, "both", local_mean, start := explored[0][0])
    for clients, returned in zip(rounds, zip(*means, strict=True), strict=True):
        for before, after, plain in clients:
            torch.testing.assert_close(before, start, rtol=0, atol=0)
            for key, step in plain.items():
                torch.testing.assert_close(after[key] - before[key], guidance[key] * step)
        expected = rounded_like(plain_mean([after for _, after, _ in clients], list(SAMPLES.values())), start)
        torch.testing.assert_close(returned, (expected,) * 3, rtol=2**-23, atol=2**-35)
        start = returned[0]
    torch.testing.assert_close(load_file("out/model.safetensors"), start, rtol=0, atol=0)


def test_the_roles_train_a_segmenter_by_a_recipe_under_a_defence(installation, hosts, build, priors):
    hosts.serve(rounds=2, size=24, defence="local-bn+noise:sigma=0.001")
    masks, own = priors["metal"].pixels, Path("own.py").absolute()
    for name, count in (SAMPLES | {"test": 4}).items():
        write_pairs(name, 0.2 + 0.5 * masks[count : 2 * count], masks[count : 2 * count])
    for name in SAMPLES:
        hosts.start("client", name, "--data", Path(name).absolute(), f"--model={own}:build", f"--train={own}:train")
    coordinator(hosts, "--data", Path("test").absolute()).ends(saying="Dice")
    assert json.loads(Path("out/result.json").read_text())["dice"] > 0.9
    assert not load_file("out/model.safetensors")["1.running_mean"].any()


def test_noise_follows_the_client_s_key_and_its_update_and_no_seed(hosts, cli):
    hosts.configure(defence="noise:sigma=0.5")
    model = nn.Linear(100, 100, bias=False)

    def noise(name, value, seed=0):
        torch.manual_seed(seed)
        before, after = {"weight": torch.zeros(100, 100)}, {"weight": torch.full((100, 100), value)}
        sent = Contributor(read_deployment(Path("fleet.toml")), name).defended(model, before, after)
        return sent["weight"].flatten() - value

    first, others = noise("ada", 1.0), [noise("ben", 1.0), noise("ada", 1.001)]
    assert first.equal(noise("ada", 1.0, seed=1)) and first.std() == pytest.approx(0.5, rel=0.05)
    cli("mpc", "certificates", "fleet.toml", "ada", "--force")
    others.append(noise("ada", 1.0))
    assert torch.corrcoef(torch.stack([first, *others]))[0, 1:].abs().max() < 0.06  # Six deviations.


def test_dpsgd_draws_its_samples_and_noise_from_the_secret(hosts):
    pytest.importorskip("opacus", reason="needs the opacus extra")
    hosts.configure(defence="dpsgd:sigma=50,clip=2")
    deployment, client = read_deployment(Path("fleet.toml")), Client(torch.ones(8, 100), torch.ones(8, 50))
    training = Training(epochs=1, batch_size=4, rate=1, defence=deployment.fleet.defence)

    def trained(name, seed):
        torch.manual_seed(seed)
        nn.init.zeros_((model := nn.Linear(100, 50, bias=False)).weight)
        secret = Contributor(deployment, name).secret([client.images])
        train_locally(Task(model, (100,)), client, training, np.random.default_rng(seed), secret=secret)
        return model.weight.detach()

    assert (first := trained("ada", 0)).equal(trained("ada", 1)) and not first.equal(trained("ben", 0))
    assert first.std() == pytest.approx(50 * 2 / 4 * 2**0.5, rel=0.06)  # Two steps.
    with pytest.raises(InputError, match="Train with Opacus"):
        join_fleet("fleet.toml", "ada", nn.Linear(1, 1), 1)


def test_a_client_stops_at_its_own_budget_also_after_a_restart(installation, hosts, priors):
    opacus = pytest.importorskip("opacus", reason="needs the opacus extra")
    Path("own.py").write_text("import torch\ndef build():\n    return torch.nn.Conv2d(1, 1, 1)")
    settings = {"model": "own.py:build", "size": 24, "algorithm": "fedavg", "defence": "dpsgd:sigma=20", "patience": 60}
    hosts.serve(rounds=3, optimiser="sgd", **settings)
    Path("own.toml").write_text(Path("fleet.toml").read_text().replace("rounds = 3", "rounds = 1"))
    write_pairs("data", 0.2 + 0.5 * priors["metal"].pixels[:4], priors["metal"].pixels[:4])
    data = "--data", Path("data").absolute()
    hosts.start("coordinator", "--out", Path("out").absolute())
    for name in ("ben", "cy"):
        hosts.start("client", name, *data)
    accountant = opacus.accountants.RDPAccountant()
    accountant.step(noise_multiplier=20, sample_rate=1)
    with warnings.catch_warnings(action="ignore"):
        epsilon = f"{accountant.get_epsilon(1e-5):.3g}"
    for rounds in (1, 0):
        ada = hosts.start("client", "ada", *data, config="own.toml")
        ada.ends(saying=f"its budget is spent. ada gave input to {rounds} of its rounds")
        assert f"spent epsilon {epsilon} of {epsilon} at" in ada.said.splitlines()[-2]
    assert len(list(Path("certificates/ledgers/server0").glob("*-*.json"))) == 1
    Path("own.toml").write_text(Path("own.toml").read_text() + "epsilon = 5\n")
    hosts.start("client", "ada", *data, config="own.toml").ends(saying="ada gave input to 2 of its rounds")


@pytest.mark.parametrize("size", [1, 7, 10, 50])
def test_tensors_of_any_kind_travel_and_are_encoded_in_pieces(size):
    state = {"z": torch.randn(3, 5).T, "b": torch.randn(3).bfloat16(), "n": torch.tensor(7), "none": torch.zeros(0, 2)}
    message, body = packed({}, state := state | {"flag": torch.tensor([True])})
    torch.testing.assert_close(unpacked(json.loads(json.dumps(message)), bytearray(body)), state, rtol=0, atol=0)
    pieces = [piece.tolist() for piece in VectorLayout(state).pieces(state, 0.3, size)]
    assert [value for piece in pieces for value in piece] == VectorLayout(state).encode(state, 0.3).tolist()
    assert all(len(piece) == size for piece in pieces[:-1])
