import numpy as np
import pytest

from pyfedpriv.chips import strangers
from pyfedpriv.chips.redrawing import redrawn
from pyfedpriv.chips.sem.families import FAMILIES, unknown_instrument
from pyfedpriv.chips.sem.imaging_fit import require_paired
from pyfedpriv.chips.synthetic import synthetic_priors
from pyfedpriv.data.candidates import Pairs
from pyfedpriv.data.traits import Layouts, set_traits


@pytest.fixture(scope="module")
def masks():
    return synthetic_priors(24, 24)["metal"].pixels


@pytest.mark.parametrize(("width", "pitch"), [(1, 4), (3, 8), (6, 10)])
def test_parallel_lines_measure_as_with_a_ruler(width, pitch):
    lines = np.broadcast_to((np.arange(160) % pitch < width)[None, :, None], (2, 160, 40))
    for turned in (lines, lines.transpose(0, 2, 1)):
        found = Layouts.from_traits(set_traits(turned))
        assert found == pytest.approx((width / pitch, width, pitch), rel=0.04)
    assert found.described(20)["pitch_nm"] == pytest.approx(20 * pitch, rel=0.04)


def test_redrawing_moves_edges_and_closes_no_line(masks):
    lines = np.broadcast_to((np.arange(24) % 3 == 1)[None, :, None], (50, 24, 24))
    moved = redrawn(lines, np.random.default_rng(0))
    assert 0.35 < moved.mean() < 0.5
    assert (np.diff(moved.astype(int), axis=1) > 0).sum(1).min() >= 7


@pytest.mark.parametrize("change", dict.fromkeys(strangers._CHANGES), ids=lambda change: change.__name__)
@pytest.mark.parametrize("kind", [bool, np.int8])
def test_a_stranger_is_a_mask_unlike_the_priors(masks, change, kind):
    for like in (masks.astype(kind), masks[:, :16].astype(kind)):
        changed = change(like, np.random.default_rng(1))
        assert (changed.shape, changed.dtype) == (like.shape, like.dtype)
        assert np.abs(set_traits(changed) - set_traits(like)).max() > 0.02


@pytest.mark.parametrize("family", range(len(FAMILIES)))
def test_every_family_shows_the_shapes(masks, family):
    generator = np.random.default_rng(family)
    images = unknown_instrument(family, generator)(masks, generator)
    assert images.dtype == np.float32 and 0 <= images.min() < images.max() <= 1
    assert np.corrcoef(images.ravel(), masks.ravel())[0, 1] > 0.4


def test_the_learnt_microscope_gives_each_label_its_grey_and_the_noise_its_size(masks):
    generator = np.random.default_rng(0)
    labels = (masks * generator.integers(1, 4, (len(masks), 4, 4)).repeat(6, 1).repeat(6, 2)).astype(np.int8)
    greys = np.array([0.4, 0.8, 0.15, 0.6], np.float32)
    images = greys[labels] + generator.normal(0, 0.03, labels.shape).astype(np.float32)
    imaging = require_paired(Pairs(tuple(map(str, range(len(masks)))), labels, images), "lab")
    assert imaging.explained > 0.9
    flat = np.arange(4, dtype=np.int8)[:, None, None].repeat(24, 1).repeat(24, 2)
    drawn = imaging.microscopes[0](flat, generator)
    np.testing.assert_allclose(drawn.mean((1, 2)), greys, atol=0.07)
    assert drawn[0].std() == pytest.approx(0.03, abs=0.015)
