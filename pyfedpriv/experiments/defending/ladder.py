"""The defences to try when the user names none, or names a kind without a strength."""

from collections.abc import Callable, Sequence
from functools import cache

from torch import nn

from ...core.errors import InputError
from ...core.update import Update
from ...federated.defences import check_defence
from ...federated.simulation import simulate
from ...settings import Simulation
from ...settings.defences import NONE, Defence, Noise, PrivateSgd, Quantise, TopK, tidied
from .cast import Cast

_NOISE = (0.03, 0.1, 0.3, 1)  # Of the length of a first update, which depends on the model and its optimiser.
_STRENGTHS = {
    TopK: ["topk:keep=0.1", "topk:keep=0.01", "topk:keep=0.001"],
    Quantise: ["quantise:bits=8", "quantise:bits=4", "quantise:bits=2"],
    PrivateSgd: ["dpsgd:sigma=1", "dpsgd:sigma=10", "dpsgd:sigma=30"],
}


def first_length(cast: Cast, settings: Simulation, model: nn.Module, seed: int) -> float:
    """How far a client moves the parameters in the first round, to one digit. On the CPU, so that it repeats."""
    updates: list[Update] = []
    first = settings.updated({"rounds": 1, "defence": None})
    simulate(cast.training[:1], first, updates.append, rounds=[1], model=model, seed=seed)
    squares = sum(float(change.square().sum()) for change in updates[0].difference(model).values())
    return float(f"{squares**0.5:.1g}")


def _refusal(text: str, model: nn.Module) -> str | None:
    try:
        check_defence(Defence.parse(tidied(text)), model)
    except InputError as error:
        return str(error)
    return None


def ladder(asked: Sequence[str], model: nn.Module, length: Callable[[], float]) -> tuple[list[str], list[str]]:
    """The defences, with the undefended control first; and why any of the usual ones is left out."""
    length, notes = cache(length), []

    def noises(local: bool) -> list[str]:
        # Shared statistics move far more than weights, so they would take up all of a clipped update.
        clip = "" if not local and _refusal("local-bn", model) is None else f",clip={length():g}"
        return [f"{'local-bn+' * local}noise:sigma={factor * length():.1g}{clip}" for factor in _NOISE]

    chosen: list[str] = []
    for text in asked:
        steps = Defence.parse(text).steps
        kind = type(steps[0]) if len(steps) == 1 and ":" not in text else object
        chosen += noises(False) if kind is Noise else _STRENGTHS.get(kind, [text])
    if not asked:
        has_statistics = _refusal("local-bn", model) is None
        chosen = [*noises(has_statistics)[::-1], "secure", "topk:keep=0.01", "quantise:bits=2"]
        chosen += ["local-bn", noises(False)[1]] if has_statistics else []
        if refusal := _refusal("dpsgd", model):
            notes.append(refusal)
        else:
            chosen += _STRENGTHS[PrivateSgd][:2]
    return list(dict.fromkeys(tidied(text) or NONE for text in [NONE, *chosen])), notes
