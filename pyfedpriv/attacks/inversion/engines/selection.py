"""Taking the fastest engine that agrees with the reference on this very model, update and priors."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from ....core.errors import ComputationError, InputError
from ....core.plugins import blaming
from ....engine.graphs import IN_A_GRAPH, captured
from ....engine.plan import kernels_name
from ....engine.race import Choice, Entrant, race, seconds_of, shapes_of
from ....engine.tracing import UnsupportedError
from ..objective import Objective
from .base import Engine, Evaluation
from .chunks import Chunked, chunk_size
from .five_pass import ROUNDED_STEP, STEP, FivePass
from .planned import Planned
from .reference import Reference
from .vmapped import Vmapped

# Cosines with the exact gradient at which the attack's results do not yet change, when rounding is emulated.
# Jitter and weighted layers bear far more rounding than the paper's plain objective does.
LEAST_COSINE, LEAST_COSINE_UNDER_JITTER = 0.99, 0.9
MOST_LENGTH_ERROR = 0.1
_PROBES = 3
# The smaller step is for models that curve sharply, and the larger for a loss that barely moves the gradient.
_STEP_FACTORS = (1, 1 / 8, 8)

Ways = list[tuple[str, Callable[[], Engine]]]


def disagreement(
    gradient: Tensor, expected: Tensor, least_cosine: float = LEAST_COSINE, most_error: float = MOST_LENGTH_ERROR
) -> str | None:
    """How one prior's image gradient misses the reference's, or None if it is within the tolerances."""
    gradient, expected = gradient.double().flatten(), expected.double().flatten()
    if not gradient.any() and not expected.any():
        return None
    length = float(gradient.norm() / expected.norm())
    cosine = float(gradient @ expected / gradient.norm() / expected.norm())
    if cosine >= least_cosine and abs(length - 1) <= most_error:
        return None
    return f"its gradient has cosine {cosine:.4f} with the reference's, and {length:.3f} of its length"


def _five_pass_ways(objective: Objective, device: torch.device) -> Ways:
    engines: dict[str, tuple[Callable[..., Engine], float]] = {
        f"five-pass with {kernels_name(device)}": (Planned, ROUNDED_STEP if device.type == "cuda" else STEP)
    }
    if device.type == "cuda":
        engines["five-pass with cuDNN in TF32"] = partial(FivePass, rounded=True), ROUNDED_STEP
    engines["five-pass"] = FivePass, STEP
    return [
        (name, partial(engine, objective, step * factor))
        for name, (engine, step) in engines.items()
        for factor in _STEP_FACTORS
    ]


def _first_chunk(chunked: Chunked, images: Tensor, masks: Tensor) -> Callable[[], Evaluation]:
    """A call on a real chunk, since mixing priors shows only in company."""
    size = chunked.size(images)
    call = partial(chunked, images[:size], masks[:size])
    return captured(images.device, call)[0] if chunked.graphed else call


def _checked(
    build: Callable[[], Engine], graphed: bool, images: Tensor, masks: Tensor, exact: Callable[[int], Evaluation]
) -> Chunked:
    engine = build()
    chunked = Chunked(engine, chunk_size(engine, images[:1]), graphed)
    probes = sorted({i * (chunked.size(images) - 1) // (_PROBES - 1) for i in range(_PROBES)})
    expected = {i: exact(i).gradient for i in probes}  # First, as a CUDA graph keeps its memory.
    gradients = _first_chunk(chunked, images, masks)().gradient
    settings = engine.objective.settings
    least = LEAST_COSINE_UNDER_JITTER if settings.jitter and settings.layer_power else LEAST_COSINE
    faults = [fault for i in probes if (fault := disagreement(gradients[i], expected[i], least))]
    # A ReLU whose input rounds to the other side of zero can put one prior out, with any two implementations.
    if 2 * len(faults) >= len(probes):
        raise UnsupportedError(faults[0])
    return chunked


def choose_engine(objective: Objective, images: Tensor, masks: Tensor) -> tuple[Chunked, Choice]:
    """The engine, its name, and why the others were passed over."""
    reference, asked, device = Reference(objective), objective.settings.engine, images.device

    @cache
    def exact(index: int) -> Evaluation:
        with blaming("The model or the extra term cannot be differentiated twice"):
            return Chunked(reference, 1)(images[index : index + 1], masks[index : index + 1])

    def entrants(ways: Ways, graphed: bool) -> list[Entrant[Chunked]]:
        return [
            (name + IN_A_GRAPH * graphed, partial(_checked, build, graphed, images, masks, exact))
            for name, build in ways
        ]

    def seconds(chunked: Chunked) -> float:
        return seconds_of(_first_chunk(chunked, images, masks), device) / chunked.size(images)

    if not exact(0).gradient.isfinite().all():
        raise ComputationError("The loss has no finite gradient at the start. Check the model and any extra term.")
    five_pass = _five_pass_ways(objective, device) if asked in ("auto", "five-pass") else []
    vmapped: Ways = [("vmap", partial(Vmapped, objective))] if asked in ("auto", "vmap") else []
    rivals = entrants(five_pass, True) if images.is_cuda else []
    job = ("inversion", shapes_of(objective.task.model), tuple(images.shape))
    winner = race(rivals, entrants(five_pass + vmapped, False), device, seconds, job, "reference")
    if winner.way is None and asked not in ("auto", "reference"):
        reason = winner.choice.passed_over[asked]
        raise InputError(f"The {asked} engine cannot run this model: {reason}. Leave the engine at auto.")
    return winner.way or Chunked(reference, len(images)), winner.choice
