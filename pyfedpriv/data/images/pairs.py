"""Folders of real pairs: images with their masks, cut into pieces of one size."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...core.errors import InputError
from ..candidates import Pairs
from .data_bars import scan_shape
from .decoding import image_shape
from .files import image_reader, pieces, require_one_size, require_room, size_text
from .hints import Hints, read_hints
from .legends import folder_legend
from .mask_values import stored_mask
from .pairing import paired

_MOST_PIECES = 2000  # From one folder.
_LARGEST_WHOLE = 1024
_PIECE = (64, 64)  # As `cells` draws priors.


def _shape_of_pair(image: Path, mask: Path, hints: Hints) -> tuple[int, ...]:
    """That of the scan. The mask may have been drawn with the data bar or without."""
    file_shape, mask_shape = image_shape(image), image_shape(mask)
    scan = scan_shape(image, file_shape, hints)
    if hints.data_bar and mask_shape not in (scan, file_shape):
        raise InputError(f"{mask} fits {image} neither with its data bar nor without. Check data_bar in {hints.path}.")
    if mask_shape[1] == scan[1] and mask_shape[0] < file_shape[0] and mask_shape != scan:
        raise InputError(
            f"{image} is {size_text(file_shape)} pixels, but {mask} is {size_text(mask_shape)}. If the rest is a data "
            f"bar, say so in {hints.path}: data_bar = {file_shape[0] - mask_shape[0]}"
        )
    if mask_shape != scan:
        require_one_size({mask: mask_shape, image: file_shape})
    return scan


def read_pairs(
    folders: list[Path], size: int | tuple[int, ...] | None = None, *, every_piece: bool = False
) -> list[Pairs]:
    """Read each folder's pairs. Larger images are cut to `size`, since shrinking them would change their scale.

    Without a size, images that all have one modest size stay whole. A folder gives an even sample of its pieces, or
    with `every_piece` all of them, numbered by their place in the grid.
    """
    listed, hinted = [paired(folder) for folder in folders], [read_hints(folder) for folder in folders]
    shapes = {
        image: _shape_of_pair(image, mask, hints)
        for pairs, hints in zip(listed, hinted, strict=True)
        for image, mask in pairs.values()
    }
    first, *others = set(shapes.values())
    piece = (
        (size, size) if isinstance(size, int) else size or (_PIECE if others or max(first) > _LARGEST_WHOLE else first)
    )
    counts = {}
    for folder, pairs in zip(folders, listed, strict=True):
        for image, _ in pairs.values():
            if np.less(shapes[image], piece).any():
                raise InputError(
                    f"{image} is {size_text(shapes[image])} pixels, too small to cut {size_text(piece)} from. "
                    "Lower size."
                )
            in_grid = int(np.floor_divide(shapes[image], piece).prod())
            counts[image] = in_grid if every_piece else min(-(-_MOST_PIECES // len(pairs)), in_grid)
        require_room(folder, len(pairs), 4 * sum(counts.values()) * int(np.prod(piece)))  # A grey takes four bytes.

    def cut(pairs: dict[str, tuple[Path, Path]], hints: Hints) -> Pairs:
        image_paths, mask_paths = zip(*pairs.values(), strict=True)
        read_image, legend = image_reader(image_paths, hints), folder_legend(mask_paths, hints)
        names, masks, images = [], [], []
        for name, (image, mask) in pairs.items():
            rows = shapes[image][0]
            names += [name] if shapes[image] == piece else [f"{name}#{index}" for index in range(counts[image])]
            masks.append(pieces(legend(stored_mask(mask))[:rows], piece, counts[image]))
            images.append(pieces(read_image(image)[:rows], piece, counts[image]))
        return Pairs(tuple(names), np.concatenate(masks), np.concatenate(images), numbered=legend.numbered)

    return list(map(cut, listed, hinted))


def whole_masks(folder: Path) -> Iterator[np.ndarray]:
    """The masks of a folder's pairs before they are cut, one at a time."""
    paths = [mask for _, mask in paired(folder).values()]
    return map(folder_legend(paths, read_hints(folder)), map(stored_mask, paths))


def check_pairs(folder: Path) -> None:
    """Refuse a folder whose pairs cannot be read, whatever size they will be cut to."""
    read_pairs([folder], 1)
