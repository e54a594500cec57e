"""What all figures share. They are drawn without pyplot, so they need no screen and keep no global state."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib
from matplotlib.figure import Figure


@contextmanager
def drawing() -> Iterator[None]:
    """Users' names stay text, even with dollar signs, and a letter that the font lacks is no cause for a warning."""
    style = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
    with matplotlib.rc_context(style), warnings.catch_warnings(action="ignore", category=UserWarning):  # type: ignore[arg-type]
        yield


def png(figure: Figure, dpi: int = 110) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi, metadata={"Software": None})
    return buffer.getvalue()
