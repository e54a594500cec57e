"""Recognising the calls that we have kernels for, and joining neighbours into one layer."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.geometry import Axis
from .grouped import pair
from .tracing import Call, Node, Trace

# A folded normalisation recovers its input from its output, dividing by its weight. Past this ratio of bias to weight,
# that would lose too many digits.
_MOST_BIAS = 100


@dataclass
class Norm:
    """A normalisation, a residual sum and a ReLU, or some of these. `NormOperands` explains the fields."""

    x: Node
    group: int = 0
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 0.0
    mean: Tensor | None = None
    variance: Tensor | None = None
    pooled: bool = False
    momentum: float | None = None
    addend: Node | None = None
    slope: float | None = None

    @property
    def normalises(self) -> bool:
        return self.group > 0 or self.mean is not None


@dataclass
class Conv:
    x: Node
    weight: Tensor
    bias: Tensor | None
    axes: tuple[Axis, Axis]
    transposed: bool
    folded: Norm | None = None


@dataclass
class Pool:
    x: Node


@dataclass
class Resample:
    x: Node
    vertical: Tensor
    horizontal: Tensor


@dataclass
class Add:
    terms: tuple[Node, Node]


@dataclass
class Concatenate:
    parts: list[Node]


Layer = Norm | Conv | Pool | Resample | Add | Concatenate | Call

# The functions below take the arguments of their namesakes in torch, and give None if our kernels do not fit.


def _conv2d(
    input: Node,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    transposed: bool = False,
) -> Conv | None:
    reach = [step * (side - 1) for side, step in zip(weight.shape[2:], pair(dilation), strict=True)]
    if groups != 1 or (padding == "same" and any(length % 2 for length in reach)):
        return None
    padding = [length // 2 for length in reach] if padding == "same" else 0 if padding == "valid" else padding
    vertical, horizontal = map(Axis, weight.shape[2:], pair(stride), pair(padding), pair(dilation))
    return Conv(input, weight, bias, (vertical, horizontal), transposed)


def _conv_transpose2d(
    input: Node,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Conv | None:
    return _conv2d(input, weight, bias, stride, padding, dilation, groups, transposed=True)


def _batch_norm(
    input: Node,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Norm:
    updating = float(momentum) if training and running_mean is not None else None
    return Norm(input, int(training), weight, bias, eps, running_mean, running_var, pooled=True, momentum=updating)


def _instance_norm(input: Node, *args: Any, use_input_stats: bool = True, **kwargs: Any) -> Norm | None:
    kwargs["training"] = use_input_stats
    norm = _batch_norm(input, *args, **kwargs)
    return replace(norm, pooled=False) if norm.momentum is None else None


def _group_norm(
    input: Node, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Norm:
    return Norm(input, input.shape[1] // num_groups, weight, bias, eps)


def _leaky_relu(input: Node, negative_slope: float = 0.01, inplace: bool = False) -> Norm:
    return Norm(input, slope=float(negative_slope))


def _relu(input: Node, inplace: bool = False) -> Norm:
    return _leaky_relu(input, 0)


def _max_pool2d(
    input: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Pool | None:
    halving = list(map(pair, (kernel_size, stride or kernel_size, padding, dilation))) == list(map(pair, (2, 2, 0, 1)))
    return Pool(input) if halving and not ceil_mode else None


def _interpolate(input: Node, size: Any = None, scale_factor: Any = None, **options: Any) -> Resample:
    """Each axis's matrix is what torch makes of narrow images, each with a single bright row."""
    matrices = []
    for axis, length in enumerate(input.shape[2:]):
        sizes = None if size is None else (int(np.broadcast_to(size, 2)[axis]), 2)
        scales = None if scale_factor is None else (float(np.broadcast_to(scale_factor, 2)[axis]), 1.0)
        rows = torch.eye(length)[None, :, :, None].repeat(1, 1, 1, 2)
        mixed = functional.interpolate(rows, sizes, scales, **options)
        matrices.append(mixed[0, :, :, 0].T)
    return Resample(input, *matrices)


def _add(input: Any, other: Any, alpha: float = 1) -> Add | None:
    fits = isinstance(input, Node) and isinstance(other, Node) and input.shape == other.shape and alpha == 1
    return Add((input, other)) if fits else None


def _cat(tensors: Any, dim: int = 0, axis: int = 0) -> Concatenate | None:
    fits = (dim or axis) in (1, -3) and all(isinstance(part, Node) for part in tensors)
    return Concatenate(list(tensors)) if fits else None


_RULES: dict[Any, Callable[..., Layer | None]] = {
    functional.conv2d: _conv2d,
    functional.conv_transpose2d: _conv_transpose2d,
    functional.batch_norm: _batch_norm,
    functional.instance_norm: _instance_norm,
    functional.group_norm: _group_norm,
    functional.leaky_relu: _leaky_relu,
    functional.interpolate: _interpolate,
    **dict.fromkeys([functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_], _relu),
    **dict.fromkeys([functional.max_pool2d, torch.max_pool2d], _max_pool2d),
    **dict.fromkeys([torch.add, Tensor.add, Tensor.add_], _add),
    **dict.fromkeys([torch.cat, torch.concat, torch.concatenate], _cat),
}


def _recognised(call: Call, batch: int) -> Layer:
    # Our kernels work on raw addresses, so this guards memory as well.
    nodes, rule = call.inputs + call.outputs, _RULES.get(call.function)
    are_images = all(
        len(node.shape) == 4 and node.shape[0] == batch and node.shape.numel() and node.dtype == torch.float32
        for node in nodes
    )
    are_floats = all(value.dtype == torch.float32 for value in call.tensors)
    if not (rule and are_images and are_floats and (len(call.inputs) == 1 or rule in (_add, _cat))):
        return call
    if rule not in (_add, _cat) and not isinstance(call.args[0] if call.args else call.kwargs["input"], Node):
        return call
    return rule(*call.args, **call.kwargs) or call


def _foldable(norm: Norm, steady: bool) -> bool:
    if norm.group or norm.slope or (norm.normalises and not steady):
        return False
    bias = 0 if norm.bias is None else norm.bias.abs()
    return norm.weight is None or bool((_MOST_BIAS * norm.weight.abs() > bias).all())


def _joined(earlier: Layer, later: Layer, link: Node, folds: bool, steady: bool) -> Layer | None:
    """One layer that does the work of both, if there is one. The `link` leads from the earlier to the later."""
    is_relu = isinstance(later, Norm) and not later.normalises
    match earlier, later:
        case Conv(folded=None), Norm() if folds and _foldable(later, steady):
            return replace(earlier, folded=later)
        case Conv(folded=Norm(slope=None) as norm), Norm(slope=0) if is_relu:
            return replace(earlier, folded=replace(norm, slope=0.0))
        case Norm(slope=None), Norm() if is_relu:
            return replace(earlier, slope=later.slope)
        case Norm(slope=None, addend=None), Add(terms=(first, second)):
            return replace(earlier, addend=second if first is link else first)
        case Add(terms=(first, second)), Norm() if is_relu:
            return replace(later, x=first, addend=second)
    return None


def layers(
    trace: Trace, variables: Collection[Tensor] = (), *, kernels: bool = True, folds: bool = True, steady: bool = True
) -> list[tuple[Layer, list[Node]]]:
    """The model's layers in order, each with its outputs. Without `kernels`, all calls are left to torch.

    If the kernels can do so, ReLU `folds` into a convolution. So do stored statistics, if the weights are `steady`.
    A variable that is used twice is left to torch, since each kernel lays out its weights in a way of its own.
    """
    uses = Counter([*trace.outputs, *(node for call in trace.calls for node in call.inputs)])
    variable_uses = Counter(id(value) for call in trace.calls for value in call.tensors)
    tied = {id(value) for value in variables if variable_uses[id(value)] > 1}
    makers: dict[Node, tuple[Layer, list[Node]]] = {}  # Under each layer's first output, in the order of running.
    for call in trace.calls:
        is_ours = kernels and not any(id(value) in tied for value in call.tensors)
        layer = _recognised(call, trace.images.shape[0]) if is_ours else call
        for link in call.inputs:
            if uses[link] == 1 and link in makers and (both := _joined(makers[link][0], layer, link, folds, steady)):
                layer = both
                del makers[link]
                break
        makers[call.outputs[0]] = layer, call.outputs
    return list(makers.values())
