import copy

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from pyfedpriv import ComputationError, InputError, Task
from pyfedpriv.chips.holdings import read_holding
from pyfedpriv.core.update import snapshot
from pyfedpriv.federated.guidance import combined, explore, normalised, schedule
from pyfedpriv.federated.local import Client, train_locally
from pyfedpriv.federated.loop import Federation, plain_mean
from pyfedpriv.federated.simulation import split_classes
from pyfedpriv.models import build_classifier
from pyfedpriv.models.segmenters import UNet
from pyfedpriv.settings import Training


def setup(*layers, sizes=(5, 11, 8)):
    torch.manual_seed(0)
    task = Task(nn.Sequential(nn.Linear(3, 4), *layers), (3,), nn.functional.mse_loss)
    return task, [Client(torch.randn(size, 3), torch.randn(size, 4)) for size in sizes]


def test_the_papers_models_have_their_sizes():
    with torch.device("meta"):
        assert sum(value.numel() for value in UNet(64, 4).parameters()) // 10**6 == 31
    assert sum(value.numel() for value in build_classifier(3, 43).parameters()) == 1_681_899


def test_fedsgd_is_one_step_on_the_pooled_data():
    task, clients = setup()
    pooled = copy.deepcopy(task.model)
    task.loss(pooled(torch.cat([c.images for c in clients])), torch.cat([c.labels for c in clients])).backward()
    torch.optim.SGD(pooled.parameters(), 0.1).step()
    federation = Federation(task, clients, Training(algorithm="fedsgd", rate=0.1, batch_size=3), 0)
    federation.step()
    torch.testing.assert_close(federation.state, pooled.state_dict())


def test_sampling_and_momentum_follow_the_formula():
    task, clients = setup(nn.BatchNorm1d(4))
    federation = Federation(task, clients, Training(batch_size=5), 0, per_round=2, server_momentum=0.75)
    velocity, groups = 0, set()
    for _ in range(4):
        before, updates = federation.state, []
        federation.step(updates.append)
        sizes = [len(clients[update.clients[0]]) for update in updates]
        mean = {k: sum(n * u.sent[k] for n, u in zip(sizes, updates, strict=True)) / sum(sizes) for k in before}
        velocity = 0.75 * velocity + 0.25 * (before["0.weight"] - mean["0.weight"])
        torch.testing.assert_close(federation.state["0.weight"], before["0.weight"] - velocity)
        torch.testing.assert_close(federation.state["1.running_var"], mean["1.running_var"])
        groups.add(tuple(sizes))
    assert len(groups) > 1
    assert {len(group) for group in groups} == {2}


@pytest.mark.parametrize("optimiser", ["sgd", "adam"])
def test_guidance_scales_the_step(optimiser):
    steps, scale = [], torch.linspace(0, 1, 12).view(4, 3)
    for guidance in (None, {"0.weight": scale}):
        task, clients = setup()
        before = snapshot(task.model)["0.weight"]
        train_locally(task, clients[0], Training(epochs=1, optimiser=optimiser), np.random.default_rng(0), guidance)
        steps.append(task.model[0].weight.detach() - before)
    torch.testing.assert_close(steps[1], scale * steps[0], rtol=1e-3, atol=1e-7)


def test_explorers_all_start_from_the_same_weights():
    federation = Federation(*setup(), Training(), 0)
    start, (alone,) = copy.deepcopy(federation.state), explore(federation, [1], Training())
    _, second = explore(federation, [0, 1], Training())
    torch.testing.assert_close(second, alone, rtol=0, atol=0)
    torch.testing.assert_close(federation.state, start, rtol=0, atol=0)
    torch.testing.assert_close(alone["0.bias"], (federation.train(1, Training())["0.bias"] - start["0.bias"]) ** 2)


@pytest.mark.parametrize(
    ("guided", "refresh", "order"),
    [(False, False, [1, 2, 3]), (True, False, [0, 1, 2, 3]), (True, True, [1, 0, 2, 0, 3])],
)
def test_the_schedule_opens_a_guidance_only_when_it_is_due(guided, refresh, order):
    for stop in (1, 3):  # A training that is taken up again goes on where it was.
        federation = Federation(*setup(), Training(), 0)
        guide = (lambda: {"0.bias": torch.ones(4)}) if guided else None
        assert [*schedule(federation, stop, guide, refresh), *schedule(federation, 3, guide, refresh)] == order


def test_each_order_of_normalising():
    matrices = [{"w": torch.tensor([0.0, 1, 2])}, {"w": torch.tensor([8.0, 0, 0])}]
    assert combined(matrices, 2, "client", plain_mean, matrices[0])["w"].tolist() == [0.5, 0.25, 0.5]
    assert combined(matrices, 2, "server", plain_mean, matrices[0])["w"].tolist() == pytest.approx([1, 0, 1 / 7])
    assert combined(matrices, 2, "both", plain_mean, matrices[0])["w"].tolist() == [1, 0, 1]
    assert normalised({"w": torch.zeros(2)})["w"].tolist() == [1, 1]


def test_divergence_names_the_round_and_the_rate():
    with pytest.raises(ComputationError, match=r"round 1 on client 0.*Lower the rate"):
        Federation(*setup(), Training(rate=1e6, epochs=20), 0).step()


def test_no_prior_is_held_by_a_client(priors):
    holdings, kept = split_classes(priors, 3)
    for holding in holdings:
        assert len(holding.examples) == len(kept[holding.label]) == 8
        assert not set(holding.examples.fingerprints()) & set(kept[holding.label].fingerprints())


def test_a_client_with_its_own_images(tmp_path):
    for folder, grey in (("images", 51), ("masks", 255)):
        (tmp_path / folder).mkdir()
        Image.new("L", (8, 8), grey).save(tmp_path / folder / "a.png")
    assert read_holding(tmp_path).examples.photographs.mean() == pytest.approx(0.2)
    Image.new("L", (8, 8)).save(tmp_path / "images" / "b.png")
    with pytest.raises(InputError, match="b is in only one of"):
        read_holding(tmp_path)
