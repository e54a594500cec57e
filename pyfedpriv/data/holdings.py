"""What a client holds, from its folder."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..core.errors import InputError
from .images import image_files, image_shape, pieces, read_image
from .mask_files import read_mask
from .masks import Masks, read_masks, require_one_size, require_room, size_text

_MOST_PIECES = 2000  # From one folder.
_LARGEST_WHOLE = 1024
_PIECE = (64, 64)  # As `cells` draws priors.


@dataclass(frozen=True)
class Holding:
    """A client's data. Without images, they are rendered from the masks."""

    label: str
    masks: Masks
    images: np.ndarray | None = None
    source: str | None = None


def _pairs(folder: Path) -> dict[str, tuple[Path, Path]]:
    listed = [image_files(folder / name) for name in ("images", "masks")]
    images, masks = ({path.stem: path for path in files} for files in listed)
    if len(images) + len(masks) < sum(map(len, listed)):
        raise InputError(f"{folder} has files that differ only in their ending, so pairs are ambiguous. Keep one each.")
    if alone := sorted(images.keys() ^ masks.keys()):
        raise InputError(f"{alone[0]} is in only one of {folder / 'images'} and {folder / 'masks'}. Add its partner.")
    if not masks:
        raise InputError(f"{folder / 'masks'} holds no masks. Put the client's masks in it.")
    return {name: (images[name], masks[name]) for name in masks}


def read_holding(folder: Path, size: int | tuple[int, ...] | None = None) -> Holding:
    """A folder of masks, or one with `images/` and `masks/` paired by name. Its class is the folder's name.

    Real images larger than `size` are cut into pieces, since shrinking them would change their scale.
    """
    label = folder.absolute().name if folder.name != ".." else folder.resolve().name
    if not (folder / "images").is_dir() and not (folder / "masks").is_dir():
        return Holding(label, read_masks(folder), source=str(folder))
    pairs = _pairs(folder)
    shapes = {path: image_shape(path) for pair in pairs.values() for path in pair}
    piece = (size, size) if isinstance(size, int) else size
    if piece is None and max(map(max, shapes.values())) <= _LARGEST_WHOLE:
        require_one_size(shapes)
        piece = next(iter(shapes.values()))
    piece, each = piece or _PIECE, -(-_MOST_PIECES // len(pairs))
    for image, mask in pairs.values():
        require_one_size({mask: shapes[mask], image: shapes[image]})
        if np.less(shapes[image], piece).any():
            raise InputError(
                f"{image} is {size_text(shapes[image])} pixels, too small to cut {size_text(piece)} from. Lower size."
            )
    counts = [min(each, int(np.floor_divide(shapes[image], piece).prod())) for image, _ in pairs.values()]
    require_room(folder, len(pairs), 4 * sum(counts) * int(np.prod(piece)))  # A grey takes four bytes.
    names, masks, images = [], [], []
    for (name, (image, mask)), count in zip(pairs.items(), counts, strict=True):
        names += [name] if shapes[image] == piece else [f"{name}#{index}" for index in range(count)]
        masks.append(pieces(read_mask(mask), piece, count))
        images.append(pieces(read_image(image), piece, count))
    return Holding(label, Masks(tuple(names), np.concatenate(masks)), np.concatenate(images), str(folder))
