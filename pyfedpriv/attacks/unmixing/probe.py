"""What each image of a batch adds to an update: to a sample of the weights, and to BatchNorm's running statistics."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_weight
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ...core.errors import ComputationError, InputError
from ...core.seeds import stream
from ...core.task import Task
from ...core.update import State, Update
from ..inversion.objective import observed_task

BATCH = 10
ENTRIES = 2**14  # Three times as many gave the same shares.
_CHANNELS = 32  # Of each layer's inputs and outputs. Memory and time then hardly grow with the model's width.


class Traces(NamedTuple):
    """A row for each image, or one update's values in the same columns."""

    weights: Tensor
    statistics: Tensor


def joined(parts: list[Traces]) -> Traces:
    return Traces(*map(torch.cat, zip(*parts, strict=True)))


def _convolution(fine: Tensor, coarse: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any) -> Tensor:
    """Each image's weight gradient, as one convolution in which every image is a group."""
    count, groups, kernel = len(fine), fine.shape[1] // weight.shape[1], weight.shape[2:]
    if groups == 1:
        fine, coarse = fine[:, :_CHANNELS], coarse[:, :_CHANNELS]
    if isinstance(padding, str):
        reach = np.multiply(dilation, np.subtract(kernel, 1)) * (padding == "same")
        fine, padding = functional.pad(fine, [int(r + end) // 2 for r in reach[::-1] for end in (0, 1)]), 0
    shape = (count * coarse.shape[1], fine.shape[1] // groups, *kernel)
    found = conv2d_weight(
        fine.flatten(0, 1)[None], shape, coarse.flatten(0, 1)[None], stride, padding, dilation, count * groups
    )
    return found.unflatten(0, (count, -1))[:, :_CHANNELS, :_CHANNELS]


def _conv2d(
    gradient: Tensor, input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0,
    dilation: Any = 1, groups: int = 1,
) -> Tensor:  # fmt: skip
    return _convolution(input, gradient, weight, stride, padding, dilation)


def _conv_transpose2d(
    gradient: Tensor, input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0,
    output_padding: Any = 0, groups: int = 1, dilation: Any = 1,
) -> Tensor:  # fmt: skip
    return _convolution(gradient, input, weight, stride, padding, dilation)


def _linear(gradient: Tensor, input: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    return torch.einsum("n...o,n...i->noi", gradient[..., :_CHANNELS], input[..., :_CHANNELS])


_RULES: dict[Any, Callable[..., Tensor]] = {
    functional.conv2d: _conv2d,
    functional.conv_transpose2d: _conv_transpose2d,
    functional.linear: _linear,
}


def _corner(weight: Tensor) -> Tensor:
    return weight[:_CHANNELS, :_CHANNELS].flatten()


class _Tap(TorchFunctionMode):
    """Collects each image's part of the gradients of the named weights. The model itself runs unchanged."""

    def __init__(self, names: dict[int, str], images: int) -> None:
        super().__init__()
        self._names, self._images = names, images
        self.gradients: State = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func in _RULES and len(args) > 1 and id(args[1]) in self._names and len(output) == self._images:
            if not output.requires_grad:  # The backward pass ends here, and computes no shared weight gradient.
                output = output + output.new_zeros((), requires_grad=True)
            rule = partial(_RULES[func], **(kwargs or {}))
            output.register_hook(partial(self._collect, rule, [args[0].detach(), *args[1:]]))
        return output

    def _collect(self, rule: Callable[..., Tensor], arguments: list[Any], gradient: Tensor) -> None:
        name = self._names[id(arguments[1])]
        self.gradients[name] = rule(gradient, *arguments).flatten(1) + self.gradients.get(name, 0)
        arguments.clear()


class Probe:
    """The model at an update's starting weights, watched at a sample of the weights that the update moved."""

    def __init__(
        self, task: Task, update: Update, device: torch.device, memory: float | None = None, entries: int = ENTRIES
    ) -> None:
        self.task, self.device = observed_task(task, update, device), device
        for own, given in zip(self.task.model.parameters(), task.model.parameters(), strict=True):
            own.requires_grad_(False)
            own.data = torch.empty_like(given, dtype=own.dtype, device=device).copy_(own)  # The model's own layout.
        self._names = {id(self.task.model.get_parameter(name)): name for name in update.moved(task.model)}
        self._momenta = {
            name: module.momentum
            for name, module in task.model.named_modules()
            if isinstance(module, _BatchNorm)
            and module.track_running_stats
            and self.task.model.get_submodule(name).training
        }
        self._moments: State = {}
        for name in self._momenta:
            self.task.model.get_submodule(name).register_forward_pre_hook(partial(self._note_moments, name))

        saved: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            saved[tensor.data_ptr()] = 0 if isinstance(tensor, torch.nn.Parameter) else tensor.nbytes
            return tensor.detach()

        image = torch.from_numpy(stream(0, "probe").random((2, *task.image_shape), np.float32)).to(device)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            found = self._gradients(image, image[:, :1].round())
        if not found:
            raise InputError(
                "Unmixing reads the weights of convolutions and linear layers, and this update moved none. "
                "Try --method inversion."
            )
        # Besides what torch saves, the taps keep each layer's input, and the backward pass needs room.
        budget = memory * 1e9 if memory else torch.cuda.mem_get_info(device)[0] / 2 if image.is_cuda else 1e9
        self.batch = int(np.clip(budget // (1.5 * sum(saved.values()) / len(image) + 1), 2, BATCH))
        self._columns = _sampled(found, entries)
        # The first normalisation sees the images' own brightness and contrast, and the later ones their shapes.
        self._norms = list(self._moments)[1:]
        self.start = self._entries(update.before)

    def narrow(self, entries: Tensor) -> None:
        """From now on, watch only these columns of the traces."""
        kept = torch.zeros_like(self.start, dtype=torch.bool).index_fill_(0, entries, True)
        parts = kept.split([len(columns) for columns in self._columns.values()])
        self._columns = {name: own[part] for (name, own), part in zip(self._columns.items(), parts, strict=True)}
        self.start = self.start[kept]

    def _note_moments(self, name: str, module: Any, inputs: tuple[Tensor, ...]) -> None:
        """Rows whose mean is the batch's mean and unbiased variance."""
        x = inputs[0].detach().reshape(*inputs[0].shape[:2], -1)
        mean, values = x.mean(2), x.shape[0] * x.shape[2]
        spread = torch.linalg.vector_norm(x - mean.mean(0)[:, None], dim=2).square() / x.shape[2]
        self._moments[name] = torch.cat([mean, spread * (values / (values - 1))], 1)

    def _gradients(self, images: Tensor, labels: Tensor) -> State:
        with torch.enable_grad():
            with _Tap(self._names, len(images)) as tap:
                logits = self.task.logits(images)
            if logits.requires_grad:
                (self.task.loss(logits, labels) * len(images)).backward()
        return tap.gradients

    def __call__(self, images: np.ndarray, masks: np.ndarray) -> Traces:
        """For grey images and their masks. They go through the model in batches, in the order given."""
        inputs, labels = (torch.from_numpy(value)[:, None].to(self.device, torch.float32) for value in (images, masks))
        rows, parts = [], min(-(-len(images) // self.batch), len(images) // 2)
        for image, label in zip(inputs.tensor_split(parts), labels.tensor_split(parts), strict=True):
            found = self._gradients(image.expand(-1, *self.task.image_shape), label)
            weights = torch.cat([found[name][:, columns] for name, columns in self._columns.items()], 1)
            rows.append(Traces(weights, torch.cat([weights[:, :0], *map(self._moments.__getitem__, self._norms)], 1)))
        traces = joined(rows)
        if not traces.weights.isfinite().all():
            raise ComputationError("The model's gradient at the starting weights is not finite. Check the checkpoints.")
        return traces

    def _entries(self, state: State) -> Tensor:
        return torch.cat([_corner(state[name]).to(self.device).float()[at] for name, at in self._columns.items()])

    def steps(self, update: Update) -> int | None:
        """How many batches the client ran, if BatchNorm's counter tells."""
        keys = [f"{name}.num_batches_tracked" for name in self._momenta]
        counts = {round(float(update.sent[key] - update.before[key])) for key in keys if key in update.sent}
        return min(counts) if counts and min(counts) > 0 else None

    def read(self, update: Update) -> Traces:
        """The fall of the weights, and the mean of the client's batch statistics. Those may be empty."""
        fall, steps = self.start - self._entries(update.sent), self.steps(update)
        keys = [(name, f"{name}.running_{moment}") for name in self._norms for moment in ("mean", "var")]
        statistics = [fall[:0]]
        if steps and all(key in update.sent and not update.sent[key].equal(update.before[key]) for _, key in keys):
            for name, key in keys:
                momentum, count = self._momenta[name], float(update.before[f"{name}.num_batches_tracked"])
                kept = count / (count + steps) if momentum is None else (1 - momentum) ** steps
                statistics.append((update.sent[key].float() - kept * update.before[key].float()).to(fall) / (1 - kept))
        return Traces(fall, torch.cat(statistics))


def _sampled(gradients: State, entries: int) -> State:
    """Columns of each layer, as many from each as its size allows."""
    columns = {}
    for done, (name, rows) in enumerate(sorted(gradients.items(), key=lambda item: item[1].shape[1])):
        chosen = stream(0, "columns", done).permutation(rows.shape[1])[: max(1, entries // (len(gradients) - done))]
        columns[name], entries = torch.from_numpy(np.sort(chosen)).to(rows.device), entries - len(chosen)
    return columns
