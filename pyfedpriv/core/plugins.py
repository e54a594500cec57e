"""Users' own code, named as FILE.py:FUNCTION."""

import hashlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import ComputationError, InputError

MODULE_PREFIX = "_pyfedpriv_user_"  # Of the modules that users' files are run as.


def split_reference(reference: str) -> tuple[Path, str]:
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise InputError(f"{reference!r} does not name a function. Write it as FILE.py:FUNCTION.")
    if not Path(file).is_file():
        raise InputError(f"{file} does not exist. Check the path in {reference!r}.")
    return Path(file), name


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


def load_function(reference: str) -> Callable[..., Any]:
    """Run the file, as Python would run a script (it can import its neighbours), and return the function."""
    path, name = split_reference(reference)
    place = hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]
    spec = importlib.util.spec_from_file_location(MODULE_PREFIX + place, path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    with blaming(f"{path} failed to load"):
        try:
            # Not through the loader, whose bytecode cache misses an edit made within the same second.
            exec(compile(path.read_bytes(), str(path), "exec"), module.__dict__)
        except SystemExit as error:
            raise InputError(
                f"{path} exits when it is loaded. Keep a script's own work, such as reading its arguments, under "
                '`if __name__ == "__main__":`.'
            ) from error
    function = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{path} defines no function called {name}. Check the name after the colon.")
    return function
