import copy

import numpy as np
import pytest
import torch

import pyfedpriv
from pyfedpriv import InputError, Inversion, Update
from pyfedpriv.attacks.inversion import stopping, tuning
from pyfedpriv.attacks.inversion.descent import starting_images
from pyfedpriv.attacks.inversion.dice import trivial_scores
from pyfedpriv.attacks.inversion.expected import centred
from pyfedpriv.attacks.inversion.objective import build_objective, matching_loss, total_variation
from pyfedpriv.chips.synthetic import synthetic_priors
from pyfedpriv.settings import PRESETS, Experiment
from pyfedpriv.studies.layers import as_noise, attack_client, train_clients

QUICK = {"per_class": 3, "iterations": 3, "tune": False}


def test_the_losses_on_values_worked_by_hand():
    gradients, targets = [torch.tensor([3.0, 4]), torch.zeros(1)], [torch.tensor([4.0, 3]), torch.tensor([2.0])]
    expected = 0.25 * (1 + 4) + 0.75 * (1 / 25 + 2 * 1)
    assert matching_loss(gradients, targets, 0.25, torch.tensor([1.0, 2])).item() == pytest.approx(expected)
    assert total_variation(torch.tensor([[[[0.0, 1], [0, 3]]]])).item() == (1 + 3 + 0 + 2) / 4


def test_centring_removes_what_the_classes_share():
    classes = [{"w": torch.tensor([2.0, 0])}, {"w": torch.tensor([0.0, 9])}]
    torch.testing.assert_close(centred({"w": torch.tensor([3.0, 1])}, classes, 1)["w"], torch.tensor([1.0, -1]))


def test_a_start_depends_on_the_seed_and_its_mask_alone(priors):
    masks, shape = priors["metal"].pixels, (1, 24, 24)
    together = starting_images(masks, shape, "random", 1)
    assert torch.equal(starting_images(masks[[5, 2]], shape, "random", 1), together[[5, 2]])
    assert not torch.equal(together[0], together[1])
    assert not torch.equal(together, starting_images(masks, shape, "random", 2))
    assert starting_images(masks, shape, "grey", 1).unique().numel() == 1


def test_a_reconstruction_does_not_depend_on_its_company(trained, priors):
    few, many = (
        pyfedpriv.attack(trained[0], trained[1][0], priors, Inversion(**QUICK | {"per_class": n})).reconstruction.images
        for n in (2, 5)
    )
    assert np.abs(few - many[[0, 1, 5, 6]]).mean() < 1e-4


def test_an_attack_repeats_and_leaves_the_caller_alone(trained, priors, capfd, device):
    task, (update, _) = trained
    weights, random = copy.deepcopy(task.model.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        first, second = (pyfedpriv.attack(task, update, priors, Inversion(**QUICK), device=device) for _ in range(2))
    assert np.abs(first.reconstruction.images - second.reconstruction.images).mean() <= 1e-4 * (device.type == "cuda")
    assert first.reconstruction.iterations == 3
    assert first.metrics is None
    torch.testing.assert_close(task.model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert capfd.readouterr() == ("", "")


def test_only_some_tensors_may_be_sent(trained, priors):
    task, (update, _) = trained
    part = Update(update.before, {name: value for name, value in update.sent.items() if name.startswith("merge")})
    assert pyfedpriv.attack(task, part, priors, Inversion(**QUICK)).reconstruction.images.std() > 0.005
    with pytest.raises(InputError, match="at least two"):
        pyfedpriv.attack(task, part, {"metal": priors["metal"]})


def test_running_statistics_are_those_of_the_starting_checkpoint(trained, priors):
    task, (update, _) = trained
    running = Inversion(statistics="running")
    images = starting_images(priors["metal"].pixels[:2], task.image_shape, "random", 0)
    model = copy.deepcopy(task.model).eval()
    model.load_state_dict(update.before)
    objective = build_objective(task, update, running, images[:1], images[1:].round())
    torch.testing.assert_close(objective.task.logits(images), model(images))
    # Statistics that never left the clients are still at their first values, which fit no image.
    kept = {name: torch.ones_like(value) for name, value in update.before.items() if name.endswith("running_var")}
    objective = build_objective(
        task, Update(update.before | kept, update.sent), running, images[:1], images[1:].round()
    )
    torch.testing.assert_close(objective.task.logits(images), model.train()(images))


def test_five_passes_run_with_running_statistics(trained, priors):
    own, running = (
        pyfedpriv.attack(trained[0], trained[1][0], priors, Inversion(**QUICK, statistics=name)).reconstruction
        for name in ("own", "running")
    )
    assert running.engine.startswith("five-pass")
    assert running.resemblance == pytest.approx(own.resemblance)
    assert np.abs(running.images - own.images).mean() > 0.005


def test_stopping_waits_for_the_scores_to_settle():
    scores = np.linspace(0, 1, 10)
    assert not stopping.settled([scores])
    assert not stopping.settled([scores, scores[::-1]])
    assert stopping.settled([scores[::-1], scores, scores + 0.01])


def test_tuning_leaves_alone_what_the_user_gave():
    assert [len(scorings) for scorings in tuning.settings_to_try(Inversion())] == [3, 3]
    assert len(tuning.settings_to_try(Inversion(iterations=5))) == 1
    for settings in (Inversion(blur=3), Inversion().updated({"lambda_dummy": 0}), Inversion(tune=False)):
        assert tuning.settings_to_try(settings) == [[settings]]


def test_tuning_prefers_scores_that_set_the_leading_class_apart():
    leading, spread = np.arange(8) < 4, np.tile([0, 0.02], 4)
    apart, close = (tuning.separation(0.5 + gap * leading + spread, leading) for gap in (0.2, 0.02))
    assert apart > close > 0 == tuning.separation(spread, leading | True)


def test_noise_and_white_on_masks_that_are_half_full():
    masks = np.arange(64)[:, None] < np.full((1, 1, 64), 32)
    scores = trivial_scores(np.concatenate([masks, ~masks]), 1, 1)
    assert scores == {"noise": pytest.approx(0.5, abs=0.02), "white": pytest.approx(2 / 3)}


@pytest.fixture(scope="module")
def federation():
    priors = synthetic_priors(40, 48)
    settings = Experiment(method="inversion").updated({"rounds": 30, "depth": 2, "per_class": 10})
    return priors, settings, *train_clients(priors, settings.simulation)


@pytest.mark.parametrize("client", [0, 1])
def test_it_names_the_layer_in_both_directions(federation, client):
    priors, settings, task, updates = federation
    result = attack_client(task, updates[client], priors, settings.updated({"tune": bool(client)}))
    assert [name for name, verdict in result.verdicts.items() if verdict == "present"] == [list(priors)[client]]
    assert result.metrics["auc"] > 0.75
    assert result.reconstruction.iterations < 100
    held = result.to_dict()["classes"][list(priors)[client]]
    assert held["score"] > max(held["trivial_scores"].values())


def test_the_default_audit_pulls_no_picture_towards_its_prior(federation):
    priors, settings, task, updates = federation
    result = attack_client(task, updates[1], priors, settings.updated({"method": "auto", "per_class": 2, "batches": 3}))
    assert (result.reconstruction.tried, result.reconstruction.chosen["lambda_dummy"]) == (1, 0)


def test_the_papers_objective_reconstructs_the_mask_and_not_its_negative(federation):
    priors, _, task, updates = federation
    quick = {"per_class": 2, "iterations": 20, "step_size": 0.1}
    paper = Experiment(method="inversion", inversion=Inversion().updated(PRESETS["paper"] | quick))
    result = attack_client(task, updates[0], priors, paper)
    found, held = result.reconstruction, next(iter(priors))
    assert np.corrcoef(found.images[:2].ravel(), found.priors[held].pixels.ravel())[0, 1] > 0.3
    assert result.scores[held].min() > max(found.trivial(held).values())


@pytest.mark.parametrize("seed", range(4))
def test_noise_is_undecided(federation, seed):
    priors, settings, task, updates = federation
    result = attack_client(
        task, as_noise(updates[seed % 2], seed), priors, settings.updated({"iterations": 2, "tune": False})
    )
    assert set(result.verdicts.values()) == {"undecided"}
    assert "does not resemble" in result.summary
