"""Turning a model's layers into a forward pass and its backward pass.

Each layer adds its forward launches to the program, and leaves a function that adds its backward launches. Nothing is
overwritten: every result is a new image, and the program finds out which of them can share memory.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...cpu import mixing, normalisation, pooling
from ...cpu.convolution import Convolution
from ...cpu.gates import OPEN, RECORD, REPLAY
from ...cpu.images import Buffer, Image
from ...cpu.launches import Address
from ...cpu.program import Program
from ...cpu.simd import LANES
from ..switches import Switches
from .layers import Add, Concatenate, Conv, Layer, Norm, Pool, Resample
from .parameters import Parameters
from .torch_calls import Slot, TorchCall
from .tracing import Call, Node, Trace


class Passes:
    """The first passes, which also give the weights' gradients; or, after those, the passes at the moved weights."""

    def __init__(self, program: Program, parameters: Parameters, switches: Switches, first: "Passes | None") -> None:
        self._program, self._parameters, self._switches, self._moved = program, parameters, switches, first is not None
        self._gates: dict[Node, Tensor] = {} if first is None else first._gates
        # A node is an image, a slot or both, as the layers that use it require.
        self._images: dict[Node, Image] = {}
        self._slots: dict[Node, Slot] = {}
        self._gradients: dict[Buffer, Buffer] = {}
        self._tape: list[tuple[str, Callable[[], None]]] = []

    def forward(self, trace: Trace, layers: list[tuple[Layer, list[Node]]]) -> tuple[Slot, Slot]:
        """Add the forward pass. Returns the slots of the images and of the logits."""
        self._slots[trace.images] = Slot(trace.images)
        for layer, outputs in layers:
            name = self._parameters.name(getattr(layer, "weight", None)).removesuffix(".weight")
            self._program.label = f"{type(layer).__name__} {name}".strip()
            if isinstance(layer, Call):
                self._call(layer)
            else:
                self._images[outputs[0]] = self._layer(layer, outputs[0])
        return self._slots[trace.images], self._slot(trace.logits)

    def backward(self) -> None:
        while self._tape:
            self._program.label, differentiate = self._tape.pop()
            differentiate()

    def _on_the_way_back(self, differentiate: Callable[[], None]) -> None:
        self._tape.append((self._program.label, differentiate))

    def _gradient(self, image: Image) -> Image:
        return Image(self._gradients[buffer] for buffer in image)

    def _add_gradient(self, image: Image, gradient: Image) -> None:
        for buffer, part in zip(image, gradient, strict=True):
            if earlier := self._gradients.get(buffer):
                (part,) = mixing.add(self._program, Image([earlier]), Image([part]))
            self._gradients[buffer] = part

    def _slot(self, node: Node) -> Slot:
        if node not in self._slots:
            image, slot = self._images[node], self._slots.setdefault(node, Slot(node))
            self._program.call(lambda: setattr(slot, "value", image.read()), image)

            def differentiate() -> None:
                gradient = image.like()
                self._program.call(lambda: gradient.write(slot.take_gradient()), gradient)
                self._add_gradient(image, gradient)

            self._on_the_way_back(differentiate)
        return self._slots[node]

    def _image(self, node: Node, whole: bool = False) -> Image:
        """The node as an image. A whole one is a single buffer."""
        if node not in self._images or (whole and len(self._images[node]) > 1):
            slot, image = self._slot(node), Image.of(*node.shape[1:])
            self._images[node] = image
            self._program.call(lambda: image.write(slot.value.detach()), image)

            def differentiate() -> None:
                gradient = self._gradient(image)
                self._program.call(lambda: slot.add_gradient(gradient.read()), gradient)

            self._on_the_way_back(differentiate)
        return self._images[node]

    def _call(self, call: Call) -> None:
        for node in call.inputs:
            self._slot(node)
        self._slots |= {node: Slot(node) for node in call.outputs}
        step = TorchCall(call, self._slots, self._parameters, self._switches, self._moved, self._program.priors)
        self._program.label = f"torch's {call.function.__name__}"
        self._program.call(step.forward)
        self._on_the_way_back(lambda: self._program.call(step.backward))

    def _layer(self, layer: Conv | Norm | Pool | Resample | Add | Concatenate, output: Node) -> Image:
        match layer:
            case Conv():
                return self._convolve(layer, output)
            case Norm():
                return self._normalise(layer, output)
            case Pool():
                return self._pool(layer, output)
            case Resample():
                return self._resample(layer)
            case Add():
                return self._add(layer)
        return Image(buffer for part in layer.parts for buffer in self._image(part))

    def _choices(self, output: Node, vectors: int) -> tuple[int, Tensor]:
        """What to do about a layer's choices, and where they are kept."""
        if not self._moved:
            self._gates[output] = torch.zeros((self._program.priors, vectors), dtype=torch.int16)
        return REPLAY if self._moved else RECORD, self._gates[output]

    def _per_channel(self, values: Tensor | None, image: Image, default: float) -> Address:
        values = torch.full((sum(image.channels),), default) if values is None else values
        return self._parameters.values(values, image.padded, self._moved)

    def _to(self, parameter: Tensor | None) -> Address:
        return None if self._moved else self._parameters.gradient(parameter)

    def _norm_job(self, norm: Norm, y: Image, output: Node) -> normalisation.Job:
        """The job without its images."""
        if norm.group:
            mean, inverse = torch.zeros((2, self._program.priors, y.planes * LANES))
        else:
            mean = self._per_channel(norm.mean, y, 0.0)
            inverse = self._per_channel(None if norm.variance is None else (norm.variance + norm.eps).rsqrt(), y, 1.0)
        gating, gates = (OPEN, None) if norm.slope is None else self._choices(output, y.planes * y.pixels)
        weight, bias = self._per_channel(norm.weight, y, 1.0), self._per_channel(norm.bias, y, 0.0)
        sizes = (y.planes, y.pixels, norm.group, normalisation.span(norm.group))
        return normalisation.Job(
            None, None, *sizes, float(norm.eps), mean, inverse, weight, bias, gating, gates, norm.slope or 0.0
        )

    def _differentiate_norm(self, job: normalisation.Job, norm: Norm, x: Image, **fields: Any) -> None:
        job = job._replace(gating=job.gating and REPLAY, to_weight=self._to(norm.weight), to_bias=self._to(norm.bias))
        job = job._replace(**fields)
        job = job._replace(x=x if job.group or job.to_weight or job.to_bias or job.to_offset else None)
        if job.x or job.result:
            self._program.launch(normalisation.differentiate, job, normalisation.scratch_bytes(job))

    def _normalise(self, norm: Norm, output: Node) -> Image:
        x = self._image(norm.x)
        if norm.group > 1 and any(count % LANES for count in x.channels[:-1]):  # A group must have no gaps.
            x = self._image(norm.x, whole=True)
        y = x.like()
        job = self._norm_job(norm, y, output)
        self._program.launch(normalisation.normalise, job._replace(x=x, result=y), normalisation.scratch_bytes(job))

        def differentiate() -> None:
            result = x.like()
            self._differentiate_norm(
                job, norm, x, gradient=self._gradient(y), result=result, centre=job.mean, unit=job.inverse
            )
            self._add_gradient(x, result)

        self._on_the_way_back(differentiate)
        return y

    def _convolve(self, layer: Conv, output: Node) -> Image:
        x, y, norm = self._image(layer.x), Image.of(*output.shape[1:]), layer.folded or Norm(output)
        convolution = Convolution(self._program, x, y, layer.axes, layer.transposed)
        weights = self._parameters.values(layer.weight, convolution.laid_out, self._moved)
        job, offset = self._norm_job(norm, y, output), self._per_channel(layer.bias, y, 0.0)
        finish = {name: getattr(job, name) for name in ("mean", "inverse", "weight", "bias", "gating", "gates")}
        convolution.forward(weights, **(finish | {"offset": offset} if layer.folded or layer.bias is not None else {}))

        def differentiate() -> None:
            gradient = self._gradient(y)
            inner = y.like() if layer.folded else None
            unit = self._per_channel(None if norm.weight is None else 1 / norm.weight.detach(), y, 1.0)
            self._differentiate_norm(
                job,
                norm,
                y,
                gradient=gradient,
                result=inner,
                centre=job.bias,
                unit=unit,
                to_offset=self._to(layer.bias),
            )
            if rows := self._to(layer.weight):
                convolution.weight_gradient(inner or gradient, rows)
            self._add_gradient(x, convolution.input_gradient(inner or gradient, weights))

        self._on_the_way_back(differentiate)
        return y

    def _pool(self, layer: Pool, output: Node) -> Image:
        x = self._image(layer.x)
        y = x.like(output.shape[2:])
        job = pooling.Job(x, y, x.planes, *x.size, *self._choices(output, pooling.CHOICES * y.planes * y.pixels))
        self._program.launch(pooling.pool, job)

        def differentiate() -> None:
            result = x.like()
            self._program.launch(pooling.unpool, job._replace(fine=result, coarse=self._gradient(y)))
            self._add_gradient(x, result)

        self._on_the_way_back(differentiate)
        return y

    def _resample(self, layer: Resample) -> Image:
        program, x = self._program, self._image(layer.x)
        y = mixing.resample(program, x, layer.vertical, layer.horizontal)
        self._on_the_way_back(
            lambda: self._add_gradient(
                x, mixing.resample(program, self._gradient(y), layer.vertical.T, layer.horizontal.T)
            )
        )
        return y

    def _add(self, layer: Add) -> Image:
        first, second = map(self._image, layer.terms)
        if first.channels != second.channels:
            first, second = (self._image(term, whole=True) for term in layer.terms)
        y = mixing.add(self._program, first, second)
        for term in (first, second):
            self._on_the_way_back(lambda term=term: self._add_gradient(term, self._gradient(y)))  # type: ignore[misc]
        return y
