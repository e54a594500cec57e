"""Times one way to invert one case, in a process of its own so that its peak memory is its own.

Run by inversion.py. Each contender is tried in several variants, and its best counts.
"""

import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from measuring import peak_gb, timed
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from pyfedpriv.attacks.inversion.descent import descend, starting_images
from pyfedpriv.attacks.inversion.engines.base import Evaluation
from pyfedpriv.attacks.inversion.engines.reference import Reference
from pyfedpriv.attacks.inversion.engines.selection import choose_engine
from pyfedpriv.attacks.inversion.objective import Objective, build_objective, matching_loss
from pyfedpriv.core.task import Task
from pyfedpriv.core.update import Update
from pyfedpriv.models import build_segmenter, channels_last
from pyfedpriv.settings import Inversion, Network

Variants = Iterator[tuple[str, int, Callable[[], Any]]]
"""For each variant: its name, how many priors a call advances, and the call."""


class Case:
    def __init__(self, path: Path, device: torch.device) -> None:
        saved = torch.load(path, weights_only=True)
        self.network, self.device = Network(**saved["network"]), device
        self.masks, pixels = saved["masks"].to(device), saved["masks"][:, 0].bool().numpy()
        self.slow = device.type == "cpu" and self.masks[0].numel() > 64 * 64
        task = Task(build_segmenter(self.network), tuple(self.masks.shape[1:]))
        self.images = starting_images(pixels, task.image_shape, "random", 0).to(device)
        update, settings = Update(saved["before"], saved["sent"]), Inversion(statistics=saved["statistics"])
        self.objective = build_objective(task, update, settings, self.images[:1], self.masks[:1])
        self.first_gradient: Tensor | None = None
        """Of the first prior in the first iteration, which is the same problem for every contender."""

    def loop(
        self, engine: Callable[[Tensor, Tensor], Evaluation], priors: int, graphed: bool = False
    ) -> Callable[[], Any]:
        """Whole iterations: jitter, the gradient, total variation, Adam and the clamp."""

        def noting(images: Tensor, masks: Tensor) -> Evaluation:
            result = engine(images, masks)
            if self.first_gradient is None:
                self.first_gradient = result.gradient[0].clone()
            return result

        return descend(noting, self.images[:priors].clone(), self.masks[:priors], Inversion(), 0, graphed).__next__

    def layouts(self) -> Iterator[str]:
        yield "contiguous"
        if self.network.architecture == "unet" or self.device.type == "cuda":  # See `build_segmenter`.
            channels_last(self.objective.task.model)
            yield "channels last"

    def batches(self) -> list[int]:
        """Sizes worth trying, by how many pixels and channels a batch holds."""
        most = (2**26 if self.device.type == "cuda" else 2**20) // (self.network.width * self.masks[0].numel())
        return sorted({max(1, min(len(self.masks), most // share)) for share in (1, 2, 8)})


def ours(case: Case) -> Variants:
    engine, choice = choose_engine(case.objective, case.images, case.masks)
    priors = len(case.masks)
    yield f"{choice.engine}, chunks of {engine.size(case.images)}", priors, case.loop(engine, priors, engine.graphed)


def reference(case: Case, graphed: bool = False) -> Variants:
    """Eager torch with its own defaults, which on a GPU allow TF32 for convolutions."""
    priors = 1 if case.slow else min(4, len(case.masks))
    for layout in case.layouts():
        yield layout, priors, case.loop(Reference(case.objective).one_by_one, priors, graphed)


def _functional(objective: Objective) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """One prior's image gradient and loss, in torch.func alone."""
    task, targets, weights = objective.task, list(objective.target.values()), objective.layer_weights
    parameters = {name: value.detach() for name, value in objective.weights.items()}

    def loss(image: Tensor, mask: Tensor) -> Tensor:
        gradients = torch.func.grad(lambda p: task.loss(task.logits(image[None], p), mask[None]))(parameters)
        return matching_loss(list(gradients.values()), targets, objective.settings.alpha, weights)

    return torch.func.grad_and_value(loss)


def _engine(batched: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Callable[[Tensor, Tensor], Evaluation]:
    def step(images: Tensor, masks: Tensor) -> Evaluation:
        with torch.no_grad():
            gradient, loss = batched(images, masks)
        return Evaluation(loss, gradient.contiguous())

    return step


def vmap(case: Case) -> Variants:
    step, given = _compact(case.objective)
    forms = {"": torch.func.vmap(_functional(case.objective)), "compact, ": lambda *batch: step(*batch, *given)}
    for (name, form), priors in product(forms.items(), case.batches()):
        yield f"{name}batches of {priors}", priors, case.loop(_engine(form), priors)
    if case.device.type == "cuda":
        yield f"compact, batches of {priors}, as a CUDA graph", priors, case.loop(_engine(form), priors, graphed=True)


class _PlainBatchNorm(TorchFunctionMode):
    """BatchNorm in a few elementwise operations, whose second derivative is shorter than that of torch's own."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.batch_norm or not kwargs["training"]:
            return func(*args, **(kwargs or {}))
        x = args[0] - args[0].mean((0, 2, 3), keepdim=True)
        scale = ((x * x).mean((0, 2, 3), keepdim=True) + kwargs["eps"]).rsqrt() * kwargs["weight"][:, None, None]
        return x * scale + kwargs["bias"][:, None, None]


def _compact(objective: Objective) -> tuple[Callable[..., tuple[Tensor, Tensor]], list[Tensor]]:
    """`_functional` over a batch in few operations, and its arguments after the images and masks."""
    task, names, alpha = objective.task, list(objective.target), objective.settings.alpha
    targets = [target.flatten() for target in objective.target.values()]

    def task_loss(weights: list[Tensor], image: Tensor, mask: Tensor) -> Tensor:
        with _PlainBatchNorm():
            return task.loss(task.logits(image[None], dict(zip(names, weights, strict=True))), mask[None])

    def step(images: Tensor, masks: Tensor, tt: Tensor, sizes: Tensor, scales: Tensor, *given: Tensor) -> Any:
        def loss(images: Tensor) -> tuple[Tensor, Tensor]:
            each = torch.func.vmap(torch.func.grad(task_loss), (None, 0, 0))(list(given[: len(names)]), images, masks)
            rows = [gradient.flatten(1) for gradient in each]
            gg = torch.stack([row.square().sum(1) for row in rows], 1)
            gt = torch.stack([(row * t).sum(1) for row, t in zip(rows, given[len(names) :], strict=True)], 1)
            losses = (alpha * (gg - 2 * gt + tt) / sizes + (1 - alpha) * scales * (1 - gt * (gg * tt).rsqrt())).sum(1)
            return losses.sum(), losses

        return torch.func.grad(loss, has_aux=True)(images)

    tt = torch.stack([target @ target for target in targets])
    numbers = [tt, tt.new_tensor(list(map(len, targets))), objective.layer_weights.to(tt)]
    return step, [*numbers, *(value.detach() for value in objective.weights.values()), *targets]


def compiled(case: Case) -> Variants:
    """`torch.compile`'s compiler, Inductor, on a `torch.func` form, as it takes no double backward.

    Its time grows with the number of operations, and it starts the C++ compiler anew for each kernel. So it gets a
    compact form, traced by `make_fx`, and builds one file. torch keeps the result on disk for the next run.
    """
    batches, (step, given) = case.batches(), _compact(case.objective)
    priors = batches[len(batches) // 2]
    images, masks = case.images[:priors].clone(), case.masks[:priors].clone()
    graph = make_fx(step, tracing_mode="fake", _allow_non_fake_inputs=True)(images, masks, *given)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    options = {"cpp_wrapper": True} if case.device.type == "cpu" else {"triton.cudagraphs": True}
    built = torch._inductor.compile(graph, [images, masks, *given], options)
    engine = _engine(lambda images, masks: built(images, masks, *given))
    found, expected = (each(images, masks).gradient.flatten(1) for each in (engine, Reference(case.objective)))
    cosine = torch.cosine_similarity(found, expected, eps=0).median()
    fault = "" if cosine >= 0.99 else f"; a WRONG gradient, of cosine {cosine:.2f} with plain autograd's"
    yield f"Inductor over vmap, batches of {priors}{fault}", priors, case.loop(engine, priors)


def main(path: str, name: str, device: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    torch.backends.cudnn.benchmark = name != "ours"  # Ours runs as it is shipped.
    case = Case(Path(path), torch.device(device))
    contender = {
        "ours": ours,
        "reference": reference,
        "graph": partial(reference, graphed=True),
        "vmap": vmap,
        "compile": compiled,
    }[name]
    budget = 0.05 if case.masks[0].numel() < 32**2 else 3 if device == "cpu" else 1  # So tiny a case is only a test.
    clock = partial(timed, device=case.device, budget=budget, least=1 if case.slow else 5)
    tried = [{"variant": variant, **clock(step, per=priors)} for variant, priors, step in contender(case)]
    torch.save(case.first_gradient, Path(path).with_name(f"{name}.pt"))
    print(json.dumps(min(tried, key=lambda entry: entry["ms"]) | {"peak_gb": peak_gb(case.device)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
