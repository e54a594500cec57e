"""Feeding an engine any number of priors within a memory budget."""

import gc

import torch
from torch import Tensor

from ....core.errors import ComputationError
from ....engine.tracing import saved_bytes
from .base import Engine, Evaluation

_CPU_BUDGET = 1e9


def chunk_size(engine: Engine, image: Tensor) -> int:
    """The most priors to advance at once. One is always allowed."""
    objective, (activations, weights) = engine.objective, engine.footprint
    bytes_per_prior = activations * saved_bytes(objective.task.logits, image) + weights * sum(
        t.nbytes for t in objective.target.values()
    )
    bytes_per_prior += 4 * image.nbytes
    budget = None if objective.settings.memory is None else objective.settings.memory * 1e9
    if image.is_cuda:
        torch.cuda.empty_cache()  # What training left in torch's cache is free too.
        return max(1, int((budget or torch.cuda.mem_get_info(image.device)[0] / 2) // bytes_per_prior))
    threads = torch.get_num_threads()
    most = int(
        min((budget or _CPU_BUDGET) // bytes_per_prior, threads * max(1, engine.thread_bytes // bytes_per_prior))
    )
    return most - most % threads if most > threads else max(1, most)


class Chunked:
    """Calls the engine on chunks of nearly equal size, and halves them if a GPU runs out of memory."""

    def __init__(self, engine: Engine, most: int, graphed: bool = False) -> None:
        self.engine, self.most = engine, most
        self.graphed = graphed
        """Whether its calls can be captured in a CUDA graph."""

    def size(self, images: Tensor) -> int:
        priors, multiple = len(images), torch.get_num_threads() if images.is_cpu else 1
        size = -(-priors // -(-priors // self.most))
        return min(self.most, priors, size + -size % multiple)

    def __call__(self, images: Tensor, masks: Tensor) -> Evaluation:
        while True:
            size = self.size(images)
            try:
                results = [self.engine(*chunk) for chunk in zip(images.split(size), masks.split(size), strict=True)]
                return Evaluation(*map(torch.cat, zip(*results, strict=True)))
            except torch.OutOfMemoryError as error:
                if size == 1:
                    raise ComputationError(
                        "One prior does not fit in the device's memory. Use smaller images, or --device cpu."
                    ) from error
            self.most = size // 2
            self.engine.release()
            gc.collect()  # The error's frames hold the failed chunk's tensors.
            torch.cuda.empty_cache()
