"""Every command's device path: under a fake GPU's rules, and on a real GPU where there is one."""

import json
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import cv2
import numpy as np
import pytest
import torch
from fake_gpu import fake_gpu

from pyfedpriv.chips.masks import write_masks
from pyfedpriv.chips.synthetic import synthetic_priors
from pyfedpriv.data.signs import synthetic_signs
from pyfedpriv.sweep import executors
from pyfedpriv.sweep.worker import carry_out

OWN = """
import torch
from torch import nn
def segmenter():
    return nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU(), nn.Conv2d(2, 1, 1))
def grouped():
    return nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.GroupNorm(1, 2), nn.Conv2d(2, 1, 1))
def classifier():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.BatchNorm1d(8), nn.Linear(8, 12))
def train(model, images, labels):
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    nn.functional.binary_cross_entropy_with_logits(model(images), labels).backward()
    optimiser.step()
"""
SHORT = "--rounds=1 --epochs=1 --images=8"
OWN_MODEL = "--model=own.py:segmenter"
CLIENTS = f"--client=cells/metal --client=cells/diffusion {SHORT}"
UNMIX = f"attack --priors=cells --method=unmix --batches=3 {OWN_MODEL}"
FLEET = "--model=own.py:classifier --size=8 --data=signs"
COMMANDS = {
    "attack": [
        f"attack --priors=cells {SHORT} --width=2 --depth=1 --batches=3 --replays=0 --iterations=1 --per-class=2"
    ],
    "inversions": [
        f"attack --priors=cells {SHORT} {OWN_MODEL} --method=inversion --iterations=1 --per-class=2 {flags} --force"
        for flags in ("--engine=vmap --lambda-dummy=1", "--preset=paper --size=8")
    ],
    "single cells": [
        f"simulate {CLIENTS} {OWN_MODEL} --optimiser=adam --rounds=2 --keep=2 --out=run",
        f"{UNMIX} --run=run --single-cells=metal --pool=2 --replays=0",
    ],
    "checkpoints and replays": [
        f"simulate {CLIENTS} {OWN_MODEL} --train=own.py:train --out=run".replace("--epochs=1", ""),
        f"{UNMIX} --before=run/round-0001/before.safetensors --after=run/round-0001/client-0.safetensors "
        "--train=own.py:train --replays=12 --client-size=4",
    ],
    "defended runs": [
        f"simulate {CLIENTS} {OWN_MODEL} --defence=topk:keep=0.5+quantise:bits=8+noise:sigma=0.001+secure --out=run",
        f"{UNMIX} --run=run --participant=0",
    ],
    "dpsgd": [
        f"simulate {CLIENTS} --model=own.py:grouped --defence=dpsgd:sigma=1 --out=run",
        f"{UNMIX} --run=run --model=own.py:grouped",
    ],
    "defend": [f"defend --priors=cells {SHORT} {OWN_MODEL} --trials=12 --defence=local-bn --out=out"],
    "cover": [
        f"simulate {CLIENTS} {OWN_MODEL} --priors=cells --defence=cover:keep=layouts --out=run",
        f"{UNMIX} --run=run --train=own.py:train --replays=8 --client-size=4",
    ],
    "train": [f"train {FLEET} --clients=3 --rounds=1 --algorithm={name} --out={name}" for name in ("fedlex", "ppflex")],
    "train a segmenter": [
        f"train --client=cells/metal --client=cells/diffusion {OWN_MODEL} --train=own.py:train --algorithm=ppflex "
        "--rounds=1 --out=out"
    ],
    "records": [
        f"simulate {CLIENTS} {OWN_MODEL} --optimiser=adam --defence=noise:sigma=1e-6 --out=run",
        f"records --candidates=cells/metal --run=run {OWN_MODEL} --train=own.py:train --client-size=4",
    ],
    "labels": [f"labels {FLEET} --clients=10 --samples=4 --out=out"],
    "sweep": ["sweep sweep.toml --out=out"],
}
SWEEP = """
[settings]
priors = "cells"
model = "own.py:segmenter"
rounds = 1
images = 4
method = "inversion"
iterations = 1
per_class = 2
"""


def in_process(device, *_):
    def submit(order, shared, inputs):
        future = Future()
        future.set_result(carry_out(device, torch.get_num_threads(), order, shared, *(each.content for each in inputs)))
        return future

    return SimpleNamespace(submit=submit, has_room=lambda: True, close=lambda: None)


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def on_a_gpu(request, cli, monkeypatch):
    """The command line with --device cuda. The test fails if a rule was broken, or if nothing ran there."""
    for name, masks in synthetic_priors(20, 16).items():
        write_masks(masks, Path("cells", name))
    signs = synthetic_signs(8, 6).train
    for index, (image, label) in enumerate(zip(signs.images, signs.labels, strict=True)):
        Path(f"signs/{label}").mkdir(parents=True, exist_ok=True)
        cv2.imwrite(f"signs/{label}/{index}.png", image)
    Path("own.py").write_text(OWN)
    Path("sweep.toml").write_text(SWEEP)
    monkeypatch.setattr(executors, "Local", in_process)
    with fake_gpu() if request.param == "fake" else nullcontext() as gpu:

        def run(line):
            before, done = gpu and gpu.operations, cli(*line.split(), "--device=cuda")
            assert not torch.backends.cudnn.deterministic
            assert not gpu or (gpu.faults, gpu.operations > before + 50) == ([], True)
            return done

        yield run


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_keeps_to_the_device(on_a_gpu, name):
    for line in COMMANDS[name]:
        on_a_gpu(line)


def test_a_deployment_keeps_to_the_device(on_a_gpu, cli, monkeypatch):
    """The coordinator, and then a client that is sent what it said. The servers between them hold no tensors."""
    for needed in ("pyfedpriv._core", "blake3", "cryptography"):
        pytest.importorskip(needed, reason=f"a deployment needs {needed}")
    from blake3 import blake3

    from pyfedpriv.deployment.clients import participant
    from pyfedpriv.deployment.coordination import coordinator, errands, rounds

    places = [f"127.0.0.1:{port}" for port in range(7000, 7004)]  # None is opened or called.
    table = {"coordinator": places[0], "servers": places[1:], "clients": [*"abc"], "classes": [*range(12)]}
    table |= {"model": "own.py:classifier", "size": 8, "rounds": 1, "defence": "noise"}
    Path("fleet.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items()))
    cli("mpc", "certificates", "fleet.toml")
    said, receipts = [], {}

    def tell(briefing):
        said.extend([errands.packed({"do": "hold"} | briefing._base.header(), briefing._base.tensors())] * (not said))
        said.append(briefing._request)

    def mean(errand, round, key, layout):
        tell(errand._briefing)
        total, moved = np.ones(layout.length, np.uint64), "1" * len(layout.names)
        receipts[blake3(total.tobytes()).hexdigest()] = moved
        return rounds.Mean(total, ["a"], moved, [])

    for name in ("Lobby", "listen", "Rounds"):
        monkeypatch.setattr(coordinator, name, MagicMock())
    monkeypatch.setattr(coordinator, "dismiss", lambda course, _: tell(errands._Briefing(course, {"do": "finish"})))
    coordinator.Rounds.return_value.mean = mean
    assert "Accuracy" in on_a_gpu("mpc coordinator fleet.toml --data=signs --out=out").stdout
    messages = MagicMock(**{"receive.side_effect": [(message, bytearray(body)) for message, body in said]})
    monkeypatch.setattr(participant.Participant, "_call", lambda self: messages)
    monkeypatch.setattr(participant.Follower, "_ask_servers", lambda *_: receipts)
    assert "The training is over" in on_a_gpu("mpc client fleet.toml a --data=signs").stdout
