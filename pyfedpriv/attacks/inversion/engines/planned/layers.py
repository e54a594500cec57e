"""Recognising the calls that we have kernels for, and joining neighbours into one layer."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...cpu.direct import Axis
from ..convolutions import pair
from .tracing import Call, Node, Trace, tensors

# A folded normalisation recovers its input from its output, dividing by its weight. Past this ratio of bias to weight,
# that would lose too many digits.
_MOST_BIAS = 100


@dataclass
class Norm:
    """A normalisation, a ReLU, or both. `group` channels share their statistics; with 0, they are stored or absent."""

    x: Node
    group: int = 0
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 0.0
    mean: Tensor | None = None
    variance: Tensor | None = None
    slope: float | None = None
    """The ReLU's slope below zero, if there is one."""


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
    return (
        Norm(input, 1, weight, bias, eps) if training else Norm(input, 0, weight, bias, eps, running_mean, running_var)
    )


def _instance_norm(input: Node, *args: Any, use_input_stats: bool = True, **kwargs: Any) -> Norm:
    kwargs["training"] = use_input_stats
    return _batch_norm(input, *args, **kwargs)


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


def _recognised(call: Call, priors: int) -> Layer:
    # Our kernels work on raw addresses, so this guards memory as well.
    nodes, rule = call.inputs + call.outputs, _RULES.get(call.function)
    images = all(
        len(n.shape) == 4 and n.shape[0] == priors and n.shape.numel() and n.dtype == torch.float32 for n in nodes
    )
    constants = all(value.dtype == torch.float32 for value in tensors((call.args, call.kwargs)))
    if not (rule and images and constants and (len(call.inputs) == 1 or rule in (_add, _cat))):
        return call
    if rule not in (_add, _cat) and not isinstance(call.args[0] if call.args else call.kwargs["input"], Node):
        return call
    return rule(*call.args, **call.kwargs) or call


def _foldable(norm: Norm) -> bool:
    if norm.group or norm.slope:
        return False
    bias = 0 if norm.bias is None else norm.bias.abs()
    return norm.weight is None or bool((_MOST_BIAS * norm.weight.abs() > bias).all())


def _absorb(earlier: Layer, later: Norm) -> bool:
    """Make a normalisation or a ReLU part of the layer that it follows, if that can be done."""
    if isinstance(earlier, Conv) and earlier.folded is None:
        earlier.folded = later if _foldable(later) else None
        return earlier.folded is not None
    norm = earlier.folded if isinstance(earlier, Conv) and not later.slope else earlier
    if isinstance(norm, Norm) and norm.slope is None and later.slope is not None:
        norm.slope = later.slope
        return True
    return False


def layers(trace: Trace) -> list[tuple[Layer, list[Node]]]:
    """The model's layers in order, each with its outputs."""
    uses = Counter([trace.logits, *(node for call in trace.calls for node in call.inputs)])
    found: list[tuple[Layer, list[Node]]] = []
    maker: dict[Node, int] = {}
    for call in trace.calls:
        layer, index = _recognised(call, trace.images.shape[0]), len(found)
        if (
            isinstance(layer, Norm)
            and uses[layer.x] == 1
            and layer.x in maker
            and _absorb(found[maker[layer.x]][0], layer)
        ):
            index = maker[layer.x]
            found[index] = found[index][0], call.outputs
        else:
            found.append((layer, call.outputs))
        maker |= dict.fromkeys(call.outputs, index)
    return found
