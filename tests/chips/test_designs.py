"""The geometry behind `cells --design`, against KLayout on random layouts."""

import gdstk
import klayout.db as db
import numpy as np
import pytest
from klayout_view import covered, read

from pyfedpriv.chips.layout import coverage as coverage_module
from pyfedpriv.chips.layout import hierarchy as hierarchy_module
from pyfedpriv.chips.layout.coverage import Polygons, coverage, half_covered
from pyfedpriv.chips.layout.files import read_layout
from pyfedpriv.chips.layout.hierarchy import Hierarchy, LayerIndex
from pyfedpriv.chips.layout.layouts import Library

LAYER = (1, 0)
SLANT = 0.015  # Our sampling of slanted edges, and KLayout's rounding of corners to its grid.


def index_of(path):
    return LayerIndex(Hierarchy(path, read_layout(path, design=True)), LAYER)


def written(layout, path):
    options = db.SaveLayoutOptions()
    options.set_format_from_filename(path.name)
    options.oasis_compression_level = 10  # It finds repetitions of every kind.
    layout.write(str(path), options)
    return path


def random_path(generator, bends):
    """In nanometres. Segments may be shorter than the width, have no length, or double back."""
    directions = {"right": 4, "diagonal": 8, "any": 360}[bends]
    count, width = generator.integers(0, 6), 2 * int(generator.integers(50, 400))
    steps = np.exp(2j * np.pi * generator.integers(directions, size=count) / directions)
    steps = np.round(steps * generator.choice([0, 100, 300, 900, 1500], count))
    points = [db.Point(int(point.real), int(point.imag)) for point in np.cumsum([0, *steps])]
    half, (before, after) = width // 2, generator.integers(-40, 500, 2).tolist()
    ends = [(0, 0, False), (half, half, False), (half, half, True), (before, after, False)]
    return db.Path(points, width, *ends[generator.integers(4)])


@pytest.mark.parametrize("suffix", ["gds", "oas"])
@pytest.mark.parametrize("bends", ["right", "diagonal", "any"])
def test_paths_of_every_kind(tmp_path, bends, suffix):
    generator, layout = np.random.default_rng(0), db.Layout()
    for number in range(100):
        layout.create_cell(str(number)).shapes(layout.layer(*LAYER)).insert(random_path(generator, bends))
    path = written(layout, tmp_path / f"paths.{suffix}")
    ours, theirs, box = index_of(path), read(path), np.array([-4, -4, 4, 4])
    for cell in theirs.each_cell():
        expected = covered(theirs, cell.name, LAYER, box, (32, 32))
        found = coverage(ours.polygons(cell.name, box), box, (32, 32))
        assert np.abs(found - expected).max() < SLANT, [str(shape) for shape in cell.each_shape(0)]


def test_a_library_draws_a_path_that_doubles_back(tmp_path):
    made = gdstk.Library()
    made.new_cell("wire").add(gdstk.FlexPath([(0.3, 1), (1.7, 1), (0.3, 1)], 0.4, layer=1, simple_path=True))
    made.write_gds(path := tmp_path / "wire.gds")
    mask = Library([path], "wire").draw([LAYER], {"wire": np.array([[0, 0], [2, 2]])}, (20, 20)).masks["wire"]
    assert mask.sum() == 4 * 16
    assert np.array_equal(mask, covered(read(path), "wire", LAYER, (0, 0, 2, 2), (20, 20)) >= 0.5)


def random_hierarchy(generator, slanted):
    layout, cells = db.Layout(), []
    layer = layout.layer(*LAYER)

    def vector(reach):
        return db.Vector(*(20 * generator.integers(-reach, reach, 2)).tolist())

    for level in range(3):
        cell = layout.create_cell(f"level{level}")
        for _ in range(3):
            corner = db.Point() + vector(50)
            shape = db.Polygon(db.Box(corner, corner + vector(30)))
            shape = db.Polygon([corner + vector(30) for _ in range(3)]) if slanted else shape
            step = vector(60)
            for copy in range(generator.choice([1, 4, 40]) if level == 2 else 1):
                cell.shapes(layer).insert(shape.moved(step * copy))
        cell.shapes(layout.layer(1, 1)).insert(db.Box(0, 0, 900, 900))
        for child in cells * 3:
            angle = generator.integers(360) if slanted else 90 * generator.integers(4)
            scale, mirrored = generator.choice([0.5, 1, 1, 2]), generator.random() < 0.5
            placing = db.ICplxTrans(float(scale), float(angle), bool(mirrored), vector(200 * level))
            counts = [(1, 1), (2, 3), (70, 2)][generator.integers(3 if child is cells[0] and level == 2 else 2)]
            cell.insert(db.CellInstArray(child.cell_index(), placing, vector(150), vector(150), *counts))
        cells.append(cell)
    return layout


@pytest.mark.parametrize("suffix", ["gds", "oas"])
@pytest.mark.parametrize("slanted", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_references_arrays_and_repetitions(tmp_path, monkeypatch, seed, slanted, suffix):
    if seed % 2:  # So that these small layouts take the ways of large ones.
        for name, value in (("_FAN", 2), ("_GROUP", 1), ("_PAIRS", 8)):
            monkeypatch.setattr(hierarchy_module, name, value)
        monkeypatch.setattr(coverage_module, "_CROSSINGS", 5000 if slanted else 200)
    generator = np.random.default_rng(seed)
    path = written(random_hierarchy(generator, slanted), tmp_path / f"chip.{suffix}")
    ours, theirs, seen = index_of(path), read(path), 0
    for corner in generator.integers(-30, 10, (8, 2)):
        box = np.array([*corner, *np.add(corner, (24, 16))])
        expected = covered(theirs, "level2", LAYER, box, (32, 48))
        found = coverage(ours.polygons("level2", box), box, (32, 48))
        assert np.abs(found - expected).max() < (SLANT if slanted else 1e-6)
        assert ours.touches("level2", box) or not expected.any()
        seen += expected.any()
    assert seen


def test_half_a_pixel_is_on_and_overlaps_count_once():
    def mask(*widths):
        outlines = [np.array([[0.7, 0], [0.7 + width, 0], [0.7 + width, 1], [0.7, 1]]) for width in widths]
        return half_covered(Polygons.of([*outlines, outlines[0][::-1]]), np.array([0.7, 0, 0.9, 1]), (1, 2)).tolist()

    assert (mask(0.05), mask(0.049, 0.03), mask(0.15)) == ([[True, False]], [[False, False]], [[True, True]])


def test_a_pixel_crowded_with_shapes_is_sampled():
    heights = np.linspace(0, 0.75, 1000)
    outlines = [np.array([[0, 0], [0.5, 0], [0.5, top], [0, top]]) for top in heights]
    assert coverage(Polygons.of(outlines), np.array([0, 0, 1, 1]), (1, 1)) == pytest.approx(0.375, abs=0.01)
