"""`ImageGradients` with our kernels in place of torch's, for the layers that they fit."""

import dataclasses
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from ....core.apart import copied
from ..gradients import ImageGradients, sample
from .entries import Entries, Pair
from .normalisation import BatchNorm
from .vectors import WIDTH
from .winograd import GROWTH, Winograd, transformed


def _pair(value: Any) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _is_images(x: Tensor) -> bool:
    """The kernels work on raw addresses, so this guards memory as well."""
    return x.ndim == 4 and x.dtype == torch.float32 and x.numel() > 0


class KernelGradients(ImageGradients):
    """Takes one client at a time. Winograd's weights may fill `room` bytes, and narrow layers come first."""

    def __init__(self, plain: ImageGradients, room: float) -> None:
        super().__init__(plain.task, plain.names, plain.norms, plain.offsets)
        self.columns, self._suitable = plain.columns, set()
        for weight in sorted(plain.task.model.parameters(), key=Tensor.numel):
            fits = weight.shape[2:] == (3, 3) and weight.shape[0] % WIDTH == weight.shape[1] % WIDTH == 0
            if fits and (room := room - GROWTH * weight.nbytes) >= 0:
                self._suitable.add(id(weight))
        self._transformed: dict[int, tuple[Tensor, Tensor]] = {}
        self._entries: dict[Any, Entries] = {}

    def twin(self) -> Self:
        """The same for another thread. Its model is a copy that shares the weights."""
        task = dataclasses.replace(self.task, model=copied(self.task.model, share_weights=True))
        twin = type(self)(ImageGradients(task, self.names, self.norms, self.offsets), 0)
        twin.columns, twin._suitable = self.columns, self._suitable
        twin._transformed, twin._entries = self._transformed, self._entries
        return twin

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._convolved(*args, **kwargs) if func is functional.conv2d else super()._run(func, args, kwargs)

    def _convolved(
        self, input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:  # fmt: skip
        usual = _pair(stride) == _pair(dilation) == (1, 1) and (padding == "same" or _pair(padding) == (1, 1))
        if usual and id(weight) in self._suitable and _is_images(input) and input.shape[1] == weight.shape[1]:
            if id(weight) not in self._transformed:
                self._transformed[id(weight)] = transformed(weight)
            output = Winograd.apply(input, self._transformed[id(weight)])
            return output if bias is None else output.add_(bias[:, None, None])
        if _pair(stride) != (1, 1) and weight.shape[2:] == (1, 1):
            input = input.contiguous()  # With channels last, torch 2.13 corrupts memory in this one's backward pass.
        return functional.conv2d(input, weight, bias, stride, padding, dilation, groups)

    def _batch_norm(self, x: Tensor, *running: Any, **named: Any) -> tuple[Tensor, Tensor]:
        weight, bias = named["weight"], named["bias"]
        if not _is_images(x) or any(each is not None and each.requires_grad for each in (weight, bias)):
            return super()._batch_norm(x, *running, **named)
        return BatchNorm.apply(
            x, 1 if weight is None else weight.numpy(), 0 if bias is None else bias.numpy(), named["eps"]
        )

    def _convolution(
        self, fine: Tensor, coarse: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any
    ) -> Tensor:
        whole = _is_images(fine) and fine.shape[1] == weight.shape[1] and not isinstance(padding, str)
        pointwise = whole and (weight.shape[2:], _pair(stride), _pair(padding)) == ((1, 1), (1, 1), (0, 0))
        if pointwise and len(weight) % WIDTH:  # As a segmenter's last layer is.
            return self._linear(fine.movedim(1, -1), weight, gradient=coarse.movedim(1, -1))
        name = self._names[id(weight)]
        if not whole or len(weight) % WIDTH or self.columns is None:
            return super()._convolution(fine, coarse, weight, stride, padding, dilation)
        if not len(self.columns[name]):
            return fine.new_empty((len(fine), 0))
        geometry = (fine.shape[1:], _pair(stride), _pair(padding), _pair(dilation))
        if (key := (name, geometry)) not in self._entries:
            axes = torch.meshgrid(*map(torch.arange, weight.shape), indexing="ij")
            self._entries[key] = Entries([sample(axis)[self.columns[name]].numpy() for axis in axes], *geometry)
        return self._entries[key](fine, coarse)
