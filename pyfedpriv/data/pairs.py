"""Folders of real pairs: images with their masks, cut into pieces of one size."""

from pathlib import Path

import numpy as np

from ..core.errors import InputError
from .candidates import Pairs
from .decoding import image_shape
from .hints import read_hints
from .images import image_reader, pieces, require_one_size, require_room, size_text
from .legends import folder_legend
from .mask_values import stored_mask
from .pairing import paired

_MOST_PIECES = 2000  # From one folder.
_LARGEST_WHOLE = 1024
_PIECE = (64, 64)  # As `cells` draws priors.


def read_pairs(folders: list[Path], size: int | tuple[int, ...] | None = None) -> list[Pairs]:
    """Read each folder's pairs. Larger images are cut to `size`, since shrinking them would change their scale.

    Without a size, images that all have one modest size stay whole.
    """
    listed = [paired(folder) for folder in folders]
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

    def cut(folder: Path, pairs: dict[str, tuple[Path, Path]]) -> Pairs:
        hints, (image_paths, mask_paths) = read_hints(folder), zip(*pairs.values(), strict=True)
        read_image, legend = image_reader(image_paths, hints), folder_legend(mask_paths, hints)
        names, masks, images = [], [], []
        for name, (image, mask) in pairs.items():
            names += [name] if shapes[image] == piece else [f"{name}#{index}" for index in range(counts[image])]
            masks.append(pieces(legend(stored_mask(mask)), piece, counts[image]))
            images.append(pieces(read_image(image), piece, counts[image]))
        return Pairs(tuple(names), np.concatenate(masks), np.concatenate(images), numbered=legend.numbered)

    return list(map(cut, folders, listed))


def check_pairs(folder: Path) -> None:
    """Refuse a folder whose pairs cannot be read, whatever size they will be cut to."""
    read_pairs([folder], 1)
