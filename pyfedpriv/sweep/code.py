"""A user's FILE.py:FUNCTION, packed to travel to a worker that cannot see the file."""

import modulefinder
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..core.plugins import load_function, split_reference


@dataclass(frozen=True)
class Code:
    """A function's file, and the Python files in and below its folder that it imports."""

    reference: str
    sources: dict[str, bytes]

    @classmethod
    def read(cls, reference: str) -> "Code":
        load_function(reference)
        path, function = split_reference(reference)
        path = path.resolve()
        finder = modulefinder.ModuleFinder([str(path.parent)], excludes=["pyfedpriv"])
        finder.run_script(str(path))
        files = sorted(Path(file) for module in finder.modules.values() if (file := getattr(module, "__file__", None)))
        sources = {file.relative_to(path.parent).as_posix(): file.read_bytes() for file in files}
        return cls(f"{path.name}:{function}", sources)

    @contextmanager
    def unpacked(self) -> Iterator[str]:
        """Write the files out, and yield their FILE.py:FUNCTION. Their modules are then forgotten, as names recur."""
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
