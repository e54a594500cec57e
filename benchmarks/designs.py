"""Compares `cells --design` with KLayout on a folder of sky130 designs, and measures its time and memory."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import klayout.db as db
import numpy as np
import torch
from measuring import RESULTS, machine

from pyfedpriv.chips.layout.files import find_layouts
from pyfedpriv.data.images.mask_files import read_mask

LAYERS = {"diffusion": (65, 20), "poly": (66, 20), "li1": (67, 20), "metal1": (68, 20), "metal2": (69, 20)}
PIECES = 200
SCALES = [(64, 100), (256, 25)]  # Pixels a side, and nanometres a pixel.
# A child's peak memory starts at its parent's, and this process is large. So a small one launches the command.
LAUNCHER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "used = resource.getrusage(resource.RUSAGE_CHILDREN); print(used.ru_utime + used.ru_stime, used.ru_maxrss)"
)


def cells(path: Path, out: Path, classes: list[str], size: int, nm: int) -> dict[str, float]:
    """Runs the whole command, from Python's start to the contact sheet."""
    command = [sys.executable, "-m", "pyfedpriv", "cells", path, "--design", f"--out={out}", f"--limit={PIECES}"]
    command += [f"--size={size}", f"--nm-per-pixel={nm}"]
    command += [f"--layer={name}={LAYERS[name][0]}/{LAYERS[name][1]}" for name in classes]
    start = time.perf_counter()
    cpu, peak = subprocess.check_output([sys.executable, "-c", LAUNCHER, *command]).split()[-2:]
    return {
        "wall_s": round(time.perf_counter() - start, 2),
        "cpu_s": round(float(cpu), 2),
        "peak_gb": round(int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e9, 3),
    }


def agreement(layout: db.Layout, out: Path, size: int, nm: int) -> dict[str, int]:
    """Each written piece against KLayout's exact areas in the window that its name gives."""
    top, pixel = layout.top_cell(), round(nm / 1000 / layout.dbu)
    names = ("pieces", "pixels", "pixels_on", "pixels_differing")
    counts = np.zeros(len(names), int)
    for path in sorted(out.glob("*/*.png")):
        column, row = map(int, path.stem.replace("%23", "#").rpartition("#")[2].split("_"))
        corner = top.bbox().p1 + db.Vector(column, row) * (size * pixel)
        window = db.Box(corner, corner + db.Vector(size * pixel, size * pixel))
        region = db.Region(top.begin_shapes_rec_touching(layout.layer(*LAYERS[path.parent.name]), window)).merged()
        exact = np.array(region.rasterize(corner, db.Vector(pixel, pixel), size, size))[::-1] >= pixel**2 / 2
        counts += [1, exact.size, exact.sum(), np.count_nonzero(read_mask(path) != exact)]
    return dict(zip(names, counts.tolist(), strict=True))


def measured(path: Path, classes: list[str], size: int, nm: int) -> dict[str, Any]:
    layout = db.Layout()
    layout.read(str(path))
    with tempfile.TemporaryDirectory() as folder:
        cost = cells(path, Path(folder), classes, size, nm)
        row = {"file": path.name, "layers": classes, "size": size, "nm_per_pixel": nm, **cost}
        row |= agreement(layout, Path(folder), size, nm)
    print(json.dumps(row), flush=True)
    return row


def arrayed(design: Path, path: Path, separately: bool) -> Path:
    """20 by 20 copies of a design: one array, or 400 references of which every second is mirrored."""
    layout = db.Layout()
    layout.read(str(design))
    chip, top = layout.top_cell(), layout.create_cell("array")
    across, up = db.Vector(chip.bbox().width() + 5010, 0), db.Vector(0, chip.bbox().height() + 5010)
    if separately:
        for x, y in np.ndindex(20, 20):
            top.insert(db.CellInstArray(chip.cell_index(), db.Trans(0, bool(y % 2), across * x + up * (y + y % 2))))
    else:
        top.insert(db.CellInstArray(chip.cell_index(), db.Trans(), across, up, 20, 20))
    layout.write(str(path))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of placed sky130 designs, each with one top cell")
    files = find_layouts([parser.parse_args().folder])
    largest, load = max(files, key=lambda path: path.stat().st_size), os.getloadavg()[0]
    results = {
        "five_layers": [measured(path, list(LAYERS), *SCALES[0]) for path in files],
        "one_layer": [measured(path, ["li1"], *SCALES[1]) for path in files],
    }
    with tempfile.TemporaryDirectory() as folder:
        kinds = {"array.gds": False, "array.oas": False, "references.gds": True}
        arrays = [arrayed(largest, Path(folder, name), separately) for name, separately in kinds.items()]
        results["400_copies"] = [measured(path, ["li1"], *SCALES[1]) for path in arrays]
    about = {"machine": machine(torch.device("cpu")), "load_at_start": round(load, 2), "klayout": version("klayout")}
    record = {"format": 1, **about, "copied": largest.name, **results}
    (RESULTS / "designs.json").write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
