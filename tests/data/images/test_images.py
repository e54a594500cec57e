import numpy as np
import pytest
from PIL import Image

from pyfedpriv import InputError, read_priors
from pyfedpriv.chips.holdings import read_holding
from pyfedpriv.chips.masks import read_masks
from pyfedpriv.core import limits
from pyfedpriv.data.candidates import Masks
from pyfedpriv.data.images.decoding import image_shape
from pyfedpriv.data.images.files import read_image
from pyfedpriv.data.images.mask_files import mask_bytes, read_mask

MASK = np.zeros((16, 24), bool)
MASK[:8, 8:] = True


def coloured(*channels):
    return Image.fromarray((MASK[..., None] * channels).astype(np.uint8))


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(MASK).astype(np.uint8) * 255).save(path, exif=exif)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("only alpha.png", coloured(0, 0, 0, 255).save),
        ("one in blue.png", coloured(0, 0, 1).save),
        ("turned.JPG", turned),
        ("turned.tif", turned),
        ("floats.tiff", Image.fromarray(MASK.astype(np.float32)).save),
        (
            "preview.tif",
            lambda path: coloured(99, 9, 9).save(path, save_all=True, append_images=[Image.new("L", (4, 4))]),
        ),
    ],
)
def test_masks_as_tools_save_them(tmp_path, name, save):
    save(tmp_path / name)
    assert read_mask(tmp_path / name).tolist() == MASK.tolist()


def paletted(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette([value for colour in colours for value in colour])
    return image


BLACK, RED, WHITE = (0, 0, 0), (200, 0, 0), (255, 255, 255)
LABELS = (MASK + MASK[::-1] * 2).astype(np.uint8)
SAVED = {
    "1-bit": Image.fromarray(MASK),
    "0 and 1": Image.fromarray(MASK.astype(np.uint8)),
    "0 and 255": Image.fromarray(MASK * np.uint8(255)),
    "red": paletted(MASK, [BLACK, RED]),
    "white first": paletted(~MASK, [WHITE, BLACK]),
    "white third": paletted(MASK * 2, [BLACK, RED, WHITE]),
    "rgb": coloured(255, 255, 255),
    **{f"16-bit {top}": Image.fromarray(MASK * np.uint16(top)) for top in (1, 255, 4095, 65535)},
}


@pytest.mark.parametrize("suffix", ["png", "PNG", "tif", "TIFF", "Bmp", "gif"])
def test_every_depth_and_format_among_stray_files(tmp_path, suffix):
    for name, image in SAVED.items():
        if suffix not in ("Bmp", "gif") or "16" not in name:
            image.save(tmp_path / f"{name} µ層.{suffix}")
    for stray in (".DS_Store", f"._a.{suffix}", "Thumbs.db", "notes.txt"):
        (tmp_path / stray).write_bytes(b"\0")
    masks = read_masks(tmp_path)
    assert "rgb µ層" in masks.names
    assert masks.pixels.dtype == bool
    assert masks.pixels.tolist() == [MASK.tolist()] * (7 if suffix in ("Bmp", "gif") else len(SAVED))


@pytest.mark.parametrize(
    "save",
    [
        Image.fromarray(LABELS).save,
        Image.fromarray(LABELS.astype(np.uint16)).save,
        Image.fromarray(LABELS).convert("RGB").save,
        paletted(LABELS, [BLACK, RED, WHITE, (0, 99, 0)]).save,
        lambda path: path.write_bytes(mask_bytes(LABELS)),
    ],
)
def test_label_maps_keep_their_labels(tmp_path, save):
    save(tmp_path / "a.png")
    assert read_mask(tmp_path / "a.png").tolist() == LABELS.tolist()


def test_resizing_makes_up_no_label():
    labels = np.kron([[0, 2], [2, 0]], np.ones((5, 5))).astype(np.uint8)
    assert set(np.unique(Masks(("a",), labels[None]).resized(7).pixels)) == {0, 2}


@pytest.mark.parametrize(
    ("save", "saying"),
    [
        (Image.fromarray(MASK * np.float32("nan")).save, "not finite"),
        (lambda path: coloured(9, 9, 9).save(path, save_all=True, append_images=[coloured(1, 1, 1)]), "a stack"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, save, saying):
    save(tmp_path / "a.tif")
    with pytest.raises(InputError, match=saying):
        read_mask(tmp_path / "a.tif")


def test_a_picture_needs_a_clear_white(tmp_path):
    Image.fromarray(MASK * np.float32(255)).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match="no clear white"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("name", ["a.jpg", "a.tif", "a.png"])
def test_a_header_gives_the_upright_shape(tmp_path, name):
    turned(tmp_path / name)
    assert image_shape(tmp_path / name) == MASK.shape


def test_large_images_are_cut_with_their_masks_and_not_shrunk(tmp_path):
    picture = np.random.default_rng(0).integers(2**16, size=(70, 1030), dtype=np.uint16)
    for folder, name, pixels in (("images", "wafer ü.TIF", picture), ("masks", "wafer ü.png", picture > 2**15)):
        (tmp_path / folder).mkdir()
        Image.fromarray(pixels).save(tmp_path / folder / name)
    holding = read_holding(tmp_path, (32, 300))
    assert holding.examples.photographs.shape == (6, 32, 300)
    np.testing.assert_array_equal(
        holding.examples.photographs[4], read_image(tmp_path / "images/wafer ü.TIF")[32:64, 300:600]
    )
    np.testing.assert_array_equal(holding.examples.pixels, holding.examples.photographs > 2**15 / 65535)
    assert read_holding(tmp_path).examples.photographs.shape == (16, 64, 64)
    with pytest.raises(InputError, match="too small to cut 80x80"):
        read_holding(tmp_path, 80)


@pytest.mark.parametrize(("limit", "value"), [("PRIOR_CLASSES", 1), ("MASKS_PER_CLASS", 15), ("MASK_PIXELS", 10_000)])
def test_limits_are_checked_before_any_mask_is_decoded(priors_folder, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    monkeypatch.setattr("pyfedpriv.chips.masks.folder_legend", None)
    with pytest.raises(InputError, match="past the limit"):
        read_priors(priors_folder)
