"""Labelled images as files: a folder for each class, or GTSRB and BTSC as they are downloaded."""

import csv
import re
from collections.abc import Callable, Sequence
from pathlib import Path, PureWindowsPath

import numpy as np

from ..core.errors import InputError
from .images.files import image_files, image_reader, subfolders
from .images.hints import read_hints
from .labelled import FILE_SIZE, Labelled, Split, labelled, read_archive, require_room, resized
from .signs import synthetic_signs

_TRAIN = ("train", "training", "final_training")
_TEST = ("test", "testing", "final_test", "val", "validation")
_WRAPPER = re.compile(r"gtsrb.*|belgiumtsc.*", re.IGNORECASE)  # What their archives unpack into.
_TEST_LABELS = ("gt-final_test.csv", "test.csv")
_FRAME = re.compile(r"(\d{5}(?:_\d{5})*)_\d{5}")  # In both sets, all before the last number names the sign.


def _nearby(root: Path, depth: int = 2) -> list[Path]:
    """The folder, and the archives' folders in it."""
    inner = [path for path in subfolders(root) if depth and _WRAPPER.fullmatch(path.name)]
    return [root, *(folder for path in inner for folder in _nearby(path, depth - 1))]


def _find(root: Path, names: tuple[str, ...]) -> Path | None:
    nearby = [path for folder in _nearby(root) for path in subfolders(folder) if path.name.lower() in names]
    if not nearby:
        return None
    path = min(nearby, key=lambda path: names.index(path.name.lower()))
    return path / "Images" if subfolders(path) == [path / "Images"] else path


def _by_folder(folder: Path) -> dict[Path, str]:
    return {path: label.name for label in subfolders(folder) for path in image_files(label)}


def _read_table(path: Path) -> set[tuple[str, str]]:
    """Each row's file name and class. A row without both, such as a title or a total, labels nothing."""
    try:
        lines = re.sub(r"[;\t]", ",", path.read_text("utf-8-sig")).splitlines()
        rows = [[cell.strip() for cell in row] for row in csv.reader(lines)]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not a CSV file in UTF-8. Save it as one.") from error
    for number, row in enumerate(rows, 1):
        header = [re.sub(r"[ _]", "", cell).lower() for cell in row]
        if "classid" in header and {"path", "filename"} & set(header):
            file, label = header.index("path" if "path" in header else "filename"), header.index("classid")
            whole = (row for row in rows[number:] if len(row) > max(file, label) and row[file] and row[label])
            return {(PureWindowsPath(row[file]).name, row[label].removesuffix(".0")) for row in whole}
    raise InputError(f"{path} gives no labels: it needs a column ClassId, and a column Filename or Path.")


def _by_table(root: Path, folder: Path) -> dict[Path, str]:
    places = [*_nearby(root), folder.parent, folder]
    tables = [path for place in places for path in sorted(place.iterdir()) if path.name.lower() in _TEST_LABELS]
    if not tables:
        raise InputError(
            f"The test images in {folder} have no labels. Put GT-final_test.csv (a download of its own) or Test.csv "
            f"in {root}, or sort the images into a folder for each class."
        )
    pairs = _read_table(tables[0])
    names = dict(pairs)
    if twice := sorted(name for name, label in pairs if names[name] != label):
        raise InputError(f"{tables[0]} gives {twice[0]} two labels. Remove one row.")
    if missing := [path for path in image_files(folder) if path.name not in names]:
        raise InputError(f"{missing[0]} has no label in {tables[0]}. Add its row, or remove the image.")
    return {path: names[path.name] for path in image_files(folder)}


def _read_split(files: dict[Path, str], size: int, read: Callable[[Path], np.ndarray]) -> Split:
    images = [resized(np.rint(read(path) * 255).astype(np.uint8), size) for path in files]
    tracks = [match[1] if (match := _FRAME.fullmatch(path.stem)) else path.name for path in files]
    return Split(np.stack(images), np.array(list(files.values())), np.array(tracks))


def read_labelled(path: Path | None, size: int | None = None, classes: Sequence[str] = ()) -> Labelled:
    """An .npz file or a folder. Without a path, the built-in signs. See `labelled` for the `classes`."""
    if path is None:
        return synthetic_signs(size or FILE_SIZE)
    if not path.exists():
        raise InputError(f"{path} does not exist. Give an .npz file, or a folder with a folder of images per class.")
    if not path.is_dir():
        return read_archive(path, size, classes)
    train = _find(path, _TRAIN)
    test = _find(path, _TEST) if train else None
    parts = [_by_folder(train or path)]
    if not parts[0]:
        raise InputError(f"{train or path} has no labels: it holds no folders of images. Make a folder for each class.")
    if test and (files := _by_table(path, test) if image_files(test) else _by_folder(test)):
        parts.append(files)
    require_room(path, sum(map(len, parts)) * 3 * (size or FILE_SIZE) ** 2)
    read = image_reader([file for files in parts for file in files], read_hints(path), colour=True)
    return labelled(path, [_read_split(files, size or FILE_SIZE, read) for files in parts], classes)
