"""Users' own code, named as FILE.py:FUNCTION or package.module:FUNCTION."""

import hashlib
import importlib.util
import multiprocessing.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import ComputationError, InputError
from .references import locate

MODULE_PREFIX = "_pyfedpriv_user_"  # Of the modules that users' files are run as.


def describe(error: BaseException) -> str:
    """An exception from code that is not ours, in one line."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}".removesuffix(": ")


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Report any failure inside as bad input, since it is the user's code that runs there."""
    try:
        yield
    except (InputError, ComputationError, MemoryError):
        raise
    except Exception as error:
        if type(error).__name__ == "OutOfMemoryError":  # torch's, which is no MemoryError. A smaller chunk may help.
            raise
        raise InputError(f"{what} ({describe(error)}).") from error


def _private_name(path: Path) -> str:
    return MODULE_PREFIX + hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]


def _add_to_path(folder: Path | str) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _run_script(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_private_name(path), path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Not through the loader, whose bytecode cache misses an edit made within the same second.
    exec(compile(path.read_bytes(), str(path), "exec"), module.__dict__)
    # A process that the script spawns, such as a DataLoader's worker, imports its classes by the module's name.
    code = "with open(__file__, 'rb') as _file:\n    exec(compile(_file.read(), __file__, 'exec'))"
    folder = multiprocessing.util.get_temp_dir()
    Path(folder, f"{spec.name}.py").write_text(f"__file__ = {str(path.resolve())!a}\n{code}\n")
    _add_to_path(folder)
    return module


def _import(module: str, root: Path | None) -> ModuleType:
    """Import a module below `root`. If the name of its package is another's already, it gets a private one."""
    importlib.invalidate_caches()
    top, dot, inner = module.partition(".")
    if root is not None:
        package, spec = root / top, importlib.util.find_spec(top)
        places = [Path(place).resolve() for place in (spec and spec.submodule_search_locations) or ()]
        if places != [package] and (top := _private_name(package)) not in sys.modules:
            sys.modules[top] = private = ModuleType(top)
            private.__path__, private.__package__ = [str(package)], top
            if (initialiser := package / "__init__.py").is_file():
                private.__file__ = str(initialiser)
                exec(compile(initialiser.read_bytes(), str(initialiser), "exec"), vars(private))
    return importlib.import_module(top + dot + inner)


def load_function(reference: str) -> Callable[..., Any]:
    """The function that a reference names.

    A file is run as Python would run a script, so it can import its neighbours, and the package that it lies in. One
    with relative imports is imported as a part of that package.
    """
    source = locate(reference)
    if source.module is None:
        _add_to_path(source.file.resolve().parent)
    if source.root is not None:
        _add_to_path(source.root)
    with blaming(f"{source.file} failed to load"):
        try:
            module = _import(source.module, source.root) if source.module else _run_script(source.file)
        except SystemExit as error:
            raise InputError(
                f"{source.file} exits when it is loaded. Keep a script's own work, such as reading its arguments, "
                'under `if __name__ == "__main__":`.'
            ) from error
        function = getattr(module, source.function, None)
    if not callable(function):
        raise InputError(f"{source.file} defines no function called {source.function}. Check the name after the colon.")
    return function
