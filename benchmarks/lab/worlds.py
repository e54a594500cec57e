"""The plan of the benchmark: its worlds, who gets which material, and what each fresh client holds.

A world is one federation. A row is a group of fresh clients that each train for one round from its last checkpoint.
"""

import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from layouts import LIBRARIES
from pieces import Kind, mask_of

SIZE = 32  # The side of a piece, in pixels.
HELD = 100  # The pieces that a client holds.
SPLITS = ("tune", "report")
SETS = ("axons", "coating", "superalloy")
SECOND = {"tune": "nangate45", "report": "asap7"}  # The library that is listed beside sky130hd.
UNLISTED = {"tune": "asap7", "report": "nangate45"}
CLIENTS = 12  # In a row.
RECIPES = {"sgd": "short_sgd", "adamw": "adamw100"}
# What a row's clients hold, and their function in recipes.py. Those of one function share an instrument.
ROWS = {f"{held}-{name}": recipe for name, recipe in RECIPES.items() for held in ("single", "mixed", "unlisted")}


def seed(*names: object) -> int:
    """Everything is seeded by its name, so that it does not depend on what else is made, or in which order."""
    return zlib.crc32("/".join(map(str, names)).encode())


@dataclass(frozen=True)
class World:
    data: Path
    split: str
    name: str
    model: str
    family: str
    classes: tuple[Kind, ...]
    rows: tuple[str, ...]

    def material(self, kind: Kind, observer: bool) -> list[str]:
        """The designs, placements or images on one side.

        Files go by turns to the clients of `tune` and of `report`. The observer gets those of the other split.
        """
        if kind.layer and kind.library != "sky130hd":
            return ["rows-observer" if observer else "rows"]
        pattern = "designs/sky130/*.gds*" if kind.layer else f"sem/{kind.library}/images/*.png"
        files = sorted(path.relative_to(self.data).as_posix() for path in self.data.glob(pattern))
        if len(files) < 8:
            raise SystemExit(f"{self.data / pattern}: found {len(files)} files, but each side needs at least 4")
        return files[(SPLITS.index(self.split) + observer) % 2 :: 2]

    def sources(self, kinds: list[Kind], rng: np.random.Generator) -> list[list[str]]:
        """Where one client gets each of its kinds: one design for all of its layers, or one to three images."""
        turn, chosen = rng.integers(1 << 30), []
        for kind in kinds:
            pool = self.material(kind, observer=False)
            if kind.layer:
                chosen.append([pool[turn % len(pool)]])
            else:
                chosen.append(sorted(rng.choice(pool, rng.integers(1, 4), replace=False).tolist()))
        return chosen

    def shares(self, row: str, client: int) -> dict[Kind, float]:
        """What a fresh client holds. The 12 clients of `mixed` are the 12 ordered pairs of four classes."""
        count = len(self.classes)
        if row.startswith("mixed"):
            return {self.classes[client % count]: 0.7, self.classes[(client + 1 + client // count) % count]: 0.3}
        if row.startswith("unlisted"):
            return {Kind(UNLISTED[self.split], ("metal", "diffusion")[client % 2]): 1.0}
        return {self.classes[client % count]: 1.0}

    def priors(self, kind: Kind) -> dict[str, object]:
        """Where the observer may get priors for a class. Paths start at the data folder."""
        files = self.material(kind, observer=True)
        if not kind.layer:
            return {"images": files, "masks": [mask_of(file) for file in files]}
        library = LIBRARIES[kind.library]
        return {
            "layer": "{}/{}".format(*library.layers[kind.layer]),
            "layer_name": kind.layer,
            "nm_per_pixel": library.nm_per_pixel,
            "library": library.file,
            "boundary": "{}/{}".format(*library.boundary),
            "designs": files if kind.library == "sky130hd" else [],
        }

    def public(self) -> dict[str, object]:
        """All that the observer may know."""
        return {
            "model": f"model.py:{self.model}",
            "recipes": {row: f"recipes.py:{ROWS[row]}" for row in self.rows},
            "size": SIZE,
            "client_size": HELD,
            "classes": {kind.name: self.priors(kind) for kind in self.classes},
        }


def worlds(data: Path, split: str) -> list[World]:
    """Two of real micrographs, and four of designs: each model with each normalisation."""
    layers = tuple(Kind("sky130hd", layer) for layer in ("metal", "diffusion", "poly", "met1"))
    nodes = (*layers[:2], Kind(SECOND[split], "metal"), Kind(SECOND[split], "diffusion"))
    singles = tuple(row for row in ROWS if row.startswith("single"))
    real = [
        World(data, split, f"real{index}", model, "secondary", tuple(map(Kind, SETS)), singles)
        for index, model in enumerate(("batch", "group"))
    ]
    plans = [
        ("batch", "secondary", layers),
        ("unet_group", "backscatter", layers),
        ("unet_batch", "backscatter", nodes),
        ("group", "secondary", nodes),
    ]
    return real + [
        World(data, split, f"design{index}", model, family if split == "tune" else "micrograph", classes, tuple(ROWS))
        for index, (model, family, classes) in enumerate(plans)
    ]
