"""The coordinator, which starts rounds and sees only their means."""

import secrets
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ..core.outputs import json_bytes, staged
from ..core.progress import Log
from ..core.seeds import digest
from ..core.update import State, rounded_like, write_checkpoint
from ..federated.classification import accuracy, as_client
from ..federated.guidance import schedule
from ..federated.resuming import PROGRESS, packed, read_progress, restore, resumed_warnings, save_progress
from .config import Address, Deployment
from .lobby import Lobby
from .network import listen
from .openings import Openings
from .rounds import Rounds, round_name
from .training import build_federation, layout_of, read_images

FORMAT = 1
_OPENINGS = "openings.json"


def coordinate(
    deployment: Deployment,
    out: Path,
    address: Address,
    *,
    data: Path | None,
    seed: int | None,
    device: torch.device,
    force: bool,
    log: Log,
) -> dict[str, Any]:
    """Train, or go on with the unfinished training in `out`. Returns the contents of `result.json`.

    Without a seed, a new training draws one: two that start alike but differ by a client would give it away.
    """
    fleet, saved = deployment.fleet, out / PROGRESS
    with ExitStack() as stack:
        stage = stack.enter_context(staged(out, marker="result.json", force=force, resumes=PROGRESS))
        lobby = Lobby(deployment, log)
        test = None if data is None else as_client(read_images(deployment, data, test=True), device)
        federation = build_federation(deployment, [], secrets.randbits(63) if seed is None else seed, device)
        identity = deployment.training_terms() | {"model": digest(repr(federation.task.model))}
        listener = stack.enter_context(listen(address))
        curve: list[dict[str, Any]] = []
        if saved.exists() and not force:
            record, tensors = read_progress(saved, identity | ({} if seed is None else {"seed": seed}), fleet.rounds)
            restore(federation, record, tensors)
            federation.seed, curve = record["identity"]["seed"], record["curve"]
            log(" ".join([f"Going on after round {federation.round}.", *resumed_warnings(record)]))
        identity["seed"] = federation.seed
        rounds = Rounds(deployment, lobby, Openings(out / _OPENINGS), layout_of(federation, 1).length, log)
        stack.callback(rounds.hang_up)
        stack.callback(lobby.close)
        save_progress(saved, federation, identity, curve, durable=True)
        lobby.open(listener)
        log(f"Listening on {address}, and waiting up to {deployment.waiting.patience:g} s for all clients.")
        lobby.wait_for_all(deployment.waiting.patience)

        def mean() -> State:
            layout, weights = layout_of(federation, federation.round), packed(federation, ("state", "guidance"))
            request = {"round": federation.round, "seed": federation.seed}
            total, clients = rounds.mean(request, safetensors.torch.save(weights), layout.length)
            curve.append({"round": federation.round, "clients": clients})
            return layout.decode(total)

        guide = (lambda: rounded_like(mean(), federation.state)) if fleet.algorithm == "ppflex" else None
        for round in schedule(federation, fleet.rounds, guide, mean=mean):
            entry = curve[-1]
            if round and test is not None:
                federation.task.model.load_state_dict(federation.state)
                entry["accuracy"] = accuracy(federation.task, test)
            save_progress(saved, federation, identity, curve, durable=True)
            score = f"; accuracy {entry['accuracy']:.4f}" if "accuracy" in entry else ""
            log(f"{round_name(round)} is done, over {len(entry['clients'])} clients{score}.")

        rounds.finish()
        result = {
            "format": FORMAT,
            "accuracy": curve[-1].get("accuracy"),
            "classes": deployment.classes,
            "image_shape": federation.task.image_shape,
            "settings": deployment.terms() | {"rounds": fleet.rounds, "seed": federation.seed},
            "rounds": curve,
        }
        write_checkpoint(federation.state, stage / "model.safetensors")
        (stage / "result.json").write_bytes(json_bytes(result))
    saved.unlink()
    return result
