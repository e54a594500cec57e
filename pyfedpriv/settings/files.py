"""Settings that users type into a TOML file. Messages follow the file's name."""

import difflib
import tomllib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from ..core.errors import InputError


def refuse_unknown(names: Iterable[str], known: Collection[str], place: str) -> None:
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name, known, 1)
            advice = f"Did you mean {near[0]}?" if near else f"The keys are: {', '.join(sorted(known))}."
            raise InputError(f"there is no key {name!r} {place}. {advice}")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"it cannot be read ({error.strerror}). Check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError("it is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        escape = any(sign in str(error) for sign in ("Unescaped", "hex value"))
        advice = "Write Windows paths in 'single quotes'." if escape else "Retype that line."
        raise InputError(f"it is not valid TOML: {error}. {advice}") from error
