"""Shadow rounds on disk, so that an interrupted audit resumes and a later one on the same checkpoint reuses them.

Each set of rounds has a folder, named by a digest of all that they depend on, with a safetensors file for each round.
They come from the priors, which may be private, so only their owner can read them. Any of it may be deleted.
"""

import inspect
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from ..core.cache import cache_folder
from ..core.seeds import digest
from ..core.task import Task
from ..core.update import State

FORMAT = 1
_MOST_BYTES = 4e9  # Of all sets. Those that have waited longest make room.


def state_digest(state: State) -> str:
    values = (state[name].detach().contiguous().flatten().view(torch.uint8).numpy(force=True) for name in sorted(state))
    return digest(sorted(state), *values)


def code_digest(task: Task) -> str:
    """Of the files that define the model's classes, the loss and the training function."""
    files = set()
    definitions: list[Any] = [*set(map(type, task.model.modules())), task.loss, task.train]
    for definition in definitions:
        with suppress(TypeError, OSError):  # It has no file, or is no plain function.
            files.add(Path(inspect.getfile(getattr(definition, "func", definition))))
    return digest(sorted(digest(file.read_bytes()) for file in files if file.is_file()))


def _make_room(root: Path, kept: Path) -> None:
    total = 0
    for folder in sorted(root.iterdir(), key=lambda folder: (folder != kept, -folder.stat().st_mtime)):
        total += sum(file.stat().st_size for file in folder.iterdir())
        if total > _MOST_BYTES and folder != kept:
            shutil.rmtree(folder)


class Store:
    """One set of rounds. A disk that is full or read-only only means that they are not kept."""

    def __init__(self, *dependencies: object) -> None:
        self._folder = cache_folder("shadow-rounds") / digest(FORMAT, *dependencies)[:32]
        with suppress(OSError):
            self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(0o700, exist_ok=True)
            self._folder.touch()
            _make_room(self._folder.parent, self._folder)

    def _file(self, number: int) -> Path:
        return self._folder / f"{number}.safetensors"

    def read(self, number: int) -> State | None:
        """A round's tensors, which stay on disk until they are used. None if it is missing or cut short."""
        try:
            return load_file(self._file(number))
        except (OSError, SafetensorError):
            return None

    def write(self, number: int, tensors: State) -> None:
        partial = self._folder / f"{uuid4().hex}.partial"
        with suppress(OSError):
            try:
                partial.write_bytes(save({name: values.cpu().contiguous().clone() for name, values in tensors.items()}))
                partial.replace(self._file(number))
            finally:
                partial.unlink(missing_ok=True)
