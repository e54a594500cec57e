"""Recording the calls that lead from a batch of images to a model's outputs."""

import random
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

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


class UnsupportedError(Exception):
    """The model does something that this way of running it has no rule for."""


@dataclass(eq=False)
class Node:
    """A tensor that depends on the images or on a variable. Changing it in place gives a new node."""

    shape: torch.Size
    dtype: torch.dtype
    channels_last: bool


@dataclass(eq=False)
class Call:
    """One of torch's functions, with nodes in place of the tensors that earlier calls gave."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Node]
    in_place: bool

    @property
    def inputs(self) -> list[Node]:
        return [value for value in tree_leaves((self.args, self.kwargs)) if isinstance(value, Node)]

    @property
    def tensors(self) -> list[Tensor]:
        """Its variables and constants."""
        return tensors((self.args, self.kwargs))


@dataclass(frozen=True)
class Trace:
    """One copy's way from its `images` to its `outputs`, which the model returns in that `structure`."""

    images: Node
    calls: list[Call]
    outputs: list[Node]
    structure: TreeSpec
    draws: bool
    """Whether a call draws random numbers, as dropout does."""


def tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _generator_state(device: torch.device) -> bytes:
    states = [
        torch.get_rng_state(),
        *([torch.cuda.get_rng_state(device)] if torch.cuda.is_initialized() and device.type == "cuda" else []),
    ]
    return b"".join(state.numpy().tobytes() for state in states)


def _python_state() -> Any:
    _, keys, *position = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


class _Recorder(TorchFunctionMode):
    def __init__(self, variables: Collection[Tensor], counters: Collection[Tensor], device: torch.device) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._nodes = WeakIdKeyDictionary()
        self._variables = set(map(id, variables))
        self._counters = set(map(id, counters))
        self._device = device

    def new_node(self, tensor: Tensor) -> Node:
        channels_last = tensor.ndim == 4 and tensor.stride(1) == 1 and not tensor.is_contiguous()
        self._nodes[tensor] = Node(tensor.shape, tensor.dtype, channels_last), tensor._version
        return self._nodes[tensor][0]

    def node(self, tensor: Tensor) -> Any:
        """The tensor's node, or the tensor itself if it is a variable or a constant."""
        node, version = self._nodes.get(tensor, (tensor, tensor._version))
        if version != tensor._version:
            raise UnsupportedError("a tensor is changed through a view of it")
        return node

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = tensors((args, kwargs := kwargs or {}))
        if func.__name__ not in {"add_", *_QUESTIONS} and any(id(value) in self._counters for value in given):
            raise UnsupportedError("the model depends on how many batches it has seen")
        if not any(value in self._nodes or id(value) in self._variables for value in given):
            before, result = _generator_state(self._device), func(*args, **kwargs)
            if _generator_state(self._device) != before:
                raise UnsupportedError(f"{func.__name__} draws random numbers apart from the images")
            return result
        recorded, versions = tree_map_only(Tensor, self.node, (args, kwargs)), [value._version for value in given]
        result = func(*args, **kwargs)
        changed = [value for value, version in zip(given, versions, strict=True) if value._version != version]
        if func in (functional.batch_norm, functional.instance_norm):  # They may update their running statistics.
            changed = []
        if func.__name__ in _QUESTIONS and not tensors(result):
            return result
        if not tensors(result) or any(value is not result or value not in self._nodes for value in changed):
            raise UnsupportedError(f"{func.__name__} reads or changes values in a way that cannot be recorded")
        if changed or not any(result is value for value in given):  # Dropout, for one, may return its input.
            outputs = [self.new_node(value) for value in tensors(result)]
            self.calls.append(Call(func, recorded[0], recorded[1], outputs, bool(changed)))
        return result


def trace(
    model: Callable[[Tensor], Any], images: Tensor, variables: Collection[Tensor], counters: Collection[Tensor] = ()
) -> Trace:
    """Run the model once, and leave the random numbers as they were. Calls that no output depends on are left out.

    The `variables` are those of its tensors that can differ between copies or over time. All others are taken for
    constants, except for the `counters` of batches, which it may only add to.
    """
    recorder, images = _Recorder(variables, counters, images.device), images.detach().clone()
    start, python_state = recorder.new_node(images), _python_state()
    with torch.no_grad(), forked_generators(images.device):
        before = _generator_state(images.device)
        with recorder:
            leaves, structure = tree_flatten(model(images))
        draws = _generator_state(images.device) != before
    if _python_state() != python_state:
        raise UnsupportedError("the model draws random numbers outside torch")
    outputs = [recorder.node(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    if not all(isinstance(node, Node) for node in outputs):
        raise UnsupportedError("the model returns something that it did not compute from the images")
    needed, calls = set(outputs), []
    for call in reversed(recorder.calls):
        if needed.intersection(call.outputs):
            needed.update(call.inputs)
            calls.append(call)
    return Trace(start, calls[::-1], outputs, structure, draws)


def forked_generators(device: torch.device) -> Any:
    """A context after which torch's random numbers, on the host and on that device, are as they were before."""
    return torch.random.fork_rng([device] if device.type == "cuda" and torch.cuda.is_initialized() else [])


def saved_bytes(model: Callable[[Tensor], Any], images: Tensor) -> int:
    """What autograd keeps of a forward pass for its backward pass, besides the parameters."""
    sizes: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, torch.nn.Parameter):
            sizes[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with (
        torch.enable_grad(),
        forked_generators(images.device),
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
    ):
        model(images.detach().requires_grad_())
    return sum(sizes.values())
