"""What a cover makes of its client and its priors: their overlap, their scale, and pairs that are hard to fit."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from pair_folders import write_pairs

import pyfedpriv
from pyfedpriv import InputError
from pyfedpriv.chips.holdings import read_holding
from pyfedpriv.chips.masks import write_masks
from pyfedpriv.chips.sem.imaging_fit import require_paired
from pyfedpriv.data.candidates import Batch, Masks, Pairs
from pyfedpriv.data.images.files import read_image
from pyfedpriv.defences.cover.family import Lookalike
from pyfedpriv.defences.cover.overlap import own_layouts, with_stand_ins
from pyfedpriv.studies.defending.roles import assign_roles

COVER = "cover", "--client=lab", "--priors=chips", "--out=out"


def layouts(count, side, seed):
    """Blocks of 4 pixels, on or off at random."""
    return (np.random.default_rng(seed).random((count, side // 4, side // 4)) > 0.5).repeat(4, 1).repeat(4, 2)


def write_lab(masks):
    write_pairs("lab", 0.3 + 0.3 * masks + np.random.default_rng(0).normal(0, 0.03, masks.shape), masks)


def design(name, masks):
    return Masks(tuple(f"{name}#{index}_0" for index in range(len(masks))), masks)


def marks(masks):
    return {mask[::y, ::x].tobytes() for mask in masks for y in (1, -1) for x in (1, -1)}


@pytest.mark.parametrize("held", ["the same", "turned", "retouched", "in a larger image"])
def test_the_client_s_own_design_is_left_out_of_every_class(cli, held):
    own, other = layouts(16, 32, 0).reshape(2, 8, 32, 32), layouts(16, 32, 1).reshape(2, 8, 32, 32)
    for layer, name in enumerate(["metal", "poly"]):
        write_masks(design("top-0123abcd", own[layer]), Path("chips", name))
        write_masks(design("top-4567abcd", other[layer]), Path("chips", name))
    masks = own[0, :4].copy()  # Half of one layer.
    masks[:, 0, :5] ^= held == "retouched"
    masks = np.rot90(masks, axes=(1, 2)) if held == "turned" else masks
    write_lab(np.pad(masks, ((0, 0), (5, 30), (11, 2))) if held == "in a larger image" else masks)
    assert "Left out 16 priors" in cli(*COVER, "--count=64").stdout
    assert marks(read_holding(Path("out")).examples.pixels) == marks(other.reshape(16, 32, 32))
    assert json.loads(Path("out/result.json").read_text())["own_priors_left_out"] == 16
    drawn = pyfedpriv.cover("lab", "chips", count=64).tensors[1][:, 0].bool().numpy()
    assert marks(drawn) == marks(other.reshape(16, 32, 32))


def test_a_filler_that_designs_share_takes_no_design_along_and_gets_a_stand_in_like_it():
    masks = layouts(12, 32, 0)
    masks[[0, 5, 6]] = False
    masks[[0, 6], :4] = masks[5, :5] = True  # Power rails.
    priors = Masks(design("a", masks[:6]).names + design("b", masks[6:]).names, masks)
    (own,) = own_layouts({"metal": priors}, Masks(("0",), masks[:1])).values()
    assert np.flatnonzero(own).tolist() == [0, 6]
    assert np.array_equal(with_stand_ins(priors, own).pixels[own], masks[[5, 5]])


def test_a_class_of_nothing_but_the_client_s_layouts_is_refused(cli):
    for seed, name in enumerate(["metal", "poly"]):
        write_masks(design("top", layouts(8, 32, seed)), Path("chips", name))
    write_lab(layouts(8, 32, 0))
    cli.fails(*COVER, saying="All priors of metal are layouts of lab itself")


def test_priors_are_cut_as_the_images_are_and_the_preview_shows_what_was_written(cli):
    chips = {name: layouts(8, 64, seed) for seed, name in enumerate(["metal", "poly"])}
    for name, masks in chips.items():
        write_masks(design("top", masks), Path("chips", name))
    write_lab(layouts(4, 64, 2))
    cli(*COVER, "--size=32")
    pairs = read_holding(Path("out")).examples
    pieces = [mask[y:, x:][:32, :32] for masks in chips.values() for mask in masks for y in (0, 32) for x in (0, 32)]
    assert len(pairs) == 16 and marks(pairs.pixels) <= marks(pieces)

    assert not Path("out/preview.png").exists()
    real, images, masks = np.split(read_image(Path("out/private/preview.png"))[::4, ::4], 3)
    assert np.array_equal(real, np.hstack(read_holding(Path("lab"), 32).examples.photographs[:8]))
    assert np.array_equal(images, np.hstack(pairs.photographs[:8]))
    assert np.array_equal(masks, np.hstack(pairs.pixels[:8]))

    roles = assign_roles([read_holding(Path("lab"), 32)], pyfedpriv.read_priors("chips"), 32, 0)  # As `defend` does.
    assert all(marks(masks.pixels) <= marks(pieces) for masks in roles.priors.values())
    with pytest.raises(InputError, match="would differ in scale"):
        pyfedpriv.cover("lab", pyfedpriv.read_priors("chips", 32))


@pytest.mark.parametrize("kind", ["between a darker and a brighter layer", "of another texture"])
def test_shapes_that_are_no_brighter_than_their_ground_still_match_their_images(kind):
    generator = np.random.default_rng(0)
    fields = np.stack(
        [4 * cv2.GaussianBlur(each, (0, 0), 3)[16:48, 16:48] for each in generator.normal(size=(200, 64, 64))]
    )
    masks, noise = np.abs(fields) < 0.3, generator.normal(0, 0.02, fields.shape)
    images = 0.5 + (noise + 0.3 * np.sign(fields) * ~masks if "layer" in kind else noise * (1 + 4 * masks))
    names, images = tuple(map(str, range(200))), images.astype(np.float32)
    assert require_paired(Pairs(names, masks, images), "lab").explained < 0.03
    with pytest.raises(InputError, match="do not match"):
        require_paired(Pairs(names, np.roll(masks, 1, 0), images), "lab")


def test_shapes_that_are_by_turns_brighter_and_darker_are_not_drawn_as_flat_grey():
    masks = layouts(32, 32, 0)
    images = (0.5 + 0.2 * masks * np.resize([1, -1], (32, 1, 1))).astype(np.float32)
    lookalike = Lookalike.fitted(Batch(images, masks), np.random.default_rng(0))
    assert abs(lookalike.microscope.contrast) == pytest.approx(0.2, abs=0.01)
