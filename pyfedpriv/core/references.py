"""Finding the code that FILE.py:FUNCTION or package.module:FUNCTION names."""

import ast
import importlib.util
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .errors import InputError


@dataclass(frozen=True)
class Source:
    """A function's file. `root` is the folder from which its package is imported, or None if it is installed.

    `module` is the name to import it by. A script has none, and is run as Python would run it.
    """

    file: Path
    function: str
    root: Path | None
    module: str | None


def is_reference(text: object) -> bool:
    """Whether a setting names code. A module may follow a folder, in which it is looked for first."""
    if not isinstance(text, str):
        return False
    place, _, function = text.rpartition(":")
    return ".py:" in text or all(part.isidentifier() for part in [*Path(place).name.split("."), function])


def _relative_levels(file: Path) -> int:
    """The most dots that an import in the file begins with."""
    with suppress(SyntaxError, ValueError, OSError):  # Running the file will tell.
        imports = [node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.ImportFrom)]
        return max((node.level for node in imports), default=0)
    return 0


def _of_file(file: Path, function: str) -> Source:
    resolved, levels = file.resolve(), _relative_levels(file)
    root = resolved.parents[min(levels, len(resolved.parents) - 1)]
    while root.name.isidentifier() and any((folder / "__init__.py").is_file() for folder in (root, root.parent)):
        root = root.parent
    parts = resolved.relative_to(root).with_suffix("").parts
    return Source(file, function, root, ".".join(parts).removesuffix(".__init__") if levels else None)


def _of_module(folder: Path, module: str, function: str) -> Source | None:
    place = folder.joinpath(*module.split("."))
    for file in (place / "__init__.py", place.with_suffix(".py")):
        if file.is_file():
            return Source(file, function, folder.resolve(), module) if "." in module else _of_file(file, function)
    top, *inner = module.split(".")
    spec = None
    with suppress(ValueError):
        spec = importlib.util.find_spec(top)  # Given the whole name, it would run the packages on the way.
    for location in spec.submodule_search_locations or () if spec and inner else ():
        place = Path(location, *inner)
        for file in (place / "__init__.py", place.with_suffix(".py")):
            if file.is_file():
                return Source(file, function, None, module)
    return Source(Path(spec.origin), function, None, module) if spec and spec.origin and not inner else None


def locate(reference: str) -> Source:
    """Nothing is run."""
    place, _, function = reference.rpartition(":")
    if not is_reference(reference) or not function.isidentifier():
        raise InputError(
            f"{reference!r} does not name a function. Write it as FILE.py:FUNCTION or package.module:FUNCTION."
        )
    path = Path(place)
    if place.endswith(".py"):
        if not path.is_file():
            raise InputError(f"{place} does not exist. Check the path in {reference!r}.")
        return _of_file(path, function)
    if source := _of_module(path.parent, path.name, function):
        return source
    raise InputError(
        f"There is no module {path.name} in {path.parent.resolve()}, and none is installed. Check {reference!r}, or "
        "write it as FILE.py:FUNCTION."
    )
