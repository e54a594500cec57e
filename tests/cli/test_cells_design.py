"""`cells --design`, several files in one call, and the contact sheet."""

import shutil
from pathlib import Path

import gdstk
import numpy as np
import pytest
from klayout_view import covered, read
from PIL import Image

from pyfedpriv.chips.layout import designs
from pyfedpriv.chips.masks import read_masks, read_priors, write_masks
from pyfedpriv.core import limits

DRAW = ("--design", "--layer=metal=1/0", "--size=8", "--nm-per-pixel=500", "--out=scll")


def save(path, *cells):
    made = gdstk.Library()
    made.add(*{each for cell in cells for each in (cell, *cell.dependencies(True))})
    Path(path).parent.mkdir(exist_ok=True)
    (made.write_oas if path.endswith(".oas") else made.write_gds)(path)
    return path


def chip(seed=0, name="top"):
    """32 micrometres square, which is 8 by 8 pieces: rows of four gates, and wires on layer 2."""
    generator, top = np.random.default_rng(seed), gdstk.Cell(name)
    gates = [gdstk.Cell(f"{name}{number}") for number in range(4)]
    for gate in gates:
        gate.add(gdstk.rectangle((0, 0), (2, 0.4), 1), gdstk.rectangle(*generator.integers(21, size=(2, 2)) / 10, 1))
    for x, y in np.ndindex(16, 16):
        top.add(gdstk.Reference(gates[generator.integers(4)], (2 * x, 2 * (y + y % 2)), x_reflection=bool(y % 2)))
    for y in generator.integers(1, 31, 12).tolist():
        top.add(gdstk.FlexPath([(1, y), (y + 1, y), (y + 1, 31)], 0.6, layer=2, simple_path=True))
    return top


def pieces(folder="scll/metal"):
    masks = read_masks(Path(folder))
    return {name: mask.tolist() for name, mask in zip(masks.names, masks.pixels, strict=True)}


def place(name):
    return tuple(map(int, name.rpartition("#")[2].split("_")))


def sources():
    return sorted({name.rpartition("#")[0] for name in pieces()})


@pytest.mark.parametrize("name", ["chip.gds", "chip.oas"])
def test_pieces_are_the_windows_that_they_name(cli, name):
    cli("cells", save(name, chip()), *DRAW, "--size=20x12", "--nm-per-pixel=200", "--layer=both=1/0,2/0")
    layout, priors = read(name), read_priors("scll")
    assert len(priors["both"]) > 90
    for label, masks in priors.items():
        for piece, mask in zip(masks.names, masks.pixels, strict=True):
            box = (np.tile(place(piece), 2) + np.array([0, 0, 1, 1])) * (4, 2.4, 4, 2.4)
            lower, upper = (covered(layout, "top", (layer, 0), box, (12, 20)) >= 0.5 for layer in (1, 2))
            assert np.array_equal(mask, np.where(upper, 2, lower) if label == "both" else lower)


def test_pieces_are_spread_and_follow_the_seed(cli):
    for seed, limit, out in ((0, 4, "a"), (0, 16, "b"), (1, 16, "c")):
        cli("cells", save("chip.gds", chip()), *DRAW, f"--seed={seed}", f"--limit={limit}", f"--out={out}")
    few, more, other = (set(map(place, pieces(f"{out}/metal"))) for out in "abc")
    assert {(column // 4, row // 4) for column, row in few} == {(0, 0), (0, 1), (1, 0), (1, 1)}
    assert few < more != other
    assert len(more) == len(other) == 16


def test_designs_add_up_even_under_one_name(cli):
    cli("cells", save("chips/a.gds", chip(0)), *DRAW, "--limit=5")
    first = pieces()
    cli("cells", save("again.gds", chip(0)), *DRAW, "--limit=5")
    assert pieces() == first
    cli("cells", save("chips/b.gds", chip(1)), *DRAW, "--limit=5")
    assert (len(pieces()), [source[:4] for source in sources()]) == (10, ["top-", "top-"])
    cli("cells", "chips", "again.gds", *DRAW, "--limit=5", "--out=together", "--layer=wires=2/0")
    assert pieces("together/metal") == pieces()
    assert sorted({name.rpartition("#")[0] for name in pieces("together/wires")}) == sources()
    cli.fails("cells", "chips", *DRAW, "--nm-per-pixel=510", saying="share one scale")


def test_each_top_cell_is_a_design(cli):
    spare = gdstk.Cell("spare").add(gdstk.rectangle((0, 0), (1, 1), 1))
    result = cli("cells", save("two.gds", chip(0, "a"), chip(1, "b"), spare), *DRAW, "--limit=3")
    assert (len(pieces()), [source[0] for source in sources()]) == (6, ["a", "b"])
    assert "1 of its 3 top cells gave nothing" in result.stderr


def test_vast_empty_areas_are_skipped(cli):
    top = gdstk.Cell("far").add(gdstk.rectangle((0, 0), (2, 4), 1), gdstk.rectangle((4e5, 4e5), (4e5 + 4, 4e5 + 4), 1))
    result = cli("cells", save("far.gds", top), *DRAW, "--limit=9")
    assert set(map(place, pieces())) == {(0, 0), (100_000, 100_000)}
    assert "gave 2 pieces of metal" in result.stderr


@pytest.mark.parametrize("name", ["wafer.gds", "wafer.oas"])
def test_a_vast_array_is_never_flattened(cli, name, monkeypatch):
    save(name, gdstk.Cell("wafer").add(gdstk.Reference(chip(), columns=30_000, rows=30_000, spacing=(33, 33))))
    cli.fails("cells", name, saying="give --design")
    assert "2/0" in cli("cells", name, "--design").stdout
    cli("cells", name, *DRAW, "--limit=8")
    assert len(pieces()) == 8
    assert (np.ptp(list(map(place, pieces())), axis=0) > 50_000).all()
    monkeypatch.setattr(limits, "CORNERS_PER_PIECE", 10_000)
    cli.fails("cells", name, *DRAW, "--nm-per-pixel=1e7", saying="one piece would be past the limit")


def test_a_layer_finer_than_the_pixels_ends_the_search(cli, monkeypatch):
    monkeypatch.setattr(designs, "_PATIENCE", 20)
    via = gdstk.Cell("via").add(gdstk.rectangle((0, 0), (0.1, 0.1), 1))
    save("vias.gds", gdstk.Cell("top").add(gdstk.Reference(via, columns=30_000, rows=30_000, spacing=(2, 2))))
    cli.fails("cells", "vias.gds", *DRAW, saying="would be empty")


def test_bad_requests(cli, monkeypatch):
    cells = ("cells", save("chip.gds", chip()))
    Path("nothing").mkdir()
    cli.fails(*cells, *DRAW[:3], DRAW[4], saying="--design draws to scale")
    cli.fails(*cells, *DRAW, "--nm-per-pixel=nan", saying="--design draws to scale")
    cli.fails(*cells, *DRAW, "--nm-per-pixel=5000", saying="--nm-per-pixel to below 4000")
    cli.fails(*cells, *DRAW, "--nm-per-pixel=1e-9", saying="pieces a side")
    cli.fails(*cells, *DRAW, "--layer=a=7/0", saying="no shapes on layer 7/0. Choose from: 1/0, 2/0")
    cli.fails(*cells, *DRAW, "--layer=contact-sheet.png=1/0", saying="cannot name a class")
    cli.fails(*cells, "nothing", *DRAW, saying="nothing holds no .gds or .oas files")
    monkeypatch.setattr(limits, "DESIGN_ENTRIES", 100)
    cli.fails(*cells, *DRAW, saying="stored shapes and placements")
    monkeypatch.setattr(limits, "DESIGN_DEPTH", 0)
    cli.fails(*cells, *DRAW, saying="levels of references")
    monkeypatch.setattr(limits, "DESIGN_BYTES", 100)
    cli.fails(*cells, *DRAW, saying="past the limit of 100 bytes")
    assert not Path("scll").exists()


def test_only_a_design_gets_the_warning(cli):
    def warned(*cells):
        result = cli("cells", save("file.gds", *cells), "--layer=metal=1/0", "--size=8", "--out=scll")
        shutil.rmtree("scll")
        return "--design" in result.stderr

    via = gdstk.Cell("via").add(gdstk.rectangle((0, 0), (0.1, 0.1), 1))
    gates = [gdstk.Cell(f"g{i}").add(gdstk.Reference(via, columns=20, rows=5, spacing=(0.2, 0.2))) for i in range(40)]
    display = gdstk.Cell("all").add(
        *(gdstk.Reference(gate, (9 * i, 0)) for i, gate in enumerate(chip().dependencies(0)))
    )
    flat = gdstk.Cell("flat").add(*(gdstk.rectangle((x, y), (x + 1, y + 1), 1) for x, y in np.ndindex(80, 80)))
    assert [warned(chip()), warned(flat), warned(*gates), warned(display)] == [True, True, False, False]


def test_several_files_are_one_library(cli):
    def cell(name, width):
        return gdstk.Cell(name).add(gdstk.rectangle((0, 0), (8, 8), 9), gdstk.rectangle((0, 0), (width, 8), 1))

    save("lib/a.gds", cell("A", 1), cell("shared", 2), cell("TOP", 3))
    save("lib/b.gds", cell("B", 4), cell("shared", 2), cell("TOP", 5))
    Path("lib/notes.txt").touch()
    cli("cells", "lib", save("c.oas", cell("C", 6)), "--layer=metal=1/0", "--boundary=9", "--size=8", "--out=scll")
    widths = sorted((name.partition("-")[0], sum(mask[0])) for name, mask in pieces().items())
    assert widths == [("A", 1), ("B", 4), ("C", 6), ("TOP", 3), ("TOP", 5), ("shared", 2)]


def test_one_file_a_cell_gives_the_tiles_of_the_whole_library(cli):
    cells = [
        gdstk.Cell(f"C{width}").add(gdstk.rectangle((0, 0), (8, 8), 9), gdstk.rectangle((0, 0), (width, 6), 1))
        for width in (2, 4, 6)
    ]
    files = [save(f"lib/{cell.name}.gds", cell) for cell in cells]
    draw = ("--layer=metal=1/0", "--boundary=9", "--size=16", "--nm-per-pixel=1000", "--limit=6")
    for out, given in {"whole": [save("all.gds", *cells)], "folder": ["lib"], "files": files}.items():
        cli("cells", *given, *draw, "--out", out)
        tiles = read_masks(Path(out, "metal"))
        assert tiles.cells.names == ("C2", "C4", "C6")
        assert np.array_equal(tiles.pixels, read_masks(Path("whole/metal")).pixels)


def test_the_contact_sheet_has_a_row_for_each_class_and_is_no_prior(cli):
    heights = []
    for more in ((), ("--layer=wires=2/0",)):
        assert str(Path("scll/contact-sheet.png")) in cli("cells", save("chip.gds", chip()), *DRAW, *more).stdout
        with Image.open("scll/contact-sheet.png") as sheet:
            heights.append(sheet.height)
            assert (np.asarray(sheet.convert("L")) == 255).mean() > 0.05
    assert heights[1] / heights[0] == pytest.approx(2, abs=0.1)
    assert list(read_priors("scll")) == ["metal", "wires"]


def test_masks_record_their_scale_and_another_is_refused(cli):
    cells = "cells", save("chip.gds", chip()), "--size=16", "--out=scll"
    cli(*cells, "--design", "--layer=metal=1/0", "--nm-per-pixel=100")
    before = pieces()
    for more in ("--layer=metal=1/0",), ("--layer=metal=1/0", "--force"), ("--layer=other=1/0",):
        cli.fails(*cells, "--design", "--nm-per-pixel=200", *more, saying="drawn at --nm-per-pixel 100")
    cli.fails(*cells, "--layer=metal=1/0", "--select=all", saying="as stretched cells")
    assert pieces() == before
    cli(*cells, "--design", "--layer=metal=1/0", "--nm-per-pixel=100.0", "--seed=1")

    write_masks(read_masks(Path("scll/metal")), Path("scll/metal"))  # As release 0.1.0 wrote them, without a scale.
    cli.fails(*cells, "--design", "--layer=metal=1/0", "--nm-per-pixel=200", "--force", saying="at another scale")
    cli(*cells, "--design", "--layer=metal=1/0", "--nm-per-pixel=100", "--seed=2")


@pytest.mark.parametrize("repeated", ["polygon", "reference"])
def test_an_oasis_file_with_a_negative_offset_is_called_damaged(cli, repeated):
    library, bar = gdstk.Library(), gdstk.rectangle((0, 0), (1, 3), layer=1)
    element = bar if repeated == "polygon" else gdstk.Reference(library.new_cell("bar").add(bar))
    element.repetition = gdstk.Repetition(x_offsets=(1.5, 5, -2))
    library.new_cell("and2").add(element)
    library.write_oas("a.oas")
    if min(gdstk.read_oas("a.oas")["and2"].bounding_box()[0]) == -2:
        pytest.skip("this gdstk writes such a repetition correctly")
    for flags in (["--select=all"], ["--design", "--nm-per-pixel=250"]):
        cli.fails("cells", "a.oas", "--layer=m=1/0", "--size=16", "--out=out", *flags, saying="a.oas is damaged")
