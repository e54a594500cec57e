"""Folders of real pairs: `images/` and `masks/`, paired by name and cut into pieces of one size."""

from pathlib import Path

import numpy as np

from ..core.errors import InputError
from .candidates import Pairs
from .images import image_files, image_shape, pieces, read_image, require_one_size, require_room, size_text
from .mask_files import read_mask

_MOST_PIECES = 2000  # From one folder.
_LARGEST_WHOLE = 1024
_PIECE = (64, 64)  # As `cells` draws priors.


def holds_pairs(folder: Path) -> bool:
    return (folder / "images").is_dir() or (folder / "masks").is_dir()


def _paired(folder: Path) -> dict[str, tuple[Path, Path]]:
    listed = [image_files(folder / name) for name in ("images", "masks")]
    images, masks = ({path.stem: path for path in files} for files in listed)
    if len(images) + len(masks) < sum(map(len, listed)):
        raise InputError(f"{folder} has files that differ only in their ending, so pairs are ambiguous. Keep one each.")
    if alone := sorted(images.keys() ^ masks.keys()):
        raise InputError(f"{alone[0]} is in only one of {folder / 'images'} and {folder / 'masks'}. Add its partner.")
    if not masks:
        raise InputError(f"{folder / 'masks'} holds no masks. Put the masks of its images in it.")
    return {name: (images[name], masks[name]) for name in masks}


def read_pairs(folders: list[Path], size: int | tuple[int, ...] | None = None) -> list[Pairs]:
    """Read each folder's pairs. Larger images are cut to `size`, since shrinking them would change their scale.

    Without a size, images that all have one modest size stay whole.
    """
    listed = [_paired(folder) for folder in folders]
    shapes = {path: image_shape(path) for pairs in listed for pair in pairs.values() for path in pair}
    first, *others = set(shapes.values())
    piece = (
        (size, size) if isinstance(size, int) else size or (_PIECE if others or max(first) > _LARGEST_WHOLE else first)
    )
    counts = {}
    for folder, pairs in zip(folders, listed, strict=True):
        for image, mask in pairs.values():
            require_one_size({mask: shapes[mask], image: shapes[image]})
            if np.less(shapes[image], piece).any():
                raise InputError(
                    f"{image} is {size_text(shapes[image])} pixels, too small to cut {size_text(piece)} from. "
                    "Lower size."
                )
            counts[image] = min(-(-_MOST_PIECES // len(pairs)), int(np.floor_divide(shapes[image], piece).prod()))
        require_room(folder, len(pairs), 4 * sum(counts.values()) * int(np.prod(piece)))  # A grey takes four bytes.

    def cut(pairs: dict[str, tuple[Path, Path]]) -> Pairs:
        names, masks, images = [], [], []
        for name, (image, mask) in pairs.items():
            names += [name] if shapes[image] == piece else [f"{name}#{index}" for index in range(counts[image])]
            masks.append(pieces(read_mask(mask), piece, counts[image]))
            images.append(pieces(read_image(image), piece, counts[image]))
        return Pairs(tuple(names), np.concatenate(masks), np.concatenate(images))

    return list(map(cut, listed))


def check_pairs(folder: Path) -> None:
    """Refuse a folder whose pairs cannot be read, whatever size they will be cut to."""
    read_pairs([folder], 1)
