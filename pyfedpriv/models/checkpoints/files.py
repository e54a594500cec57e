"""Reading the tensors of a file, without running anything in it."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...core import limits
from ...core.errors import InputError
from ...core.plugins import blaming
from ...core.update import State, listing, read_checkpoint
from .pickles import PickledArray, Skipped, refusal, unpickled
from .shards import checkpoint_files

_TORCH = {".pt", ".pth", ".ckpt", ".bin", ".tar"}
_DEEPEST = 8
_MOST_ITEMS = 1_000_000


def _require_room(path: str | Path, count: int) -> None:
    if count > limits.CHECKPOINT_BYTES:
        raise InputError(
            f"{path} unpacks to {count:,} bytes, past the limit of {limits.CHECKPOINT_BYTES:,}. Save only the weights."
        )


def _archived(path: Path) -> object:
    with np.load(path, allow_pickle=False) as archive:
        arrays = {name: archive[name] for name in archive}
    in_order = [f"arr_{index}" for index in range(len(arrays))]
    return [arrays[name] for name in in_order] if set(in_order) == arrays.keys() else arrays


def _leaves(content: object, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], object]]:
    yield keys, content
    if isinstance(content, Mapping) and len(keys) < _DEEPEST:
        for key, value in content.items():
            yield from _leaves(value, (*keys, str(key)))


def read_tensors(path: Path) -> State | list[Tensor]:
    """The whole checkpoint, even if the path is that of one of its shards."""
    files, indexed = checkpoint_files(path)
    _require_room(path, sum(file.stat().st_size for file in files))
    if len(files) == 1 and not indexed:
        return _read_file(files[0])
    state: State = {}
    for file in files:
        shard = _read_file(file)
        if isinstance(shard, list) or not state.keys().isdisjoint(shard):
            raise InputError(f"{file} is no shard of {path}: each must hold other tensors, by name. Save them again.")
        state |= shard
        _require_room(path, sum(value.numel() * value.itemsize for value in state.values()))
    if missing := [name for name in indexed if name not in state]:
        raise InputError(f"The shards of {path} lack {listing(missing)}, which their index lists. Save them again.")
    return state


def _read_file(path: Path) -> State | list[Tensor]:
    if (suffix := path.suffix.lower()) not in (*_TORCH, ".npz"):
        return read_checkpoint(path)
    with blaming(f"{path} is not a whole {suffix} file of plain tensors"):
        try:
            if zipfile.is_zipfile(path):
                with zipfile.ZipFile(path) as archive:
                    _require_room(path, sum(entry.file_size for entry in archive.infolist()))
            return tensors_in(_archived(path) if suffix == ".npz" else unpickled(path), str(path))
        except MemoryError:
            raise ValueError("it claims more values than fit in memory") from None


def _numbers(value: object) -> Tensor | np.ndarray | None:
    """The value if it is a tensor or an array of real numbers. Nothing is copied."""
    if isinstance(value, PickledArray):
        return value.values()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return np.asarray(value)
    return value if isinstance(value, Tensor) else None


def _tensors(values: list[Tensor | np.ndarray], source: str) -> list[Tensor]:
    _require_room(source, sum(math.prod(value.shape) * value.itemsize for value in values))  # A view can claim a lot.
    return [
        member
        if isinstance(member, Tensor)
        else torch.from_numpy(np.array(member, member.dtype.newbyteorder("="), order="C"))
        for member in values
    ]


def _refuse_hidden_weights(leaves: dict[tuple[str, ...], object], source: str) -> None:
    """An object may be skipped beside the weights, but not in their place."""
    has_state_dict = any("state_dict" in keys[0] for keys in leaves if keys)
    for keys, leaf in leaves.items():
        if isinstance(leaf, Skipped):
            is_model = len(keys) == 1 and leaf.has_layers and not has_state_dict
            if not keys or is_model or keys[-1].endswith((".weight", ".bias")):
                raise refusal(source, leaf.name)


def _named(content: object, source: str) -> dict[str, Tensor | np.ndarray]:
    leaves = {}
    for count, (keys, leaf) in enumerate(_leaves(content)):
        if count > _MOST_ITEMS:
            raise InputError(f"{source} holds over {_MOST_ITEMS:,} items. Save only the weights.")
        if not isinstance(leaf, Mapping):
            leaves[keys] = leaf
    _refuse_hidden_weights(leaves, source)
    # Beside tensors, NumPy's values are scores and histories, unless some have the dotted names of a layer's weights.
    dotted = any(isinstance(leaf, PickledArray) and "." in "".join(keys[-1:]) for keys, leaf in leaves.items())
    if not dotted and any(isinstance(leaf, Tensor) for leaf in leaves.values()):
        leaves = {keys: leaf for keys, leaf in leaves.items() if not isinstance(leaf, PickledArray)}
    return {".".join(keys): value for keys, leaf in leaves.items() if (value := _numbers(leaf)) is not None}


def tensors_in(content: object, source: str) -> State | list[Tensor]:
    """The tensors by name, with the keys of nested dicts joined by dots; or in order, if the content is a list."""
    items = content if isinstance(content, list | tuple) else []
    listed = [value for value in map(_numbers, items) if value is not None]
    if items and len(listed) == len(items):
        return _tensors(listed, source)
    if not (named := _named(content, source)):
        raise InputError(f"{source} holds no tensors by name or in a list. Save model.state_dict().")
    return dict(zip(named, _tensors(list(named.values()), source), strict=True))
