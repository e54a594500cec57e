"""Finding all files of a checkpoint, as Hugging Face's libraries save them: in a folder, or in shards with an index."""

import json
import re
from contextlib import suppress
from pathlib import Path

from ...core.errors import InputError
from ...core.plugins import blaming
from ...core.update import listing

_INDEX = ".index.json"
_NUMBERED = re.compile(r"(.+-)(\d{5})(-of-(\d{5})\.\w+)")  # As in model-00001-of-00002.safetensors.
_WHOLE = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")


def _weight_map(index: Path) -> dict[str, str]:
    """The file of each tensor."""
    with blaming(f"{index} is not the index of a sharded checkpoint"):
        weight_map = json.loads(index.read_bytes())["weight_map"]
        if not weight_map or any(Path(file).name != file for file in weight_map.values()):
            raise ValueError("its weight_map must name files in its own folder")
    return weight_map


def _file_in(folder: Path) -> Path:
    files = [*sorted(folder.glob(f"*{_INDEX}")), *(folder / name for name in _WHOLE if (folder / name).is_file())]
    if len(files) != 1:
        examples = listing(file.name for file in files) or "a .safetensors, .pt, .pth, .ckpt or .npz file"
        raise InputError(f"{folder} is a folder that does not hold just one checkpoint. Name the file: {examples}.")
    return files[0]


def _index_of(path: Path) -> Path | None:
    """The index beside a file that lists it as a shard."""
    for index in sorted(path.parent.glob(f"*{_INDEX}")):
        with suppress(InputError):  # It may be an index of something else.
            if path.name in _weight_map(index).values():
                return index
    return None


def checkpoint_files(path: Path) -> tuple[list[Path], list[str]]:
    """The files of the checkpoint that a file, a shard, an index or a folder stands for, and its index's tensors."""
    path = _file_in(path) if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give a .safetensors, .pt, .pth, .ckpt or .npz checkpoint.")
    weight_map: dict[str, str] = {}
    if index := path if path.suffix.lower() == ".json" else _index_of(path):
        weight_map = _weight_map(index)
        names = sorted(set(weight_map.values()))
    elif (shard := _NUMBERED.fullmatch(path.name)) and int(shard[4]):
        first = int(not path.with_name(f"{shard[1]}00000{shard[3]}").exists())  # Some count from 0.
        names = [f"{shard[1]}{first + number:05}{shard[3]}" for number in range(int(shard[4]))]
    else:
        names = [path.name]
    if missing := [name for name in names if not (path.parent / name).is_file()]:
        raise InputError(
            f"{path} is part of a checkpoint in {len(names)} shards, and its folder lacks {listing(missing, 2)}. "
            "Put all the shards there."
        )
    return [path.parent / name for name in names], list(weight_map)
