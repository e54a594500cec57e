"""Turning a model's layers into a forward pass and its backward pass, with the kernels of either side.

Each layer adds its forward launches to the program, and leaves a function that adds its backward launches. Nothing is
overwritten: every result is a new image, and the program finds out which of them can share memory.
"""

from collections.abc import Callable, Collection, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.images import Buffer, Image
from ..kernels.operands import Address, NormGradients, NormOperands
from .layers import Add, Concatenate, Conv, Layer, Norm, Pool, Resample
from .parameters import Rows
from .per_sample import SampleGradients
from .torch_calls import Slot, TorchCall
from .tracing import Call, Node, Trace, UnsupportedError


class Passes:
    """A forward and a backward pass at some `weights`. `Plan.add_passes` explains the other arguments."""

    def __init__(
        self,
        name: str,
        kernels: ModuleType,
        program: Any,
        trace: Trace,
        weights: Rows,
        gradients: Rows | SampleGradients | None,
        *,
        to_images: bool,
        keeps_choices: bool,
        replayed: "Passes | None",
        observed: Collection[Tensor],
    ) -> None:
        self._name, self._kernels, self._program, self._trace = name, kernels, program, trace
        self._weights, self._layout, self._results = weights, weights.layout, gradients
        self._keeps_choices = keeps_choices or replayed is not None
        self._replayed: dict[Node, Any] = replayed._choosers if replayed else {}
        self._choosers: dict[Node, Any] = {}
        self._observed = set(map(id, observed))
        self.moments: dict[int, tuple[Image, Tensor]] = {}
        """By the id of an observed layer's weight: its input, and each picture's mean and variance in each channel."""
        # A node is an image, a slot or both, as the layers that use it require.
        self._images: dict[Node, Image] = {}
        self._slots: dict[Node, Slot] = {trace.images: Slot()}
        self._gradients: dict[Buffer, Buffer] = {}
        self._written: set[str] = set()
        self._tape: list[tuple[str, Callable[[], None]]] = []
        self._differentiated = {trace.images} if to_images else set()
        for call in trace.calls:
            if self._differentiated.intersection(call.inputs) or any(map(self._is_trained, call.tensors)):
                self._differentiated.update(call.outputs)

    def build(self, layers: list[tuple[Layer, list[Node]]]) -> None:
        self._program.stage = f"{self._name} forward"
        for layer, outputs in layers:
            name = self._layout.name(getattr(layer, "weight", None)).removesuffix(".weight")
            self._program.label = f"{type(layer).__name__} {name}".strip()
            if isinstance(layer, Call):
                self._call(layer)
            else:
                self._images[outputs[0]] = self._layer(layer, outputs[0])
        self._program.label = "Outputs"
        self._outputs = [self._slot(node) for node in self._trace.outputs]
        self._program.stage = f"{self._name} backward"
        while self._tape:
            self._program.label, differentiate = self._tape.pop()
            differentiate()

    def forward(self, images: Tensor) -> list[Tensor]:
        """The model's outputs. Here and below, tensors have a first axis of copies, which may be fewer than planned."""
        self._slots[self._trace.images].value = self._filled(images.detach())
        self._program.run(f"{self._name} forward", len(images))
        return [slot.value.detach()[: len(images)] for slot in self._outputs]

    def backward(self, gradients: Sequence[Tensor]) -> Tensor | None:
        """From the outputs' gradients, write those of the variables. Returns that of the images, if it is planned."""
        filled = [self._filled(gradient) for gradient in gradients]
        self._program.scale_gradients(filled)
        for node, slot, gradient in zip(self._trace.outputs, self._outputs, filled, strict=True):
            if node in self._differentiated:
                slot.add_gradient(gradient)
        self._program.run(f"{self._name} backward", len(gradients[0]))
        if self._trace.images not in self._differentiated:
            return None
        return self._slots[self._trace.images].take_gradient()[: len(gradients[0])]

    def _filled(self, values: Tensor) -> Tensor:
        missing = self._program.copies - len(values)
        return functional.pad(values, (0, 0) * (values.ndim - 1) + (0, missing)) if missing else values

    def _is_trained(self, tensor: Tensor | None) -> bool:
        return self._results is not None and self._layout.is_trained(tensor)

    def _on_the_way_back(self, output: Node, differentiate: Callable[[], None]) -> None:
        if output in self._differentiated:
            self._tape.append((self._program.label, differentiate))

    def _gradient(self, image: Image) -> Image:
        return Image(self._gradients[buffer] for buffer in image)

    def _add_gradient(self, image: Image, gradient: Image) -> None:
        for buffer, part in zip(image, gradient, strict=True):
            if earlier := self._gradients.get(buffer):
                (part,) = self._kernels.add(self._program, Image([earlier]), Image([part]))
            self._gradients[buffer] = part

    def _slot(self, node: Node) -> Slot:
        if node not in self._slots:
            program, image, slot = self._program, self._images[node], self._slots.setdefault(node, Slot())
            program.call(lambda: setattr(slot, "value", program.read(image, node.channels_last)), image)

            def differentiate() -> None:
                gradient = image.like()
                program.call(lambda: program.write(gradient, slot.take_gradient(), gradient=True), gradient)
                self._add_gradient(image, gradient)

            self._on_the_way_back(node, differentiate)
        return self._slots[node]

    def _image(self, node: Node, whole: bool = False) -> Image:
        """The node as an image. A whole one is a single buffer."""
        if node not in self._images or (whole and len(self._images[node]) > 1):
            program, slot = self._program, self._slot(node)
            image = self._images[node] = program.image(*node.shape)
            program.call(lambda: program.write(image, slot.value.detach()), image)

            def differentiate() -> None:
                gradient = self._gradient(image)
                program.call(lambda: slot.add_gradient(program.read(gradient, gradient=True)), gradient)

            self._on_the_way_back(node, differentiate)
        return self._images[node]

    def _alike(self, first: Node, second: Node) -> tuple[Image, Image]:
        """Two nodes of one shape, as images whose channels lie alike."""
        whole = self._image(first).channels != self._image(second).channels
        return self._image(first, whole), self._image(second, whole)

    def _call(self, call: Call) -> None:
        for node in call.inputs:
            self._slot(node)
        if self._observed.intersection(map(id, call.tensors)):
            raise UnsupportedError(f"there is no kernel that gives the statistics in {call.function.__name__}")
        self._slots |= {node: Slot() for node in call.outputs}
        output = call.outputs[0]
        step = self._choosers[output] = TorchCall(
            call,
            self._slots,
            self._differentiated,
            self._weights,
            self._results,
            self._keeps_choices,
            self._replayed.get(output),
        )
        self._program.label = f"torch's {call.function.__name__}"
        self._program.call(step.forward)

        def differentiate() -> None:
            step.accumulates = step.written & self._written
            self._written |= step.written
            self._program.call(step.backward)

        self._on_the_way_back(output, differentiate)

    def _layer(self, layer: Conv | Norm | Pool | Resample | Add | Concatenate, output: Node) -> Image:
        match layer:
            case Conv():
                return self._convolve(layer, output)
            case Norm():
                return self._normalise(layer, output)
            case Pool():
                return self._pool(layer, output)
            case Resample():
                return self._resample(layer, output)
            case Add():
                return self._add(layer, output)
        return Image(buffer for part in layer.parts for buffer in self._image(part))

    def _per_channel(self, values: Tensor | None, image: Image, default: float) -> Address:
        values = torch.full((sum(image.channels),), default) if values is None else values
        return self._weights.address(values, image.padded)

    def _result(self, variable: Tensor | None, image: Image) -> Address:
        """Where the gradient of a value for each channel goes, if it is wanted."""
        if variable is None or self._results is None or not self._is_trained(variable):
            return None
        return self._results.address(variable, image.padded)

    def _norm_results(self, weight: Tensor | None, bias: Tensor | None, image: Image) -> NormGradients:
        per_sample = isinstance(self._results, SampleGradients)
        return NormGradients(self._result(weight, image), self._result(bias, image), per_sample)

    def _normalisation(self, norm: Norm, like: Image, output: Node | None = None) -> Any:
        # Without statistics, a variance of 0 and an eps of 1 leave the values as they are.
        operands = NormOperands(
            norm.group,
            norm.pooled,
            norm.eps if norm.normalises else 1.0,
            *(self._per_channel(values, like, default) for values, default in ((norm.weight, 1.0), (norm.bias, 0.0))),
            *(self._per_channel(values, like, 0.0) for values in (norm.mean, norm.variance)),
            norm.momentum if self._layout.name(norm.mean) else None,
            norm.slope,
        )
        if output is None:
            return self._kernels.Normalisation(self._program, like, operands)
        self._choosers[output] = self._kernels.Normalisation(self._program, like, operands, self._replayed.get(output))
        return self._choosers[output]

    def _normalise(self, norm: Norm, output: Node) -> Image:
        x, addend, moments = self._image(norm.x), None, None
        if norm.group > 1 and any(count % self._program.lanes or count % norm.group for count in x.channels[:-1]):
            x = self._image(norm.x, whole=True)  # A group must lie within one buffer.
        if norm.addend is not None:
            x, addend = self._alike(norm.x, norm.addend)
        if id(norm.weight) in self._observed:
            moments = torch.zeros((self._program.copies, x.batch, 2, x.padded_channels), device=self._program.device)
            self.moments[id(norm.weight)] = x, moments
        normalisation = self._normalisation(norm, x, output)
        y = normalisation.forward(x, addend, moments)

        def differentiate() -> None:
            gradient, results = self._gradient(y), self._norm_results(norm.weight, norm.bias, x)
            to_x = x.like() if self._differentiated.intersection([norm.x, norm.addend]) else None
            # The addend's gradient is the output's behind the gates, which one of the other two may already be.
            to_addend = x.like() if to_x and addend and norm.normalises and norm.slope is not None else None
            normalisation.backward(x, gradient, results, to_x, to_addend)
            if to_x:
                self._add_gradient(x, to_x)
            if to_x and addend:
                self._add_gradient(addend, to_addend or (gradient if norm.slope is None else to_x))

        self._on_the_way_back(output, differentiate)
        return y

    def _convolve(self, layer: Conv, output: Node) -> Image:
        x, y, norm = self._image(layer.x), self._program.image(*output.shape), layer.folded
        convolution = self._kernels.Convolution(self._program, x, y, layer.axes, layer.transposed)
        weights = self._weights.address(layer.weight, convolution.laid_out)
        bias = None if layer.bias is None else self._weights.address(layer.bias, y.padded)
        folded = [self._normalisation(norm, y, output)] if norm else []
        convolution.forward(weights, bias, *folded)

        def differentiate() -> None:
            gradient = self._gradient(y)
            if norm:
                unit = self._per_channel(None if norm.weight is None else 1 / norm.weight.detach(), y, 1.0)
                results, outer, gradient = self._norm_results(norm.weight, norm.bias, y), gradient, y.like()
                folded[0].backward_folded(y, outer, results, gradient, unit, self._result(layer.bias, y))
            elif self._is_trained(layer.bias):
                sums = self._normalisation(Norm(output), y)
                sums.backward(gradient, gradient, self._norm_results(None, layer.bias, y), None)
            if self._is_trained(layer.weight):
                self._weight_gradient(layer, convolution, x, gradient)
            if layer.x in self._differentiated:
                # A gradient that is already there is added on the way out, which saves a pass over both.
                is_known = len(set(x)) == len(x) and all(buffer in self._gradients for buffer in x)
                earlier = Image(self._gradients.pop(buffer) for buffer in x) if is_known else None
                self._add_gradient(x, convolution.input_gradient(gradient, weights, earlier))

        self._on_the_way_back(output, differentiate)
        return y

    def _weight_gradient(self, layer: Conv, convolution: Any, x: Image, gradient: Image) -> None:
        if isinstance(self._results, Rows):
            convolution.weight_gradient(gradient, self._results.address(layer.weight, convolution.laid_out))
            return
        assert self._results
        sides = (x, gradient) if layer.transposed else (gradient, x)  # In the order of the weight's axes.
        planes = [image.planes_holding(self._results.channels(layer.weight, axis)) for axis, image in enumerate(sides)]
        channels = tuple(image.channels_in(chosen) for image, chosen in zip(sides, planes, strict=True))
        parts = [image.some_planes(chosen) for image, chosen in zip(sides, planes, strict=True)]
        x, gradient = parts if layer.transposed else parts[::-1]
        part = self._kernels.Convolution(self._program, x, gradient, layer.axes, layer.transposed)
        part.weight_gradient(gradient, self._results.address(layer.weight, part.laid_out, channels), per_sample=True)

    def _pool(self, layer: Pool, output: Node) -> Image:
        x = self._image(layer.x)
        pooling = self._choosers[output] = self._kernels.Pooling(self._program, x, self._replayed.get(output))
        y = pooling.forward()
        self._on_the_way_back(output, lambda: self._add_gradient(x, pooling.backward(self._gradient(y))))
        return y

    def _resample(self, layer: Resample, output: Node) -> Image:
        x, resample = self._image(layer.x), self._kernels.resample
        y = resample(self._program, x, layer.vertical, layer.horizontal)

        def differentiate() -> None:
            self._add_gradient(x, resample(self._program, self._gradient(y), layer.vertical.T, layer.horizontal.T))

        self._on_the_way_back(output, differentiate)
        return y

    def _add(self, layer: Add, output: Node) -> Image:
        terms = self._alike(*layer.terms)
        y = self._kernels.add(self._program, *terms)

        def differentiate() -> None:
            for term in terms:
                self._add_gradient(term, self._gradient(y))

        self._on_the_way_back(output, differentiate)
        return y
