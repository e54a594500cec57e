"""Finding a client's own layouts among the priors, so that a cover can leave them out."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from ...data.candidates import Candidates, Priors
from .likeness import distances

_DESIGN = re.compile(r"(.+-[0-9a-f]{8})#.*")  # `cells` names a piece after its design and that design's fingerprint.
_BASES = (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F)  # Of the hash, for rows and columns. Odd, so that they have inverses.
_SAMPLED = 32  # Rows and columns of two masks that are compared to find near copies.
_NEAR = 0.03  # A near copy differs in at most this share of the rarer of its foreground and background.
_AT_ONCE = 1024  # Masks that are compared with others at a time.
# Designs on one library share some pieces of filler. A design is the client's if this share of those that it alone has
# are the client's, and at least so many.
_SHARE_OF_DESIGN, _LEAST_OF_DESIGN = 0.2, 3


def _turned_and_mirrored(masks: np.ndarray) -> Iterator[np.ndarray]:
    """The foreground of a stack of masks, in each orientation that keeps their shape."""
    solid = masks > 0
    for turned in (solid, solid.swapaxes(1, 2)) if solid.shape[1] == solid.shape[2] else (solid,):
        yield from (turned[:, ::y, ::x] for y in (1, -1) for x in (1, -1))


def _powers(shape: tuple[int, ...], exponent: int) -> np.ndarray:
    """A weight for each pixel: the two bases to the power of its row and column, modulo 2^64."""
    rows, columns = (
        np.cumprod(np.array([1, *[pow(base, exponent, 2**64)] * (side - 1)], np.uint64))
        for base, side in zip(_BASES, shape, strict=True)
    )
    return np.outer(rows, columns)


def _window_hashes(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A rolling hash of the foreground in each window of that shape, at every offset."""
    height, width = shape
    sums = np.zeros(np.add(mask.shape, 1), np.uint64)
    sums[1:, 1:] = ((mask > 0) * _powers(mask.shape, 1)).cumsum(0).cumsum(1)
    windows = sums[height:, width:] - sums[:-height, width:] - sums[height:, :-width] + sums[:-height, :-width]
    return windows * _powers(windows.shape, -1)


def _lie_within(masks: np.ndarray, larger: Iterable[np.ndarray]) -> np.ndarray:
    """Whether each mask occurs anywhere in one of the `larger` ones."""
    weights = _powers(masks.shape[1:], 1)
    hashes = np.array([[weights[mask].sum() for mask in turned] for turned in _turned_and_mirrored(masks)])
    wanted, seen = np.unique(hashes), set()
    for whole in larger:
        windows = _window_hashes(whole, masks.shape[1:]).ravel()
        places = np.searchsorted(wanted, windows).clip(max=len(wanted) - 1)
        seen.update(np.unique(windows[wanted[places] == windows]).tolist())
    return np.asarray(np.isin(hashes, np.array(list(seen), np.uint64)).any(0))


def _are_near_copies(masks: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether each mask equals one of the others but for a few pixels, as after a lossy file or a retouching."""
    rows, columns = (np.unique(np.linspace(0, side - 1, _SAMPLED).astype(int)) for side in masks.shape[1:])

    def sampled(solid: np.ndarray) -> np.ndarray:
        return solid[:, rows[:, None], columns].reshape(len(solid), -1).astype(np.float32)

    theirs, near = sampled(others > 0), np.zeros(len(masks), bool)
    for start in range(0, len(masks), _AT_ONCE):
        for ours in map(sampled, _turned_and_mirrored(masks[start : start + _AT_ONCE])):
            filled = ours.sum(1)
            differing = filled + (theirs.sum(1) - 2 * ours @ theirs.T).min(1)
            near[start : start + _AT_ONCE] |= differing < _NEAR * np.minimum(filled, ours.shape[1] - filled)
    return near


def _sources_held(priors: Candidates, matched: np.ndarray, client_pieces: int) -> set[str]:
    """The designs or images among one class's priors that the client holds a good part of."""
    sources, sharers = priors.sources(), defaultdict(set)
    for source, mark in zip(sources, priors.fingerprints(), strict=True):
        sharers[mark].add(source)
    patterned = set(priors.patterned())
    telling = [at for at, mark in enumerate(priors.fingerprints()) if len(sharers[mark]) == 1 and at in patterned]
    pieces, held = Counter(sources[at] for at in telling), Counter(sources[at] for at in telling if matched[at])
    return {
        source
        for source, count in held.items()
        if count >= max(_LEAST_OF_DESIGN, _SHARE_OF_DESIGN * min(pieces[source], client_pieces))
    }


def own_layouts(priors: Priors, client: Candidates, whole: Iterable[np.ndarray] = ()) -> dict[str, np.ndarray]:
    """By class, whether each prior is one that the client holds, or comes from a design that it holds.

    `whole` are the client's masks before they were cut. Names and orientations do not matter.
    """
    masks = np.concatenate([candidates.pixels for candidates in priors.values()])
    matched = _lie_within(masks, chain(client.pixels, whole)) | _are_near_copies(masks, client.pixels)
    ends = np.cumsum([len(candidates) for candidates in priors.values()])
    matches = dict(zip(priors, np.split(matched, ends[:-1]), strict=True))
    held = {name: _sources_held(priors[name], matches[name], len(client)) for name in priors}
    # A design's other layers give it away too.
    names = [*client.names, *(f"{source}#" for sources in held.values() for source in sources)]
    designs = {match[1] for match in map(_DESIGN.fullmatch, names) if match}
    is_private = {
        name: np.isin(candidates.sources(), list(held[name] | designs)) for name, candidates in priors.items()
    }
    for name, candidates in priors.items():
        patterned = candidates.patterned()  # A blank piece is nobody's.
        is_private[name][patterned] |= matches[name][patterned]
    return is_private


def with_stand_ins(priors: Candidates, is_private: np.ndarray) -> Candidates:
    """The priors, with the most similar other one in the place of each that `is_private`.

    Merely dropping them would thin out what is common in the client's class, and so point to that class.
    """
    places, others = np.arange(len(priors)), np.flatnonzero(~is_private)
    others = others[:: max(1, len(others) // _AT_ONCE)]
    replaced = np.flatnonzero(is_private)
    for start in range(0, len(replaced), _AT_ONCE):
        some = replaced[start : start + _AT_ONCE]
        places[some] = others[distances(priors.pixels[some], priors.pixels[others]).argmin(1)]
    return priors[places.tolist()]
