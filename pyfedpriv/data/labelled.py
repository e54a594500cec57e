"""Labelled images for classification, from an .npz file, a folder, or made up."""

import dataclasses
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from lzma import LZMAError
from pathlib import Path

import cv2
import numpy as np

from ..core import limits
from ..core.errors import InputError
from ..core.seeds import digest, stream

FILE_SIZE = 32


@dataclass(frozen=True)
class Split:
    """uint8 images (count, height, width, channels), class numbers, and each image's track: its physical object."""

    images: np.ndarray
    labels: np.ndarray
    tracks: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: np.ndarray) -> "Split":
        return Split(self.images[chosen], self.labels[chosen], self.tracks[chosen])

    def parted(self, share: float) -> tuple["Split", "Split"]:
        """The rest, and that share of each class's tracks. A track's frames are near copies, so they stay together."""
        held_out = np.zeros(len(self), bool)
        for label in np.unique(self.labels).tolist():
            of_label = self.labels == label
            tracks = stream(0, "held out", label).permutation(np.unique(self.tracks[of_label]))
            held_out |= of_label & np.isin(
                self.tracks, tracks[: min(max(1, round(share * len(tracks))), len(tracks) - 1)]
            )
        if not held_out.any():
            raise InputError("No class has two images or tracks, so none can be held out for scoring. Add more images.")
        return self[~held_out], self[held_out]


@dataclass(frozen=True)
class Labelled:
    classes: tuple[str, ...]
    train: Split
    test: Split | None

    @property
    def image_shape(self) -> tuple[int, ...]:
        _, height, width, channels = self.train.images.shape
        return channels, height, width

    def digest(self) -> str:
        splits = [split for split in (self.train, self.test) if split is not None]
        return digest(self.classes, *(part for split in splits for part in (split.images, split.labels, split.tracks)))

    def for_scoring(self, validation: float) -> tuple[Split, Split, str]:
        """What to train on, what to score on, and the latter's name."""
        if self.test is not None and not validation:
            return self.train, self.test, "test"
        return *self.train.parted(validation or 0.2), "held-out"


def resized(image: np.ndarray, size: int) -> np.ndarray:
    method = cv2.INTER_AREA if min(image.shape[:2]) >= size else cv2.INTER_LINEAR
    return cv2.resize(image, (size, size), interpolation=method).reshape(size, size, -1)


def require_room(source: Path, count: int) -> None:
    if count > limits.DATA_BYTES:
        raise InputError(
            f"{source} unpacks to {count:,} bytes, past the limit of {limits.DATA_BYTES:,}. Use fewer images."
        )


def labelled(source: Path, splits: Sequence[Split], classes: Sequence[str] = ()) -> Labelled:
    """Number the classes of the training split and any test split, whose labels are still names, in order.

    If `classes` are given, those are the numbering, and the splits may hold only some of them.
    """
    names = [
        [str(int(name)) if name.isdecimal() else name for name in map(str, split.labels.tolist())] for split in splits
    ]
    if classes and (strange := sorted(set(names[0] + names[-1]) - set(classes))):
        raise InputError(f"{source} has the class {strange[0]}, which the list of classes lacks. Rename or list it.")
    if not classes and not 2 <= (count := len(set(names[0]))) <= limits.CLASSES:
        raise InputError(f"{source} has {count:,} classes to train on. It needs 2 to {limits.CLASSES:,}.")
    classes = classes or sorted(
        set(names[0]), key=lambda name: (0, int(name), "") if name.isdecimal() else (1, 0, name)
    )
    number = {name: index for index, name in enumerate(classes)}
    if unknown := sorted(set(names[-1]) - number.keys()):
        raise InputError(
            f"{source} has test images of the class {unknown[0]}, but none to train on. Add or remove them."
        )
    train, *test = (
        dataclasses.replace(split, labels=np.array([number[name] for name in split_names], np.int64))
        for split, split_names in zip(splits, names, strict=True)
    )
    return Labelled(tuple(classes), train, test[0] if test else None)


def _split_of(path: Path, arrays: dict[str, np.ndarray], part: str, size: int | None) -> Split:
    if f"x_{part}" not in arrays or f"y_{part}" not in arrays:
        missing = f"images (x_{part})" if f"x_{part}" not in arrays else f"labels (y_{part})"
        raise InputError(f"{path} has no {missing}. Save x_train and y_train, and perhaps x_test and y_test.")
    images, labels = arrays[f"x_{part}"], arrays[f"y_{part}"]
    images = images[..., None] if images.ndim == 3 else images
    if images.ndim != 4 or images.shape[3] not in (1, 3) or not images.size:
        raise InputError(f"{path}: x_{part} has shape {images.shape}. It must be (count, height, width, 1 or 3).")
    top = 1 if images.dtype.kind in "fb" else 255
    if images.dtype.kind not in "fbiu" or not 0 <= images.min() <= images.max() <= top:
        raise InputError(f"{path}: x_{part} must hold whole numbers in 0..255 or floats in 0..1. Rescale it.")
    images = (np.rint(images * 255.0) if top == 1 else images).astype(np.uint8, copy=False)
    tracks = arrays.get(f"track_{part}", np.arange(len(images)))
    for name, values in ((f"y_{part}", labels), (f"track_{part}", tracks)):
        whole = values.dtype.kind != "f" or (np.isfinite(values) & (values == np.rint(values))).all()
        if values.shape not in ((len(images),), (len(images), 1)) or not whole:
            raise InputError(f"{path}: {name} must hold one whole number or name for each of the {len(images)} images.")
    if size is not None and images.shape[1:3] != (size, size):
        require_room(path, len(images) * size * size * images.shape[3])
        images = np.stack([resized(image, size) for image in images])
    return Split(
        images, labels.ravel().astype({"f": int, "S": str}.get(labels.dtype.kind, labels.dtype)), tracks.ravel()
    )


def read_archive(path: Path, size: int | None, classes: Sequence[str] = ()) -> Labelled:
    try:
        with zipfile.ZipFile(path) as archive:
            require_room(path, sum(entry.file_size for entry in archive.infolist()))
        with np.load(path, allow_pickle=False) as archive:
            arrays = {name: archive[name] for name in archive if name.endswith(("_train", "_test"))}
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, LZMAError) as error:
        raise InputError(
            f"{path} is not a whole .npz file of plain arrays ({error}). Save it with numpy.savez."
        ) from error
    parts = ["train", "test"] if {"x_test", "y_test"} & arrays.keys() else ["train"]
    splits = [_split_of(path, arrays, part, size) for part in parts]
    if splits[0].images.shape[1:] != splits[-1].images.shape[1:]:
        raise InputError(f"{path}: the images of x_train and x_test differ in size or channels. Save them alike.")
    return labelled(path, splits, classes)
