import json
import shlex
from dataclasses import asdict, replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torch import nn

import pyfedpriv
from pyfedpriv import InputError
from pyfedpriv.chips.masks import write_masks
from pyfedpriv.chips.sem.microscope import Microscope
from pyfedpriv.chips.synthetic import synthetic_priors
from pyfedpriv.data.candidates import Batch, Masks, Pairs
from pyfedpriv.data.images.pairs import read_pairs
from pyfedpriv.defences.cover import family
from pyfedpriv.defences.cover.drawing import Cover, covered
from pyfedpriv.defences.cover.family import KEPT, Lookalike
from pyfedpriv.studies.defending.applying import lines_to_apply

SCOPE = Microscope(0.3, 0.3, 0.55, 0.2, 0.1, 0, 0.05, 0.02, 0.01, 0.05, 0.5, 0, 0, 0)
COVER = "cover", "--client=lab", "--priors=cells"


@pytest.fixture(scope="module")
def cells():
    return synthetic_priors(48, 16)


def lab(name="metal", count=24, scope=SCOPE):
    masks = synthetic_priors(count, 16, seed=5)[name].pixels
    return Batch(scope(masks, np.random.default_rng(0)), masks)


def tensors(batch):
    return tuple(torch.from_numpy(each)[:, None].float() for each in batch)


def marks(masks):
    """The same for a mask and its mirror images."""
    return [min(mask[::y, ::x].astype(bool).tobytes() for y in (1, -1) for x in (1, -1)) for mask in masks]


@pytest.fixture
def folders(cli, cells):
    for name, masks in cells.items():
        write_masks(masks, Path("cells", name))
    for part, pictures in zip(("images", "masks"), lab(), strict=True):
        Path("lab", part).mkdir(parents=True)
        for number, picture in enumerate(pictures):
            cv2.imwrite(f"lab/{part}/{number}.png", np.rint(picture * 255.0).astype(np.uint8))


def test_the_masks_are_an_even_public_mixture_whatever_the_client_holds(cells):
    for name in cells:
        images, masks = covered(lab(name), list(cells.values()), "imaging", np.random.default_rng(1), 40)
        assert (images.shape, images.dtype) == (masks.shape, np.float32)
        assert [sum(mark in marks(own.pixels) for mark in marks(masks)) for own in cells.values()] == [20, 20]


@pytest.mark.parametrize("name", ["metal", "diffusion"])
def test_own_layouts_take_the_places_of_their_own_class_and_are_drawn_too(cells, name):
    own, classes = lab(name), list(cells.values())
    images, masks = covered(own, classes, "layouts", np.random.default_rng(1))
    assert len(masks) == 48 and set(marks(own.masks)) <= set(marks(masks))
    others = next(each for key, each in cells.items() if key != name)
    assert sum(mark in marks(others.pixels) for mark in marks(masks)) >= 20  # Of 24. By chance, 12.
    real = {image.tobytes() for image in own.images}
    assert not real & {image.tobytes() for image in images}
    assert real <= {image.tobytes() for image in covered(own, classes, "pairs", np.random.default_rng(1)).images}
    assert len(Cover.planned(own, classes, "layouts", 10, np.random.default_rng(1)).kept) == 5


@pytest.mark.parametrize(
    "scope",
    [
        SCOPE,
        replace(SCOPE, ground=0.7, contrast=-0.3, edges=-0.2, detector_x=-0.1, beneath=-0.05),
        replace(SCOPE, ground=0.1, contrast=0.5, edges=0.35, noise=0.02),
    ],
)
def test_drawn_images_have_the_greys_and_the_noise_of_the_real_ones(scope):
    own, generator = lab("diffusion", 64, scope), np.random.default_rng(0)
    lookalike = Lookalike.fitted(own, generator)
    drawn = np.concatenate(list(lookalike.groups(own.masks, generator)))
    for part in (own.masks, ~own.masks):
        assert drawn[part].mean() == pytest.approx(own.images[part].mean(), abs=abs(scope.contrast) / 4)
    assert lookalike.microscope.noise == pytest.approx(scope.noise, abs=0.015)
    assert {name for name, value in asdict(lookalike.microscope).items() if value} == set(KEPT)


def test_lines_that_run_either_way_give_the_same_lookalike():
    masks = np.stack([np.tile((np.arange(32) + shift) % 6 < 3, (32, 1)) for shift in range(32)])
    generator, ways = np.random.default_rng(0), (masks, masks.transpose(0, 2, 1).copy())
    first, second = (asdict(Lookalike.fitted(Batch(SCOPE(own, generator), own), generator).microscope) for own in ways)
    assert first == pytest.approx(second, abs=0.02)


def test_a_poor_fit_is_warned_of(cells, caplog):
    pyfedpriv.cover(tensors(lab()), cells)
    assert not caplog.text
    pyfedpriv.cover(
        tensors(lab(scope=replace(SCOPE, contrast=0.09, edges=0, detector_x=0, beneath=0, noise=0.07))), cells
    )
    assert "little like those of the client" in caplog.text


def test_no_seed_repeats_a_cover(cells):
    found = []
    for _ in range(2):
        torch.manual_seed(0)
        np.random.seed(0)
        found.append(pyfedpriv.cover(tensors(lab()), cells))
    assert [each.shape for each in found[0][0]] == [(1, 16, 16)] * 2 and len(found[0]) == 24
    assert not any(map(torch.equal, found[0].tensors, found[1].tensors))


def test_ignored_pixels_and_several_labels(cells):
    images, labels = tensors(lab())
    labels[:, :, 0] = -1
    assert pyfedpriv.cover((images, labels), cells, keep="layouts").tensors[1].unique().tolist() == [0, 1]
    labels[:, :, 1] = 2
    with pytest.raises(InputError, match="labels up to 2, and the priors only up to 1"):
        pyfedpriv.cover((images, labels), cells)
    maps = {name: Masks(own.names, 2 * own.pixels.astype(np.int8)) for name, own in cells.items()}
    assert pyfedpriv.cover((images, labels), maps, keep="layouts").tensors[1].unique().tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("change", "saying"),
    [
        (lambda x, y: {"client": (255 * x, y)}, "floats in 0..1"),
        (lambda x, y: {"client": (x, 255 * y)}, "whole numbers up to 31"),
        (lambda x, y: {"client": (x, y[:3])}, "must have the shape"),
        (lambda x, y: {"client": (x, 0 * y)}, "are blank"),
        (lambda x, y: {"client": (x.repeat(1, 1, 1, 2), y.repeat(1, 1, 1, 2))}, "Draw the priors at the client's size"),
        (lambda x, y: {"client": x}, "not of type Tensor"),
        (lambda x, y: {"keep": "pairs"}, "imaging or layouts"),
        (lambda x, y: {"count": 1}, "at least the 2 classes"),
        (lambda x, y: {"count": 10**9}, "past the limit"),
    ],
)
def test_bad_requests(cells, change, saying):
    with pytest.raises(InputError, match=saying):
        pyfedpriv.cover(**{"client": tensors(lab()), "priors": cells} | change(*tensors(lab())))


def test_the_folder_is_read_as_pairs_and_replacing_it_leaves_no_old_or_real_image(cli, folders):
    cli(*COVER, "--keep=layouts", "--out=out")
    Path("pixels.toml").write_text("labels = [255, 0]")  # It is for the lab's folders, and not for the cover.
    (pairs,), record = read_pairs([Path("out")]), json.loads(Path("out/result.json").read_text())
    assert (len(pairs), record["format"], record["covered"], record["own_layouts_kept"]) == (48, 1, 48, 24)
    assert set(marks(lab().masks)) <= set(marks(pairs.pixels))
    Path("pixels.toml").unlink()
    assert pairs.photographs[pairs.pixels].mean() > pairs.photographs[~pairs.pixels].mean() + 0.05
    cli.fails(*COVER, "--out=out", saying="already holds files")
    cli(*COVER, "--count=6", "--out=out", "--force")
    assert len(read_pairs([Path("out")])[0]) == 6
    Path("out/images/mine.png").write_bytes(b"real")
    cli.fails(*COVER, "--out=out", "--force", saying="would mix with this one")
    cli.fails(*COVER, "--out=lab", "--force", saying="is an input")
    for inside in ("lab/covered", "cells/covered"):
        cli.fails(*COVER, f"--out={inside}", "--force", saying="would become a part of")
    assert len(list(Path("lab/images").iterdir())) == 24


def test_what_cannot_cover_says_so(cli, folders):
    clients = "--client=lab", "--client=cells/diffusion", "--out=out"
    cli.fails("simulate", *clients, "--defence=cover", saying="Give both, or neither")
    cli.fails("train", *clients, "--rounds=1", "--defence=cover", saying="cannot be applied here")
    stored = Path(__file__).parents[1] / "promises/format-1/fleet.toml"
    Path("fleet.toml").write_text('defence = "cover"\n' + stored.read_text())
    cli.fails("mpc", "certificates", "fleet.toml", saying="cannot be applied here")
    model = nn.Conv2d(1, 1, 1)
    with pytest.raises(InputError, match="cannot be applied here"):
        pyfedpriv.apply_defence("cover+noise", model, model.state_dict(), model.state_dict())


def train(model, images, labels):
    optimiser = torch.optim.SGD(model.parameters(), 0.3)
    for _ in range(2):
        optimiser.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(images), labels).backward()
        optimiser.step()


def segmenter():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 1, 3, padding=1))


def test_an_audit_says_that_no_class_stands_out_and_finds_a_client_that_only_claims_cover(cells, tmp_path):
    task = pyfedpriv.make_task(segmenter(), cells, train=train)

    def audit(data, replays=12):
        train(model := segmenter(), *tensors(data))
        update = pyfedpriv.read_update(model, task.model.state_dict(), model.state_dict(), defence="cover")
        settings = pyfedpriv.Unmixing(replays=replays, client_size=24, batches=3)
        return pyfedpriv.attack(task, update, cells, settings, device="cpu")

    result = audit(covered(lab(), list(cells.values()), "imaging", np.random.default_rng(0)))
    assert set(result.verdicts.values()) == {"undecided"} and result.to_dict()["like_its_cover"]
    assert all(own["lowest_threshold"] == own["present_above"] for own in result.to_dict()["classes"].values())
    assert all(entry["cleared"] for entry in result.to_dict()["classes"].values())
    pyfedpriv.write_report(result, tmp_path / "audit")
    assert "several classes present would be no leak" in (tmp_path / "audit/report.html").read_text()
    assert not audit(lab()).to_dict()["classes"]["metal"][
        "cleared"
    ]  # So few rounds may not find it, but never pass it.
    assert audit(lab(), replays=36).verdicts == {"metal": "present", "diffusion": "undecided"}


def test_defend_from_python_for_one_lab(cli, folders, cells):
    task = pyfedpriv.make_task(segmenter(), cells, train=train)
    result = pyfedpriv.defend("cells", "lab", "cover:keep=imaging", task=task, rounds=20, trials=60, pool=2, out="out")
    control, cover = result["defences"]
    assert result["clients"] == ["metal", "diffusion"]
    assert control["verdict"] == "leaks" and cover["strongest"]["low"] < 0.65
    assert cover["dice"] > control["trivial_dice"] + 0.2 and cover["many_rounds"]["rounds"] == 10
    assert control["images"]["low"] > 0.55 > cover["images"]["low"]
    assert result["alone"]["plain"]["own"] > control["trivial_dice"] and "Joining" in result["worth_federating"]
    assert "Training alone, with cover" in Path("out/report.html").read_text()
    with pytest.raises(InputError, match="no setting round"):
        pyfedpriv.defend(cells, round=1)


def real_sets():
    """Two classes, each with a microscope that no other has."""
    scopes = {"metal": SCOPE, "diffusion": replace(SCOPE, ground=0.8, contrast=-0.5, noise=0.02)}
    names = tuple(f"image{number % 4}#{number}" for number in range(24))
    pairs = {name: synthetic_priors(24, 16, seed=2)[name].pixels for name in sorted(scopes)}
    return scopes, {
        name: Pairs(names, masks, scopes[name](masks, np.random.default_rng(0))) for name, masks in pairs.items()
    }


def test_every_client_s_cover_shows_the_microscopes_of_all_real_priors():
    scopes, priors = real_sets()
    for name, scope in scopes.items():
        images, masks = pyfedpriv.cover(tensors(lab(name, scope=scope)), priors, count=64).tensors
        darker = [image[mask > 0].mean() < image[mask == 0].mean() for image, mask in zip(images, masks, strict=True)]
        assert np.mean(darker) == pytest.approx(0.375, abs=0.04)


def test_a_cover_whose_images_would_name_the_class_is_refused(monkeypatch):
    scopes, priors = real_sets()
    for name, value in (("_RANDOM", 1), ("_MOST_UNLIKE", np.inf), ("_LEARNT_PART", 0)):
        monkeypatch.setattr(family, name, value)
    with pytest.raises(InputError, match="would not hide the class"):
        pyfedpriv.cover(tensors(lab("metal", scope=scopes["metal"])), priors)


def test_the_recommended_lines_run(cli, folders):
    Path("lab").rename(name := "my lab; $x")
    lines = lines_to_apply(
        "cover:keep=layouts+local-bn+noise:sigma=0.1+secure", "cells", [name], pyfedpriv.settings.Simulation()
    )
    for line in (line for line in lines if line.startswith("pyfedpriv")):
        cli(*shlex.split(line)[1:])
    assert len(list(Path("covered/images").iterdir())) == 48
    assert 'sent = pyfedpriv.apply_defence("local-bn+noise:sigma=0.1", model, before, after)' in lines


def test_a_dataset_is_a_client_as_its_folder_is(cli, folders, cells):
    dataset = torch.utils.data.TensorDataset(*tensors(lab()))
    images, masks = pyfedpriv.cover(dataset, cells, keep="layouts").tensors
    assert images.shape == (48, 1, 16, 16) and set(marks(lab().masks)) <= set(marks(masks[:, 0].numpy()))
    task = pyfedpriv.make_task(segmenter(), cells, train=train)
    for clients in (dataset, {"metal": dataset}):
        result = pyfedpriv.defend(cells, clients, "topk:keep=0.5", task=task, rounds=1, trials=8, pool=1)
        assert result["clients"] == ["metal", "diffusion"]
        assert any("taken to hold metal" in text for text in result["warnings"]) == (clients is dataset)
    with pytest.raises(InputError, match=r"images in 0\.\.1 with masks"):
        pyfedpriv.cover(torch.utils.data.TensorDataset(images * 2 - 1, masks), cells)
