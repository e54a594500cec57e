import numpy as np
import pytest
from PIL import Image

from pyfedpriv import InputError
from pyfedpriv.data.images import read_image
from pyfedpriv.data.masks import read_mask
from pyfedpriv.federated.simulation import read_holding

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
            lambda path: coloured(9, 9, 9).save(path, save_all=True, append_images=[Image.new("L", (4, 4))]),
        ),
    ],
)
def test_masks_as_tools_save_them(tmp_path, name, save):
    save(tmp_path / name)
    assert read_mask(tmp_path / name).tolist() == MASK.tolist()


@pytest.mark.parametrize(
    ("save", "saying"),
    [
        (Image.fromarray((MASK + MASK[::-1] * 2).astype(np.uint8)).save, "several labels"),
        (Image.fromarray(MASK * np.float32(255)).save, "no clear white"),
        (Image.fromarray(MASK * np.float32("nan")).save, "no clear white"),
        (lambda path: coloured(9, 9, 9).save(path, save_all=True, append_images=[coloured(1, 1, 1)]), "a stack"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, save, saying):
    save(tmp_path / "a.tif")
    with pytest.raises(InputError, match=saying):
        read_mask(tmp_path / "a.tif")


def test_large_images_are_cut_with_their_masks_and_not_shrunk(tmp_path):
    picture = np.random.default_rng(0).integers(2**16, size=(35, 50), dtype=np.uint16)
    for folder, name, pixels in (("images", "wafer ü.TIF", picture), ("masks", "wafer ü.png", picture > 2**15)):
        (tmp_path / folder).mkdir()
        Image.fromarray(pixels).save(tmp_path / folder / name)
    holding = read_holding(tmp_path, 16)
    assert holding.images.shape == (6, 16, 16)
    np.testing.assert_array_equal(holding.images[4], read_image(tmp_path / "images/wafer ü.TIF")[16:32, 16:32])
    np.testing.assert_array_equal(holding.masks.pixels, holding.images > 2**15 / 65535)
    with pytest.raises(InputError, match="too small to cut 40"):
        read_holding(tmp_path, 40)
