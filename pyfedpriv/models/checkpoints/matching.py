"""Finding a model's tensors in a file, whatever wrapped the model when it was saved."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...core.errors import InputError
from ...core.update import State, check_state, listing
from ..checking import check_parts
from .files import read_tensors, tensors_in

Weights = str | Path | Mapping[str, Any] | Sequence[Any]
"""A file, FILE:KEY, or what such a file would hold."""

_WRAPPERS = {"module", "_orig_mod", "_module"}  # DataParallel, torch.compile and Opacus.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def _bare(name: str, kept: set[str]) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS - kept)


def _in_order(tensors: list[Tensor], model: nn.Module, source: str) -> State:
    """Name a list of tensors. It follows the state dict, perhaps without counters, buffers or what is frozen."""
    whole, parameters = model.state_dict(), dict(model.named_parameters())
    orders = [
        list(whole),
        [name for name in whole if not name.endswith("num_batches_tracked")],
        list(parameters),
        [name for name, value in parameters.items() if value.requires_grad],
    ]
    for names in orders:
        if len(names) == len(tensors):
            return dict(zip(names, tensors, strict=True))
    raise InputError(
        f"{source} lists {len(tensors)} arrays, but the model has {len(whole)} tensors, {len(parameters)} of them "
        "parameters. Save them all, in the order of model.state_dict()."
    )


def _by_name(tensors: State, expected: State, source: str, key: str | None) -> State:
    """The tensors under the prefix at which most of the model's names are found."""
    kept = set() if len({_bare(name, set()) for name in expected}) == len(expected) else _WRAPPERS
    own, found = {_bare(name, kept): name for name in expected}, {_bare(k, kept): v for k, v in tensors.items()}
    if len(found) < len(tensors):
        raise InputError(f"{source} holds tensors both with and without a wrapper's prefix. Save one model in it.")
    matches: defaultdict[str, State] = defaultdict(dict)
    for name, value in found.items():
        for start in (0, *(at + 1 for at, letter in enumerate(name) if letter == ".")):
            if name[start:] in own and (key is None or name[:start].startswith(_bare(key, kept) + ".")):
                matches[name[:start]][name[start:]] = value
    if not matches:
        where = "" if key is None else f" under {key}"
        raise InputError(
            f"{source} does not fit the model: it has {listing(tensors, 2)}, and none of {listing(expected, 2)}"
            f"{where}. Use checkpoints saved from the same model."
        )
    best, *others = (prefix for prefix in matches if len(matches[prefix]) == max(map(len, matches.values())))
    same = all(
        name in matches[other] and value.equal(matches[other][name])
        for other in others
        for name, value in matches[best].items()
    )
    if not same:
        choices = [f"{source}:{prefix[:-1]}" if prefix else "its top level" for prefix in (best, *others)]
        raise InputError(f"{source} holds several sets of weights. Name the one that was sent: {listing(choices)}.")
    inside = {name.removeprefix(best): value for name, value in found.items() if name.startswith(best)}
    # Beside the model may lie a loss's weights or a score. Inside its layers, a stranger means another model.
    layers = {name.partition(".")[0] for name in own}
    return {own.get(k, k): v for k, v in inside.items() if k in own or k.partition(".")[0] in layers or v.ndim > 1}


def _exact(name: str, value: Tensor) -> bool:
    """Whether a tensor can be trusted. A counter in half precision stops counting exactly after 256 or 2048."""
    counter = name.endswith("num_batches_tracked") and value.is_floating_point()
    return not counter or bool((value * torch.finfo(value.dtype).eps < 2).all())


def _conformed(value: Tensor, like: Tensor) -> Tensor:
    """A dense tensor in the model's form. Averaging makes counters floats or vectors, and loading 7.9 gives 7."""
    value = value.detach().to_dense().cpu()
    if value.numel() == 1 == like.numel():
        value = value.reshape(like.shape)
    return value.to(like.dtype) if value.is_floating_point() and not like.is_floating_point() else value


def _contents(weights: Weights, label: str) -> tuple[State | list[Tensor], str, str | None]:
    """The tensors, what to call their source, and the key that was asked for."""
    if not isinstance(weights, str | Path):
        return tensors_in(weights, label), label, None
    path, key = Path(weights), None
    if not path.exists() and Path((parts := str(weights).rpartition(":"))[0]).is_file():
        path, key = Path(parts[0]), parts[2]
    return read_tensors(path), str(path), key


def load_state(
    weights: Weights, model: nn.Module, label: str = "weights", *, partial: bool = False
) -> tuple[State, set[str]]:
    """The tensors by the model's own names, in the precision that they were saved in.

    Unless `partial`, BatchNorm's statistics that the file lacks come from the model, as does all that a list leaves
    out. Their names are returned too.
    """
    check_parts(model)
    (tensors, source, key), expected = _contents(weights, label), model.state_dict(keep_vars=True)
    listed = isinstance(tensors, list)
    state = _in_order(tensors, model, source) if isinstance(tensors, list) else _by_name(tensors, expected, source, key)
    if unreadable := [name for name, value in state.items() if value.is_meta or value.is_quantized]:
        raise InputError(f"{source} holds no plain values for {listing(unreadable)}. Save the model in floating point.")
    state = {name: _conformed(value, expected.get(name, value)) for name, value in state.items() if _exact(name, value)}
    tied = {id(expected[name]): value for name, value in state.items() if name in expected}
    state |= {name: tied[id(value)] for name, value in expected.items() if name not in state and id(value) in tied}
    filled = {name for name in expected.keys() - state.keys() if not partial and (listed or name.endswith(_STATISTICS))}
    state |= {name: expected[name].detach().to("cpu", copy=True) for name in filled}
    check_state(state, expected, source, partial=partial)
    return {name: state[name] for name in expected if name in state}, filled
