"""From the candidates' gradients to each one's amount in an update, and from the amounts to scores."""

import dataclasses
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core.seeds import torch_stream
from ...core.task import Task
from ...core.update import State, Update
from ...defences import parse_defence
from ...defences.payload import Payload
from ...shadow.constants import CLIENT_SIZE
from ...shadow.features import Whitening
from ..unmixing.mixture import gram
from ..unmixing.regression import looks_like_adam
from .constants import (
    ADAM_DAMPING,
    ADAM_RIDGE,
    BATCH,
    DAMPING,
    DEVIATION_RIDGE,
    LEAST_SIGNAL,
    LEAST_SIZE,
    PASSES,
    PILOT,
    RIDGE,
    SCATTER,
    WHITENING_ROWS,
)
from .gradients import Gradients, gradients_at
from .heads import SideHeads
from .views import View
from .waypoints import waypoints

_COLUMNS = 2**14  # Multiplied at a time, so that no copy of a whole layer's gradients is made.


class Weighed(NamedTuple):
    """What one update says of each candidate: its `scores`, and its `amounts`, whose magnitudes add up to 1.

    `explained` is the part of the whitened update that the fit takes up. `adam` says whether it was read as Adam's.
    """

    scores: np.ndarray
    amounts: np.ndarray
    explained: float
    adam: bool


def _divide_as_adam_does(gradients: Gradients, passes: int) -> None:
    """By the root mean square of a batch's gradient over the round, in place."""
    for means, deviations in zip(gradients.means.values(), gradients.deviations.values(), strict=True):
        shared = (means.mean(0) + deviations.unflatten(0, (passes, -1)).mean(1)).square().mean(0)
        size = shared.lerp(means.square().mean(0) + deviations.square().mean(0), 1 / BATCH).sqrt()
        for rows in (means, deviations):
            rows /= size + LEAST_SIZE * size.mean() + 1e-30


def _change(gradients: Gradients, update: Update) -> Tensor:
    return torch.cat([gradients.sample(update.before[name] - update.sent[name]).flatten() for name in gradients.means])


def _noise(gradients: Gradients, update: Update, payload: Payload) -> State:
    """The deviation of a defence's noise in each layer, for each member, and in the units of the gradients.

    The rate is unknown. It follows from the update's length, if half of the candidates are members.
    """
    variance, change = payload.variance(update), _change(gradients, update)
    variances = {name: gradients.sample(variance[name]) for name in gradients.means}
    noise = sum(float(layer.sum()) for layer in variances.values())
    expected = sum(float(len(g) / 2 * g.mean(0).square().sum() + g.var(0).sum()) for g in gradients.means.values())
    signal = max(float(change.square().sum()) - noise, LEAST_SIGNAL * noise, 1e-30)
    return {name: (layer.mean() * expected / signal).sqrt() for name, layer in variances.items()}


def _products(gradients: Gradients, update: Update, noise: State, damping: float) -> Tensor:
    """The inner products of the mean gradients, the deviations, the starting weights and the update, in that order.

    Each layer is whitened in place by the deviations and the noise, which are what the means cannot explain. It is then
    scaled so that the update is equally large in all layers' entries.
    """
    total, entries = torch.zeros(()), 0.0
    for name, means in gradients.means.items():
        start, deviations = gradients.sample(update.before[name]), gradients.deviations[name]
        spread = deviations[torch.randperm(len(deviations))[:WHITENING_ROWS]]
        whitening = Whitening(spread + noise.get(name, 0) * torch.randn_like(spread), [tuple(start.shape)], damping)
        ends = torch.stack([start, start - gradients.sample(update.sent[name])]).flatten(1)
        for some in (some for rows in (means, deviations, ends) for some in rows.split(WHITENING_ROWS)):
            some.copy_(whitening(some))
        weight = 1 / (float(ends[-1].square().mean()) + 1e-30)
        for parts in zip(*(rows.split(_COLUMNS, 1) for rows in (means, deviations, ends)), strict=True):
            total = gram(torch.cat(parts)).mul_(weight).add_(total)
        entries += weight * start.numel()
    return total.cpu() / entries


def log_odds(amounts: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """How much likelier each amount is for a member than for another image, as a logarithm.

    The amounts lie about 0 or about one common level, with errors whose variances are known up to a factor. The level,
    that factor and the part of the candidates that are members are those that fit best, on a grid.
    """
    scatter = np.mean(amounts**2 / variances) + 1e-300
    usual = (scatter / np.mean(1 / variances)) ** 0.5

    def fit(level: float, factor: float, members: float) -> tuple[float, np.ndarray]:
        variance = factor * variances + (SCATTER * level) ** 2
        odds = (amounts - level / 2) * level / variance
        as_other = -(amounts**2 / variance + np.log(variance)) / 2
        return float(np.sum(as_other + np.logaddexp(np.log(1 - members), np.log(members) + odds))), odds

    grid = product(usual * np.geomspace(0.5, 16, 25), scatter * np.geomspace(1e-3, 1, 16), (0.01, 0.05, 0.2, 0.5, 0.8))
    return fit(*max(grid, key=lambda point: fit(*point)[0]))[1]


def _used_adam(task: Task, update: Update, view: View, device: torch.device) -> bool:
    some = torch.randperm(max(PILOT, len(view[0])))[:PILOT] % len(view[0])
    gradients = gradients_at(task, update, [(view[0][some], view[1][some])], [{}], 1, device)
    rows = torch.cat(list(gradients.means.values()), 1)
    return looks_like_adam(_change(gradients, update), rows, parse_defence(update.defence).random)


def weigh(
    task: Task,
    update: Update,
    views: Sequence[View],
    *,
    inputs: Sequence[View] = (),
    size: int = CLIENT_SIZE,
    seed: int,
) -> Weighed:
    """Regress an update on the candidates' gradients, for a client of that `size`.

    `views` are the candidates as the task takes them. Where the recipe was replayed on them, `inputs` are what it
    showed the model. The deviations are terms of the regression too, as the client saw each image at only some of the
    weights and in only some of the views. So are the starting weights, which take up weight decay.
    """
    defence, count, device = parse_defence(update.defence), len(views[0][0]), next(task.model.parameters()).device
    shown, fed = (inputs, dataclasses.replace(task, transform=torch.nn.Identity())) if inputs else (views, task)
    with torch_stream(seed, "records", update.round):
        heads = SideHeads(fed, update, shown[0][0].shape[1:])
        adam, passes = _used_adam(heads.task, update, shown[0], device), max(PASSES, len(shown))
        trained = task if task.train else heads.task
        points = waypoints(trained, update, views[0], passes, size if task.train else min(size, CLIENT_SIZE), adam)
        gradients = gradients_at(heads.task, update, shown, heads.varied(points, passes), passes, device)
        if adam:
            _divide_as_adam_does(gradients, passes)
        noise = _noise(gradients, update, Payload(task.model, defence)) if defence.changes_entries else {}
        products = _products(gradients, update, noise, ADAM_DAMPING if adam else DAMPING)
    terms, target = products[:-1, :-1], products[:-1, -1]
    ridges = torch.full_like(target, ADAM_RIDGE if adam else DEVIATION_RIDGE)
    ridges[:count], ridges[-1] = RIDGE, 1e-6 * terms[-1, -1] + 1e-30
    terms.diagonal().add_(ridges + 1e-5 * terms.diagonal())  # The products were summed in float32.
    factor = torch.linalg.cholesky(terms)
    solution = torch.cholesky_solve(target[:, None], factor)[:, 0]
    explained = float(solution @ target / products[-1, -1].clamp_min(1e-300))
    inverse = torch.linalg.solve_triangular(factor, torch.eye(len(terms), count, dtype=factor.dtype), upper=False)
    amounts, variances = solution[:count].numpy(), inverse.square().sum(0).numpy()
    kept = (1 - RIDGE * variances).clip(1e-9)  # The ridge leaves only this part of an amount.
    scaled = amounts / max(np.abs(amounts).sum(), 1e-300)
    return Weighed(log_odds(amounts / kept, variances / kept), scaled, explained, adam)
