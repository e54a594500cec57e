import gzip
from pathlib import Path

import gdstk
import numpy as np
import pytest

from pyfedpriv.chips.masks import read_masks, read_priors
from pyfedpriv.core import limits
from pyfedpriv.core.errors import InputError

DRAW = ("--layer", "metal=1/0", "--boundary", "9/0", "--size", 8, "--out", "scll")


def library(path="lib.gds", unit=1e-6):
    """Cells of 8 by 8 micrometres, but for two wide ones."""
    result, k = gdstk.Library(unit=unit, precision=1e-9), 1e-6 / unit

    def cell(name, *boxes, width=8):
        shapes = [gdstk.rectangle((a * k, b * k), (c * k, d * k), layer=1) for a, b, c, d in boxes]
        return result.new_cell(name).add(gdstk.rectangle((0, 0), (width * k, 8 * k), layer=9), *shapes)

    corner = cell("corner", (-3, -3, 2, 4), (0, 0, 2, 2))
    cell("copy", (0, 0, 2, 4))
    cell("filler")
    cell("path").add(gdstk.FlexPath([(0, 7 * k), (8 * k, 7 * k)], 2 * k, layer=1, simple_path=True))
    cell("turned/ref").add(gdstk.Reference(corner, (8 * k, 8 * k), np.pi))
    cell("NAND2_X9", (0, 0, 8, 8), width=16)
    cell("DFF", (0, 0, 4, 8), width=16).add(gdstk.rectangle((0, 0), (k, k), layer=5))
    (result.write_oas if path.endswith(".oas") else result.write_gds)(path)
    return path


def box(rows, columns):
    mask = np.zeros((8, 8), bool)
    mask[rows, columns] = True
    return mask.tolist()


@pytest.mark.parametrize(("name", "unit"), [("lib.gds", 1e-6), ("lib.gds", 1e-9), ("lib.oas", 1e-6)])
def test_paths_references_units_and_cropping(cli, name, unit):
    output = cli("cells", library(name, unit), *DRAW).stdout
    masks = read_masks(Path("scll/metal"))
    assert dict(zip(masks.names, masks.pixels.tolist(), strict=True)) == {
        "NAND2_X9": box(slice(8), slice(4)),
        "copy": box(slice(4, 8), slice(2)),
        "path": box(slice(2), slice(8)),
        "turned/ref": box(slice(4), slice(6, 8)),
    }
    assert ["metal", "4", "1", "1"] in [line.split() for line in output.splitlines()]


def test_a_gzipped_library(cli, monkeypatch):
    packed = gzip.compress(Path(library()).read_bytes())
    Path("lib.GDS.GZ").write_bytes(packed)
    assert cli("cells", "lib.GDS.GZ").stdout.replace("lib.GDS.GZ", "lib.gds") == cli("cells", "lib.gds").stdout
    Path("cut.gds.gz").write_bytes(packed[:-20])
    cli.fails("cells", "cut.gds.gz", saying="cut.gds.gz is truncated")
    monkeypatch.setattr(limits, "LAYOUT_BYTES", 100)
    cli.fails("cells", "lib.GDS.GZ", saying="lib.GDS.GZ is past the limit")


def test_selection_and_limit(cli):
    cli("cells", library(), *DRAW, "--select", "all")
    cli("cells", "lib.gds", *DRAW[:-1], "few", "--limit", 2)
    assert "DFF" in read_masks(Path("scll/metal")).names
    assert len(read_masks(Path("few/metal"))) == 2


def test_tiles_keep_their_cells_to_scale(cli):
    tiles = (*DRAW, "--select", "all", "--nm-per-pixel", 2000, "--limit", 6)
    cli("cells", library(), *tiles)
    cli("cells", "lib.gds", *tiles)
    masks = read_masks(Path("scll/metal"))
    pictures = dict(zip(masks.cells.names, masks.cells.pictures, strict=True))
    assert (masks.pixels.shape, masks.cells.nanometres) == ((6, 8, 8), 16_000)
    assert (pictures["path"].shape, pictures["DFF"].shape) == ((16, 16), (16, 32))
    assert pictures["DFF"].mean(0).tolist() == [1] * 8 + [0] * 24
    cli.fails("cells", "lib.gds", *tiles, "--seed", 1, saying="--force")
    cli.fails("cells", "lib.gds", *DRAW, "--force", saying="comes from one call")
    cli.fails("cells", "lib.gds", *DRAW, "--nm-per-pixel", 1, saying="--nm-per-pixel 2e+03 shows two rows")
    cli.fails("cells", "lib.gds", *DRAW, "--nm-per-pixel", "nan", saying="It must be 2 to 64")
    cli.fails("cells", "lib.gds", *DRAW[:2], *DRAW[4:], "--nm-per-pixel", 2000, saying="--boundary")
    Path("scll/metal/cells.safetensors").write_text("no")
    with pytest.raises(InputError, match="is damaged"):
        read_masks(Path("scll/metal"))


def test_it_lists_layers(cli):
    assert [line.split()[0] for line in cli("cells", library()).stdout.splitlines()[2:]] == ["1/0", "5/0", "9/0"]


def test_a_later_call_adds_and_never_spoils(cli):
    cli("cells", library(), *DRAW)
    before = read_masks(Path("scll/metal")).pixels
    cli("cells", "lib.gds", *DRAW)
    cli("cells", "lib.gds", "--layer", "outline=9", *DRAW[2:])
    cli.fails("cells", "lib.gds", "--layer", "metal=9/0", *DRAW[2:], saying="--force")
    cli.fails("cells", "lib.gds", "--layer", "big=1/0", "--out", "scll", saying="--size 8")
    assert sorted(path.name for path in Path("scll").iterdir()) == ["contact-sheet.png", "metal", "outline"]
    assert np.array_equal(read_masks(Path("scll/metal")).pixels, before)


@pytest.mark.parametrize(
    ("layer", "saying"),
    [
        ("a=7/0", "no shapes on layer 7/0. Choose from: 1/0, 5/0, 9/0"),
        ("a=5/0", "the class a would be empty"),
        ("1/0", "no class name"),
        ("a=m1", "not a layer"),
        ("../a=1/0", "cannot name a class"),
    ],
)
def test_bad_layers(cli, layer, saying):
    cli.fails("cells", library(), *DRAW, "--layer", layer, saying=saying)
    assert not Path("scll").exists()


@pytest.mark.parametrize("name", ["lib.gds", "lib.oas"])
def test_missing_and_truncated_files(cli, name, capfd):
    cli.fails("cells", name, *DRAW, saying=f"{name} is not a file")
    whole = Path(library(name)).read_bytes()
    for length in [*range(0, len(whole), 37), len(whole) - 1]:
        Path(name).write_bytes(whole[:length])
        cli.fails("cells", name, *DRAW, saying=f"{name} is truncated")
    assert capfd.readouterr().err == ""


def test_a_whole_chip_is_refused_before_it_is_flattened(cli):
    chip = gdstk.Library()
    via = chip.new_cell("via").add(gdstk.rectangle((0, 0), (1, 1), layer=1))
    chip.new_cell("top").add(gdstk.Reference(via, columns=30_000, rows=30_000, spacing=(2, 2)))
    chip.write_gds("chip.gds")
    cli.fails("cells", "chip.gds", *DRAW, saying="900,000,000 shapes")


def test_label_maps_and_tiles_that_are_not_square(cli):
    made = gdstk.Library()
    for name, right in (("A", 2), ("B", 3)):
        boxes = [((0, 0), (4, 2)), ((0, 0), (right, 2)), ((1, 0), (4, 1))]
        made.new_cell(name).add(*(gdstk.rectangle(*box, layer=layer) for layer, box in enumerate(boxes)))
    made.write_gds("two.gds")
    cells = ("cells", "two.gds", "--boundary=0/0", "--size=16x8")
    cli(*cells, "--layer=both=1/0,2/0", "--layer=upper=2/0", "--out=maps")
    assert read_priors("maps")["both"].pixels[0, ::4, ::4].tolist() == [[1, 1, 0, 0], [1, 2, 2, 2]]
    cli(*cells, "--layer=a=1/0", "--layer=b=2/0", "--nm-per-pixel=500", "--out=tiles")
    tiles = read_priors("tiles")["a"]
    assert tiles.shape == tiles.group_k_fold(2, 0, "test")[0].shape == (8, 16)
    cli.fails(*cells, "--layer=a=1/0,2/0", "--nm-per-pixel=500", "--out=x", saying="A tile shows one layer")
