"""Running a model that saves memory by computing its activations again in the backward pass."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.checkpoint import CheckpointFunction

_lock = threading.Lock()
_open_contexts = 0


def _call(function: Callable[..., Any], preserve_rng_state: bool, *arguments: Any) -> Any:
    return function(*arguments)


@contextmanager
def keeping_activations() -> Iterator[None]:
    """Inside, `torch.utils.checkpoint` with `use_reentrant=True` just calls its function. The values are the same.

    That form hides its layers from autograd's graph, and refuses `autograd.grad`. torch has no switch for it, so its
    autograd function is set aside for as long as any thread is in here.
    """
    global _open_contexts
    with _lock:
        _open_contexts += 1
        CheckpointFunction.apply = _call  # type: ignore[method-assign]
    try:
        yield
    finally:
        with _lock:
            _open_contexts -= 1
            if not _open_contexts:
                del CheckpointFunction.apply  # The class inherits the real one.
