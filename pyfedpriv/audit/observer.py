"""Updates and some priors in, a result out."""

import dataclasses
import gc
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from numbers import Integral
from pathlib import Path
from types import UnionType

import numpy as np
import torch

from ..attacks.inversion.reconstruction import invert
from ..attacks.replay.replayer import Replayer
from ..attacks.unmixing.cells import CellScores, cell_weights
from ..attacks.unmixing.requirements import check_priors
from ..attacks.unmixing.unmixer import Unmixed, Unmixer
from ..chips.sem.imaging_fit import fit_imaging
from ..core.apart import copied, plain_torch
from ..core.devices import choose_device
from ..core.errors import InputError
from ..core.output.folders import require_finite
from ..core.progress import Progress, silent
from ..core.seeds import digest, torch_stream
from ..core.task import Task, check_classifier
from ..core.update import Update, listing
from ..data.candidates import Priors, highest_label, rendered_twins, require_priors
from ..data.datasets import Items
from ..data.images.files import size_text
from ..data.traits import Layouts, set_traits
from ..defences import parse_defence
from ..models.checking import check_ignored, check_parts, check_segmenter
from ..models.recipe_check import check_recipe
from ..settings import Attack, Inversion, Unmixing
from ..settings.segmentation import METHODS
from ..shadow.constants import CLIENT_SIZE
from ..shadow.method import Method, load_method
from .evidence import gather
from .result import Result
from .verdicts import MIXED_KINDS

_PRIORS_TO_LOOK_AT = 16
_DESCRIBED = 256  # The most masks of a class from which its layouts' figures are taken.


def require(name: str, value: object, kind: type | UnionType, wanted: str) -> None:
    if not isinstance(value, kind):
        raise InputError(f"{name} must be {wanted}, not of type {type(value).__name__}.")


def require_seed(seed: int) -> None:
    require("seed", seed, Integral, "a whole number")
    if isinstance(seed, bool) or seed < 0:
        raise InputError(f"seed must be a whole number from 0, not {seed!r}.")


def check_pooling(settings: Attack, update: Update) -> None:
    """Refuse earlier rounds where the attack would not look at them."""
    helps = settings.unmixing.single_cells or parse_defence(update.defence).changes_entries
    if settings.method not in ("auto", "unmix") or not helps:
        raise InputError(
            "Earlier rounds (--pool) help with --single-cells, and with unmixing against a defence that changes "
            "entries. Leave them out."
        )


class Observer:
    """Attacks one update after another. Those that start from the same weights share their simulations.

    An `Inversion`, an `Unmixing` or a `Method` as the settings selects that method alone. The model and the random
    state are left as they were.
    """

    @plain_torch()
    def __init__(
        self,
        task: Task,
        priors: Priors,
        settings: Attack | Inversion | Unmixing | Method | None = None,
        *,
        seed: int = 0,
        device: str | torch.device = "auto",
    ) -> None:
        require("task", task, Task, "a Task, from make_task")
        require(
            "settings",
            settings,
            Attack | Inversion | Unmixing | Method | None,
            "an Attack, an Inversion, an Unmixing or a Method",
        )
        require_seed(seed)
        require_priors(priors)
        if isinstance(settings, Inversion):
            settings = Attack(method="inversion", inversion=settings)
        elif isinstance(settings, Unmixing):
            settings = Attack(method="unmix", unmixing=settings)
        elif isinstance(settings, Method):
            settings = Attack().updated({"method": settings})
        self._settings, self._seed, self._device = settings or Attack(), int(seed), choose_device(device)
        check_priors(priors, self._settings)
        for name, masks in priors.items():
            if masks.shape != task.image_shape[1:]:
                raise InputError(
                    f"The priors of {name} are {size_text(masks.shape)} pixels, but the model was trained on "
                    f"{size_text(task.image_shape)}. Draw or cut them at that size, with --size."
                )
        self._priors = priors
        check_parts(task.model)
        check_ignored(task, priors)
        self._task = dataclasses.replace(task, model=copied(task.model).to(self._device, torch.float32))
        unmixing = self._settings.unmixing
        self._method = None if self._settings.method in METHODS else load_method(self._settings.method)
        self._inverts = self._settings.method in ("auto", "inversion")
        first = next(iter(priors.values()))
        self._has_items = isinstance(first, Items)
        self._notes = self._check_for_items(first) if isinstance(first, Items) else self._check_for_masks()
        if real := [list(priors)[index] for index in rendered_twins(priors.values())]:
            self._notes.append(MIXED_KINDS.format(listing(real)))
        self._imaging = (
            fit_imaging(Path(unmixing.imaging_from), task.image_shape[1:]) if unmixing.imaging_from else None
        )
        self._prior_layouts = {
            name: Layouts.from_traits(set_traits(examples.pixels[:: 1 + len(examples) // _DESCRIBED])).described(
                None if examples.was_resized else examples.nm_per_pixel
            )
            for name, examples in priors.items()
            if examples.pixels.ndim > 1
        }
        self._latest: Replayer | None = None

    def _check_for_masks(self) -> list[str]:
        """Refuse a model or a recipe that cannot train on the priors, and return notes for the result."""
        settings = self._settings
        is_users = bool(settings.inversion.attack)
        must_invert = (settings.method == "inversion" or bool(settings.inversion.term)) and not is_users
        obstacles = check_segmenter(self._task, highest_label(self._priors.values()), inverting=must_invert)
        obstacles = obstacles if settings.method == "auto" and not is_users else []
        self._inverts &= not obstacles
        notes = [f"Nothing was inverted, as {obstacle}" for obstacle in obstacles]
        return notes + check_recipe(self._task, settings.unmixing.client_size)

    def _check_for_items(self, items: Items) -> list[str]:
        """The same for the items of datasets, which have no layout to invert or to render."""
        unmixing, inversion = self._settings.unmixing, self._settings.inversion
        if self._settings.method == "inversion" or any(
            (inversion.term, inversion.attack, unmixing.imaging_from, unmixing.single_cells)
        ):
            raise InputError(
                "The inversion, imaging_from and single_cells need grey images in 0..1 with masks. Leave them out."
            )
        self._inverts = False
        if items.inputs.shape[1:] != tuple(self._task.image_shape):
            raise InputError(
                f"The priors have the shape {items.inputs.shape[1:]}. Make the task from them, with make_task."
            )
        if items.pixels.ndim == 1:
            check_classifier(self._task, 1)
        else:
            check_segmenter(self._task, highest_label(self._priors.values()))
        size = unmixing.client_size or CLIENT_SIZE
        examples = items[(np.arange(size) % len(items)).tolist()].samples.tensors(self._device)
        return check_recipe(self._task, size, examples=examples)

    def _replayer(self, update: Update) -> Replayer:
        """What simulates rounds from the update's starting weights. It holds the unmixer for them too."""
        if self._latest is None or not self._latest.serves(update):
            if self._latest:
                self._latest = None
                gc.collect()  # Its caches and hooks refer back to it, and it may hold hundreds of megabytes.
            unmixer = Unmixer(self._task, update, self._priors, self._settings, self._seed, self._device)
            self._latest = Replayer(unmixer, update, self._imaging.microscopes if self._imaging else (), self._method)
        return self._latest

    def _checked(self, name: str, update: Update) -> Update:
        require(name, update, Update, "an Update, from read_update")
        update.check(self._task.model)
        return update

    def _earlier(self, update: Update, earlier: Iterable[Update]) -> Iterable[Update]:
        """The updates to pool, each checked: a list at once, and others as they are read, since they may be many."""
        require("earlier", earlier, Iterable, "a list of updates")
        defended, names = parse_defence(update.defence).changes_entries, update.moved(self._task.model)

        def mark(marked: Update) -> str:
            return digest(*(marked.sent[name].float().numpy(force=True) for name in names if name in marked.sent))

        def checked() -> Iterator[Update]:
            seen: set[str] = set()
            for previous in earlier:
                if parse_defence(self._checked("Each earlier update", previous).defence).changes_entries != defended:
                    raise InputError(
                        f"An earlier update declares the defence {previous.defence}, and the update {update.defence}. "
                        "Pool rounds under the same defence."
                    )
                seen = seen or {mark(update)}
                if (fingerprint := mark(previous)) in seen:  # Its noise would seem to average out.
                    raise InputError("An update is given twice. Give each earlier round once, and not the last.")
                seen.add(fingerprint)
                yield previous

        rest = checked()
        first = list(rest if isinstance(earlier, Sequence) else islice(rest, 1))
        if first:
            check_pooling(self._settings, update)
            if self._has_items or parse_defence(update.defence).opaque:
                raise InputError(
                    "Earlier rounds are pooled by gradients, which serve no dataset and no defence of your own."
                )
        return chain(first, rest)

    def _unmix(self, update: Update, earlier: Iterable[Update], progress: Progress) -> Unmixed:
        rounds, fit = [], None
        for previous in earlier:
            fit = fit or self._replayer(update).unmixer.fit(update)
            rounds.append(self._replayer(previous).unmixer.readings(previous, fit[0]))
        return gather(self._replayer(update), update, rounds, fit, progress)

    def _cells(self, label: str, unmixed: Unmixed, updates: Iterable[Update], progress: Progress) -> CellScores:
        rounds: list[np.ndarray] = []
        assert self._latest
        unmixer, fitted = self._latest.unmixer, None if unmixed.replays else unmixed.fitted
        for update in updates:
            progress(stage := f"Single cells, round {len(rounds) + 1}", 0, 1)
            fitted = fitted or unmixer.fit(update)[0]
            rounds.append(cell_weights(unmixer, update, label, fitted))
            progress(stage, 1, 1)
        return CellScores(label, unmixer.classes[unmixer.names.index(label)], np.mean(rounds, 0), len(rounds))

    @plain_torch()
    def attack(self, update: Update, earlier: Iterable[Update] = (), *, progress: Progress = silent) -> Result:
        """The same client's `earlier` updates add to the evidence on single cells, and average a defence's noise."""
        settings, unmixed, cells, reconstruction = self._settings, None, None, None
        defended = parse_defence(self._checked("update", update).defence).changes_entries
        earlier = self._earlier(update, earlier)
        if parse_defence(update.defence).cover and settings.method == "inversion":
            raise InputError("The inversion alone cannot judge an update under cover. Set method to auto or unmix.")
        if parse_defence(update.defence).cover and self._has_items:
            raise InputError("cover draws grey images from masks, and these priors are none. Leave that defence out.")
        if defended and settings.unmixing.single_cells is not None:
            raise InputError(f"single_cells does not adapt to the defence {update.defence}. Leave it out.")
        if settings.method != "inversion":
            with torch_stream(self._seed, "unmixing"):
                unmixed = self._unmix(update, earlier if defended else (), progress)
                if (label := settings.unmixing.single_cells) is not None:
                    cells = self._cells(label, unmixed, chain([update], earlier), progress)
        if self._inverts:
            inversion = settings.inversion
            if unmixed:  # Tuned towards the class that was found, the pictures would only echo the verdict.
                per_class = inversion.per_class or max(2, _PRIORS_TO_LOOK_AT // len(self._priors))
                inversion = dataclasses.replace(inversion, per_class=per_class, tune=False)
            reconstruction = invert(
                self._task, update, self._priors, inversion, seed=self._seed, device=self._device,
                progress=progress,
            )  # fmt: skip
        about = {"round": update.round, "clients": list(update.clients), "simulated": False}
        method = settings.method if isinstance(settings.method, str) else type(settings.method).__name__
        used = {
            **settings.flat(),
            "method": method,
            **self._task.about,
            "seed": self._seed,
            "device": str(self._device),
        }
        used["train"] = used.get("train") or (self._task.train and getattr(self._task.train, "__name__", "train"))
        imaging, notes = self._imaging if unmixed and unmixed.replays else None, list(self._notes)
        if self._imaging and not imaging:
            notes.append("The fitted imaging was not used, as it serves only replays, and none gave this result.")
        kinds = {name: examples.kind for name, examples in self._priors.items()}
        result = Result(
            reconstruction, unmixed, cells, used, about, notes=notes, kinds=kinds, checkpoints=update.files,
            imaging=imaging, prior_layouts=self._prior_layouts,
        )  # fmt: skip
        require_finite(result.to_dict())
        return result


def attack(
    task: Task,
    update: Update,
    priors: Priors,
    settings: Attack | Inversion | Unmixing | Method | None = None,
    *,
    seed: int = 0,
    device: str | torch.device = "auto",
    progress: Progress = silent,
) -> Result:
    """Infer which classes of priors one update was trained on. An `Observer` is quicker for several."""
    return Observer(task, priors, settings, seed=seed, device=device).attack(update, progress=progress)
