import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pair_folders import write_pairs
from PIL import Image

from pyfedpriv import Attack, InputError, read_priors
from pyfedpriv.attacks.unmixing.requirements import check_priors
from pyfedpriv.chips.masks import write_masks
from pyfedpriv.chips.sem.conditions import Conditions
from pyfedpriv.chips.sem.imaging_fit import fit_imaging
from pyfedpriv.chips.sem.microscope import Microscope
from pyfedpriv.chips.synthetic import synthetic_priors
from pyfedpriv.data.candidates import Masks, Pairs
from pyfedpriv.studies.defending.roles import assign_roles
from pyfedpriv.sweep.driver import plan_sweep
from pyfedpriv.sweep.jobs import JOBS

SMALL = ("--width", 4, "--depth", 1, "--rounds", 2, "--epochs", 1, "--images", 16)


@pytest.fixture
def real(cli):
    """Two classes, each of four large images of unequal sizes."""
    generator = np.random.default_rng(0)
    for name, own in synthetic_priors(36, 16).items():
        large = own.pixels.reshape(4, 3, 3, 16, 16).swapaxes(2, 3).reshape(4, 48, 48)
        masks = [mask[: 48 - 7 * (index % 2)] for index, mask in enumerate(large)]
        write_pairs(f"real/{name}", [0.3 + 0.3 * mask + 0.2 * generator.random(mask.shape) for mask in masks], masks)
    return Path("real")


def test_real_pairs_are_cut_to_size_and_used_as_they_are(real):
    metal = read_priors(real, 16)["metal"]
    assert (len(metal), metal.shape, metal.most_parts) == (30, (16, 16), 4)
    images, masks = metal.batches(np.random.default_rng(0))(3, Conditions())
    np.testing.assert_allclose(images[1], np.asarray(Image.open(real / "metal/images/0.png"))[:16, 16:32] / 255, 1e-5)
    np.testing.assert_array_equal(masks, images > 0.55)
    with pytest.raises(InputError, match="too small to cut 64x64"):
        read_priors(real)
    with pytest.raises(InputError, match="size must be"):
        read_priors(real, "16")


def test_beside_masks_they_take_the_masks_size(real):
    write_masks(synthetic_priors(8, 12)["metal"], real / "drawn")
    assert {own.shape for own in read_priors(real).values()} == {(12, 12)}


@given(st.lists(st.integers(0, 5), min_size=8, max_size=30), st.integers(2, 4), st.booleans())
def test_pieces_of_one_source_are_never_dealt_apart(sources, parts, real):
    pixels = np.random.default_rng(0).random((len(sources), 8, 8))
    names = tuple(f"a#b {source}#{index}_0#1" for index, source in enumerate(sources))
    own = Pairs(names, pixels > 0.5, pixels) if real else Masks(names, pixels > 0.5)
    assert own.most_parts == (len(set(sources)) if real or len(set(sources)) > 1 else len(sources))
    if len(set(sources)) >= parts:
        hands = own.group_k_fold(parts, 0, "test")
        assert sorted(name for hand in hands for name in hand.names) == sorted(names)
        assert sum(len({name.split("#")[1] for name in hand.names}) for hand in hands) == len(set(sources))


def test_one_real_image_cannot_calibrate(real):
    priors = read_priors(real, 8)
    with pytest.raises(InputError, match="metal has 1 distinct images, and needs 2"):
        check_priors(priors | {"metal": priors["metal"][:30]}, Attack())


def test_the_observer_of_defend_gives_up_whole_images(real):
    roles = assign_roles([], read_priors(real, 16), 16, 0)
    for holding in roles.training:
        assert set(holding.examples.sources()).isdisjoint(roles.priors[holding.label].sources())


def test_attack_inversion_and_sweeps_take_real_pairs(cli, real):
    quick = (
        "--batches",
        3,
        "--replays",
        8,
        "--client-size",
        16,
        "--iterations",
        1,
        "--per-class",
        2,
        "--engine",
        "reference",
    )
    cli("simulate", "--client", real / "metal", "--client", real / "diffusion", "--size", 16, *SMALL, "--out", "run")
    cli("attack", "--priors", real, "--run", "run", *quick)  # The run tells the size.
    result = json.loads(Path("audit/result.json").read_text())
    assert (result["classes"]["metal"]["priors"], len(result["priors"]), result["warnings"]) == ("real pairs", 4, [])
    assert result["classes"]["metal"]["share"] > result["classes"]["diffusion"]["share"]
    settings = "width = 4\ndepth = 1\nrounds = 1\nbatches = 3\nreplays = 0\nmethod = 'unmix'"
    Path("sweep.toml").write_text(f"job = 'attack'\n[settings]\npriors = 'real'\nsize = 16\n{settings}")
    plan, job, cpu = plan_sweep(Path("sweep.toml")).points[0].plan, JOBS["attack"], torch.device("cpu")
    inputs = {name: each.content for name, each in plan.inputs.items()}
    files = job.run(plan.values, inputs, job.share(plan.values, inputs, cpu), cpu)
    assert json.loads(files["result.json"])["classes"]["diffusion"]["share"] > 0.5


def test_clients_lean_to_busy_or_plain_masks(priors):
    generator, both = np.random.default_rng(0), np.concatenate([own.pixels for own in priors.values()])
    own = Masks(("diffusion",) * 16 + ("metal",) * 16, both)
    metal = [own.like_a_client(100, generator).names.count("metal") for _ in range(30)]
    assert min(metal) < 25 and max(metal) > 75


@pytest.mark.parametrize("seed", range(5))
def test_a_fit_finds_the_microscope_s_traits(priors, seed):
    generator, masks = np.random.default_rng(seed), priors["metal"].pixels.repeat(4, 0)
    sharp = dict.fromkeys(["off_grid", "rounding", "roughness", "etch", "beneath"], 0)
    true = Microscope(**vars(Microscope.random(generator)) | sharp | {"ground": 0.3, "contrast": 0.25, "blur": 0.55})
    found = Microscope.fitted(true(masks, generator), masks)
    for trait in ("edges", "detector_x", "detector_y", "scan_lines", "noise"):
        assert getattr(found, trait) == pytest.approx(getattr(true, trait), abs=0.02, rel=0.15)
    assert found(masks, generator).mean() == pytest.approx(true(masks, generator).mean(), abs=0.03)


def test_masks_that_do_not_match_their_images_are_refused(tmp_path, priors):
    masks = priors["metal"].pixels
    write_pairs(tmp_path, np.random.default_rng(0).random(masks.shape), masks)
    with pytest.raises(InputError, match="do not match its images"):
        fit_imaging(tmp_path, (24, 24))
