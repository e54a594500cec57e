"""Pixels marked 255 beside small labels count for nothing, from the file to the verdict."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from pyfedpriv import InputError, Observer, Task, make_task, read_priors
from pyfedpriv.attacks.inversion.dice import dice
from pyfedpriv.chips.sem.microscope import Microscope
from pyfedpriv.chips.sem.plain import renderer
from pyfedpriv.chips.synthetic import synthetic_priors
from pyfedpriv.models.losses import Head
from pyfedpriv.settings import Imaging, Trial
from pyfedpriv.settings.interface import LOSSES
from pyfedpriv.studies.defending.roles import assign_roles
from pyfedpriv.studies.defending.study import try_defence

SMALL = ("--width", 4, "--depth", 1, "--rounds", 2, "--epochs", 1, "--images", 16)
CLIENTS = ("--client", "void/metal", "--client", "void/diffusion")


@pytest.fixture
def void(cli):
    """Priors whose top two rows nobody labelled."""
    for name, own in synthetic_priors(24, 16).items():
        Path("void", name).mkdir(parents=True)
        for cell, mask in zip(own.names, own.pixels.astype(np.uint8), strict=True):
            mask[:2] = 255
            Image.fromarray(mask).save(f"void/{name}/{cell}.png")
    return read_priors("void")


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("outputs", [1, 3])
def test_a_loss_is_that_of_the_other_pixels_alone(name, outputs):
    torch.manual_seed(0)
    loss = Head(outputs, outputs > 1, outputs > 1, False).loss(name)
    logits, labels = torch.randn(2, outputs, 6, 6, requires_grad=True), torch.randint(max(outputs, 2), (2, 1, 6, 6))
    labels[:, :, :2] = -1
    found = loss(logits, labels.float())
    torch.testing.assert_close(found, loss(logits[:, :, 2:], labels[:, :, 2:].float()))
    assert not torch.autograd.grad(found, logits)[0][:, :, :2].any()
    assert loss(logits, -torch.ones(2, 1, 6, 6)) == 0
    if (name, outputs) == ("cross-entropy", 3):
        torch.testing.assert_close(found, functional.cross_entropy(logits, labels[:, 0], ignore_index=-1))


def test_scores_pictures_and_fits_leave_them_out(void):
    masks, usual = void["metal"].pixels, Microscope.random(np.random.default_rng(0))
    assert (dice(masks != 0, masks) == 1).all() and (dice(masks > 0, masks) == 1).all()
    for render in (renderer(Imaging()), usual):
        images, plain = (render(each, np.random.default_rng(0)) for each in (masks, masks > 0))
        assert np.array_equal(images, plain)
    assert Microscope.fitted(np.where(masks < 0, 1, images), masks) == Microscope.fitted(images, masks)


def test_simulate_and_attack(cli, void):
    cli("simulate", *CLIENTS, *SMALL, "--out", "run")
    attack = ("attack", "--priors", "void", "--run", "run", "--batches", 3)
    cli(*attack, "--replays", 0, "--iterations", 1, "--per-class", 2, "--engine", "reference", "--out", "gradients")
    cli(*attack, "--method", "unmix", "--replays", 8, "--client-size", 16, "--out", "replays")
    for out in ("gradients", "replays"):
        classes = json.loads(Path(out, "result.json").read_text())["classes"]
        assert classes["metal"]["share"] > classes["diffusion"]["share"]


def test_a_defence_is_tried_and_scored_without_them(void):
    settings = Trial().updated({"width": 4, "depth": 1, "rounds": 1, "epochs": 1, "images": 16, "trials": 8})
    roles = assign_roles([], void, None, 0)
    result = try_defence(roles, settings, None, 0, torch.device("cpu"))
    marked = [(own.examples.pixels[:, 2:] > 0).mean((1, 2)) for own in roles.held_out]
    assert result["trivial_dice"] == pytest.approx(np.mean([(2 * share / (1 + share)).mean() for share in marked]))
    assert result["attacks"]["plain"]["auc"] > 0.5


def test_the_user_s_own_code_never_gets_them(cli, void):
    model = nn.Conv2d(1, 1, 1)
    with pytest.raises(InputError, match=r"diffusion have pixels to ignore \(255.*the loss is your own"):
        make_task(model, void, loss=functional.mse_loss)
    with pytest.raises(InputError, match="the training function is your own"):
        make_task(model, void, train=lambda model, images, labels: None)
    with pytest.raises(InputError, match="the loss is your own"):
        Observer(Task(model, (1, 16, 16)), void)
    Path("own.py").write_text("from torch.nn.functional import mse_loss")
    simulate = ("simulate", *CLIENTS, *SMALL, "--loss", "own.py:mse_loss", "--out", "run")
    cli.fails(*simulate, saying="labels = [[0, 255], 1]")
    Path("void/pixels.toml").write_text("labels = [[0, 255], 1]")
    cli(*simulate)
