import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pyfedpriv.chips.masks import file_name, read_masks
from pyfedpriv.chips.sem.plain import render
from pyfedpriv.core.errors import InputError
from pyfedpriv.data.candidates import Masks
from pyfedpriv.settings import Imaging

MASK = np.add.outer(np.arange(16) // 8, np.arange(24) // 8) % 2 == 0
GREY = MASK.astype(np.uint8) * 255


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("ones.png", Image.fromarray(MASK.astype(np.uint8))),
        ("one bit.BMP", Image.fromarray(MASK)),
        ("sixteen.tif", Image.fromarray(MASK.astype(np.uint16) * 4095)),
        ("größe.JPG", Image.fromarray(GREY).convert("RGB")),
        ("palette.png", Image.fromarray(GREY).convert("P")),
        ("alpha.png", Image.fromarray(np.dstack([GREY | 255] * 3 + [GREY]))),
    ],
)
def test_masks_as_users_save_them(tmp_path, name, image):
    image.save(tmp_path / name)
    for stray in (".DS_Store", "._x.png", "Thumbs.db"):
        (tmp_path / stray).write_text("stray")
    assert np.array_equal(read_masks(tmp_path).pixels, MASK[None])


def test_the_order_of_priors_ignores_names_and_copies(priors):
    masks = priors["metal"]
    other = Masks(tuple(map(str, range(17))), masks.pixels[[3, *range(15, -1, -1)]])
    assert np.array_equal(other.shuffled(4, "x").pixels, masks.shuffled(4, "x").pixels)


@given(st.text(min_size=1, max_size=300))
def test_any_cell_name_is_one_visible_file(name):
    assert "/" not in file_name(name)
    assert not file_name(name).startswith(".")
    assert len(file_name(name)) < 255


@pytest.mark.parametrize(("inside", "mean", "deviation"), [(False, 75, 25), (True, 135, 33.6)])
@pytest.mark.parametrize("dwell", [10, 40])
def test_sem_images_have_the_stated_statistics(inside, mean, deviation, dwell):
    image = render(np.full((1, 200, 200), inside), Imaging(dwell=dwell), np.random.default_rng(0))
    assert image.mean() == pytest.approx(mean, abs=0.5)
    assert image.std() == pytest.approx(deviation * (10 / dwell) ** 0.5, rel=0.02)


def test_a_contact_sheet_is_no_mask(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "contact-sheet.png")
    with pytest.raises(InputError, match="holds no masks"):
        read_masks(tmp_path)
