"""Reading the tensors of a file, without running anything in it."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ...core import limits
from ...core.errors import InputError
from ...core.plugins import blaming
from ...core.update import State, read_checkpoint

_TORCH = {".pt", ".pth", ".ckpt", ".bin", ".tar"}
_DEEPEST = 8
_MOST_ITEMS = 1_000_000
# Settings and scores that trainers save beside the weights. They load as placeholders, and none of their code runs.
_INERT = [
    "argparse.Namespace",
    *(f"{module}.{kind}Path" for module in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *("numpy.dtype", "numpy.ndarray"),
]


class _Inert:
    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _require_room(path: str | Path, count: int) -> None:
    if count > limits.CHECKPOINT_BYTES:
        raise InputError(
            f"{path} unpacks to {count:,} bytes, past the limit of {limits.CHECKPOINT_BYTES:,}. Save only the weights."
        )


def _unpickled(path: Path) -> object:
    # torch keeps one name for each class.
    inert = [(type("Inert", (_Inert,), {}), name) for name in _INERT]
    try:
        with torch.serialization.safe_globals(inert), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
            return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if not (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise ValueError("it is no file of torch.save") from error
        raise InputError(
            f"{path} holds code or objects ({found[1]}), which pyfedpriv never loads. If you trust the file, load it "
            "yourself, and save only the weights: torch.save(model.state_dict(), path)."
        ) from error


def _archived(path: Path) -> object:
    with np.load(path, allow_pickle=False) as archive:
        arrays = {name: archive[name] for name in archive}
    in_order = [f"arr_{index}" for index in range(len(arrays))]
    return [arrays[name] for name in in_order] if set(in_order) == arrays.keys() else arrays


def _leaves(content: object, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, object]]:
    yield prefix[:-1], content
    if isinstance(content, Mapping) and depth < _DEEPEST:
        for key, value in content.items():
            yield from _leaves(value, f"{prefix}{key}.", depth + 1)


def read_tensors(path: Path) -> State | list[Tensor]:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give a .safetensors, .pt, .pth, .ckpt or .npz checkpoint.")
    _require_room(path, path.stat().st_size)
    if (suffix := path.suffix.lower()) not in (*_TORCH, ".npz"):
        return read_checkpoint(path)
    with blaming(f"{path} is not a whole {suffix} file of plain tensors"):
        try:
            if zipfile.is_zipfile(path):
                with zipfile.ZipFile(path) as archive:
                    _require_room(path, sum(entry.file_size for entry in archive.infolist()))
            content = _archived(path) if suffix == ".npz" else _unpickled(path)
        except MemoryError:
            raise ValueError("it claims more values than fit in memory") from None
    return tensors_in(content, str(path))


def _tensor(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
    return value


def tensors_in(content: object, source: str) -> State | list[Tensor]:
    """The tensors by name, with the keys of nested dicts joined by dots; or in order, if the content is a list."""
    found: State | list[Tensor] = {}
    items = list(map(_tensor, content)) if isinstance(content, list | tuple) else []
    if items and all(isinstance(item, Tensor) for item in items):
        found = cast(list[Tensor], items)
    for count, (name, leaf) in enumerate(_leaves(content) if isinstance(found, dict) else ()):
        if count > _MOST_ITEMS:
            raise InputError(f"{source} holds over {_MOST_ITEMS:,} items. Save only the weights.")
        if isinstance(value := _tensor(leaf), Tensor) and isinstance(found, dict):
            found[name] = value
    if not found:
        raise InputError(f"{source} holds no tensors by name or in a list. Save model.state_dict().")
    # A view can claim far more than its file holds.
    _require_room(
        source, sum(v.numel() * v.element_size() for v in (found.values() if isinstance(found, dict) else found))
    )
    return found
