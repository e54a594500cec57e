"""Wherever a user puts a pixels.toml, it is read or refused."""

from pathlib import Path

import numpy as np
import pytest
from pair_folders import write_pairs

from pyfedpriv import InputError
from pyfedpriv.chips.holdings import read_holding
from pyfedpriv.data.folders import read_labelled
from pyfedpriv.data.images.hints import read_hints
from pyfedpriv.sweep.packing import Packed

MASKS = np.random.default_rng(0).random((2, 8, 8)) > 0.8
DARK = "labels = [255, 0]"


def lab(files):
    write_pairs("lab", MASKS / 2, ~MASKS)
    for name, text in files.items():
        Path(name).write_text(text)
    return Path("lab")


@pytest.mark.parametrize(
    "files",
    [
        {"lab/masks/pixels.toml": DARK},
        {"lab/images/pixels.toml": DARK},
        {"lab/Pixels.toml": DARK},
        {"lab/pixels.toml.txt": DARK},
        {"pixels.toml": DARK, "lab/pixels.toml": "range = [0, 4095]"},
        {"lab/masks/pixels.toml": DARK, "lab/images/PIXELS.TOML": "range = [0, 4095]"},
        {"pixels.toml": "labels = [0, 1]\nignore = 255", "lab/pixels.toml": DARK},
        {"pixels.toml": DARK, "lab/pixels.toml": "ignore = [7]"},
    ],
)
def test_it_is_read_and_merged_also_on_a_worker(cli, files):
    folder = lab(files)
    assert np.array_equal(read_holding(folder).examples.pixels, MASKS)
    with Packed.pairs(folder).unpacked() as copy:
        assert np.array_equal(read_holding(Path(copy)).examples.pixels, MASKS)
        assert read_hints(Path(copy)).table == read_hints(folder).table


@pytest.mark.parametrize(
    "files",
    [
        {"lab/pixels.toml": DARK, "lab/pixels.toml.txt": DARK},
        {"lab/masks/pixels.toml": DARK, "lab/images/pixels.toml": "labels = [0, 255]"},
    ],
)
def test_rival_files_are_refused(cli, files):
    with pytest.raises(InputError, match="Keep one"):
        read_holding(lab(files))


def test_one_inside_a_class_of_a_labelled_set_is_refused(cli):
    lab({})
    Path("lab/images").rename("lab/cats")
    Path("lab/cats/pixels.toml").write_text("range = [0, 4095]")
    with pytest.raises(InputError, match="would not be read"):
        read_labelled(Path("lab"))
