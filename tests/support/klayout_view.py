"""What KLayout, an independent reader of layouts, sees in a window."""

import klayout.db as db
import numpy as np


def read(path):
    layout = db.Layout()
    layout.read(str(path))
    return layout


def covered(layout, cell, layer, box, shape):
    """The exact share of each pixel that a layer covers, with y upwards. The box must lie on the file's grid."""
    window = db.DBox(*map(float, box)).to_itype(layout.dbu)
    region = db.Region(layout.cell(cell).begin_shapes_rec_touching(layout.layer(*layer), window)).merged()
    pixel = db.Vector(window.width() // shape[1], window.height() // shape[0])
    return np.array(region.rasterize(window.p1, pixel, shape[1], shape[0]))[::-1] / (pixel.x * pixel.y)
