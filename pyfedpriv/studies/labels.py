"""The label experiment: clients with few classes explore, and a server estimates what each one holds."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from ..attacks.labels.guesses import forest_guesses
from ..attacks.labels.histograms import LastLayer, from_change, from_squares
from ..attacks.labels.views import Features, attributed, head_names, solved
from ..core.errors import InputError
from ..core.limits import DATA_BYTES
from ..core.progress import Progress, silent
from ..core.seeds import stream
from ..core.update import State, Update
from ..data.labelled import FILE_SIZE, Labelled
from ..data.partitions import few_classes
from ..federated.classification import as_client, classifier_task
from ..federated.guidance import explore, guide_from, normalised, schedule
from ..federated.loop import Federation
from ..models.tasks import classifier_shape
from ..mpc.local import local_mean
from ..settings import Interface, Leak

FORMAT = 1
_FEATURE_BUDGET = 2**28  # For all clients together. It holds the whole TwoCNN for 159.
_SERVER_FEATURES = 2**16


class _Party:
    """One of PPFLex's servers. Of each latest input it keeps the sum of its shares, the most it can combine."""

    def __init__(self, protocol: str, features: Features) -> None:
        self._protocol, self._features = protocol, features
        self.seen: list[np.ndarray] = []

    def mean(self, states: Iterable[State], weights: Sequence[int]) -> State:
        chunks: defaultdict[str, list[np.ndarray]] = defaultdict(list)
        self.seen = []

        def watched() -> Iterator[State]:
            for state in states:
                yield state
                matrices = {name: torch.from_numpy(np.concatenate(chunks.pop(name))) for name in list(chunks)}
                self.seen.append(self._features.of(matrices))

        def watch(name: str, shares: tuple[np.ndarray, ...]) -> None:
            chunks[name].append(np.add.reduce(shares).view(np.int64) / 2.0**63)

        return local_mean(watched(), weights, self._protocol, watch)


def _ppflex_views(
    federation: Federation, matrices: Iterable[State], settings: Leak, features: Features, progress: Progress
) -> dict[str, np.ndarray]:
    """Run PPFLex, and return everything that one server saw, as a row for each client."""
    party, clients = _Party(settings.protocol, features), settings.clients
    federation.aggregate, before = party.mean, federation.state
    guide = guide_from(federation, matrices, clients, "client", settings.refresh)
    # This server also sees what `train --refresh` leaves out: a guidance before the first round, and after the last.
    federation.guidance = guide()
    guidance_shares, update_shares = np.stack(party.seen), np.zeros((clients, len(features)), np.float32)
    groups, openings, changes = [list(range(clients))], [features.of(federation.guidance)], []
    for round in schedule(federation, settings.rounds, guide, settings.refresh):
        progress("Training with PPFLex", federation.round, settings.rounds)
        if not round:
            openings.append(features.of(federation.guidance))
            continue
        groups.append(federation.participants(round))
        update_shares[groups[-1]] = party.seen
        # The server knows the guidance, so it can undo it.
        steps = {k: (federation.state[k] - before[k]) / g.clamp_min(1e-4) for k, g in federation.guidance.items()}
        changes.append(features.of(normalised({name: step.square() for name, step in steps.items()})))
        before = federation.state
    openings += [features.of(guide())] if settings.refresh else []
    return {
        "guidance shares": guidance_shares,
        "update shares": update_shares,
        "opened guidance": solved(np.stack(openings), groups[: len(openings)], clients),
        "opened means": attributed(np.stack(changes), groups[1:], clients),
    }


def check_size(data: Labelled, settings: Leak) -> None:
    if settings.clients * settings.samples * data.train.images[0].size > DATA_BYTES:
        raise InputError(f"The clients' images would pass the limit of {DATA_BYTES:,} bytes. Lower clients or samples.")


def _by_name(classes: Sequence[str], shares: np.ndarray) -> dict[str, float]:
    return {name: share for name, share in zip(classes, shares.tolist(), strict=True) if share}


def labels_of(
    model: nn.Module, update: Update, data: Labelled | None = None, size: int | None = None
) -> dict[str, Any]:
    """The contents of `result.json` for one real update. The `data` only names the classes."""
    sides = data.image_shape[1:] if data else (size or FILE_SIZE,) * 2
    if not (shape := classifier_shape(model, sides, Interface())):
        raise InputError("labels reads a classifier, and this model segments. Use `attack` or `records`.")
    classes = data.classes if data else tuple(map(str, range(shape[1])))
    if len(classes) != shape[1]:
        raise InputError(f"The data has {len(classes)} classes, and the model {shape[1]}. Leave out --data.")
    change = update.difference(model)
    weight, *bias = head_names(change, len(classes))
    start, weights = (tensor.flatten(1).numpy(force=True) for tensor in (update.before[weight], -change[weight]))
    shares = from_change(LastLayer(start, weights, -change[bias[0]].numpy(force=True) if bias else None))
    return {
        "format": FORMAT,
        "accuracy": None,
        "dominant": classes[shares.argmax()],
        "histogram": dict(zip(classes, shares.tolist(), strict=True)),
        "checkpoints": list(update.files),
        "settings": {"size": size},
    }


def measure_leak(
    data: Labelled,
    settings: Leak,
    *,
    model: nn.Module | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
    progress: Progress = silent,
) -> dict[str, Any]:
    """Run the experiment, and return the contents of `result.json`."""
    check_size(data, settings)
    clients, labels = settings.clients, data.train.labels
    parts = few_classes(
        labels, clients, settings.classes_per_client, settings.samples, settings.alpha, stream(seed, "partition")
    )
    held = np.stack([np.bincount(labels[part], minlength=len(data.classes)) / len(part) for part in parts])
    truth = held.argmax(1)
    task = classifier_task(data, model, seed, device)
    members = [as_client(data.train[part], device) for part in parts]
    federation = Federation(task, members, settings.training(True), seed, per_round=settings.per_round)
    features = Features(task.model, len(data.classes), _FEATURE_BUDGET // clients, seed)
    plain = np.empty((clients, len(features)), np.float32)

    def explored() -> Iterator[State]:
        for client, matrix in enumerate(explore(federation, range(clients), settings.exploration(), progress)):
            plain[client] = features.of(matrix)
            yield matrix

    views = {("fedlex", "matrices"): plain}
    if settings.ppflex:
        fewer = Features(task.model, len(data.classes), _SERVER_FEATURES, seed)
        views |= {("ppflex", k): v for k, v in _ppflex_views(federation, explored(), settings, fewer, progress).items()}
    else:
        for _ in explored():
            pass

    scores: list[dict[str, Any]] = []
    histograms = {
        key: np.stack([from_squares(features.last_layer(row)) for row in rows]) for key, rows in views.items()
    }
    for (server, view), rows in views.items():
        progress("Attacking", len(scores), len(views))
        guesses, test_fold = forest_guesses(rows, truth, seed)
        hits = {"forest": guesses == truth, "forest_80_20": (guesses == truth)[test_fold]}
        hits["direct"] = histograms[server, view].argmax(1) == truth
        hits["histogram_error"] = np.abs(histograms[server, view] - held).sum(1) / 2
        scores.append({"server": server, "view": view} | {name: float(hit.mean()) for name, hit in hits.items()})
    progress("Attacking", len(views), len(views))
    used = {"rate": federation.training.rate, "explore_rate": settings.exploration().rate}
    return {
        "format": FORMAT,
        "accuracy": scores[0]["forest"],
        "commonest_class": float(np.bincount(truth).max() / clients),
        "views": scores,
        "histograms": [
            {"estimated": _by_name(data.classes, estimated), "held": _by_name(data.classes, true_shares)}
            for estimated, true_shares in zip(histograms["fedlex", "matrices"], held, strict=True)
        ],
        "forest_features": len(features),
        "settings": settings.flat() | used | {"seed": seed, "device": str(device)},
    }
