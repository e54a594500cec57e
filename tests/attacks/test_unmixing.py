import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from pyfedpriv import InputError, Observer, Task, Unmixing, Update
from pyfedpriv.attacks.unmixing import unmixer
from pyfedpriv.attacks.unmixing.calibration import Reading, calibrate
from pyfedpriv.attacks.unmixing.constants import RIDGE
from pyfedpriv.attacks.unmixing.mixture import Mixture
from pyfedpriv.attacks.unmixing.probe import Probe
from pyfedpriv.attacks.unmixing.search import search
from pyfedpriv.audit.verdicts import judge
from pyfedpriv.chips.sem.conditions import REACH, Conditions
from pyfedpriv.chips.sem.plain import render
from pyfedpriv.chips.synthetic import synthetic_priors
from pyfedpriv.core.seeds import torch_stream
from pyfedpriv.core.update import snapshot
from pyfedpriv.data.candidates import Batch
from pyfedpriv.federated.local import Client, train_locally
from pyfedpriv.settings import Imaging, Training
from pyfedpriv.studies.layers import as_noise

CPU = torch.device("cpu")
QUICK = Unmixing(batches=3)


class Odd(nn.Module):
    """Every kind of layer that is read, a tied weight, a frozen one, and more channels than are read."""

    def __init__(self, norm):
        super().__init__()
        self.frozen = nn.Conv2d(3, 4, 1).requires_grad_(False)
        self.first = nn.Conv2d(4, 40, 3, 2, 1, padding_mode="reflect")
        self.norms = nn.ModuleList([norm(40), norm(40)])
        self.depthwise = nn.Conv2d(40, 40, 3, padding="same", dilation=2, groups=40)
        self.linear = nn.Linear(40, 40)
        self.up = nn.ConvTranspose2d(40, 1, 3, 2, 1, output_padding=1)

    def forward(self, x):
        x = self.norms[0](self.first(self.frozen(x))).relu_()
        x = self.norms[1](self.depthwise(self.depthwise(x).relu_()))
        return self.up(self.linear(x.movedim(1, -1)).movedim(-1, 1))


def stepped(task, images, masks, training):
    task, client = copy.deepcopy(task), Client(*(torch.from_numpy(v)[:, None].float() for v in (images, masks)))
    before = snapshot(task.model)
    client = dataclasses.replace(client, images=client.images.expand(-1, *task.image_shape))
    train_locally(task, client, training, np.random.default_rng(0))
    return Update(before, snapshot(task.model))


@pytest.mark.parametrize("defence", [None, "topk:keep=1"])
@pytest.mark.parametrize("norm", ["batch", "cumulative", "group"])
def test_the_images_effects_add_up_to_a_real_step(norm, defence, device):
    make = {"batch": nn.BatchNorm2d, "cumulative": lambda n: nn.BatchNorm2d(n, momentum=None)}
    with torch_stream(0, "test"):
        task = Task(Odd(make.get(norm, lambda n: nn.GroupNorm(4, n))), (3, 8, 12))
    images = np.random.default_rng(0).random((4, 8, 12))
    update = stepped(task, images, images > 0.5, Training(epochs=1, rate=1))
    probe = Probe(task, dataclasses.replace(update, defence=defence), device)
    assert ({"first.bias", "norms.0.weight", "norms.1.bias"} <= probe._columns.keys()) == bool(defence)
    effects, seen = probe(Batch(images, images > 0.5)), probe.read(update)
    assert (effects.weights.mean(0) - seen.weights).norm() < 0.01 * seen.weights.norm()
    torch.testing.assert_close(effects.statistics.mean(0), seen.statistics, rtol=0.01, atol=1e-3)
    assert (len(seen.statistics), probe.steps(update)) == ((0, None) if norm == "group" else (80, 1))
    if norm == "group":
        alone = probe.read(stepped(task, images[2:3], images[2:3] > 0.5, Training(epochs=1, rate=1))).weights
        assert (effects.weights[2] - alone).norm() < 0.01 * alone.norm()


def test_a_small_memory_budget_makes_small_batches(trained):
    assert [Probe(trained[0], trained[1][0], CPU, memory).batch for memory in (None, 1e-6)] == [10, 2]


def test_the_regression_is_generalised_least_squares():
    generator, classes = np.random.default_rng(0), np.arange(12) % 3
    rows, free, target = (generator.normal(0, 0.2, (count, 30)) for count in (12, 1, 1))
    means = np.stack([rows[classes == index].mean(0) for index in range(3)])
    precision = np.linalg.inv(np.eye(30) + (rows - means[classes]).T @ (rows - means[classes]) / RIDGE)
    terms = np.vstack([means, free])
    amounts = np.linalg.solve(terms @ precision @ terms.T, terms @ precision @ target[0])
    rest = target[0] - amounts @ terms
    found, left = Mixture(torch.tensor(rows).float(), classes, torch.tensor(free).float()).fit(
        torch.tensor(target).float()
    )
    assert found[0] == pytest.approx(amounts[:3], abs=1e-4)
    assert left[0, 0] == pytest.approx(rest @ precision @ rest, rel=1e-3)


@pytest.mark.parametrize("goal", [Conditions(), Conditions(True, -3, 2, 1, -4, 3)])
def test_the_search_walks_to_the_least_unexplained(goal):
    def unexplained(conditions):
        return 1 + np.abs(np.subtract(dataclasses.astuple(conditions)[:-1], dataclasses.astuple(goal)[:-1])).sum()

    assert search(unexplained, list(REACH)) == goal


def reading(generator, shares, noise=0.25):
    """Four classes and the decoys. Each batch errs by `noise`, and the client holds four batches."""
    held = np.eye(5).repeat(4, 0) + generator.normal(0, noise, (4, 20, 5))
    return Reading("weights", shares + generator.normal(0, noise / 2, 5), 0.5, held, np.tile(np.eye(20), (4, 1, 1)))


def test_false_alarms_follow_the_rate():
    generator, alarms = np.random.default_rng(0), {0.01: 0, 0.25: 0}
    for _ in range(60):
        found = reading(generator, np.eye(5)[0])
        for rate in alarms:
            own, *others = calibrate([found], rate, 0).estimates
            assert own.share > own.present_above
            alarms[rate] += any(other.share > other.present_above for other in others)
    assert alarms[0.01] <= 1 < alarms[0.25] <= 15


def test_an_only_class_may_be_the_whole_update():
    own = calibrate([reading(np.random.default_rng(0), np.array([0.8, 0.04, 0.04, 0.04, 0.08]), 0.01)], 0.05, 0)
    assert (own.estimates[0].share, own.estimates[0].high) == (pytest.approx(0.8, abs=0.02), 1)


def test_a_precise_simulation_leaves_room_for_a_real_round():
    held, _, other, _ = calibrate(
        [reading(np.random.default_rng(0), np.array([0.7, 0.3, 0, 0, 0]), 1e-5)], 0.05, 0
    ).estimates
    assert (held.low, held.high, other.high) == pytest.approx((0.66, 0.74, 0), abs=1e-3)


def test_an_update_that_borrows_with_both_signs_is_not_listed():
    for shares, listed in (([1, 0, 0, 0, 0], True), ([0.7, 0.3, 0, 0, 0], True), ([0.8, -0.25, 0.1, -0.1, 0.1], False)):
        found = reading(np.random.default_rng(0), np.array(shares), 0.02)
        assert calibrate([dataclasses.replace(found, left=0.5)], 0.05, 0).listed == listed


def test_where_shares_are_rough_absent_states_a_larger_one_but_never_one_of_three_tenths():
    found = reading(np.random.default_rng(0), np.eye(5)[0], 0.02)
    of_tiles, under_adam = (calibrate([found], 0.05, 0, **{rough: True}).estimates[1] for rough in ("tiles", "adam"))
    assert of_tiles.share < of_tiles.absent_below and 0.1 < of_tiles.high <= of_tiles.absent_means <= 0.25
    assert under_adam.high > 0.3 and under_adam.absent_below == 0


def test_a_worse_fit_widens_the_interval_and_loses_its_say():
    good = reading(np.random.default_rng(0), np.array([0.5, 0.5, 0, 0, 0]), 0.05)
    poor, useless = (dataclasses.replace(good, evidence="other", left=left) for left in (1.5, 50))
    first, second = (calibrate([each], 0.05, 0).estimates[0] for each in (good, poor))
    assert second.low < first.low < 0.5 < first.high < second.high
    assert calibrate([good, useless], 0.05, 0).weights == {"weights": 1, "other": 0}


@pytest.fixture(scope="module")
def unseen():
    return {name: masks.pixels for name, masks in synthetic_priors(30, 24, seed=1).items()}


@pytest.fixture(scope="module")
def client(trained):
    task = copy.deepcopy(trained[0])
    task.model.load_state_dict(trained[1][0].before)

    def update(masks, change=lambda images: images, **training):
        images = render(masks, Imaging(), np.random.default_rng(0)) / 255
        return stepped(task, change(images), masks, Training(**training))

    return update


@pytest.fixture(scope="module")
def observer(trained, priors):
    return Observer(trained[0], priors, QUICK, device="cpu")


def test_one_class_again_from_the_same_simulation_and_then_both(observer, client, unseen, monkeypatch):
    first = observer.attack(client(unseen["metal"]))
    assert first.verdicts == {"diffusion": "absent", "metal": "present"}
    assert "closest" in first.summary
    assert list(first.unmixed.calibrated.weights) == ["weights", "statistics"]
    with monkeypatch.context() as patch:
        patch.setattr(unmixer, "simulate", None)
        assert observer.attack(client(unseen["metal"], rate=0.005)).verdicts == first.verdicts
    both = observer.attack(client(np.concatenate([unseen["diffusion"][:21], unseen["metal"][:9]]), momentum=0.9))
    assert set(both.verdicts.values()) == {"present"}
    assert both.shares["diffusion"] / sum(both.shares.values()) == pytest.approx(0.7, abs=0.05)
    for name, share in {"diffusion": 0.7, "metal": 0.3}.items():
        assert both.unmixed.estimates[name].low < share < both.unmixed.estimates[name].high


def test_what_was_not_validated_is_undecided(observer, client, unseen):
    found = observer.attack(client(unseen["metal"])).unmixed
    verdicts = judge(dataclasses.replace(found, distance=2))
    assert set(verdicts.classes.values()) == {"undecided"}
    assert "200%" in verdicts.summary


def test_noise_and_other_pictures_are_undecided(trained, priors, client, unseen):
    observer = Observer(trained[0], priors, dataclasses.replace(QUICK, replays=12, client_size=30), device="cpu")
    y, x = np.indices((24, 24))
    discs = np.stack([np.hypot(x - a, y - b) < r for a, b, r in np.random.default_rng(0).uniform(6, 14, (30, 3))])
    for update in (as_noise(client(unseen["metal"]), 0), client(discs)):
        result = observer.attack(update)
        assert set(result.verdicts.values()) == {"undecided"}
        assert "explain the update badly" in result.summary


def test_it_fits_the_optimiser_and_the_polarity(observer, client, unseen):
    adam = observer.attack(client(unseen["diffusion"], optimiser="adam", rate=1e-3))
    inverted = observer.attack(client(unseen["metal"], lambda images: 1 - images))
    assert (adam.verdicts["diffusion"], adam.to_dict()["unmixing"]["fitted"]["optimiser"]) == ("present", "adam")
    assert inverted.verdicts["metal"] == "present"
    assert inverted.to_dict()["unmixing"]["fitted"]["contrast"] < 0


def test_part_of_an_update_is_enough_and_the_caller_is_left_alone(trained, priors, client, unseen, device, capfd):
    whole, task = client(unseen["metal"]), trained[0]
    part = Update(whole.before, {name: value for name, value in whole.sent.items() if name.startswith("merge")})
    weights, random = snapshot(task.model), torch.get_rng_state()
    with torch.no_grad():
        result = Observer(task, priors, QUICK, device=device).attack(part)
    assert (result.verdicts["metal"], list(result.unmixed.calibrated.weights)) == ("present", ["weights"])
    torch.testing.assert_close(task.model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert capfd.readouterr() == ("", "")


def test_too_few_priors_are_counted_without_their_copies(trained, priors):
    with pytest.raises(InputError, match="metal has 5 distinct priors, and needs 8"):
        Observer(trained[0], priors | {"metal": priors["metal"][[0, 1, 2, 3, 4] * 3]})
