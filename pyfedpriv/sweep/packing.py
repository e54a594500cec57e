"""A user's FILE.py:FUNCTION or folder of real pairs, packed to travel to a worker that cannot see the files."""

import modulefinder
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import InputError
from ..core.plugins import load_function, split_reference
from ..core.seeds import digest
from ..data import hints
from ..data.data_bars import sidecars
from ..data.pairing import paired
from ..data.pairs import check_pairs

_MOST_BYTES = 10**9  # Of real pairs. Every worker holds a copy, and a few pairs are enough.


@dataclass(frozen=True)
class Packed:
    """Files by their paths in one folder, and the `reference` in that folder that a setting names."""

    reference: str
    sources: dict[str, bytes]

    @classmethod
    def code(cls, reference: Path) -> "Packed":
        """A function's file, and the Python files in and below its folder that it imports."""
        with redirect_stdout(sys.stderr):
            load_function(str(reference))
        path, function = split_reference(str(reference))
        path = path.resolve()
        finder = modulefinder.ModuleFinder([str(path.parent)], excludes=["pyfedpriv"])
        finder.run_script(str(path))
        files = sorted(Path(file) for module in finder.modules.values() if (file := getattr(module, "__file__", None)))
        sources = {file.relative_to(path.parent).as_posix(): file.read_bytes() for file in files}
        return cls(f"{path.name}:{function}", sources)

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
                sys.path[:] = [entry for entry in sys.path if entry != str(folder)]
                for key, module in list(sys.modules.items()):
                    if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder)):
                        del sys.modules[key]
