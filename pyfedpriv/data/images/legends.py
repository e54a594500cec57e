"""What the values in a folder's masks mean. It is decided once for the folder, since one file may lack a label.

In this order: what `pixels.toml` lists; black and white; small labels as they are; and otherwise each grey or colour
is a label, numbered from dark to bright.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import cv2
import numpy as np

from ...core import limits
from ...core.errors import InputError
from . import shades
from .colours import COLOUR, IGNORED, colour_value, in_order, unpacked, value_text, values_text
from .hints import Hints
from .mask_values import Stored, stored_mask

_LOG = logging.getLogger("pyfedpriv")
_SMALL = frozenset(range(limits.LABELS + 1))
_VOID = frozenset([255, 65535, -1, -100])  # Beside small labels, these mark pixels that nobody labelled.
_VOID_COLOUR = colour_value(224, 224, 192)  # How Pascal VOC shows them.
_WHITES = frozenset([1, *range(250, 256), 1023, 4095, 16383, 65535])
_STRAY = 0.01  # Small values that are this much rarer than both black and white may be mere specks.


@dataclass(frozen=True)
class Legend:
    """The label of each value. Without any, all but 0 is foreground."""

    labels: dict[float, int]
    other: int | None = None
    """The label of the values that are not listed. Without it they are shades, and go to the nearest that is."""
    palettes: frozenset[bytes] = frozenset()
    """Files with these palettes are read by index, and others by colour."""
    painted: bool = False
    """Whether the labels are colours over a grey image."""
    one_channel: bool = False
    """Whether small labels lie in one channel of a colour picture, as some annotation tools save them."""
    white: float | None = None
    """Among masks of other kinds, the value that one of black and white is given for its white, whatever its depth."""
    numbered: tuple[float, ...] = ()
    """The values in order, if their labels depend on which others the folder happens to hold."""
    as_shown: bool = False
    """Whether the values are those that a viewer shows, as in `pixels.toml`, even under an inverting table."""

    def values(self, stored: Stored) -> np.ndarray:
        stored = stored if self.as_shown else stored.as_drawn()
        if stored.indices is not None and stored.palette in self.palettes:
            return stored.indices
        if self.one_channel:
            return unpacked(stored.values).max(-1)
        if self.white and _is_binary(_contents(stored).values):
            return (stored.values != 0) * self.white
        return shades.paint(stored.values) if self.painted else stored.values

    def __call__(self, stored: Stored) -> np.ndarray:
        """Boolean, or signed bytes if the mask has a label above 1 or ignored pixels."""
        values = self.values(stored)
        if not self.labels:
            return values != 0
        file_values, labels = (
            sorted(self.labels),
            np.array([self.labels[value] for value in sorted(self.labels)], np.int8),
        )
        places = np.searchsorted(file_values, values).clip(max=len(file_values) - 1)
        listed = np.array(file_values)[places] == values
        if self.other is not None:
            if stored.lossy:
                distances = shades.gaps(unpacked(values), unpacked(file_values))
                places, listed = distances.argmin(0), distances.min(0) <= shades.NEAR
            mask = np.where(listed, labels[places], np.int8(self.other))
        else:
            mask = labels[places if listed.all() else shades.nearest(values, file_values)]
        return mask.astype(bool) if 0 <= mask.min() <= mask.max() <= 1 else mask


@dataclass(frozen=True)
class _Contents:
    """What one file holds. Of very many values, it keeps the lowest and the highest."""

    values: frozenset[float]
    lossy: bool
    white_is_zero: bool
    entries: frozenset[tuple[int, float]]
    """The indices in use, each with its colour."""
    palette: bytes
    renumbered: bool

    def read_by(self, palettes: frozenset[bytes]) -> frozenset[float]:
        return (
            frozenset(index for index, _ in self.entries) if self.entries and self.palette in palettes else self.values
        )


def _contents(stored: Stored) -> _Contents:
    pixels = stored.values.ravel()
    values = np.flatnonzero(np.bincount(pixels)) if pixels.dtype == np.uint8 else np.unique(pixels)
    entries: frozenset[tuple[int, float]] = frozenset()
    if stored.indices is not None:
        indices, places = np.unique(stored.indices, return_index=True)
        entries = frozenset(zip(indices.tolist(), pixels[places].tolist(), strict=True))
    return _Contents(
        frozenset([*values[:64].tolist(), *values[-64:].tolist()]),
        stored.lossy,
        stored.white_is_zero,
        entries,
        stored.palette,
        stored.renumbered,
    )


def _is_binary(values: frozenset[float]) -> bool:
    """Whether they are black and one white. 254 and 255 are the same white, and 1 and 255 are not."""
    marks = values - {0}
    return marks <= _WHITES and (len(marks) < 2 or max(marks) - min(marks) < 6)


def _has_void(values: frozenset[float]) -> bool:
    return bool(values & _VOID and values & _SMALL - {0} and values <= _SMALL | _VOID)


def _are_small(values: frozenset[float]) -> bool:
    """Whether they are labels as they stand. Without a 0, a -1 is more likely the background than a gap."""
    return values <= _SMALL or (_has_void(values) and (0 in values or min(values) > 0))


def _label_palettes(files: set[_Contents]) -> frozenset[bytes]:
    """The palettes whose indices are labels, as in Pascal VOC.

    A program that merely saves space orders each file's palette as it likes. Then the colours are the labels.
    """
    telling = [
        file
        for file in files
        if max(file.values) >= COLOUR
        or _has_void(frozenset(dict(file.entries)))
        or len(file.entries) > len(file.values) == 1
    ]
    entries = {entry for file in telling for entry in file.entries}
    colours, palettes = dict(entries), frozenset(file.palette for file in telling)
    if not telling or not all(file.entries for file in telling) or not colours.keys() <= _SMALL | {255}:
        return frozenset()
    if len(colours) < len(entries) or (len(palettes) > 1 and len(set(colours.values())) < len(entries)):
        return frozenset()
    if any(colour == _VOID_COLOUR and index != 255 for index, colour in entries):
        return frozenset()  # Unused colours were dropped, as when Pillow saves a GIF.
    black_first = colours.get(0) == 0 or not any(any(palette[:3]) for palette in palettes)
    ground_later = any(colour in (0, 255) for index, colour in entries if index)
    return palettes if black_first or 255 in colours or (len(colours) > 2 and not ground_later) else frozenset()


def _possible_void(contents: _Contents) -> float | None:
    """The colour of a GIF's last entry, if that may have been index 255 before the unused ones were dropped.

    Greys in their order are values and no indices, and Pascal VOC's colours are known.
    """
    colours = [colour for _, colour in sorted(contents.entries)]
    if not contents.renumbered or len(colours) < 3 or _VOID_COLOUR in colours:
        return None
    greys = max(colours) < COLOUR and (colours == sorted(set(colours)) or max(colours) <= limits.LABELS)
    like_voc = max(colours) >= COLOUR and len(set(colours)) == len(colours) and not (unpacked(colours) % 64).any()
    return None if greys or like_voc or colours[0] != in_order(colours)[0] else colours[-1]


def _are_specks(values: np.ndarray) -> bool:
    """Whether the small values in a picture that also has 255 could be dirt on a black and white mask."""
    small = (values > 0) & (values <= limits.LABELS)
    rare = small.sum() < _STRAY * min((values == 0).sum(), (values > limits.LABELS).sum())
    return bool(rare and not cv2.erode(small.view(np.uint8), np.ones((2, 2), np.uint8), borderValue=0).any())


class _Folder:
    """The masks of one folder, while their legend is worked out. Each pass reads the files anew, to save memory."""

    def __init__(self, files: dict[Path, _Contents], hints: Hints) -> None:
        self.files, self.hints, self.name = files, hints, next(iter(files)).parent
        self.kinds = set(files.values())
        self.lossy = any(kind.lossy for kind in self.kinds)
        self.palettes = _label_palettes(self.kinds)
        self.held = {kind.read_by(self.palettes) for kind in self.kinds}
        self.values = frozenset().union(*self.held)

    def pictures(self, legend: Legend) -> Iterator[np.ndarray]:
        return (legend.values(stored_mask(path)) for path in self.files)

    def refuse(self, cause: str, *examples: str) -> NoReturn:
        raise InputError(
            f"The masks in {self.name} {cause}. Say what the values mean in {self.hints.path}, such as: "
            + "; or: ".join(examples)
        )

    def say(self, reading: str) -> None:
        _LOG.warning(f"The masks in {self.name} are read {reading}. If that is wrong, list them in {self.hints.path}.")

    def as_hinted(self) -> Legend:
        labels = self.hints.labels
        coloured = frozenset(kind.palette for kind in self.kinds if kind.entries and max(kind.values) >= COLOUR)
        palettes = frozenset() if max(labels) >= COLOUR else coloured | self.palettes
        legend = Legend(labels, self.hints.other, palettes, as_shown=True)
        if legend.other is None and not all(kind.read_by(legend.palettes) <= labels.keys() for kind in self.kinds):
            tally = shades.tally(self.pictures(legend), shades.RIPPLE * self.lossy)
            distance = shades.gaps(unpacked(tally.values), unpacked(list(labels))).min(0)
            soft = self.lossy or tally.soft
            unlisted = ~tally.loose & (distance > shades.NEAR * tally.unit) if soft else ~tally.seams & (distance > 0)
            if unlisted.any():
                raise InputError(
                    f"The masks in {self.name} hold {value_text(tally.values[unlisted][0])}, which {self.hints.path} "
                    "does not list. Add it to labels or to ignore, or give all the rest a label: other = 0"
                )
        return legend

    def as_small_labels(self, legend: Legend, values: frozenset[float]) -> Legend:
        void = sorted(values & _VOID)
        if self.lossy:
            raise InputError(
                f"The masks in {self.name} hold small labels as JPEG, which has mixed them up. Export them as PNG."
            )
        mixed = (picture for picture in self.pictures(legend) if _has_void(frozenset(np.unique(picture).tolist())))
        if void and any(map(_has_void, self.held)) and all(map(_are_specks, mixed)):
            small = values_text(sorted(values - _VOID))
            self.refuse(
                f"are nearly all 0 and {void[0]:g}, with specks of small labels, so {void[0]:g} may or may not mean "
                "ignore",
                f"labels = [{small}, {void[0]:g}]",
                f"labels = {small} and ignore = {values_text(void)}",
            )
        if void:
            self.say(f"as labels, with {values_text(void)} ignored")
        return replace(legend, labels={value: IGNORED if value in _VOID else int(value) for value in values})

    def distinct_values(self, tally: shades.Tally) -> list[float]:
        """Where every value is a label."""
        values = tally.values.tolist()
        listed = f"labels = {values_text(in_order(values[: limits.LABELS + 1]))}"
        if len(values) > limits.LABELS + 1:
            cause = f"hold {len(values)} values, past the limit of {limits.LABELS} labels and a background"
            self.refuse(cause, "labels = [0] and other = 1")
        if tally.seams.any() and len(values) == 3:
            first, last = in_order(tally.values[~tally.seams].tolist())
            seam = value_text(tally.values[tally.seams][0])
            two = f"labels = {values_text([first, last])}"
            self.refuse(f"hold {seam} only along edges, where it may be a label or a blur", listed, two)
        if values[0] < 0 or ({1, 2} & set(values) and _VOID & set(values) and values[-1] < COLOUR):
            self.refuse(
                f"hold {values_text(values)}, of which some may mean ignore", listed, "the same with ignore = [...]"
            )
        return values

    def refuse_lost_void(self) -> None:
        for path, contents in self.files.items():
            if (shade := _possible_void(contents)) is None:
                continue
            if sum(colour == shade for _, colour in contents.entries) > 1:
                raise InputError(
                    f"{path} shows its last palette entry like another, so that may be a label or the void, index 255, "
                    "which a GIF renumbers. Save the masks as PNG, which keeps their indices."
                )
            rest = in_order(frozenset().union(*(kind.values for kind in self.kinds)) - {shade})
            self.refuse(
                f"are GIFs whose last colour, {value_text(shade)}, may be a label or the void, index 255, which a GIF "
                "renumbers",
                f"labels = {values_text(rest)} and ignore = [{value_text(shade)}]",
                f"labels = {values_text([*rest, shade])}",
            )

    def refuse_photographs_among_masks(self) -> None:
        """Beside plain masks, a photograph or an overlay would pass for a soft or a painted one."""
        plain = [path for path, contents in self.files.items() if 1 < len(contents.values) <= limits.LABELS + 1]
        for path in self.files if plain else ():
            if len(self.files[path].values) > limits.LABELS + 1:
                alone = shades.tally([stored_mask(path).values], shades.RIPPLE * self.files[path].lossy)
                if alone.painted or shades.peaks(alone) is None:
                    raise InputError(
                        f"{path} looks like a photograph or an overlay, and {plain[0].name} beside it like a mask. "
                        "Keep masks alone in a folder, or pairs in its images/ and masks/."
                    )

    def as_shades(self) -> Legend:
        self.refuse_photographs_among_masks()
        legend = Legend({}, palettes=self.palettes)
        if tops := [max(held) for held in self.held if len(held) > shades.FEW]:
            legend = replace(legend, white=1 if max(tops) <= 1 else max(tops) if 255 < max(tops) < COLOUR else 255)
        tally = shades.tally(self.pictures(legend), shades.RIPPLE * self.lossy)
        soft = self.lossy or tally.soft
        if legend.white and not soft:
            legend = replace(legend, white=None)
            tally = shades.tally(self.pictures(legend))
        if tally.painted:
            legend = Legend({}, painted=True)
            tally = shades.tally(self.pictures(legend), shades.RIPPLE if self.lossy else 2)
            # Translucent paint is rounded differently over each grey.
            channels = unpacked(tally.values[: limits.LABELS + 2])
            soft = self.lossy or tally.soft or (shades.gaps(channels, channels) < 2).sum() > len(channels)
        values = shades.peaks(tally) if soft else self.distinct_values(tally)
        if values is None:
            cause = "look like photographs, or are too blurred to show clear labels. Check that they are the masks"
            self.refuse(cause, 'labels = [0, "#ff0000"] and other = 0', "labels = [0, 255]")
        void = {_VOID_COLOUR: IGNORED} if _VOID_COLOUR in values and len(values) > 2 else {}
        ordered = in_order({*values, *[0.0] * (len(values) == 1 or legend.painted)} - void.keys())
        few_shades = soft and len(tally.values) <= limits.LABELS + 1  # They could have been labels.
        if len(ordered) > 2 or few_shades or ordered[0] > shades.NEAR * tally.unit or legend.painted or void:
            ignoring = f", ignore = {values_text(void)}" if void else ""
            self.say(f"{'as paint on grey, ' * legend.painted}with labels = {values_text(ordered)}{ignoring}")
        labels = {value: label for label, value in enumerate(ordered)} | void
        return replace(legend, labels=labels, numbered=() if soft else ordered)

    def legend(self) -> Legend:
        if self.hints.labels:
            return self.as_hinted()
        self.refuse_lost_void()
        if all(map(_is_binary, self.held)) and not (self.lossy and 1 in self.values):
            if any(kind.white_is_zero for kind in self.kinds):
                self.say("with labels = [0, 255] as a viewer shows them, although their files store white as 0")
            return Legend({}, palettes=self.palettes)
        if self.palettes and all(_is_binary(kind.values) for kind in self.kinds if kind.palette not in self.palettes):
            # Beside label maps with a palette, a plain mask's white is label 1. `mask_bytes` writes both kinds.
            indices = (kind.read_by(self.palettes) for kind in self.kinds if kind.palette in self.palettes)
            return self.as_small_labels(Legend({}, palettes=self.palettes, white=1), frozenset([0, 1]).union(*indices))
        if _are_small(self.values):
            return self.as_small_labels(Legend({}, palettes=self.palettes), self.values)
        channels = unpacked(list(self.values))
        if channels.any(0).sum() == 1 and _are_small(levels := frozenset(channels.max(1).tolist())):
            return self.as_small_labels(Legend({}, one_channel=True), levels)
        return self.as_shades()


def folder_legend(paths: Sequence[Path], hints: Hints) -> Legend:
    known: dict[_Contents, _Contents] = {}  # Most files are alike, and share one record.
    files = {}
    for path in paths:
        stored = stored_mask(path)
        contents = _contents(stored if hints.labels else stored.as_drawn())
        files[path] = known.setdefault(contents, contents)
    return _Folder(files, hints).legend()
