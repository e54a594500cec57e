"""How long work reports its progress. The library itself prints nothing."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the steps done and the steps in all."""

Log = Callable[[str], None]
"""Called with a sentence, by work that waits on other hosts."""


def silent(stage: str, done: int, total: int) -> None:
    """The default `Progress`."""
