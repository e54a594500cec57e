"""Updates and candidate images in, a score for each image out."""

import dataclasses
import datetime
import os
from collections.abc import Iterable, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from ..attacks.records.regression import Weighed, weigh
from ..attacks.records.views import View, as_trained, rendered, replayed
from ..attacks.unmixing.unmixer import Unmixer
from ..core.apart import copied, plain_torch
from ..core.devices import choose_device
from ..core.errors import InputError
from ..core.output.folders import require_finite
from ..core.progress import Progress, silent
from ..core.seeds import stream, torch_stream
from ..core.task import Task, check_classifier
from ..core.update import Update
from ..data.candidates import highest_label
from ..models.checking import check_segmenter
from ..models.recipe_check import check_recipe
from ..settings import Attack, Unmixing
from ..shadow.constants import CLIENT_SIZE
from .examples import (
    Examples,
    members_of,
    read_examples,
    read_names,
    require_enough,
)
from .metrics import record_metrics
from .observer import require, require_seed

FORMAT = 1
_TRIED = 100  # Candidates on which a classifier's answers are checked.
_MOST_NEGATIVE = 0.5  # Of the groups' positive amounts. With more, they have no shares.
_LEAST_NET = 0.2  # Of the amounts' magnitudes. Clients that held a design leave 0.5 or more, and noise about 0.
_SWAPPED = 2  # Times the positive amounts that the negative ones must reach. A fit of mere noise has as much of each.


def _amounts(rounds: list[Weighed]) -> np.ndarray:
    return np.mean([weighed.amounts for weighed in rounds], 0)


@dataclass(frozen=True)
class Records:
    """What some updates say of each candidate. `members` is the truth, if it was given. Only the metrics read it."""

    candidates: Examples
    rounds: list[Weighed]
    updates: list[dict[str, Any]]
    settings: dict[str, Any]
    warnings: list[str]
    members: np.ndarray | None = None
    date: str = field(default_factory=lambda: datetime.date.today().isoformat())

    @property
    def names(self) -> list[str]:
        return self.candidates.names

    @property
    def scores(self) -> np.ndarray:
        """One for each of the `names`, higher for a likelier member: its log odds, added up over the updates."""
        return np.sum([weighed.scores for weighed in self.rounds], 0)

    @property
    def groups(self) -> dict[str, float | None]:
        """Each group's share of what the candidates explain, the largest first. Similar images add to it too.

        No client trains on a negative amount of a group. Where the fit leans on such amounts, it only plays similar
        groups off against each other, and the shares are None.
        """
        amounts, groups = _amounts(self.rounds), np.array(self.candidates.groups, object)
        totals = {name: float(amounts[groups == name].sum()) for name in dict.fromkeys(groups)}
        positive = sum(max(total, 0) for total in totals.values())
        can_tell = amounts.sum() > _LEAST_NET and positive - amounts.sum() < _MOST_NEGATIVE * positive
        names = sorted((name for name in totals if name is not None), key=lambda name: -totals[name])
        return {name: max(totals[name], 0) / positive if can_tell else None for name in names}

    @property
    def metrics(self) -> dict[str, Any] | None:
        return None if self.members is None else record_metrics(self.scores, self.members)

    def to_dict(self) -> dict[str, Any]:
        """The contents of `result.json`. The records are in the order of `names`."""
        candidates, scores, groups = self.candidates, self.scores, np.array(self.candidates.groups, object)
        members = [None] * len(candidates) if self.members is None else self.members.tolist()
        rows = zip(
            candidates.names,
            scores.tolist(),
            map("/".join, candidates.folders),
            candidates.groups,
            members,
            strict=True,
        )
        return {
            "format": FORMAT,
            "metrics": self.metrics,
            "warnings": self.warnings,
            "updates": self.updates,
            "date": self.date,
            "settings": self.settings,
            "groups": [
                {
                    "name": name,
                    "share": share,
                    "score": float(scores[groups == name].mean()),
                    "candidates": int((groups == name).sum()),
                    "members": None if self.members is None else int(self.members[groups == name].sum()),
                }
                for name, share in self.groups.items()
            ],
            "records": [dict(zip(("name", "score", "folder", "group", "member"), row, strict=True)) for row in rows],
        }


@plain_torch()
def read_candidates(
    folder: str | Path | Dataset[Any], model: nn.Module, size: int | tuple[int, ...] | None = None
) -> Examples:
    """Read the images that `records` asks about, as the model takes them.

    A segmenter's lie in `images/` and `masks/`, or in a subfolder of that kind for each group, and are cut to `size`.
    A classifier's lie in `CLASS/` or `CLASS/GROUP/`, and are resized to it.
    In place of the folder, a `Dataset` of (input, target) gives candidates that are named by their numbers.
    """
    examples = read_examples(folder, model, size)
    require_enough(folder if isinstance(folder, str | os.PathLike) else "The dataset", len(examples))
    return examples


def _check(task: Task, candidates: Examples) -> None:
    shape = (1, *candidates.labels.shape[1:]) if candidates.images is None else candidates.images.shape[1:]
    if shape != tuple(task.image_shape):
        raise InputError(f"The candidates have the shape {shape}, and the task {task.image_shape}. Give them its size.")
    if candidates.labels.ndim > 1:
        check_segmenter(task, highest_label([candidates.masks]))
    else:
        check_classifier(task, 1)


def _views(task: Task, update: Update, candidates: Examples, seed: int, device: torch.device) -> list[View]:
    """Masks that have no images are rendered under the imaging that fits the update best."""
    if candidates.images is None:
        with torch_stream(seed, "unmixing"):
            fitted, _ = Unmixer(task, update, {"": candidates.masks}, Attack(), seed, device).fit(update)
        return rendered([candidates.masks], fitted.conditions, stream(seed, "records"))
    labels = torch.from_numpy(candidates.labels)
    return [(torch.from_numpy(candidates.images), labels if labels.ndim == 1 else labels[:, None])]


@torch.no_grad()
def _mislabelled(task: Task, update: Update, view: View, device: torch.device) -> bool:
    """Whether a classifier does little better on the candidates than guessing would."""
    images, labels = as_trained(view, torch.arange(len(view[0]))[:: max(1, len(view[0]) // _TRIED)], device)
    task.model.load_state_dict(update.before | update.sent)
    task.model.eval()
    chances = torch.cat([task.predict(task.logits(some)) for some in images.split(10)])
    return bool((chances.argmax(1) == labels).float().mean() < 1 / chances.shape[1] + 0.05)


def _doubts(rounds: list[Weighed], about: list[dict[str, Any]]) -> list[str]:
    amounts = _amounts(rounds)
    doubts = {
        "The update runs against the candidates' gradients. Check that before and after are not swapped.": (
            -amounts.clip(max=0).sum() > _SWAPPED * amounts.clip(min=0).sum()
        ),
        "An update is the mean of several clients, so a high score says that one of them held the image.": any(
            len(entry["clients"]) > 1 for entry in about
        ),
    }
    return [text for text, applies in doubts.items() if applies]


@plain_torch()
def records(
    task: Task,
    updates: Update | Iterable[Update],
    candidates: Examples,
    *,
    members: str | Path | Iterable[str] | None = None,
    client_size: int | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    progress: Progress = silent,
) -> Records:
    """Score each candidate by how likely it is that the client trained on it, from one update or several rounds.

    `members` are the names of those that it really held, or a file that lists them. Only the metrics read them.
    The model and the random state are left as they were.
    """
    require("task", task, Task, "a Task, from make_task")
    require("candidates", candidates, Examples, "what read_candidates returns")
    require("updates", updates := [updates] if isinstance(updates, Update) else updates, Iterable, "a list of updates")
    require_seed(seed)
    size, chosen = Unmixing(client_size=client_size).client_size or CLIENT_SIZE, choose_device(device)
    source, members = (
        (str(members), read_names(Path(members))) if isinstance(members, str | Path) else ("members", members)
    )
    truth = None if members is None else members_of(candidates, members, source)
    task = dataclasses.replace(task, model=copied(task.model).to(chosen, torch.float32))
    _check(task, candidates)

    rounds: list[Weighed] = []
    views: list[View] = []
    about, notes, inputs = [], [], []
    for update in updates:
        require("Each update", update, Update, "an Update, from read_update")
        update.check(task.model)
        if not views:
            views = _views(task, update, candidates, seed, chosen)
            notes += check_recipe(
                task, size, examples=as_trained(views[0], torch.arange(size) % len(candidates), chosen)
            )
            inputs = replayed(task, views, size, seed, progress) if task.train else []
        progress("Scoring updates", len(rounds), len(updates) if isinstance(updates, Sized) else len(rounds) + 1)
        rounds.append(weighed := weigh(task, update, views, inputs=inputs, size=size, seed=seed))
        about.append(
            {"round": update.round, "clients": list(update.clients), "checkpoints": list(update.files)}
            | {
                "defence": update.defence,
                "optimiser": "adam" if weighed.adam else "sgd",
                "explained": weighed.explained,
            }
        )
    if not rounds:
        raise InputError("updates is empty. Give at least one, from read_update.")
    progress("Scoring updates", len(rounds), len(rounds))
    fed = dataclasses.replace(task, transform=nn.Identity()) if inputs else task
    if candidates.labels.ndim == 1 and _mislabelled(fed, update, (inputs or views)[0], chosen):
        notes.append(
            "The model hardly beats guessing on the candidates. Unless it is untrained, check the order of the class "
            "folders, the size, and --input-mean and --input-std."
        )
    used = {**task.about, "client_size": size, "views": len(inputs or views), "seed": seed, "device": str(chosen)}
    used["train"] = used.get("train") or (task.train and getattr(task.train, "__name__", "train"))
    result = Records(candidates, rounds, about, used, notes + _doubts(rounds, about), truth)
    require_finite(result.to_dict())
    return result
