import copy
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from pair_folders import write_pairs
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import pyfedpriv
from pyfedpriv import InputError, Task
from pyfedpriv.attacks.recovery.labels import errors_for, masks_from
from pyfedpriv.attacks.recovery.likeness import matched, patches_found, psnr, ssim
from pyfedpriv.attacks.recovery.slopes import PlannedSlopes, TorchSlopes
from pyfedpriv.attacks.recovery.steps import Steps, find_steps
from pyfedpriv.attacks.recovery.whitening import Match
from pyfedpriv.audit.recovery import task_of
from pyfedpriv.audit.recovery_scores import verdict_on
from pyfedpriv.chips.synthetic import synthetic_priors
from pyfedpriv.core.seeds import torch_stream
from pyfedpriv.models import build_segmenter
from pyfedpriv.settings import Interface, Network, Recovering
from pyfedpriv.studies.layers import as_noise

CODE = """
from pyfedpriv.models import build_segmenter
from pyfedpriv.settings import Network
def build():
    return build_segmenter(Network(width=16, depth=1, norm="batch"), 0)
"""
exec(CODE, LAB := {})


def pairs(count, seed=0):
    masks = torch.from_numpy(synthetic_priors(count, 12, seed=seed)["metal"].pixels)[:, None].float()
    return 0.3 + 0.3 * masks + 0.05 * torch.randn(masks.shape, generator=torch.Generator().manual_seed(seed)), masks


def stepped(model, images, labels, batch=None, loss=functional.binary_cross_entropy_with_logits):
    optimiser = torch.optim.SGD(model.train().parameters(), 0.01)
    for some in torch.arange(len(images)).split(batch or len(images)):
        optimiser.zero_grad()
        loss(model(images[some]), labels[some]).backward()
        optimiser.step()


def update_of(model, *data, **how):
    stepped(trained := copy.deepcopy(model), *data, **how)
    return pyfedpriv.read_update(model, model.state_dict(), trained.state_dict())


def test_one_image_and_its_mask_come_back_and_the_truth_changes_only_the_scores():
    model, data = LAB["build"](), pairs(1)
    update, settings = update_of(model, *data), {"iterations": 300, "restarts": 1, "device": "cpu"}
    result = pyfedpriv.recover(model, update, 1, 12, truth=TensorDataset(*data), **settings)
    assert result.verdict == "recovered" and result.scores["truth"]["dice"] > 0.9
    assert result.scores["truth"]["psnr"] > 20 > result.scores["others"]["psnr"]
    misled = pyfedpriv.recover(model, update, 1, 12, truth=TensorDataset(*pairs(1, seed=3)), **settings)
    np.testing.assert_array_equal(misled.images, result.images)
    assert misled.verdict != "recovered"


def test_noise_is_not_recovered_and_is_not_called_safe():
    model = LAB["build"]()
    result = pyfedpriv.recover(model, as_noise(update_of(model, *pairs(1)), 0), 1, 12, iterations=80, device="cpu")
    assert result.verdict == "not recovered by this attack" and "no sign of safety" in result.summary


def test_a_chance_correlation_is_no_recovery():
    def scores(truth, others):
        return {"truth": {"correlation": truth, "patches": 0}, "others": {"correlation": others, "patches": 0}}

    found = [verdict_on(scores(*pair), fit) for *pair, fit in ((-0.09, -0.48, 0.9), (0.5, 0, 0.01), (0.5, 0, 0.9))]
    assert found == ["not recovered by this attack"] * 2 + ["partly recovered"]


def test_a_classifier_gives_colour_and_its_labels():
    with torch_stream(0, "classifier"):
        model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 64, 5))
        images = functional.interpolate(torch.rand(2, 3, 3, 3), 8, mode="bilinear")
    labels = torch.tensor([1, 4])
    update = update_of(model, images, labels, loss=functional.cross_entropy)
    result = pyfedpriv.recover(model, update, 2, 8, truth=TensorDataset(images, labels), iterations=200, device="cpu")
    assert result.scores["truth"]["correlation"] > 0.9 and sorted(result.labels) == [1, 4]


@pytest.mark.parametrize("norm", ["batch", "group"])
def test_the_engine_s_slopes_are_autograd_s(norm):
    model = build_segmenter(Network(width=4, depth=2, norm=norm), 0)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.track_running_stats, layer.running_mean, layer.running_var = False, None, None
    task, moved = Task(model, (1, 8, 8)), dict(model.named_parameters())
    with torch_stream(0, "slopes"), torch.no_grad():
        start = torch.cat([value.flatten() for value in moved.values()])
        weights, nearby = (start + 0.01 * torch.randn(2, len(start)) for _ in range(2))
        images, errors = torch.rand(2, 2, 3, 1, 8, 8)
        found = [
            (slopes.at(weights, images, errors), slopes.near(nearby, images, errors))
            for slopes in (PlannedSlopes(task, moved, images), TorchSlopes(task, moved))
        ]
    torch.testing.assert_close(*found, atol=2e-3, rtol=2e-3)


def test_the_match_falls_along_its_direction_and_ignores_the_update_s_length():
    with torch_stream(0, "match"):
        samples, (target, gradient) = torch.randn(20, 40), torch.randn(2, 40)
    match = Match(target, [torch.Size([4, 1, 3, 3]), torch.Size([4])], samples, torch.zeros(40), 1)
    assert float(match(7 * target[None])[0]) == pytest.approx(1)
    likeness, downhill = match(gradient[None])
    slope = (match(gradient[None] + 0.01 * downhill)[0] - likeness) / 0.01
    assert float(slope) == pytest.approx(-float(downhill.square().sum()), rel=0.05)


def test_masks_are_read_off_errors_of_any_scale_for_several_labels():
    task = task_of(nn.Conv2d(1, 3, 1), (8, 8), Interface())
    with torch_stream(0, "labels"):
        outputs, labels = torch.randn(2, 3, 8, 8), torch.randint(3, (2, 1, 8, 8)).float()
    errors = errors_for(task, outputs, labels)
    for scale in (0.2, 1):
        assert masks_from(task, outputs, scale * errors / errors.abs().max(), 2).equal(labels[:, 0].long())


def test_the_steps_come_from_the_flags_the_recipe_or_the_counter():
    model, data = LAB["build"](), pairs(6)
    update, task = update_of(model, *data, batch=2), Task(model, (1, 12, 12))
    assert find_steps(task, update, Recovering(), *data) == Steps(3, 2, 1)
    assert find_steps(task, update, Recovering(epochs=3), *data) == Steps(1, 6, 3)
    task = Task(model, (1, 12, 12), train=lambda *given: [stepped(*given, batch=4) for _ in range(2)])
    assert find_steps(task, update, Recovering(), *data) == Steps(2, 4, 2)


def test_the_scores_match_pictures_one_to_one_and_find_patches_anywhere():
    truth = np.random.default_rng(0).random((3, 1, 24, 24))
    assert matched(truth[[2, 0, 1]], truth)[0].tolist() == [2, 0, 1]
    assert (psnr(truth + 0.1, truth), ssim(truth, truth)) == pytest.approx((20, 1))
    assert patches_found(np.roll(truth, 12, 3), truth) == pytest.approx(2 / 3)
    assert patches_found(truth[..., ::-1], truth) == 0


def test_the_command_keeps_every_picture_private(cli):
    model, (images, masks) = LAB["build"](), pairs(2)
    Path("lab.py").write_text(CODE)
    update = update_of(model, images, masks)
    torch.save(update.before, "w0.pt")
    torch.save(update.sent, "w1.pt")
    write_pairs("held", images[:, 0].numpy(), masks[:, 0].numpy() > 0)
    command = "recover", "--model=lab.py:build", "--before=w0.pt", "--after=w1.pt", "--iterations=10", "--force"
    cli(*command, "--size=12", "--count=3")
    assert json.loads(Path("recovered/result.json").read_text())["shadow"]["truth"]["correlation"] < 1
    cli(*command, "--size=12", "--count=2", "--truth=held")
    pictures = sorted(path.relative_to("recovered/private").as_posix() for path in Path("recovered").rglob("*.png"))
    assert pictures == ["images/0.png", "images/1.png", "masks/0.png", "masks/1.png"]
    assert cv2.imread("recovered/private/masks/1.png").shape[:2] == (12, 12)
    assert "<img" not in Path("recovered/report.html").read_text()
    assert Path("recovered/private/report.html").read_text().count("<img") == 8
    cli.fails(*command, "--size=12", "--count=3", "--truth=held", saying="exactly the update's 3 images")
    cli.fails(*command, "--count=2", saying="--size")
    with pytest.raises(InputError, match="pixels in all restarts"):
        pyfedpriv.recover(model, update, 10**6, 12)


def test_a_client_takes_its_own_update_out_of_a_mean():
    model = LAB["build"]()
    ours, theirs = (update_of(model, *pairs(2, seed)) for seed in range(2))
    mean = {name: (0.25 * value + 0.75 * theirs.sent[name]).to(value) for name, value in ours.sent.items()}
    torch.testing.assert_close(pyfedpriv.Update(ours.before, mean).less_own(ours.sent, 0.25).sent, theirs.sent)
