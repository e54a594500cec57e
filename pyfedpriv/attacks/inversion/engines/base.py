"""What all engines have in common."""

from typing import NamedTuple

from torch import Tensor

from ..objective import Objective


class Evaluation(NamedTuple):
    """For each prior: the loss, and its gradient in the image."""

    loss: Tensor
    gradient: Tensor


class Engine:
    """Computes the objective and its gradient for a batch of priors. The loop adds the total variation."""

    footprint: tuple[float, float]
    """Peak memory per prior, in copies of what a forward pass saves and in copies of the weights."""
    thread_bytes = 60e6
    """On a CPU, the working memory for each thread past which a chunk falls out of the cache and gains nothing more."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    def __call__(self, images: Tensor, masks: Tensor) -> Evaluation:
        raise NotImplementedError

    def release(self) -> None:
        """Give back memory that is kept between calls."""
