"""What a client holds, from its folder."""

from dataclasses import dataclass
from pathlib import Path

from .candidates import Candidates
from .masks import read_masks
from .pairs import holds_pairs, read_pairs


@dataclass(frozen=True)
class Holding:
    """A client's examples, the class that they belong to, and the folder that they came from."""

    label: str
    examples: Candidates
    source: str | None = None


def read_holding(folder: Path, size: int | tuple[int, ...] | None = None) -> Holding:
    """Read a folder of masks, or one of real pairs, which are cut to `size`. Its class is the folder's name."""
    label = folder.absolute().name if folder.name != ".." else folder.resolve().name
    return Holding(label, read_pairs([folder], size)[0] if holds_pairs(folder) else read_masks(folder), str(folder))
