"""All that a plan of a model rests on, and a quick test of whether a training function has changed any of it."""

from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import nn

from ...core.seeds import digest
from .recording import named_tensors

_SETTINGS = (bool, int, float, str, type(None))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_flags = attrgetter("requires_grad", "dtype")


class Survey:
    """Models with the same `key` can share a plan. One that `has_hooks` on its layers must run its own Python."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors = named_tensors(model)
        modules = dict(model.named_modules())
        hooks = [getattr(module, kind) for module in modules.values() if module is not model for kind in _HOOKS]
        self.has_hooks = any(hooks)
        settings = [
            (name, type(module).__qualname__, [item for item in vars(module).items() if isinstance(item[1], _SETTINGS)])
            for name, module in modules.items()
        ]
        self.key = digest(settings, [(name, value.shape, _flags(value)) for name, value in self.tensors.items()])
        tables = [(vars(module), module._parameters, module._buffers, module._modules) for module in modules.values()]
        self._views = [table.values() for table in chain(hooks, *tables)]
        self._objects, self._flags = self._state()

    def _state(self) -> tuple[list[Any], list[Any]]:
        return list(chain.from_iterable(self._views)), list(map(_flags, self.tensors.values()))

    def is_current(self) -> bool:
        """Whether every attribute is still the very same object. It runs at every step."""
        objects, flags = self._state()
        return len(objects) == len(self._objects) and all(map(is_, objects, self._objects)) and flags == self._flags
