"""Unmixing's fast ways, each against the plain one."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from pyfedpriv import ComputationError, Task, Update
from pyfedpriv.attacks.per_sample import runners
from pyfedpriv.attacks.records.gradients import gradients_at
from pyfedpriv.attacks.unmixing import rendering
from pyfedpriv.attacks.unmixing.mixture import Mixture
from pyfedpriv.attacks.unmixing.probe import Probe, joined
from pyfedpriv.chips.sem import plain as sem
from pyfedpriv.core.seeds import torch_stream
from pyfedpriv.core.update import snapshot
from pyfedpriv.data.candidates import Batch
from pyfedpriv.engine.tracing import UnsupportedError
from pyfedpriv.models.segmenters import ResidualSegmenter, UNet
from pyfedpriv.settings import Imaging


@pytest.fixture(autouse=True)
def seeded():
    with torch_stream(0, "test"):
        yield


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


def near(found, expected, tolerance=1e-4):
    return (found - expected).norm() <= tolerance * expected.norm()


class Varied(nn.Module):
    """Geometries that the kernels take, and some that they leave to torch. It keeps a value on itself."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(1, 40, (3, 2), (2, 1), (2, 0), (2, 1))
        self.tied, self.norm = nn.Conv2d(40, 40, 3, padding=1), nn.BatchNorm2d(40, affine=False)
        self.grouped, self.narrow = nn.Conv2d(40, 40, 3, padding=1, groups=5), nn.Conv2d(40, 12, 3, padding="same")
        self.up, self.head = nn.ConvTranspose2d(12, 8, 2, (2, 1)), nn.Conv2d(8, 1, 1)

    def forward(self, x):
        self.kept = self.tied(self.first(x)).tanh_()
        x = self.grouped(self.norm(self.tied(self.kept)).tanh()) + self.kept
        return self.head(self.up(self.narrow(x)).tanh())


class Flattening(UNet):
    def forward(self, x):
        return super().forward(x + self.head(x.repeat(1, 8, 1, 1)).view(len(x), -1).mean(1)[:, None, None, None])


class Mixing(UNet):
    def forward(self, x):
        return super().forward((x - x.mean()).relu())


def probing(model, defence=None, device="cpu"):
    before = snapshot(model)
    update = Update(before, {name: value + 1 for name, value in before.items()}, defence=defence)
    return Probe(Task(model, (1, 12, 10)), update, torch.device(device), entries=2000)


def batches(sizes=(4, 4, 4, 3, 21, 4)):
    """Each has a brightness of its own, so that another's company would show."""
    generator = np.random.default_rng(0)
    return [Batch(i + (images := generator.random((n, 12, 10))), images > 0.5) for i, n in enumerate(sizes)]


def plainly(probe):
    plain = copy.copy(probe)
    plain._runner = runners.Runner(partial(runners.in_one_pass, probe._plain), 1)
    return joined([plain(batch) for batch in batches()])


MODELS = {
    "unet": partial(UNet, 8, 1),
    "residual": partial(ResidualSegmenter, 8, 1),
    "varied": Varied,
    "flattening": partial(Flattening, 8, 1),
    "mixing": partial(Mixing, 8, 1),
}


@pytest.mark.parametrize(("threads", "defence"), [(1, "topk:keep=1"), (2, None)], indirect=["threads"])
@pytest.mark.parametrize("model", MODELS)
def test_the_kernels_give_the_plain_effects(model, threads, defence):
    probe = probing(MODELS[model](), defence)
    for _ in range(2):
        assert all(map(partial(near, tolerance=0.01), joined(list(probe.each(batches()))), plainly(probe)))
        assert (probe.engine.engine, probe._runner.most) == ("CPU kernels", threads), probe.engine
        probe.narrow(torch.arange(len(probe.start) // 2, len(probe.start), 7))


@pytest.mark.parametrize("model", ["unet", "residual", "varied"])
def test_clients_in_one_pass_do_not_meet(model, device):
    probe = probing(MODELS[model](), "topk:keep=1", device)
    probe._runner = runners.Runner(partial(runners.in_one_pass, probe._plain), 2)
    assert all(map(partial(near, tolerance=0.01), joined(list(probe.each(batches()))), plainly(probe)))


def test_a_model_that_mixes_its_batch_gets_no_company_in_one_pass(device):
    probe = probing(Mixing(8, 1), device=device)
    with pytest.raises(UnsupportedError, match="off by"):
        runners._checked(runners.Runner(partial(runners.in_one_pass, probe._plain), 2), probe._plain, probe._trial)


def test_records_reads_the_same_at_every_point_on_the_kernels(monkeypatch):
    task = Task(UNet(4, 1), (1, 12, 10))
    before, images = snapshot(task.model), torch.rand(23, 1, 12, 10)
    points = [
        {name: value + 0.1 * torch.randn_like(value) for name, value in task.model.named_parameters()} for _ in range(2)
    ]

    def means():
        with torch_stream(0, "records"):
            update = Update(before, before | {name: value.detach() for name, value in points[0].items()})
            return gradients_at(task, update, [(images, images.round())], points, 2, torch.device("cpu")).means

    reloads, reload = [], runners.PlannedGradients.reload
    monkeypatch.setattr(runners.PlannedGradients, "reload", lambda self: reloads.append(reload(self)))
    fast = means()
    monkeypatch.setattr(runners, "kernels_name", lambda _: "nothing")
    monkeypatch.setattr(runners.PlannedGradients, "__call__", None)
    assert len(reloads) == 3
    assert all(near(fast[name], rows, 0.01) for name, rows in means().items())


def test_a_gradient_that_is_not_finite_is_refused():
    images = np.full((2, 12, 10), np.inf)
    with pytest.raises(ComputationError, match="not finite"):
        list(probing(UNet(4, 1)).each([Batch(images, images > 0), *batches([2])]))


def test_a_mixture_among_some_rows_is_that_of_those_rows():
    classes, given = np.arange(400) % 3, np.arange(400) % 5 > 1
    rows, free, targets = (torch.randn(count, 500) / 20 for count in (400, 1, 4))
    rows += torch.randn(3, 500)[classes] / 10
    found, expected = (
        Mixture(rows, classes, -targets[:1]).among(given, free),
        Mixture(rows[given], classes[given], free),
    )
    for one, other in zip(found.fit(targets), expected.fit(targets), strict=True):
        assert one == pytest.approx(other, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("beam_width", [0, 0.5, 6])
def test_rendering_on_a_device_blurs_as_on_the_host(beam_width, device):
    masks, imaging = (
        np.random.default_rng(0).integers(-1, 4, (2, 9, 14), np.int8),  # With ignored pixels.
        Imaging(deviation=0, shot_noise=0, beam_width=beam_width),
    )
    found = rendering.render(masks, imaging, torch.Generator(device), sem.LEVELS).numpy(force=True) * 255
    assert np.abs(found - sem.render(masks, imaging, np.random.default_rng(0))).mean() < 0.01


def test_rendering_on_a_device_has_the_hosts_noise(device):
    masks, imaging = np.arange(2).repeat(200 * 200).reshape(2, 200, 200) > 0, Imaging(dwell=4, foreground=200)
    found = rendering.render(masks, imaging, torch.Generator(device).manual_seed(0), sem.LEVELS).numpy(force=True) * 255
    expected = sem.render(masks, imaging, np.random.default_rng(0))
    levels = [0.05, 0.25, 0.5, 0.75, 0.95]
    assert np.abs(np.quantile(found, levels, (1, 2)) - np.quantile(expected, levels, (1, 2))).max() < 3
