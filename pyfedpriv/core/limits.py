"""Sizes past which input is refused.

Each is checked from a file's header or structure, before its contents are unpacked.

- An image or a mask: 8,192 pixels a side.
- Labels in a label map: 31.
- Classes of priors: 100.
- Masks in a class: 100,000.
- Pixels of all priors together, or of a client's masks: 2^32; 2^30 of its real images, after cutting.
- Items that are read of a `Dataset` of priors: 4,096, with 2^29 values.
- Candidates for `--single-cells`: 500.
- Candidates for `records`: 5,000, with 2^29 pixels in all their channels.
- Pixels that `recover` draws, in all images and restarts: 2^23.
- A layout file, unpacked: 1 GiB; 4 GiB with `--design`.
- A checkpoint, unpacked: 16 GiB.
- A weight in an update, in magnitude (checked once it is read): 10^9.
- Depth of references in a layout: 64; 256 with `--design`.
- Polygons in a flattened cell of a library: 1,000,000, with 50,000,000 corners.
- Polygons in all flattened cells of a library: 20,000,000.
- Shapes and placements that a design stores; flattened, it may be of any size: 50,000,000.
- Corners, or placements, on one layer of one piece (checked as the piece is fetched): 5,000,000.
- Pieces along a side of a design: 10^9.
- A labelled data set, unpacked: 8 GiB.
- Classes in a labelled data set: 10,000.
- Clients in `train`, `labels`, `aggregate` and `mpc`: 10,000.
- Values in a model that MP-SPDZ averages: 2^28.
- Points in a sweep: 10,000.
"""

MASK_SIDE = 8192
LABELS = 31  # In a label map.
PRIOR_CLASSES = 100
MASKS_PER_CLASS = 100_000
MASK_PIXELS = 2**32  # All priors together, or all that one client holds.
SINGLE_CELLS = 500  # Candidates, when the attack asks which cells a client held.
DATASET_PRIORS = 4096  # Items that are read of a Dataset that is a class of priors. A longer one is sampled.
RECORDS = 5000  # Candidates of `records`. Each keeps up to half a megabyte of its gradient.
RECORD_VALUES = 2**29  # Their pixels, in all channels.
RECOVERED_PIXELS = 2**23  # That `recover` draws, in all images and restarts.
REFERENCE_DEPTH = 64
POLYGONS_PER_CELL = 1_000_000
CORNERS_PER_CELL = 50_000_000
POLYGONS = 20_000_000  # All cells of a library, flattened.
WEIGHT = 1e9  # In magnitude. The attacks multiply a few such in float32, which ends at 3e38.
CHECKPOINT_BYTES = 2**34  # One checkpoint, unpacked.
LAYOUT_BYTES = 2**30  # A cell library, unpacked.
DESIGN_BYTES = 2**32  # A placed design, unpacked.
DESIGN_ENTRIES = 50_000_000  # Shapes and placements that a design stores. Its flattened size has no limit.
DESIGN_DEPTH = 256  # Of references.
CORNERS_PER_PIECE = 5_000_000  # On one layer, in one piece of a design.
PIECES_ACROSS = 10**9  # Along one side of a design.
DATA_BYTES = 2**33  # A labelled data set, unpacked.
CLASSES = 10_000
CLIENTS = 10_000  # Also what keeps a secure mean within 1e-7: see `mpc/shares.py`.
SHARED_VALUES = 2**28  # In a model that MP-SPDZ averages. A party holds 8 to 32 bytes for each.
SWEEP_POINTS = 10_000
