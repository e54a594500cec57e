"""Recording the calls that lead from a batch of images to the logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ..per_prior import UnsupportedError

# What a model may ask about a tensor without its path depending on the values. `__get__` reads an attribute.
_QUESTIONS = {
    "__get__",
    "__len__",
    "dim",
    "ndimension",
    "numel",
    "size",
    "stride",
    "is_contiguous",
    "is_floating_point",
}


@dataclass(eq=False)
class Node:
    """A tensor that depends on the images. Changing it in place gives a new node."""

    shape: torch.Size
    dtype: torch.dtype


@dataclass(eq=False)
class Call:
    """One of torch's functions, with nodes in place of the tensors that depend on the images."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Node]
    in_place: bool

    @property
    def inputs(self) -> list[Node]:
        return [value for value in tree_leaves((self.args, self.kwargs)) if isinstance(value, Node)]


@dataclass(frozen=True)
class Trace:
    images: Node
    calls: list[Call]
    logits: Node


def tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._nodes = WeakIdKeyDictionary()

    def new_node(self, tensor: Tensor) -> Node:
        self._nodes[tensor] = Node(tensor.shape, tensor.dtype), tensor._version
        return self._nodes[tensor][0]

    def node(self, tensor: Tensor) -> Any:
        """The tensor's node, or the tensor itself if it is a constant."""
        node, version = self._nodes.get(tensor, (tensor, tensor._version))
        if version != tensor._version:
            raise UnsupportedError("a tensor is changed through a view of it")
        return node

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = tensors((args, kwargs := kwargs or {}))
        if not any(value in self._nodes or value.requires_grad for value in given):
            return func(*args, **kwargs)
        recorded, versions = tree_map_only(Tensor, self.node, (args, kwargs)), [value._version for value in given]
        result = func(*args, **kwargs)
        changed = [value for value, version in zip(given, versions, strict=True) if value._version != version]
        if func.__name__ in _QUESTIONS and not tensors(result):
            return result
        if not tensors(result) or any(value is not result or value not in self._nodes for value in changed):
            raise UnsupportedError(f"{func.__name__} reads or changes values in a way that cannot be recorded")
        if not any(value in self._nodes for value in given):
            raise UnsupportedError(f"a parameter is used in {func.__name__}")
        if changed or not any(result is value for value in given):  # Dropout, for one, returns its input.
            outputs = [self.new_node(value) for value in tensors(result)]
            self.calls.append(Call(func, recorded[0], recorded[1], outputs, bool(changed)))
        return result


def trace(logits_of: Callable[[Tensor], Tensor], images: Tensor) -> Trace:
    """Run the model once. Calls that the logits do not depend on are left out."""
    recorder, images = _Recorder(), images.detach().clone()
    start = recorder.new_node(images)
    with torch.no_grad(), recorder:
        logits = logits_of(images)
    end = recorder.node(logits)
    needed, calls = {end}, []
    for call in reversed(recorder.calls):
        if needed.intersection(call.outputs):
            needed.update(call.inputs)
            calls.append(call)
    return Trace(start, calls[::-1], end)
