"""A sweep's folder. A point is filed under a digest of its settings and inputs, and says which release made it."""

import json
import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import safe_open

from ..audit import result
from ..core.errors import InputError
from ..core.output.folders import contents, json_bytes, read_versioned, write_together, write_whole
from ..core.release import UNSTAMPED, release

FORMAT = 1
_MARKER = "sweep.json"


class Store:
    """The finished points and shared work in a folder, which this process must have locked.

    A new one needs an empty folder, unless it may lie `beside_files`.
    """

    def __init__(self, folder: Path, beside_files: bool = False) -> None:
        self.folder = folder
        if (folder / _MARKER).exists():
            read_versioned(folder / _MARKER, FORMAT)
        elif contents(folder) and not beside_files:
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

    def warnings(self, keys: Iterable[str]) -> list[str]:
        """A warning if other code than this made any of these points, or the federation that it attacked."""
        made_by = Counter(self.result(key).get("release", UNSTAMPED) for key in set(keys) if self.finished(key))
        others = sorted(made_by.keys() - {release()})
        text = (
            f"{made_by.total() - made_by[release()]} of {made_by.total()} points reuse work of an older or other "
            f"release ({', '.join(others)}). This is pyfedpriv {release()}, whose results may differ, and whose new "
            "columns they may lack. To run them again, give another --out."
        )
        return [text] if others else []

    def add(self, key: str, files: dict[str, bytes], shared_key: str | None = None) -> None:
        """A point counts as being of the release that did its shared work."""
        made_by = release()
        if shared_key:
            with safe_open(self.shared(shared_key), "pt") as file:
                made_by = (file.metadata() or {}).get("release", UNSTAMPED)
        files = files | {"result.json": json_bytes(json.loads(files["result.json"]) | {"release": made_by})}
        shutil.rmtree(self._point(key), ignore_errors=True)
        names = sorted(files, key=lambda name: name == "result.json")
        write_together({self._point(key) / name: files[name] for name in names})
