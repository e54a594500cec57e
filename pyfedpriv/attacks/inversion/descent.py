"""Moving the images downhill. Nothing here waits for the device."""

from collections.abc import Callable, Iterator
from itertools import repeat

import numpy as np
import torch
from torch import Tensor

from ...core.seeds import stream
from ...engine.graphs import captured
from ...settings import Imaging, Inversion
from .engines.base import Evaluation
from .fused import add_total_variation

_GREY = (Imaging().background + Imaging().foreground) / 2 / 255


def starting_images(masks: np.ndarray, shape: tuple[int, ...], start: str, seed: int) -> Tensor:
    """A first image for each mask. It depends on the seed and that mask alone, and shows nothing of the mask."""
    if start == "grey":
        return torch.full((len(masks), *shape), _GREY)
    return torch.from_numpy(np.stack([stream(seed, "start", mask).random(shape, np.float32) for mask in masks]))


def jittered(images: Tensor, deviation: float, seed: int) -> Iterator[Tensor]:
    """The images as they are then, under fresh noise each time, without end."""
    generator = torch.Generator(images.device).manual_seed(int(stream(seed, "jitter").integers(2**63)))
    while deviation:
        # One field for all priors, so that a prior's path does not depend on its company.
        yield images.add(torch.randn(images.shape[1:], generator=generator, device=images.device), alpha=deviation)
    yield from repeat(images)


def descend(
    engine: Callable[[Tensor, Tensor], Evaluation],
    images: Tensor,
    masks: Tensor,
    settings: Inversion,
    seed: int,
    graphed: bool = False,
) -> Iterator[Tensor]:
    """Change the images in place by Adam, and yield each iteration's losses, without end.

    If it is `graphed`, a whole iteration is one CUDA graph, from the jittered images to the clamp.
    """
    optimiser = torch.optim.Adam([images], settings.step_size, fused=True, capturable=images.is_cuda)
    start, seen = images.clone(), next(jittered(images, settings.jitter, seed)).clone()

    def iteration() -> Tensor:
        loss, images.grad = engine(seen, masks)
        loss = loss + add_total_variation(images, images.grad, settings.lambda_tv)
        optimiser.step()
        images.clamp_(0, 1)
        return loss

    step: Callable[[], Tensor] = iteration
    if graphed:
        (step,) = captured(images.device, iteration)
        images.copy_(start)
        for values in optimiser.state[images].values():
            values.zero_()
    for noisy in jittered(images, settings.jitter, seed):
        seen.copy_(noisy)
        yield step().clone()
