"""Finding a Flower app's model, which a mod is never given."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..core.update import State


class Match(NamedTuple):
    model: nn.Module
    keys: dict[str, str]
    """The message's key for each name in the model's state dict."""


class ModelFinder:
    """Finds the modules whose tensors are a message's, among those that hold a parameter which the app uses.

    There may be several, such as a frozen copy beside the one that is trained. The model itself need never be called:
    a Lightning module's step often calls only its layers. Nothing leads from a layer to its owner, so that is looked
    for among all of Python's objects, once for each model that runs.
    """

    def __init__(self, arrays: State) -> None:
        self._shapes = {key: value.shape for key, value in arrays.items()}
        self._seen: dict[int, Tensor] = {}  # It holds them, so that no other tensor gets their ids.
        self.matches: list[Match] = []

    @contextmanager
    def looking(self) -> Iterator[None]:
        with register_module_forward_pre_hook(self._at_forward), register_optimizer_step_pre_hook(self._at_step):
            yield

    def parameters(self) -> list[tuple[str, Tensor]]:
        return [(keys.get(name, ""), value) for model, keys in self.matches for name, value in model.named_parameters()]

    def _at_forward(self, module: nn.Module, _: object) -> None:
        self._find_holders(module.parameters(recurse=False))

    def _at_step(self, optimiser: Optimizer, *_: object) -> None:
        self._find_holders(value for group in optimiser.param_groups for value in group["params"])

    def _find_holders(self, parameters: Iterable[Tensor]) -> None:
        unseen = {id(value): value for value in parameters if id(value) not in self._seen}
        if not unseen:
            return
        self._seen |= unseen
        for module in [thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module)]:
            held = {id(value): value for value in module.parameters()} if "_modules" in vars(module) else {}
            if held.keys() & unseen.keys() and all(module is not match.model for match in self.matches):
                self._seen |= held
                self._match(module)

    def _match(self, module: nn.Module) -> None:
        named = {name: getattr(value, "shape", None) for name, value in module.state_dict().items()}
        numbered = {str(place): shape for place, shape in enumerate(named.values())}  # As in a list of arrays.
        if self._shapes in (named, numbered):
            keys = named if named == self._shapes else numbered
            self.matches.append(Match(module, dict(zip(named, keys, strict=True))))
