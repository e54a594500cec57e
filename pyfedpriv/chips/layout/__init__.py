"""Drawing priors from layouts.

`cells` takes GDS or OASIS files, gzipped or not, and folders, which it searches at any depth. Every call that draws
replaces `contact-sheet.png`, beside the class folders, with a row of samples for each class that it drew. Look at it:
a wrong layer number or scale shows at once.

## Cell libraries

The files of one call are one library. A cell that several files hold counts once, and different cells of one name get
a fingerprint as a suffix. A file that looks like a placed design gets a warning.

Without `--layer`, `cells` lists the layers. Each `--layer CLASS=LAYER/DATATYPE` becomes a folder of PNG masks, one for
each cell, stretched to `--size` (64, or as in 96x64) with y upwards. Several layers, as in `--layer sky=65/20,67/20`,
make a label map, where a later layer covers an earlier one. Paths and references are flattened. Empty and identical
masks are dropped and counted. A later call adds to the same folder, so classes can come from several libraries.

Give `--boundary`: power rails and wells stick out past a cell, so its shapes' bounding box is too large. The default
`--select paper` keeps the AND, NAND, OR, NOR, XOR and XNOR gates, and cells no larger than the median.

With `--nm-per-pixel` each mask is a tile of abutted cells at that scale. `--limit` then counts tiles (100 without it),
`--boundary` is needed, and a row of cells must be at least 2 pixels and at most 8 pictures high. A class of tiles
shows one layer, and comes from one call.

## Placed designs

With `--design` each mask is a piece of a chip as it lies, y upwards, with its routing, fillers and decoupling cells.
Label maps and sizes such as 96x64 work as above. `--boundary` and `--select` have no effect.

- **Each top cell is a design.** A grid of windows, the same for every layer, starts at the lower left corner of all
  its shapes. Only whole windows are drawn, so a strip at the top and right is left out, and so is a top cell smaller
  than one.
- **`--limit` counts pieces for each design and class** (100 without it). They are spread over the design, `--seed`
  chooses them, and a higher limit keeps those of a lower one.
- **Empty areas are skipped**, and blank pieces and repeats within a design are dropped. After 2,000 of those in a row,
  or 5,000,000 corners in them, the search stops with a warning.
- **A pixel is on when at least half of it is covered.** The pieces agree with KLayout. Cells and tiles are drawn in
  the same way.
- **A piece is named `CELL-FINGERPRINT#COLUMN_ROW`**, counting from 0. The fingerprint hashes the design's geometry, so
  two designs called `top` stay apart, and repeating a call changes nothing. Later calls add designs to a class.
- **A folder has one scale.** Each PNG records its `--nm-per-pixel`, and pieces at another are refused, as are
  stretched cells in a class of pieces. Where masks record none, only the same design at another scale is noticed.

## Other masks

Any folder with a subfolder of masks for each class serves as priors. Their size is the attack's image size. A class
may instead hold real pairs.

## Tiles

A real SEM image shows rows of abutted cells at a fixed scale, and single stretched cells are poor priors for it.
`--nm-per-pixel` draws tiles: random cells of the commonest height, flipped at random, with every second row mirrored.

The cells are kept beside the tiles. The attack lays fresh tiles from them, so that folds share no cell, and searches
up to 1.5 times the scale either way. Tiles have no routing between cells. Pieces of designs do.
"""
