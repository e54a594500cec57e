import copy
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import pyfedpriv
from pyfedpriv.core.seeds import torch_stream

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="session")
def example():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / "property_audit.py")), folder=EXAMPLES)


@pytest.fixture(scope="session")
def world(example):
    """A colour classifier, priors of day and night, and the update of a client of each."""
    with torch_stream(0, "world"):
        model = nn.Sequential(nn.Conv2d(3, 6, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(6 * 49, 3))
        lights, updates = {"day": 1.0, "night": 0.4}, {}
        priors = pyfedpriv.read_priors({name: example.photographs(light, 64) for name, light in lights.items()})
        for name, light in lights.items():
            trained = copy.deepcopy(model)
            example.train(trained, *example.photographs(light, 30).tensors)
            updates[name] = pyfedpriv.read_update(model, model.state_dict(), trained.state_dict())

    def observer(method="auto", train=example.train, priors=priors, seed=0, **settings):
        attack = pyfedpriv.Attack(method=method).updated({"replays": 12, "client_size": 30} | settings)
        return pyfedpriv.Observer(
            pyfedpriv.make_task(model, priors, train=train), priors, attack, seed=seed, device=torch.device("cpu")
        )

    return SimpleNamespace(model=model, priors=priors, updates=updates, observer=observer)
