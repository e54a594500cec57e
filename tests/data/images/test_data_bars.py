"""A microscope's data bar is cut off, whether or not the mask was drawn over it."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from pyfedpriv import InputError
from pyfedpriv.chips.holdings import read_holding
from pyfedpriv.sweep.packing import Packed

SCAN = np.random.default_rng(0).integers(40, 200, (32, 32), np.uint8)
MASK = SCAN > 150
BAR = np.full((8, 32), 255, np.uint8)
BAR[2:6, ::3] = 0
FEI = "[Image]\r\nResolutionX={0}\r\nResolutionY={0}\r\n\r\n[PrivateFei]\r\nDatabarHeight={1}\r\n"

TAGS = {
    "FEI": (34682, "s", FEI.format(32, 8)),
    "FEI, resized": (34682, "s", FEI.format(64, 16)),
    "FEI, older": (34680, "s", "[PrivateFei]\r\nDatabarHeight=8\r\n"),
    "Phenom": (34683, "s", "<FeiImage><databarHeight>8</databarHeight></FeiImage>"),
    "TESCAN": (50431, "B", b"\xff\x4f\x00Device=MIRA3\r\nImageStripSize=8\r\n"),
    "Zeiss": (34118, "s", "0\r\nAP_MAG\r\nMag = 5.00 K X\r\n"),
}
FILES = {
    "JEOL": ("images/a.txt", b"$CM_MAG 500\r\n$CM_FULL_SIZE 32 32\r\n"),
    "Hitachi": ("images/a.txt", "[SemImageFile]\r\nDataSize=32x32\r\n".encode("utf-16")),
    "TESCAN's header": ("images/a-tif.hdr", b"[MAIN]\r\nImageStripSize=8\r\n"),
    "any other": ("pixels.toml", b"data_bar = 8"),
}


def lab(vendor, mask_rows, picture=None):
    for part in ("images", "masks"):
        Path("lab", part).mkdir(parents=True)
    tags = [(code, kind, len(text) * (kind == "B"), text) for code, kind, text in filter(None, [TAGS.get(vendor)])]
    tifffile.imwrite("lab/images/a.tif", np.vstack([SCAN, BAR]) if picture is None else picture, extratags=tags)
    Image.fromarray(np.pad(MASK, ((0, mask_rows - 32), (0, 0)))).save("lab/masks/a.png")
    if vendor in FILES:
        Path("lab", FILES[vendor][0]).write_bytes(FILES[vendor][1])
    return Path("lab")


def is_the_scan(folder):
    pairs = read_holding(Path(folder)).examples
    return np.array_equal(pairs.pixels, [MASK]) and np.array_equal(np.rint(pairs.photographs * 255), [SCAN])


@pytest.mark.parametrize("mask_rows", [32, 40])
@pytest.mark.parametrize("vendor", TAGS | FILES)
def test_the_scan_alone_is_read(cli, vendor, mask_rows):
    folder = lab(vendor, mask_rows)
    assert is_the_scan(folder)
    with Packed.pairs(folder).unpacked() as copy:
        assert is_the_scan(copy)


@pytest.mark.parametrize("vendor", ["FEI", "Zeiss", "JEOL"])
def test_a_file_without_its_bar_loses_nothing(cli, vendor):
    assert is_the_scan(lab(vendor, 32, SCAN))


def test_a_bar_that_no_file_states_is_asked_for_and_a_stated_one_can_be_kept(cli):
    with pytest.raises(InputError, match="data_bar = 8"):
        read_holding(lab(None, 32))
    Path("lab").rename("other")
    Path("pixels.toml").write_text("data_bar = 0")
    assert read_holding(lab("FEI", 40)).examples.shape == (40, 32)
