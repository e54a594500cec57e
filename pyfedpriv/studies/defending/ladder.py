"""The defences to try when the user names none, or names a kind without a strength."""

import time
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import nn

from ...core.errors import InputError
from ...core.task import Task
from ...core.update import Update
from ...defences import DefenceChain, DefenceSpec, load_defence, parse_defence
from ...defences.noise import Noise
from ...defences.step import BuiltIn
from ...federated.simulation import simulate
from ...settings import Simulation
from .roles import Roles


def first_length(roles: Roles, settings: Simulation, model: nn.Module | Task, seed: int) -> float:
    """How far a client moves the parameters in the first round, to one digit. On the CPU, so that it repeats."""
    updates: list[Update] = []
    first = settings.updated({"rounds": 1, "defence": None})
    task = simulate(roles.training[:1], first, updates.append, rounds=[1], model=model, seed=seed).task
    squares = sum(float(change.square().sum()) for change in updates[0].difference(task.model).values())
    return float(f"{squares**0.5:.1g}")


def round_seconds(roles: Roles, settings: Simulation, task: Task, seed: int) -> float:
    """How long one client's round takes on one thread of the CPU, as in a worker. The first warms up."""
    moments, threads = [], torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        simulate(
            roles.training[:1], settings.updated({"rounds": 2, "defence": None}), lambda update: None, rounds=(),
            model=task, seed=seed, progress=lambda *_: moments.append(time.monotonic()),
        )  # fmt: skip
    finally:
        torch.set_num_threads(threads)
    return moments[-1] - moments[-2]


def _refusal(text: str, model: nn.Module, recipe: bool = False) -> str | None:
    try:
        parse_defence(load_defence(text)).check(model, recipe)
    except InputError as error:
        return str(error)
    return None


def ladder(
    asked: Sequence[DefenceSpec], model: nn.Module, length: Callable[[], float], recipe: bool = False,
    can_cover: bool = True,
) -> tuple[list[DefenceChain], list[str]]:  # fmt: skip
    """The defences, with the undefended control first; and why any of the usual ones is left out.

    `recipe` says whether the clients train with a function of the user's own, and `can_cover` whether the priors
    have all of their labels.
    """
    length = cache(length)
    notes = []
    chosen: list[DefenceSpec] = [None]
    for spec in asked:
        steps = parse_defence(spec).steps
        if len(steps) == 1 and isinstance(steps[0], BuiltIn) and isinstance(spec, str) and ":" not in spec:
            chosen += steps[0].strengths(length, model)
        else:
            chosen.append(spec)
    if not asked:
        has_statistics = _refusal("local-bn", model) is None
        chosen += ["cover"] * can_cover
        chosen += ["local-bn+" * has_statistics + noise for noise in Noise().strengths(length, None)[2:0:-1]]
        chosen += ["secure", "topk:keep=0.01"]
        if refusal := _refusal("dpsgd", model, recipe):
            notes.append(refusal)
        else:
            chosen += ["dpsgd:sigma=1"]
    distinct: dict[str, DefenceChain] = {}
    for defence in map(parse_defence, chosen):
        if _objects(distinct.setdefault(defence, defence)) != _objects(defence):
            raise InputError(f"Two defences go by the name {defence}. Give each an attribute that tells them apart.")
    return list(distinct.values()), notes


def _objects(defence: DefenceChain) -> list[int]:
    return [id(step.defence) for step in defence.user_defined]
