"""Each image's own part of a batch's weight gradients and of BatchNorm's statistics, from one pass through the model.

Only a sample of each layer is computed: `CHANNELS` of its inputs and outputs. This is the plain form, in torch's
own operations. `planned.py` is the same on the engine. Parameters that its rules miss go to `by_autograd.py`.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_weight
from torch.overrides import TorchFunctionMode

from ...core.devices import on_device, tensor_float
from ...core.seeds import stream, torch_stream
from ...core.task import Task
from ...core.update import State
from ...shadow.features import some_channels
from .by_autograd import autograd_gradients, disagreeing, for_comparing

CHANNELS = 32  # Watched of each layer's inputs and outputs, so that time and memory hardly grow with the model's width.
_NORMS = (functional.batch_norm, functional.group_norm)


def sample(weight: Tensor) -> Tensor:
    """The part of a weight, or of a bias, that is computed."""
    return some_channels(weight, *range(min(weight.ndim, 2)), most=CHANNELS).flatten()


def moments(x: Tensor, clients: int = 1) -> Tensor:
    """A row for each image. The mean of a client's rows is its batch's mean, and then its unbiased variance."""
    x = x.detach().reshape(-1, clients, x.shape[1], x[0, 0].numel())
    mean, values = x.mean(3), x.shape[0] * x.shape[3]
    spread = torch.linalg.vector_norm(x - mean.mean(0)[..., None], dim=3).square() / x.shape[3]
    return torch.cat([mean, spread * (values / (values - 1))], 2).flatten(0, 1)


class ImageGradients(TorchFunctionMode):
    """Runs a task's model unchanged, and collects each image's part of the gradients of the named parameters.

    It reads the weights of convolutions and linear layers. With `offsets` it also reads biases, and the scales of
    BatchNorm and GroupNorm. Those are few, but they move far, and so stand out from a defence's noise. If `columns`
    is set, only those of each sample are kept. `norms` names the BatchNorm layers whose `moments` are wanted.

    Call `check` first. The rules are wrong for a layer that computes its weight from its parameters, for one.
    """

    channels = features = CHANNELS  # Sampled along each side of a convolution's weight, and of a linear layer's.

    def __init__(self, task: Task, names: list[str], norms: list[str], offsets: bool = False) -> None:
        super().__init__()
        self.task, self.names, self.norms, self.offsets = task, names, norms, offsets
        self.columns: State | None = None
        self.general: list[str] = []  # The parameters that `check` has handed to autograd.
        self._alone = False  # Whether autograd may take the images one at a time.
        self._names = {id(task.model.get_parameter(name)): name for name in names}
        self._modules = {task.model.get_submodule(name): name for name in norms}
        self._rules: dict[Any, Callable[..., Tensor]] = {
            functional.conv2d: self._conv2d,
            functional.conv_transpose2d: self._conv_transpose2d,
            functional.linear: self._linear,
        }
        self._norm: str | None = None  # The one that is about to run.

    @tensor_float(False)  # Its rounding would hide whether the two agree.
    def check(self, image_shape: tuple[int, ...]) -> None:
        """Compare the rules with autograd on this very model, and leave to autograd what they miss or get wrong.

        Biases and scales that no rule reads stay unread, unless the model trains nothing else.
        """
        device = next(self.task.model.parameters()).device
        images = on_device(stream(0, "rules").random((2, *image_shape), "f"), device)

        def by_autograd(names: list[str], fixed_statistics: bool, alone: bool) -> State:
            with torch_stream(0, "rules"), torch.enable_grad():
                task = for_comparing(self.task, fixed_statistics)
                return autograd_gradients(task, names, images, images, self._sampled, alone)

        rules = ImageGradients(for_comparing(self.task, True), self.names, [], self.offsets)
        rules.channels, rules.features = self.channels, self.features
        by_rules: State = {}
        with torch_stream(0, "rules"), suppress(RuntimeError):  # If the model is at fault, autograd raises it again.
            by_rules, _ = rules(images, images)
        weights = {name for name in self.names if self.task.model.get_parameter(name).ndim > 1} or set(self.names)
        expected = by_autograd([name for name in self.names if name in weights or name in by_rules], True, False)
        unused = {name for name, rows in expected.items() if name not in by_rules and not rows.any()}
        self.general = [name for name in disagreeing(by_rules, expected) if name not in unused]
        self._names = {key: name for key, name in self._names.items() if name in by_rules and name not in self.general}
        if self.general:
            together = by_autograd(self.general, False, False)
            with suppress(RuntimeError, ValueError):  # BatchNorm refuses a single value, for one.
                self._alone = not any(disagreeing(by_autograd(self.general, False, True), together))

    def __call__(self, images: Tensor, labels: Tensor, clients: int = 1) -> tuple[State, State]:
        """The gradients and the moments, by name. Image i belongs to client i % clients, and meets no other's."""
        gradients, statistics = self._by_rules(images, labels, clients)
        return gradients | self.by_autograd(images, labels, clients), statistics

    @torch.enable_grad()
    def by_autograd(self, images: Tensor, labels: Tensor, clients: int = 1) -> State:
        """The gradients of the `general` parameters alone."""
        if not self.general:
            return {}
        batches = [(images[client::clients], labels[client::clients]) for client in range(clients)]
        parts = [autograd_gradients(self.task, self.general, *batch, self._sampled, self._alone) for batch in batches]
        rows = {name: torch.stack([part[name] for part in parts], 1).flatten(0, 1) for name in self.general}
        return rows if self.columns is None else {name: rows[name][:, self.columns[name]] for name in rows}

    def entries(self, name: str) -> Tensor:
        """The flat indices of the entries of a parameter that its rows hold."""
        shape = self.task.model.get_parameter(name).shape
        indices = torch.meshgrid(*map(torch.arange, shape), indexing="ij")  # Views, which take no memory.
        strides = torch.empty(shape, device="meta").stride()
        flat = sum(self._sampled(index).flatten() * stride for index, stride in zip(indices, strides, strict=True))
        assert isinstance(flat, Tensor)
        return flat if self.columns is None else flat[self.columns[name].cpu()]

    def _sampled(self, weight: Tensor) -> Tensor:
        most = self.features if weight.ndim == 2 else self.channels
        return some_channels(weight, *range(min(weight.ndim, 2)), most=most)

    def _by_rules(self, images: Tensor, labels: Tensor, clients: int) -> tuple[State, State]:
        self._images, self._clients = len(images), clients
        self._gradients: State = {}
        self._moments: State = {}
        hooks = [module.register_forward_pre_hook(self._announce) for module in self._modules]
        try:
            with torch.enable_grad():
                with self:
                    logits = self.task.logits(images)
                if logits.requires_grad:
                    by_client = (tensor.unflatten(0, (-1, clients)).unbind(1) for tensor in (logits, labels))
                    losses = [
                        self.task.loss(client_logits.contiguous(), its.contiguous())
                        for client_logits, its in zip(*by_client, strict=True)
                    ]
                    (torch.stack(losses).sum() * (len(images) // clients)).backward()
        finally:
            for hook in hooks:
                hook.remove()
        return self._gradients, self._moments

    def _announce(self, module: torch.nn.Module, inputs: Any) -> None:
        self._norm = self._modules[module]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output, kwargs = self._run(func, args, kwargs or {}), kwargs or {}
        rules: list[tuple[Any, Callable[[Tensor], Tensor]]] = []
        if func in self._rules and len(args) > 1:
            rules.append((args[1], partial(self._rules[func], args[0].detach(), *args[1:], **kwargs)))
            if self.offsets and func is not functional.linear and len(args) > 2:
                rules.append((args[2], partial(self._by_channel, args[2], None)))
        elif self.offsets and func in _NORMS and (scale := kwargs.get("weight")) is not None:
            with torch.no_grad():
                plain = self._run(func, args, kwargs | {"weight": None, "bias": None})
            rules += [
                (parameter, partial(self._by_channel, parameter, by))
                for parameter, by in [(scale, plain), (kwargs["bias"], None)]
            ]
        # An image may fill several rows in a run, as the windows of a Swin transformer do.
        if (rules := [rule for rule in rules if id(rule[0]) in self._names]) and len(output) % self._images == 0:
            if not output.requires_grad:  # The backward pass ends here, and computes no shared weight gradient.
                output = output + output.new_zeros((), requires_grad=True)
            output.register_hook(partial(self._collect, rules))
        return output

    def _collect(self, rules: list[tuple[Tensor, Callable[..., Tensor]]], gradient: Tensor) -> None:
        while rules:  # Emptied, so that each layer's input is freed as the backward pass goes.
            parameter, rule = rules.pop()
            name, rows = self._names[id(parameter)], rule(gradient=gradient)
            if len(rows) > self._images:
                rows = rows.unflatten(0, (self._images, -1)).sum(1)
            self._gradients[name] = self._gradients[name] + rows if name in self._gradients else rows

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is not functional.batch_norm or not kwargs["training"]:
            return func(*args, **kwargs)
        name, self._norm = self._norm, None
        output, batch_moments = self._batch_norm(*args, **kwargs)
        if name is not None:
            self._moments[name] = batch_moments
        return output

    def _batch_norm(self, x: Tensor, *running: Any, **named: Any) -> tuple[Tensor, Tensor]:
        """The output and the moments. Each client's channels count as channels of their own."""
        if (clients := self._clients) == 1:
            return functional.batch_norm(x, *running, **named), moments(x)
        named |= {key: named[key].repeat(clients) for key in ("weight", "bias") if named[key] is not None}
        output = functional.batch_norm(x.reshape(len(x) // clients, -1, *x.shape[2:]), None, None, **named)
        # Not a view, which a model could not change in place without a copy in the backward pass.
        return torch.ops.aten._unsafe_view(output.contiguous(), x.shape), moments(x, clients)

    def _kept(self, parameter: Tensor, samples: Tensor) -> Tensor:
        rows = samples.flatten(1)
        return rows if self.columns is None else rows[:, self.columns[self._names[id(parameter)]]]

    def _convolution(
        self, fine: Tensor, coarse: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any
    ) -> Tensor:
        """Each image's weight gradient, as one convolution in which every image is a group."""
        count, groups, kernel = len(fine), fine.shape[1] // weight.shape[1], weight.shape[2:]
        if groups == 1:
            fine, coarse = (some_channels(side, 1, most=self.channels) for side in (fine, coarse))
        if isinstance(padding, str):
            reach = np.multiply(dilation, np.subtract(kernel, 1)) * (padding == "same")
            fine, padding = functional.pad(fine, [int(r + end) // 2 for r in reach[::-1] for end in (0, 1)]), 0
        shape = (count * coarse.shape[1], fine.shape[1] // groups, *kernel)
        gradients = conv2d_weight(
            fine.flatten(0, 1)[None], shape, coarse.flatten(0, 1)[None], stride, padding, dilation, count * groups
        )
        return self._kept(weight, some_channels(gradients.unflatten(0, (count, -1)), 1, 2, most=self.channels))

    def _conv2d(
        self, input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
        groups: int = 1, *, gradient: Tensor,
    ) -> Tensor:  # fmt: skip
        return self._convolution(input, gradient, weight, stride, padding, dilation)

    def _conv_transpose2d(
        self, input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0,
        output_padding: Any = 0, groups: int = 1, dilation: Any = 1, *, gradient: Tensor,
    ) -> Tensor:  # fmt: skip
        return self._convolution(gradient, input, weight, stride, padding, dilation)

    def _linear(self, input: Tensor, weight: Tensor, bias: Any = None, *, gradient: Tensor) -> Tensor:
        outputs, inputs = (some_channels(side, -1, most=self.features) for side in (gradient, input))
        outputs, inputs = (side.reshape(self._images, -1, side.shape[-1]) for side in (outputs, inputs))
        return self._kept(weight, outputs.mT @ inputs)

    def _by_channel(self, parameter: Tensor, factor: Tensor | None, *, gradient: Tensor) -> Tensor:
        weighted = some_channels(gradient, 1, most=CHANNELS) * (
            1 if factor is None else some_channels(factor, 1, most=CHANNELS)
        )
        return self._kept(parameter, weighted.reshape(*weighted.shape[:2], -1).sum(2))
