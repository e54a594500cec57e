"""FedLEx's guidance for optimisers that are not ours: each entry's step is multiplied by its factor.

The optimiser takes its usual step, and a hook then moves each entry part of the way back. So it works with any
optimiser and any schedule, and their own state is as it would be without guidance.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from ..core.errors import ComputationError, InputError
from ..core.update import State

Named = Callable[[], Iterable[tuple[str, Tensor]]]
"""Gives the model's parameters by name. It is asked at each step, since moving a model may replace them."""

_STEERED = WeakKeyDictionary[Optimizer, tuple[RemovableHandle, ...]]()


class _Hooks:
    """The hooks around an optimiser's step. Parameters that the guidance does not name step as usual."""

    def __init__(self, named: Named, guidance: State) -> None:
        self._named, self._guidance, self.steered = named, guidance, False
        self._before: dict[int, list[tuple[Tensor, Tensor, Tensor]]] = {}

    def before(self, optimiser: Optimizer, *_: object) -> None:
        optimised = {id(value) for group in optimiser.param_groups for value in group["params"]}
        # An optimiser that wraps another calls its step inside its own, and only the inner one is guided.
        self._before = {
            id(optimiser): [
                (value, value.detach().clone(), self._guidance[name])
                for name, value in self._named()
                if id(value) in optimised and name in self._guidance
            ]
        }

    @torch.no_grad()
    def after(self, optimiser: Optimizer, *_: object) -> None:
        for value, previous, factors in self._before.pop(id(optimiser), ()):
            value.copy_(previous.lerp_(value, factors.to(value)))
            self.steered = True


def _innermost(optimiser: Optimizer) -> Optimizer:
    """The optimiser that takes the step. One that wraps it, such as Opacus's, often runs no hooks."""
    inner = [value for value in vars(optimiser).values() if isinstance(value, Optimizer) and value is not optimiser]
    return _innermost(inner[0]) if inner else optimiser


def steer(optimiser: Optimizer, model: nn.Module, guidance: State) -> None:
    """Guide every later step of one optimiser, by what the dict `guidance` then holds. A second call replaces it."""
    optimiser = _innermost(optimiser)
    if not hasattr(optimiser, "_optimizer_step_pre_hooks"):
        raise InputError(f"{type(optimiser).__name__} runs no hooks, so it cannot be guided. Give a torch optimiser.")
    for handle in _STEERED.get(optimiser, ()):
        handle.remove()
    hooks = _Hooks(model.named_parameters, guidance)
    _STEERED[optimiser] = optimiser.register_step_pre_hook(hooks.before), optimiser.register_step_post_hook(hooks.after)


@contextmanager
def steering(named: Named, guidance: State | None, who: str) -> Iterator[None]:
    """Guide every torch optimiser that steps inside. Training by other means is refused, as it would go unguided."""
    if guidance is None:
        yield
        return
    hooks = _Hooks(named, guidance)
    with register_optimizer_step_pre_hook(hooks.before), register_optimizer_step_post_hook(hooks.after):
        yield
    if not hooks.steered:
        raise ComputationError(
            f"{who} took no step of a torch optimiser on the model's own parameters, so the guidance cannot apply. "
            "Use one, or set algorithm to fedavg."
        )
