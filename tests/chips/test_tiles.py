import numpy as np
import pytest

from pyfedpriv.chips.layout.tiled import tiled
from pyfedpriv.chips.layout.tiles import Cells


def railed(widths):
    """Cells 16 samples high, with a rail of 4 along the top."""
    pictures = tuple(np.arange(16)[:, None].repeat(width, 1) < 4 for width in widths)
    return Cells(tuple(map(str, widths)), pictures, 64, 1000)


@pytest.mark.parametrize(("scale", "period"), [(1, 32), (2, 16)])
def test_rows_abut_and_are_mirrored(scale, period):
    for tile in railed([5, 9, 30]).lay(5, (64, 64), np.random.default_rng(0), scale):
        assert (tile == tile[:, :1]).all()
        assert np.array_equal(tile[period:], tile[:-period])
        # Two rails meet, so there is one band where unmirrored rows would have two.
        assert (tile[:period, 0] != np.roll(tile[:period, 0], 1)).sum() == 2


def test_parts_of_a_class_share_no_cell():
    masks = tiled(railed(range(4, 13)), 10, (16, 16), np.random.default_rng(0))
    parts = masks.group_k_fold(2, 0, "test")
    assert [(len(part), len(part.cells)) for part in parts] == [(5, 4), (5, 5)]
    assert sorted(parts[0].cells.names + parts[1].cells.names) == sorted(masks.cells.names)
