"""Reading the images that `records` asks about, and the list of those that a client held."""

import math
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import Dataset

from ..chips.holdings import read_holding
from ..core import limits
from ..core.errors import InputError
from ..core.update import listing
from ..data.candidates import Pairs, numbered_alike
from ..data.datasets import read_dataset
from ..data.examples import Examples
from ..data.images.decoding import image_shape
from ..data.images.files import FORMATS, image_files, image_reader, require_one_size, subfolders
from ..data.images.hints import read_hints
from ..data.images.pairing import holds_pairs
from ..data.labelled import FILE_SIZE, resized
from ..models.tasks import classifier_shape
from ..settings import Interface

_FEWEST = 10


def require_enough(folder: object, count: int) -> None:
    if count < _FEWEST:
        raise InputError(
            f"{folder} holds {count} candidates, and a score means something only beside others. Add similar images, "
            f"to at least {_FEWEST}. A hundred are better."
        )


def _require_count(folder: Path | str, count: int, values: int) -> None:
    if count > limits.RECORDS or count * values > limits.RECORD_VALUES:
        raise InputError(
            f"{folder} is past the limit of {limits.RECORDS:,} candidates, or {limits.RECORD_VALUES:,} pixels in all "
            "their channels. Audit fewer at a time."
        )


def class_files(folder: Path) -> list[Path]:
    """The images in CLASS/ and in CLASS/GROUP/. There are none if the folder is laid out for a segmenter."""
    if image_files(folder) or holds_pairs(folder) or any(map(holds_pairs, subfolders(folder))):
        return []
    return [
        path
        for class_folder in subfolders(folder)
        for place in (class_folder, *subfolders(class_folder))
        for path in image_files(place)
    ]


def usual_shape(files: list[Path], size: int | None) -> tuple[int, ...]:
    """The size that is given, or the one that all files have, or else that of `train`."""
    shapes = {(size, size)} if size else set(map(image_shape, files[: limits.RECORDS]))
    return shapes.pop() if len(shapes) == 1 else (FILE_SIZE, FILE_SIZE)


def _class_numbers(folder: Path, classes: int) -> dict[str, int]:
    """With a folder for each output they count in order, as in `train`. Otherwise their names must be the numbers."""
    names = [class_folder.name for class_folder in subfolders(folder)]
    names.sort(key=lambda name: (0, int(name), "") if name.isdecimal() else (1, 0, name))
    if len(names) == classes:
        return {name: number for number, name in enumerate(names)}
    if strange := [name for name in names if not (name.isdecimal() and int(name) < classes)]:
        raise InputError(
            f"The model has {classes} classes and {folder} has {len(names)} folders, so it is unclear which class "
            f"{strange[0]} is. Name each folder by its class's number from 0, or give every class one, even if empty."
        )
    return {name: int(name) for name in names}


def read_classified(folder: Path, files: list[Path], shape: tuple[int, ...], classes: int) -> Examples:
    """A classifier's candidates, as images of that (channels, height, width)."""
    _require_count(folder, len(files), math.prod(shape))
    numbers, places = _class_numbers(folder, classes), [path.parent.relative_to(folder).parts for path in files]
    read = image_reader(files, read_hints(folder), colour=shape[0] == 3)
    pictures = (
        picture if picture.shape[:2] == shape[1:] else resized(picture, shape[1]) for picture in map(read, files)
    )
    images = np.stack([np.atleast_3d(picture).transpose(2, 0, 1) for picture in pictures])
    groups = [place[1] if place[1:] else None for place in places]
    return Examples([path.stem for path in files], places, groups, images, np.array([numbers[p[0]] for p in places]))


def read_segmented(folder: Path, size: int | tuple[int, ...] | None) -> Examples:
    """A segmenter's candidates: pairs or masks, in the folder itself or in a subfolder for each group.

    The pieces of an image that is cut to `size` are candidates of their own. Outside subfolders, they form a group.
    """
    inner = [] if (folder / "images").is_dir() else subfolders(folder)
    places = [place for place in (folder, *inner) if image_files(place) or holds_pairs(place)]
    if not places:
        raise InputError(
            f"{folder} holds no candidates. Give {FORMATS} files: for a segmenter in images/ and masks/, and for a "
            "classifier in a folder for each class."
        )
    side = size if isinstance(size, int) else None
    parts = numbered_alike([read_holding(place, size, every_piece=True).examples.resized(side) for place in places])
    require_one_size({place: part.shape for place, part in zip(places, parts, strict=True)})
    _require_count(folder, sum(map(len, parts)), math.prod(parts[0].shape))
    photographs = [part.photographs for part in parts if isinstance(part, Pairs)]
    if 0 < len(photographs) < len(parts):
        raise InputError(f"Some folders in {folder} hold images with masks, and others only masks. Audit them apart.")
    names = [name for part in parts for name in part.names]
    folders = [place.relative_to(folder).parts for place, part in zip(places, parts, strict=True) for _ in part.names]
    groups = [
        parents[0] if parents else name.rpartition("#")[0] or None for parents, name in zip(folders, names, strict=True)
    ]
    images = np.concatenate(photographs)[:, None] if photographs else None
    return Examples(names, folders, groups, images, np.concatenate([part.pixels for part in parts]))


def candidates_from(dataset: object) -> Examples:
    items = read_dataset(dataset, "The dataset of candidates", limits.RECORDS, whole=True)
    _require_count("The dataset", len(items), items.inputs[0].size)
    return Examples(
        list(map(str, range(len(items)))), [()] * len(items), [None] * len(items), items.inputs, items.pixels
    )


def read_examples(folder: str | Path | Dataset[Any], model: nn.Module, size: int | tuple[int, ...] | None) -> Examples:
    """Any number of images as the model takes them. `read_candidates` says how they are laid out."""
    if not isinstance(folder, str | os.PathLike):
        if size is not None:
            raise InputError("size applies to a folder. Let the dataset give its images at the model's size.")
        return candidates_from(folder)
    if size is not None and (np.ravel(size).dtype.kind != "i" or np.min(size) < 1):
        raise InputError(f"size must be a whole number of pixels, not {size!r}.")
    if files := class_files(folder := Path(folder)):
        sides = usual_shape(files, size if isinstance(size, int) else None)
        if classifier := classifier_shape(model, sides, Interface()):
            return read_classified(folder, files, (classifier[0], *sides), classifier[1])
    return read_segmented(folder, size)


def read_names(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} cannot be read ({error}). Give a text file in UTF-8, with a name a line.") from error


def _composed(text: str) -> str:
    """With each accented letter in one form. macOS writes a letter and its accent apart in the names of files."""
    return unicodedata.normalize("NFC", text)


def members_of(examples: Examples, lines: Iterable[str], source: str) -> np.ndarray:
    """Which candidates these lines name: by stem, file name or path, or all of a group or of a cut image at once."""
    by_name: defaultdict[str, list[int]] = defaultdict(list)
    for index, name in enumerate(map(_composed, examples.names)):
        for key in {name, name.rpartition("#")[0]} - {""}:
            by_name[key].append(index)
    folders = [tuple(map(_composed, folder)) for folder in examples.folders]
    groups = [group and _composed(group) for group in examples.groups]
    members, unknown = np.zeros(len(examples), bool), []
    for line in filter(None, (_composed(str(line)).strip().strip('"') for line in lines)):
        path = PureWindowsPath(line)  # It takes either kind of slash.
        stem = path.name if path.suffix[1:].isdecimal() else path.stem  # The 2 of scan.2 is no file's ending.
        matches = by_name.get(line) or by_name.get(path.name) or by_name.get(stem, [])
        inside = [index for index in matches if set(folders[index]) <= set(path.parent.parts)]
        matches = inside if inside or (path.parent.parts and line not in by_name) else matches
        if len({folders[index] for index in matches}) > 1:
            whole = "/".join([*folders[matches[0]], line])
            raise InputError(f"{source} lists {line}, which several folders hold. Give its folder too, as in {whole}.")
        matches = matches or [index for index, group in enumerate(groups) if group in (line, path.name)]
        members[matches] = True
        if not matches:
            unknown.append(line)
    if members.all() or not members.any():
        raise InputError(
            f"{source} names {'all' if members.any() else 'none'} of the candidates, and the metrics compare members "
            f"with others. List those that the client held, one a line, as in {examples.names[0]}."
        )
    if unknown:
        raise InputError(
            f"{source} lists {len(unknown)} name(s) that no candidate has: {listing(unknown)}. A member that is missed "
            f"would count as a non-member. Spell them as the candidates are, as in {examples.names[0]}, or remove them."
        )
    return members
