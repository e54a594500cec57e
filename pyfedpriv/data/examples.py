"""The images that membership inference asks about."""

from dataclasses import dataclass

import numpy as np

from .candidates import Candidates, Masks


@dataclass(frozen=True)
class Examples:
    """Candidate images in 0..1, of shape (count, channels, height, width), and their labels: masks or class numbers.

    Masks that come without images have None, and are rendered. Each candidate has a name, which is its file's stem, the
    subfolders that it lies in, and perhaps a group.
    """

    names: list[str]
    folders: list[tuple[str, ...]]
    groups: list[str | None]
    images: np.ndarray | None
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.names)

    @property
    def masks(self) -> Candidates:
        return Masks(tuple(self.names), self.labels)
