"""Any `torch.utils.data.Dataset` as a class of priors, a client or a set of candidates."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from ..core import limits
from ..core.errors import InputError
from ..core.plugins import blaming
from ..core.seeds import digest, global_streams, stream
from .candidates import Batch, Candidates, Draw, Pairs, Priors, Renderer
from .population import Mixture

_RUN = 32  # Neighbouring items count as one source, as a dataset often holds one scene's frames in a row.
_FEWEST_RUNS = 16
# Of the Gamma distribution that weighs a shadow client's sources, and its labels. The lower, the more it is skewed.
_CONCENTRATIONS = (0.1, 10.0)
_PATCHES = 4  # Along each side of a decoy.


@dataclass(frozen=True)
class Items(Candidates):
    """Inputs as the model takes them, as (count, channels, height, width). `pixels` are masks or class numbers."""

    inputs: np.ndarray
    kind, real, axes = "a dataset", True, ()

    def __getitem__(self, indices: list[int] | slice) -> Self:
        return dataclasses.replace(super().__getitem__(indices), inputs=self.inputs[indices])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inputs.shape[2:]

    def images(self, render: Renderer, generator: np.random.Generator) -> np.ndarray:
        return self.inputs

    def batches(self, generator: np.random.Generator) -> Draw:
        turns = cycle(range(len(self)))
        return lambda count, _: self[list(islice(turns, count))].samples

    @property
    def samples(self) -> Batch:
        return Batch(self.inputs, self.pixels)

    def scrambled(self, samples: Batch, generator: np.random.Generator) -> Batch:
        """Each input with its patches and channels shuffled, its contrast reversed, and another's brightness."""
        inputs = samples.images[:, generator.permutation(samples.images.shape[1])]
        for axis in (2, 3):
            patches = np.array_split(inputs, _PATCHES, axis)
            inputs = np.concatenate([patches[index] for index in generator.permutation(_PATCHES)], axis)
        means = inputs.mean((1, 2, 3), keepdims=True)
        reversed_inputs = generator.permutation(means) + means - inputs
        return Batch(reversed_inputs.clip(self.inputs.min(), self.inputs.max()), samples.masks)

    def like_a_client(self, count: int, generator: np.random.Generator) -> Self:
        """Each call leans at random to some of the sources, and for a classifier to some of the labels."""
        odds = np.ones(len(self))
        for groups in [np.array(self.sources()), *[self.pixels] * (self.pixels.ndim == 1)]:
            numbers = np.unique(groups, return_inverse=True)[1]
            concentration = np.exp(generator.uniform(*np.log(_CONCENTRATIONS)))
            odds *= generator.gamma(concentration, size=numbers.max() + 1).clip(1e-100)[numbers]
        return self[generator.choice(len(self), count, p=odds / odds.sum()).tolist()]

    def resized(self, size: int | None) -> Self:
        return self

    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.pixels, self.inputs

    def fingerprints(self) -> list[str]:
        return [digest(values)[:16] for values in self.inputs]


class DatasetPopulation:
    """Shadow clients of `Items`. `folds` has, for each fold, its part of each class."""

    def __init__(self, folds: Sequence[Sequence[Candidates]], size: int, seed: int) -> None:
        self._folds, self.size, self._seed = folds, size, seed

    def draw(self, mixture: Mixture, number: int) -> Batch:
        generator, classes, parts = stream(self._seed, "client", number), self._folds[mixture.fold], []
        for index, count in enumerate(mixture.counts(self.size).tolist()):
            if count:
                items = classes[index if index < len(classes) else int(generator.integers(len(classes)))]
                assert isinstance(items, Items)
                samples = items.like_a_client(count, generator).samples
                parts.append(samples if index < len(classes) else items.scrambled(samples, generator))
        order = generator.permutation(self.size)
        return Batch(*(np.concatenate(side)[order] for side in zip(*parts, strict=True)))

    def fingerprint(self) -> str:
        return digest([[items.fingerprint() for items in fold] for fold in self._folds], self.size, self._seed)


def is_dataset(value: object) -> bool:
    """Whether it has items as a `Dataset` does, which a list of pairs does too."""
    is_indexed = hasattr(value, "__getitem__") and isinstance(value, Sized)
    return isinstance(value, IterableDataset) or (
        is_indexed and not isinstance(value, str | bytes | Mapping | Candidates | torch.Tensor | np.ndarray)
    )


def _array(value: Any) -> np.ndarray:
    """A picture of Pillow's has its channels last, and all else first."""
    if isinstance(value, Image.Image):
        return np.moveaxis(np.atleast_3d(np.asarray(value)), 2, 0)
    return value.detach().numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)


def _input(value: Any, title: str) -> np.ndarray:
    values = _array(value)
    values = values[None] if values.ndim == 2 else values
    if values.ndim != 3 or (values.dtype.kind != "f" and values.dtype != np.uint8):
        raise InputError(
            f"An input of {title} has the shape {values.shape} and the type {values.dtype}. Give images of (channels, "
            "height, width), as floats that the model takes or as bytes."
        )
    if values.shape[2] in (1, 3) and values.shape[0] > max(4, values.shape[2]):
        raise InputError(f"An input of {title} has the shape {values.shape}, with its channels last. Put them first.")
    if not np.isfinite(values).all():
        raise InputError(f"An input of {title} holds NaN or infinity. Mend or remove that item.")
    return values / np.float32(255) if values.dtype == np.uint8 else values.astype(np.float32)


def _target(value: Any, size: tuple[int, ...], title: str) -> np.ndarray:
    values = _array(value)
    is_mask = values.shape in (size, (1, *size)) and values.size > 1
    most = limits.LABELS if is_mask else limits.CLASSES - 1
    is_whole = (
        values.dtype.kind in "biuf" and (values == values.round() if values.dtype.kind == "f" else np.True_).all()
    )
    if not (is_mask or values.size == 1) or not is_whole or values.min() < 0 or values.max() > most:
        raise InputError(
            f"A target of {title} has the shape {values.shape}, or values that are no labels. Give a class number, or "
            f"a mask of the input's height and width with whole labels from 0 to {limits.LABELS}."
        )
    return values.reshape(size).astype(np.int8) if is_mask else values.reshape(()).astype(np.int64)


def _chosen(dataset: Any, most: int, whole: bool, title: str) -> Iterable[tuple[int, Any]]:
    """Items with their numbers: all of them, or else runs that are spread evenly over the dataset."""
    if isinstance(dataset, IterableDataset):
        return islice(enumerate(dataset), most + whole)
    if whole and len(dataset) > most:
        raise InputError(f"{title} has {len(dataset):,} items, past the limit of {most:,}. Give a Subset of it.")
    starts = np.linspace(0, len(dataset) - _RUN, most // _RUN).astype(int)
    numbers = range(len(dataset)) if len(dataset) <= most else np.unique(starts[:, None] + np.arange(_RUN)).tolist()
    return ((number, dataset[number]) for number in numbers)


def read_dataset(dataset: Any, title: str, most: int, whole: bool = False) -> Items:
    """Up to `most` items, each read once. If the dataset must be `whole`, a longer one is refused.

    An item is named by its number, after that of its run. Random transforms in the dataset are seeded.
    """
    if not is_dataset(dataset):
        raise InputError(f"{title} must be a Dataset of (input, target), not of type {type(dataset).__name__}.")
    numbers, inputs, targets = [], list[np.ndarray](), list[np.ndarray]()
    with blaming(f"{title} fails to give an item"), global_streams(0, "dataset"):
        for number, item in _chosen(dataset, most, whole, title):
            if not isinstance(item, tuple | list) or len(item) != 2:
                raise InputError(f"Each item of {title} must be a pair (input, target). Item {number} is not.")
            numbers.append(number)
            inputs.append(_input(item[0], title))
            targets.append(_target(item[1], inputs[-1].shape[1:], title))
            if (inputs[-1].shape, targets[-1].shape) != (inputs[0].shape, targets[0].shape):
                raise InputError(
                    f"Items {numbers[0]} and {number} of {title} differ in shape. Cut or resize them alike."
                )
            if len(inputs) > most or len(inputs) * inputs[0].size > limits.RECORD_VALUES:
                raise InputError(
                    f"{title} is past the limit of {most:,} items, or {limits.RECORD_VALUES:,} values. Give a Subset."
                )
    if not inputs:
        raise InputError(f"{title} is empty.")
    run = min(_RUN, max(1, len(numbers) // _FEWEST_RUNS))
    names = tuple(f"run{number // run}#{number}" for number in numbers)
    return Items(names, np.stack(targets), np.stack(inputs))


def are_pairs(items: Items) -> bool:
    """Whether they are grey images in 0..1 with masks, as a folder of real pairs is."""
    return items.pixels.ndim == 3 and items.inputs.shape[1] == 1 and 0 <= items.inputs.min() <= items.inputs.max() <= 1


def priors_from(datasets: Mapping[str, Any]) -> Priors:
    """A class for each dataset. Grey images with masks become real pairs, which the inversion and cover can use too."""
    if not 2 <= len(datasets) <= limits.PRIOR_CLASSES or not all(isinstance(name, str) and name for name in datasets):
        raise InputError(f"Give 2 to {limits.PRIOR_CLASSES} datasets, each under the name of its class.")
    classes = {
        name: read_dataset(datasets[name], f"The dataset {name}", limits.DATASET_PRIORS) for name in sorted(datasets)
    }
    (first, like), *others = classes.items()
    for name, items in others:
        if (items.inputs.shape[1:], items.pixels.shape[1:]) != (like.inputs.shape[1:], like.pixels.shape[1:]):
            raise InputError(f"The items of {first} and {name} differ in shape. One model must take them all.")
    if all(map(are_pairs, classes.values())):
        return {name: Pairs(items.names, _masks(items, classes), items.inputs[:, 0]) for name, items in classes.items()}
    return dict(classes)


def _masks(items: Items, classes: Mapping[str, Items]) -> np.ndarray:
    """Boolean, as masks from files are, unless some class has further labels."""
    return items.pixels if any(other.pixels.max() > 1 for other in classes.values()) else items.pixels.astype(bool)
