"""Images, masks and real pairs, as users save them.

PNG, TIFF, BMP, GIF, JPEG, WebP and Netpbm are read upright. Stacks are refused. Values are decided for a whole folder:

- **Over 8 bits:** the range that the files state or saturate at; otherwise 16 bits if over 14 are used, or 0..1 for
  floats.
- **Masks:** white is foreground, and transparency background. Soft edges go to the nearest label. Under ImageJ's
  inverting table, the objects are foreground, although they show black. A photograph among masks is refused.
- **Labels:** values or palette indices up to 31 are kept. Beside them, 255 is ignored: built-in losses and Dice skip
  it, and your own loss or `--train` is refused. A GIF may renumber index 255, so where its last colour could be
  either, you are asked.
- **Other greys and colours,** even painted over a grey image, are numbered from dark to bright. Folders used together
  number shared colours alike.

Anything ambiguous needs a `pixels.toml`. Those in the folder above, in the folder, and in its `images/` and `masks/`
are merged, and for each key the inner one wins. Values are those that a viewer shows.

```toml
range = [0, 4095]
labels = [0, "#ff0000", [127, 128]]  # Background first.
ignore = [255]
other = 0  # The label of unlisted values.
data_bar = 64  # Rows to cut from the bottom of each pair. 0 keeps a bar that the files state.
```

## Real pairs

They lie in `images/` and `masks/`, or together as `x.tif` and `x_mask.tif`, or as labelme's `img.png` and `label.png`.
Names may differ where only one pairing fits. They are cut, never shrunk, to `--size`, or that of the priors or run;
failing that, to 64 if unequal or over 1,024 pixels. About 2,000 pieces a folder are kept.

A microscope's data bar is cut off first, whether or not the mask includes it. These rules are tested on generated
files only. For any other file, such as a PNG made from the original, give `data_bar`.

Where each maker's files state the bar's place:

- FEI and Thermo Fisher: The TIFF's `ResolutionY` and `DatabarHeight`.
- Phenom: `databarHeight` in the TIFF or JPEG.
- TESCAN: `ImageStripSize` in the TIFF, or in `NAME-tif.hdr`.
- JEOL, Hitachi: The scan's size in `NAME.txt`. A bar that is drawn over the scan needs `data_bar`.
- Zeiss: The first flat row in the lowest quarter of the TIFF.
"""
