"""`train` with the user's model and recipe, and the guidance of optimisers that are not ours."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from pyfedpriv import ComputationError
from pyfedpriv.chips.holdings import read_holding
from pyfedpriv.chips.masks import write_masks
from pyfedpriv.federated.steering import steer, steering
from pyfedpriv.federated.workloads import holder
from pyfedpriv.models import load_model

OWN = """
import torch
from torch import nn
def segmenter():
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 1, 1))
def classifier():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 12))
def train(model, images, labels):
    optimiser = torch.optim.Adam(model.parameters(), 0.05)
    loss = nn.functional.cross_entropy if labels.ndim == 1 else nn.functional.binary_cross_entropy_with_logits
    for _ in range(15):
        optimiser.zero_grad()
        loss(model(images), labels).backward()
        optimiser.step()
def by_hand(model, images, labels):
    for value in model.parameters():
        value.data += torch.rand_like(value)
"""
SIZES = {"a": 2, "b": 5, "c": 9}
SEGMENTER = "train", *(f"--client={name}" for name in SIZES), "--model=own.py:segmenter", "--train=own.py:train"


@pytest.fixture
def folders(cli, priors):
    Path("own.py").write_text(OWN)
    for name, size in SIZES.items():
        write_masks(priors["metal"][-size:], Path(name))
    write_masks(priors["metal"][:2], Path("test"))


def result(folder="out"):
    return json.loads(Path(folder, "result.json").read_text())


def test_a_round_is_the_mean_by_size_with_batchnorm_s_buffers(cli, folders):
    cli(*SEGMENTER, "--rounds=1", "--out=out")
    states, own = [], {}
    exec(OWN, own)
    for name in SIZES:
        model, client = load_model("own.py:segmenter"), holder(read_holding(Path(name)), "cpu")
        own["train"](model, client.images, client.labels)
        states.append(model.state_dict())
    for key, value in load_file("out/model.safetensors").items():
        expected = sum(size * state[key].double() for size, state in zip(SIZES.values(), states, strict=True)) / 16
        torch.testing.assert_close(value, expected.to(value))
    assert (result()["samples"], result()["scored_on"]) == ([2, 5, 9], {"split": "training", "images": 16})


def test_ppflex_learns_to_segment_and_to_classify(cli, folders):
    assert "dice 0." in cli(*SEGMENTER, "--data=test", "--algorithm=ppflex", "--rounds=3", "--out=out").stdout
    assert (result()["dice"] > 0.7, result()["scored_on"]) == (True, {"split": "test", "images": 2})
    own = "--model=own.py:classifier", "--train=own.py:train", "--size=8", "--clients=3", "--alpha=100"
    cli("train", *own, "--algorithm=ppflex", "--rounds=2", "--out=signs")
    assert result("signs")["accuracy"] > 0.25


def test_what_would_have_no_effect_is_refused(cli, folders):
    cli.fails(*SEGMENTER, "--rate=1", "--out=out", saying="which --train replaces")
    cli.fails(*SEGMENTER, "--alpha=1", "--out=out", saying="--alpha splits --data")
    cli.fails("train", "--loss=dice", "--out=out", saying="--loss describes a segmenter")
    cli.fails(
        *SEGMENTER, "--train=own.py:by_hand", "--algorithm=fedlex", "--out=out", saying="guidance cannot apply", code=1
    )


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.LBFGS])
@pytest.mark.parametrize("wrapped", [True, False])
def test_guidance_scales_the_step_of_any_optimiser(kind, wrapped):
    def moved(guidance):
        torch.manual_seed(0)
        model, images = nn.Linear(3, 2), torch.randn(5, 3)
        start, optimiser = nn.utils.parameters_to_vector(model.parameters()).detach(), kind(model.parameters())

        def loss():
            optimiser.zero_grad()
            (value := model(images).square().mean()).backward()
            return value

        if wrapped:
            steer(optimiser, model, guidance or {})
        with steering(model.named_parameters, None if wrapped else guidance, "It"):
            optimiser.step(loss)
        return nn.utils.parameters_to_vector(model.parameters()).detach() - start

    factors = torch.linspace(0, 1, 6)
    expected = moved(None) * torch.cat([factors, torch.ones(2)])
    torch.testing.assert_close(moved({"weight": factors.view(2, 3)}), expected)
    with pytest.raises(ComputationError, match="It took no step"):
        wrapped = False
        moved({"other": factors})


def test_guidance_reaches_the_optimiser_inside_opacus_s_once():
    opacus = pytest.importorskip("opacus")
    model, factors = nn.Linear(3, 1, bias=False), torch.tensor([[0, 0.5, 1]])
    start, inner = model.weight.detach().clone(), torch.optim.SGD(model.parameters(), 1)
    private = opacus.optimizers.DPOptimizer(inner, noise_multiplier=0, max_grad_norm=10, expected_batch_size=1)
    for optimiser in (inner, private):
        steer(optimiser, model, {"weight": factors})
    opacus.GradSampleModule(model)(torch.ones(1, 3)).sum().backward()
    private.step()
    torch.testing.assert_close(start - model.weight, factors)
