"""Datasets as priors and as candidates."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import pyfedpriv
from pyfedpriv import InputError
from pyfedpriv.core import limits
from pyfedpriv.core.seeds import torch_stream
from pyfedpriv.data.datasets import read_dataset
from pyfedpriv.shadow.features import log_covariances


def test_the_example_finds_the_night(example, tmp_path):
    with torch_stream(0, "example"):
        result = example.main()
    assert result.verdicts["night"] == "present" != result.verdicts["day"]
    pyfedpriv.write_report(result, tmp_path / "audit")
    assert "a dataset" in (tmp_path / "audit/report.html").read_text()


def test_without_the_training_function_a_standard_one_is_guessed(world, tmp_path):
    observer = world.observer(train=None)
    for name, update in world.updates.items():
        result = observer.attack(update)
        assert [key for key, verdict in result.verdicts.items() if verdict == "present"] == [name]
    assert result.to_dict()["unmixing"]["fitted"] == {"optimiser": "sgd"}
    with pytest.raises(InputError, match="needs shadow rounds"):
        world.observer(train=None, replays=0).attack(update)


def pictures(channels, tint, count=48):
    masks = (torch.rand(count, 1, 4, 4) > 0.5).repeat_interleave(2, 2).repeat_interleave(2, 3)
    return TensorDataset(0.2 * torch.rand(count, channels, 8, 8) + 0.3 + tint * masks, masks.float())


@pytest.mark.parametrize(("channels", "kind"), [(1, "real pairs"), (3, "a dataset")])
def test_a_segmenter_in_grey_and_in_colour(channels, kind):
    def train(model, images, labels):
        assert (images.shape[1:], labels.shape[1:]) == ((channels, 8, 8), (1, 8, 8))
        optimiser = torch.optim.SGD(model.parameters(), 0.05)
        for batch in torch.randperm(len(images)).split(12):
            optimiser.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(model(images[batch]), labels[batch]).backward()
            optimiser.step()

    with torch_stream(0, "segmenter"):
        model = nn.Sequential(nn.Conv2d(channels, 6, 3, padding=1), nn.GroupNorm(2, 6), nn.ReLU(), nn.Conv2d(6, 1, 1))
        priors = pyfedpriv.read_priors({"light": pictures(channels, 0.3), "dark": pictures(channels, -0.3)})
        candidates = pictures(channels, -0.3, 48)
        train(trained := copy.deepcopy(model), *candidates[:24])
    update = pyfedpriv.read_update(model, model.state_dict(), trained.state_dict())
    settings = pyfedpriv.Unmixing(replays=12, client_size=24)
    result = pyfedpriv.attack(pyfedpriv.make_task(model, priors, train=train), update, priors, settings, device="cpu")
    assert (result.verdicts["dark"], result.kinds["dark"]) == ("present", kind)
    assert result.verdicts["light"] != "present"

    candidates = pyfedpriv.read_candidates(candidates, model)
    scored = pyfedpriv.records(
        pyfedpriv.make_task(model, candidates),
        update,
        candidates,
        members=map(str, range(24)),
        client_size=24,
        device="cpu",
    )
    assert scored.names == list(map(str, range(48)))
    assert scored.metrics["auc"] > 0.7


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def test_every_usual_form_of_an_item_reads_alike():
    pixels = np.random.default_rng(0).integers(256, size=(5, 3, 6, 7), dtype=np.uint8)
    forms = [
        TensorDataset(torch.from_numpy(pixels) / 255, torch.arange(5)),
        [(image, label) for label, image in enumerate(pixels)],
        [[Image.fromarray(image.transpose(1, 2, 0)), np.float32([label])] for label, image in enumerate(pixels)],
        Stream([(torch.from_numpy(image).double() / 255, label) for label, image in enumerate(pixels)]),
    ]
    for form in forms:
        items = read_dataset(form, "It", 10)
        np.testing.assert_allclose(items.inputs, pixels / 255, atol=1e-6)
        assert (items.inputs.dtype, items.pixels.tolist()) == (np.float32, [0, 1, 2, 3, 4])


def test_a_long_dataset_is_sampled_from_end_to_end_and_neighbours_stay_in_one_fold():
    items = read_dataset([(np.full((2, 2), number, np.float32), 0) for number in range(5000)], "It", 1024)
    assert (len(items), items.inputs.min(), items.inputs.max()) == (1024, 0, 4999)
    folds = [{int(value) // 32 for value in fold.inputs[:, 0, 0, 0]} for fold in items.group_k_fold(4, 0, "folds")]
    assert sum(map(len, folds)) == len(set().union(*folds))


IMAGE = np.zeros((3, 8, 8), np.float32)


@pytest.mark.parametrize(
    ("dataset", "saying"),
    [
        ([], "is empty"),
        ("folder", "must be a Dataset"),
        ([IMAGE], "must be a pair"),
        ([(IMAGE.T, 0)], "channels last"),
        ([(IMAGE.astype(np.int32), 0)], "as floats"),
        ([(IMAGE + np.nan, 0)], "NaN"),
        ([(IMAGE, "stop")], "no labels"),
        ([(IMAGE, 0.5)], "no labels"),
        ([(IMAGE, np.eye(3)[0])], "no labels"),
        ([(IMAGE, np.full((8, 8), 255))], "no labels"),
        ([(IMAGE, 0), (IMAGE[:, :4], 0)], "differ in shape"),
        ([(IMAGE[:1], 0)], "items of bad and good differ"),
    ],
)
def test_a_bad_dataset_is_refused_with_the_cause(dataset, saying):
    with pytest.raises(InputError, match=saying):
        pyfedpriv.read_priors({"bad": dataset, "good": [(IMAGE, 0)]})


def test_what_needs_masks_or_other_outputs_says_so(world):
    with pytest.raises(InputError, match="need grey images"):
        world.observer("inversion")
    with pytest.raises(InputError, match=r"must return \(2, 10\) logits"):
        pyfedpriv.make_task(
            world.model, pyfedpriv.read_priors({name: [(np.zeros((3, 16, 16), "f"), 9)] for name in "ab"})
        )
    with pytest.raises(InputError, match="past the limit"):
        pyfedpriv.read_candidates([(IMAGE, 0)] * (limits.RECORDS + 1), world.model)


def test_covariances_show_a_layer_s_inputs_whatever_the_errors_and_the_rate():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(6, 4 * 9, generator=generator)
    turn = torch.linalg.qr(torch.randn(6, 6, generator=generator))[0]  # Other labels give other errors.
    other = inputs * torch.tensor([3.0, 1, 1, 1]).repeat_interleave(9)
    first, same, different = log_covariances(torch.stack([inputs, 7 * turn @ inputs, other]).flatten(1), [(6, 36)], [4])
    torch.testing.assert_close(same, first, atol=1e-4, rtol=0)
    assert len(first) == 10 and (different - first).abs().max() > 0.5
