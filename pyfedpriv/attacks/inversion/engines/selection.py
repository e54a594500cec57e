"""Taking the fastest engine that agrees with the reference on this very model, update and priors."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from ....core.errors import ComputationError, InputError
from ....core.plugins import blaming, describe
from ..cpu.simd import follow_torch_threads
from ..objective import Objective
from .base import Engine, Evaluation
from .chunks import Chunked, chunk_size
from .five_pass import STEP, FivePass
from .graphs import Graphed
from .planned.engine import Planned
from .reference import Reference
from .vmapped import Vmapped

LEAST_COSINE = 0.999
MOST_LENGTH_ERROR = 0.01
_PROBES = 3


def disagreement(found: Tensor, expected: Tensor) -> str | None:
    """How one prior's image gradient misses the reference's, or None if it is within the tolerances."""
    found, expected = found.double().flatten(), expected.double().flatten()
    if not found.any() and not expected.any():
        return None
    length = float(found.norm() / expected.norm())
    cosine = float(found @ expected / found.norm() / expected.norm())
    if cosine >= LEAST_COSINE and abs(length - 1) <= MOST_LENGTH_ERROR:
        return None
    return f"its gradient has cosine {cosine:.4f} with the reference's, and {length:.3f} of its length"


def _candidates(objective: Objective, cuda: bool) -> list[Callable[[], Engine]]:
    # The smaller step is for models that curve sharply, and the larger for a loss that barely moves the gradient.
    steps = (STEP, STEP / 8, STEP * 8)
    five_pass: list[Callable[[], Engine]] = [partial(FivePass, objective, step) for step in steps]
    if cuda:
        five_pass.insert(0, lambda: Graphed(FivePass(objective)))
    else:
        five_pass[:0] = [partial(Planned, objective, step) for step in steps]
    vmapped: list[Callable[[], Engine]] = [partial(Vmapped, objective)]
    return {"auto": five_pass + vmapped, "five-pass": five_pass, "vmap": vmapped, "reference": []}[
        objective.settings.engine
    ]


def _check(chunked: Chunked, images: Tensor, masks: Tensor, exact: Callable[[int], Evaluation]) -> str | None:
    """Run a real chunk, since mixing priors shows only in company, and compare some of them."""
    size = chunked.size(images)
    probes = sorted({i * (size - 1) // (_PROBES - 1) for i in range(_PROBES)})
    expected = {i: exact(i).gradient for i in probes}  # First, as a CUDA graph keeps its memory.
    found = chunked(images[:size], masks[:size]).gradient
    faults = [fault for i in probes if (fault := disagreement(found[i], expected[i]))]
    # A ReLU whose input rounds to the other side of zero can put one prior out, with any two implementations.
    return faults[0] if 2 * len(faults) >= len(probes) else None


def choose_engine(objective: Objective, images: Tensor, masks: Tensor) -> tuple[Chunked, dict[str, str]]:
    """The engine, and why each faster one was passed over."""
    if images.is_cpu:
        follow_torch_threads()
    reference, known = Reference(objective), {}

    def exact(index: int) -> Evaluation:
        if index not in known:
            with blaming("The model or the extra term cannot be differentiated twice"):
                known[index] = Chunked(reference, 1)(images[index : index + 1], masks[index : index + 1])
        return known[index]

    if not exact(0).gradient.isfinite().all():
        raise ComputationError("The loss has no finite gradient at the start. Check the model and any extra term.")
    refused: dict[str, str] = {}
    for build in _candidates(objective, images.is_cuda):
        engine = build()
        try:
            chunked = Chunked(engine, chunk_size(engine, images[:1]))
            fault = _check(chunked, images, masks, exact)
        except (InputError, ComputationError):
            raise
        except Exception as error:  # Any model may do anything, and the reference has run it.
            fault = describe(error)
        if fault is None:
            refused.pop(engine.name, None)
            return chunked, refused
        refused.setdefault(engine.name, fault)
        engine.release()
    if (asked := objective.settings.engine) not in ("auto", "reference"):
        raise InputError(f"The {asked} engine cannot run this model: {refused[asked]}. Leave the engine at auto.")
    return Chunked(reference, len(images)), refused
