"""A training's state after a round, in one file that is replaced whole."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ..core.errors import InputError
from ..core.output.folders import write_whole
from ..core.release import UNSTAMPED, release
from ..core.update import listing, read_checkpoint
from .loop import Federation

FORMAT = 1
PROGRESS = "progress.safetensors"
_PARTS = ("state", "velocity", "guidance")


def _packed(federation: Federation) -> dict[str, torch.Tensor]:
    """The federation's weights, momentum and guidance under one set of names, as `restore` takes them."""
    states = {part: getattr(federation, part) or {} for part in _PARTS}
    tensors = {f"{part}/{name}": v.cpu().contiguous() for part, state in states.items() for name, v in state.items()}
    first = {value.data_ptr(): key for key, value in tensors.items()}  # safetensors refuses tied tensors.
    return {key: value if first[value.data_ptr()] == key else value.clone() for key, value in tensors.items()}


def save_progress(
    path: Path,
    federation: Federation,
    identity: dict[str, Any],
    curve: list[Any],
    *,
    durable: bool = False,
    notes: dict[str, Any] | None = None,
    tensors: dict[str, torch.Tensor] | None = None,
) -> None:
    """`notes` and further `tensors` come back from `read_progress` with the federation's."""
    record = {"format": FORMAT, "identity": identity, "round": federation.round, "curve": curve, "release": release()}
    metadata = {"progress": json.dumps(record | (notes or {}))}
    write_whole(path, safetensors.torch.save(_packed(federation) | (tensors or {}), metadata), durable=durable)


def read_progress(path: Path, identity: dict[str, Any], rounds: int) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """A saved training's record and tensors. It must be an earlier stage of the training that `identity` names."""
    tensors = read_checkpoint(path)
    with safetensors.safe_open(path, "pt") as file:
        record = json.loads((file.metadata() or {}).get("progress", "{}"))
    if record.get("format") != FORMAT:
        raise InputError(f"{path} is not in a format that this release reads. Upgrade, or start again with --force.")
    changed = [name for name, value in identity.items() if record["identity"].get(name) != value]
    if changed or record["round"] > rounds:
        raise InputError(
            f"{path.parent} holds an unfinished training with other {listing(changed or ['rounds'])}. "
            "Repeat its command to resume, give another --out, or start again with --force."
        )
    return record, tensors


def resumed_warnings(record: dict[str, Any]) -> list[str]:
    """A warning if other code than this trained the saved rounds."""
    if (made_by := record.get("release", UNSTAMPED)) == release() or not record["round"]:
        return []
    return [
        f"Rounds 1 to {record['round']} were trained by pyfedpriv {made_by}, and this is {release()}, which may train "
        "differently. To start again, give --force."
    ]


def restore(federation: Federation, record: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
    like = federation.state
    federation.state, federation.velocity, guidance = (
        {
            name: torch.empty_like(like[name]).copy_(tensors[key])
            for name in like
            if (key := f"{part}/{name}") in tensors
        }
        for part in _PARTS
    )
    federation.guidance, federation.round = guidance or None, record["round"]
