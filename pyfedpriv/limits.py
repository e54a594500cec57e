"""Sizes past which input is refused. `docs/commands.md` lists them."""

MASK_SIDE = 4096
MASKS_PER_CLASS = 100_000
MASK_PIXELS = 2**32  # All masks of one folder together.
REFERENCE_DEPTH = 64
POLYGONS_PER_CELL = 1_000_000
SWEEP_POINTS = 10_000
