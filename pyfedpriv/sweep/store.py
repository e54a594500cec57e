"""A sweep's folder. A point is filed under a digest of all that decides its result, so it cannot go stale."""

import shutil
from pathlib import Path
from typing import Any

from ..audit import result
from ..core.errors import InputError
from ..core.outputs import contents, json_bytes, read_versioned, write_together, write_whole

FORMAT = 1
_MARKER = "sweep.json"


class Store:
    """The finished points and shared work in a folder, which this process must have locked."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if (folder / _MARKER).exists():
            read_versioned(folder / _MARKER, FORMAT)
        elif contents(folder):
            raise InputError(f"{folder} holds files that are not a sweep's. Give another --out.")
        else:
            write_whole(folder / _MARKER, json_bytes({"format": FORMAT}))

    def shared(self, key: str) -> Path:
        return self.folder / "shared" / f"{key}.safetensors"

    def _point(self, key: str) -> Path:
        return self.folder / "points" / key

    def finished(self, key: str) -> bool:
        return (self._point(key) / "result.json").exists()

    def result(self, key: str) -> dict[str, Any]:
        return read_versioned(self._point(key) / "result.json", result.FORMAT)

    def add(self, key: str, files: dict[str, bytes]) -> None:
        shutil.rmtree(self._point(key), ignore_errors=True)
        names = sorted(files, key=lambda name: name == "result.json")
        write_together({self._point(key) / name: files[name] for name in names})
