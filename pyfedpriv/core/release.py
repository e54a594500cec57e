"""Which code made a stored result, so that work which resumes can say that some of it is older."""

from functools import cache
from importlib.metadata import version
from pathlib import Path

from .seeds import digest

UNSTAMPED = "0.1.0"  # What stored no release.
_NO_PART_IN_RESULTS = ("cli", "report")


@cache
def release() -> str:
    """The version, and a digest of the source. So it changes with any fix, though nobody remembers to raise it."""
    root = Path(__file__).parents[1]
    files = [
        path for path in sorted(root.glob("*/**/*.py")) if path.relative_to(root).parts[0] not in _NO_PART_IN_RESULTS
    ]
    return f"{version('pyfedpriv')}+{digest(*(path.read_text('utf-8') for path in files))[:8]}"
