"""Which mask belongs to which image. They lie in `images/` and `masks/`, or side by side in one folder."""

import logging
import re
from collections.abc import Callable, Sequence
from os.path import commonprefix
from pathlib import Path
from typing import NoReturn

from ...core.errors import InputError
from .files import FORMATS, image_files, other_files

_LOG = logging.getLogger("pyfedpriv")
_MASK_WORDS = {"mask", "masks", "gt", "seg", "segmentation", "label", "labels", "manual", "annotation"}
_EXAMINED = 20  # Files, in the search for a second pairing.

_Key = tuple[str, ...]
_Rule = Callable[[list[Path], list[Path]], tuple[list[_Key], list[_Key]]]
"""Gives each image and each mask a key. Partners have the same."""


def _words(path: Path) -> _Key:
    """A name's words in lower case, and its numbers without leading zeros."""
    return tuple(word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\W\d_]+", path.stem.casefold()))


def _trimmed(keys: list[_Key]) -> list[_Key]:
    """Without the start and the end that all have in common."""
    for _ in ("start", "end"):
        shared = len(commonprefix(keys))  # noqa: RUF071
        keys = [key[shared:][::-1] for key in keys]
    return keys


def _by_name(images: list[Path], masks: list[Path]) -> tuple[list[_Key], list[_Key]]:
    return [(path.stem,) for path in images], [(path.stem,) for path in masks]


def _by_middle(images: list[Path], masks: list[Path]) -> tuple[list[_Key], list[_Key]]:
    """As in 21_training and 21_manual1. A number is never split."""
    first, second = (_trimmed([tuple(re.findall(r"\d+|.", path.stem)) for path in side]) for side in (images, masks))
    return first, second


def _by_shared_words(images: list[Path], masks: list[Path]) -> tuple[list[_Key], list[_Key]]:
    """As in a_img_01 and A-gt-1: words that only one side uses say what a file is, and not which."""
    sides = [list(map(_words, side)) for side in (images, masks)]
    shared = set.intersection(*({word for key in side for word in key} for side in sides))
    first, second = (
        [tuple(word for word in key if word in shared or word.isdigit()) for key in side] for side in sides
    )
    return first, second


def _by_shared_middle(images: list[Path], masks: list[Path]) -> tuple[list[_Key], list[_Key]]:
    first, second = map(_trimmed, _by_shared_words(images, masks))
    return first, second


def _matched(rule: _Rule, images: list[Path], masks: list[Path]) -> dict[Path, Path]:
    """The mask of each image whose key occurs exactly once on each side."""
    sides: list[dict[_Key, Path | None]] = [{}, {}]
    for side, keys, paths in zip(sides, rule(images, masks), (images, masks), strict=True):
        for key, path in zip(keys, paths, strict=True):
            side[key] = None if key in side else path
    pairs = {image: mask for key, image in sides[0].items() if image and (mask := sides[1].get(key))}
    # Trimming leaves nothing of a name that is alone on its side. Then its numbers must not tell against it.
    if min(len(images), len(masks)) == 1:
        return {image: mask for image, mask in pairs.items() if not _numbered_apart(image, mask)}
    return pairs


def _numbered_apart(image: Path, mask: Path) -> bool:
    first, second = (set(filter(str.isdigit, _words(path))) for path in (image, mask))
    return not (first <= second or second <= first)


def _side_by_side(folder: Path) -> tuple[list[Path], list[Path]] | None:
    """A folder's images and masks, if it holds both, as in x.tif and x_mask.tif."""
    files = image_files(folder)
    by_stem = {path.stem: path for path in files}
    if len(by_stem) == len(files) and by_stem.keys() - {"label_viz"} == {"img", "label"}:
        return [by_stem["img"]], [by_stem["label"]]  # As labelme exports a pair, with an overlay of the two.
    if any("#" in path.stem for path in files):
        return None  # Pieces of designs are numbered alike, and a design's name may have any word.
    masks = [path for path in files if _MASK_WORDS.intersection(_words(path))]
    images = sorted(set(files) - set(masks))
    if 3 * min(len(masks), len(images)) < max(len(files), 1):
        return None
    first, second = _by_shared_words(images, masks)
    alike = 2 * len(set(first) & set(second) - {()}) >= min(len(masks), len(images))
    return (images, masks) if alike or len(_matched(_by_middle, images, masks)) > 1 else None


def _in_two_folders(folder: Path) -> bool:
    return (folder / "images").is_dir() or (folder / "masks").is_dir()


def holds_pairs(folder: Path) -> bool:
    return _in_two_folders(folder) or _side_by_side(folder) is not None


def _refuse_two(folder: Path, one: Path, others: Sequence[Path]) -> NoReturn:
    raise InputError(
        f"The pairs in {folder} are ambiguous: {one.name} could go with {others[0].name} or with {others[1].name}. "
        "Keep one mask for each image, and give the two the same name."
    )


def _refuse_if_ambiguous(folder: Path, ones: list[Path], others: list[Path], keys: list[_Key]) -> None:
    """Refuse if two of the `others` have all of the key, for each of the `ones`; or if two differ only in ending."""
    named = {path: set(_words(path)) for path in others}
    suitors = [[path for path in others if key and named[path] >= set(key)] for key in keys[:_EXAMINED]]
    if all(len(matches) > 1 for matches in suitors):
        _refuse_two(folder, ones[len(suitors) - 1], suitors[-1])
    stems: dict[str, Path] = {}
    for path in others:
        if (twin := stems.setdefault(path.stem, path)) != path:
            raise InputError(f"{twin} and {path.name} differ only in their ending, so pairs are ambiguous. Keep one.")


def _refuse_unread(places: Sequence[Path], wanted: Callable[[Path], bool]) -> None:
    for path in (path for place in places for path in other_files(place)):
        if wanted(path) and path.suffix.lower() not in (".txt", ".md", ".toml", ".db", ".ini"):
            raise InputError(f"{path} is in a format that is not read. Save it as {FORMATS}.")


def paired(folder: Path) -> dict[str, tuple[Path, Path]]:
    """Each image with its mask, by the image's name. Names that differ are paired where only one way fits them all."""
    together = None if _in_two_folders(folder) else _side_by_side(folder)
    places = [folder] * 2 if together else [folder / "images", folder / "masks"]
    images, masks = together or map(image_files, places)
    for place, files, kind in zip(places, (images, masks), ("images", "masks"), strict=True):
        if not files:
            _refuse_unread([place], lambda path: True)
            raise InputError(f"{place} holds no {kind}. Put the {kind} of the pairs in it.")
    tried = [_matched(rule, images, masks) for rule in (_by_name, _by_shared_words, _by_middle, _by_shared_middle)]
    best = max(tried, key=len)
    if not len(best) == len(images) == len(masks) or len({path.stem for path in images}) < len(images):
        image_keys, mask_keys = _by_shared_words(images, masks)
        _refuse_if_ambiguous(folder, images, masks, image_keys)
        _refuse_if_ambiguous(folder, masks, images, mask_keys)
        alone = min({*images, *masks} - {*best, *best.values()})
        _refuse_unread(places, lambda path: path.parent != alone.parent and path.name.startswith(alone.stem))
        where = f"has no partner in {folder}" if together else f"is in only one of {places[0]} and {places[1]}"
        raise InputError(f"{alone.stem} {where}. Add its partner under the same name, or remove {alone}.")
    if best is not tried[0]:
        for other in (other for other in tried if len(other) == len(best)):
            if differing := [image for image in best if other[image] != best[image]]:
                _refuse_two(folder, differing[0], [best[differing[0]], other[differing[0]]])
        _LOG.warning(f"In {folder}, names are paired as in {images[-1].name} with {best[images[-1]].name}.")
    return {image.stem: (image, best[image]) for image in sorted(images, key=best.__getitem__)}
