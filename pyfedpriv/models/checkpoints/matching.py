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
from .conventions import adapter_names, local_norms, pretrained_names
from .files import read_tensors, tensors_in

Weights = str | Path | Mapping[str, Any] | Sequence[Any]
"""A file, FILE:KEY, or what such a file would hold."""

_WRAPPERS = {"module", "_orig_mod", "_module"}  # DataParallel, torch.compile and Opacus.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def _bare(name: str, kept: set[str]) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS - kept)


def _in_order(tensors: list[Tensor], model: nn.Module, source: str) -> State:
    """Name a list of tensors. It follows the state dict, perhaps without counters, buffers, norms or what is frozen."""
    whole, parameters = model.state_dict(), dict(model.named_parameters())
    orders = [
        list(whole),
        [name for name in whole if not name.endswith("num_batches_tracked")],
        [name for name in whole if not name.endswith(_STATISTICS)],
        list(parameters),
        [name for name, value in parameters.items() if value.requires_grad],
    ]
    orders += [[name for name in order if name not in local] for local in local_norms(model) for order in orders]
    as_long = list(dict.fromkeys(tuple(names) for names in orders if len(names) == len(tensors)))
    shapes = [value.squeeze().shape for value in tensors]
    fitting = [names for names in as_long if [whole[name].squeeze().shape for name in names] == shapes]
    if len(fitting) > 1:
        first, second = next(pair for pair in zip(*fitting[:2], strict=True) if pair[0] != pair[1])
        raise InputError(f"{source} lists an array that may be {first} or {second}. Save the tensors by name.")
    if as_long:  # If no shapes fit, the caller says which differ.
        return dict(zip((fitting or as_long)[0], tensors, strict=True))
    raise InputError(
        f"{source} lists {len(tensors)} arrays, but the model has {len(whole)} tensors, {len(parameters)} of them "
        "parameters. Save them all, in the order of model.state_dict()."
    )


def _by_name(tensors: State, expected: State, aliases: dict[str, str], source: str, key: str | None) -> State:
    """The tensors under the prefix at which most of the model's names, or their `aliases`, are found."""
    kept = set() if len({_bare(name, set()) for name in expected}) == len(expected) else _WRAPPERS
    expected_names, given_names = (
        {_bare(name, kept): name for name in expected},
        {_bare(k, kept): v for k, v in tensors.items()},
    )
    expected_names = {_bare(alias, kept): name for alias, name in aliases.items()} | expected_names
    if len(given_names) < len(tensors):
        raise InputError(f"{source} holds tensors both with and without a wrapper's prefix. Save one model in it.")
    matches: defaultdict[str, State] = defaultdict(dict)
    for name, value in given_names.items():
        for start in (0, *(at + 1 for at, letter in enumerate(name) if letter == ".")):
            if name[start:] in expected_names and (key is None or name[:start].startswith(_bare(key, kept) + ".")):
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
    inside = {name.removeprefix(best): value for name, value in given_names.items() if name.startswith(best)}
    # Beside the model may lie a loss's weights or a score. Inside its layers, a stranger means another model.
    layers = {name.partition(".")[0] for name in expected_names}
    return {
        expected_names.get(k, k): v
        for k, v in inside.items()
        if k in expected_names or k.partition(".")[0] in layers or v.ndim > 1
    }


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
    if not path.exists() and Path((parts := str(weights).rpartition(":"))[0]).exists() and parts[0]:
        path, key = Path(parts[0]), parts[2]
    return read_tensors(path), str(path), key


def _may_be_left_out(missing: set[str], model: nn.Module) -> set[str]:
    """BatchNorm's statistics, all the norms that FedBN keeps local, and the whole frozen base under adapters."""
    tensors = model.state_dict(keep_vars=True)
    subsets = local_norms(model)
    if adapter_names(model):
        frozen = {
            name for name, value in tensors.items() if isinstance(value, nn.Parameter) and not value.requires_grad
        }
        if frozen <= missing:
            subsets.append(frozen | {name for name in missing if not tensors[name].requires_grad})
    statistics = {name for name in tensors if name.endswith(_STATISTICS)}
    return statistics.union(*(names for names in subsets if names <= missing))


def load_state(
    weights: Weights, model: nn.Module, label: str = "weights", *, partial: bool = False
) -> tuple[State, set[str]]:
    """The tensors by the model's own names, in the precision that they were saved in.

    Unless `partial`, what a file may leave out comes from the model, and those names are returned too.
    """
    check_parts(model)
    (tensors, source, key), expected = _contents(weights, label), model.state_dict(keep_vars=True)
    if isinstance(tensors, list):
        state = _in_order(tensors, model, source)
    else:
        state = _by_name(tensors, expected, adapter_names(model) | pretrained_names(model), source, key)
    if unreadable := [name for name, value in state.items() if value.is_meta or value.is_quantized]:
        raise InputError(f"{source} holds no plain values for {listing(unreadable)}. Save the model in floating point.")
    state = {name: _conformed(value, expected.get(name, value)) for name, value in state.items() if _exact(name, value)}
    tied = {id(expected[name]): value for name, value in state.items() if name in expected}
    state |= {name: tied[id(value)] for name, value in expected.items() if name not in state and id(value) in tied}
    missing = set() if partial else expected.keys() - state.keys()
    filled = missing if isinstance(tensors, list) else missing & _may_be_left_out(missing, model)
    state |= {name: expected[name].detach().to("cpu", copy=True) for name in filled}
    check_state(state, expected, source, partial=partial)
    return {name: state[name] for name in expected if name in state}, filled
