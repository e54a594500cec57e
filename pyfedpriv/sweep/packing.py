"""A user's FILE.py:FUNCTION or folder of real pairs, packed to travel to a worker that cannot see the files."""

import io
import modulefinder
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import InputError
from ..core.plugins import load_function
from ..core.references import locate
from ..core.seeds import digest
from ..data.images import hints
from ..data.images.data_bars import sidecars
from ..data.images.pairing import paired
from ..data.images.pairs import check_pairs

_MOST_BYTES = 10**9  # Of real pairs. Every worker holds a copy, and a few pairs are enough.
_INIT = "__init__.py"


class _Finder(modulefinder.ModuleFinder):
    """Follows imports into folders that have no `__init__.py` too, at which the standard one fails."""

    def find_module(self, name: str, path: Any, parent: Any = None) -> Any:
        try:
            return super().find_module(name, path, parent)
        except AttributeError:  # Such a package has no loader.
            folder = next(Path(place, name) for place in path or self.path if Path(place, name).is_dir())
            return None, str(folder), ("", "", modulefinder._PKG_DIRECTORY)  # type: ignore[attr-defined]
        except ImportError:
            if name != "__init__":
                raise
            return io.BytesIO(), str(Path(path[0], _INIT)), ("", "rb", modulefinder._PY_SOURCE)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Packed:
    """Files by their paths in one folder, and the `reference` in that folder that a setting names."""

    reference: str
    sources: dict[str, bytes]

    @classmethod
    def code(cls, reference: Path) -> "Packed":
        """A function's file, and the Python files that it imports from its folder or its package.

        A library that is installed must be so for the workers too, and only its name travels.
        """
        with redirect_stdout(sys.stderr):
            load_function(str(reference))
        source = locate(str(reference))
        file, root, named = source.file.resolve(), source.root, f"{source.module}:{source.function}"
        if source.module and root is None:
            if {"site-packages", "dist-packages"} & set(file.parts) or "." not in source.module:
                return cls(named, {"installed.txt": file.read_bytes()})  # So that the digest follows its changes.
            root = file.parents[source.module.count(".") + (file.stem == "__init__")]
        assert root is not None
        finder = _Finder([str(root)] if source.module else [str(file.parent), str(root)], excludes=["pyfedpriv"])
        if source.module:
            finder.import_hook(source.module)
        else:
            finder.run_script(str(file))
        imported = {name: Path(getattr(module, "__file__", None) or "") for name, module in finder.modules.items()}
        files = {path for path in imported.values() if path.is_file()}
        if source.module or (root != file.parent and file.relative_to(root).parts[0] in imported):
            files |= {path for folder in file.relative_to(root).parents[:-1] for path in (root / folder).glob(_INIT)}
        elif all(path.is_relative_to(file.parent) for path in files):
            root = file.parent
        sources = {path.relative_to(root).as_posix(): path.read_bytes() for path in sorted(files)}
        by_name = source.module and not str(reference).rpartition(":")[0].endswith(".py")
        return cls(named if by_name else f"{file.relative_to(root).as_posix()}:{source.function}", sources)

    @classmethod
    def pairs(cls, folder: Path) -> "Packed":
        """A folder's images and masks, what describes them, and nothing else of it."""
        files = [file for pair in paired(folder).values() for file in pair]
        if sum(file.stat().st_size for file in files) > _MOST_BYTES:
            raise InputError(f"{folder} is past the limit of {_MOST_BYTES / 1e9:g} GB for a sweep. Keep a few pairs.")
        check_pairs(folder)
        files += [sidecar for file in files for sidecar in sidecars(file)]
        sources = {file.relative_to(folder).as_posix(): file.read_bytes() for file in sorted(files)}
        told = hints.read_hints(folder)
        return cls("", sources | ({hints.FILE: told.as_one_file()} if told.files else {}))

    def digest(self) -> str:
        return digest(self.reference, self.sources)

    @contextmanager
    def unpacked(self) -> Iterator[str]:
        """Write the files out, and yield the reference to them. Their modules are then forgotten, as names recur."""
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name).resolve()
            for file, source in self.sources.items():
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                (folder / file).write_bytes(source)
            try:
                yield str(folder / self.reference)
            finally:
                places = {key: _place(module) for key, module in list(sys.modules.items())}
                sys.path[:] = [entry for entry in sys.path if not Path(entry).is_relative_to(folder)]
                for key in [key for key, place in places.items() if place.startswith(str(folder))]:
                    del sys.modules[key]


def _place(module: object) -> str:
    """A module's file, or the folder of a package that has none."""
    attributes = getattr(module, "__dict__", {})
    folders = getattr(attributes.get("__path__"), "_path", attributes.get("__path__"))
    return str(attributes.get("__file__") or (folders[0] if folders and isinstance(folders, list) else ""))
