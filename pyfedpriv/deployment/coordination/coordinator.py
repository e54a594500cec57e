"""The coordinator, which starts rounds and sees only their means."""

import secrets
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from ...core.errors import InputError
from ...core.output.folders import json_bytes, staged
from ...core.progress import Log
from ...core.seeds import digest, torch_stream
from ...core.update import write_checkpoint
from ...federated.classification import accuracy
from ...federated.local import Client, use_own_statistics
from ...federated.loop import Federation
from ...federated.resuming import PROGRESS, read_progress, resumed_warnings
from ...federated.workloads import dice
from ...mpc.vectors import VectorLayout
from ..config import Address, Deployment
from ..network import listen
from ..training import build_federation, prepare
from .course import Course
from .errands import Errand, dismiss
from .lobby import Lobby
from .openings import Openings
from .rounds import Mean, Rounds, round_name

FORMAT = 1
_OPENINGS = "openings.json"
_ADVICE = " Repeat this command, without --force, to go on from the last finished round."


def secure_round(course: Course, lobby: Lobby, rounds: Rounds) -> Mean:
    """Have the lobby's clients train the course's present round, and move it on by their mean."""
    key, position = course.key(), course.position
    mean = rounds.mean(Errand(course, lobby, key), position.round, key, position.layout())
    course.accept(mean)
    return mean


def _on_first_weights(course: Course) -> str:
    origin = course.position.origin
    line = f'first_weights = "{origin.contents}"'
    if origin.round == course.deployment.first_round():
        return f"A client that cannot build the first weights from the seed needs {line} in its file."
    return f"An earlier release began this training, so no server can vouch for it. Add {line} to each client's file."


def _score(deployment: Deployment, federation: Federation, test: Client) -> float:
    federation.task.model.load_state_dict(federation.state)
    if federation.defence.keeps_statistics:  # No client has shared any, so the test images give them.
        with torch_stream(federation.seed, "statistics"):
            use_own_statistics(federation.task, test, deployment.fleet.batch_size)
    return accuracy(federation.task, test) if deployment.classes else dice(federation.task, test)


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
    fleet, saved, measure = deployment.fleet, out / PROGRESS, "accuracy" if deployment.classes else "dice"
    if (filed := deployment.trust.seed) is not None and seed not in (None, filed):
        raise InputError(f"--seed is {seed}, and the file's seed is {filed}, which the clients insist on. Give one.")
    seed = filed if seed is None else seed
    with ExitStack() as stack:
        stage = stack.enter_context(staged(out, marker="result.json", force=force, resumes=PROGRESS))
        lobby = Lobby(deployment, log)
        drawn = secrets.randbits(63) if seed is None else seed
        task, test = prepare(deployment, data, drawn, device, scoring=True)
        federation = build_federation(deployment, task, [], drawn)
        identity = deployment.training_terms() | {"model": digest(repr(federation.task.model))}
        listener = stack.enter_context(listen(address))
        curve: list[dict[str, Any]] = []
        if saved.exists() and not force:
            record, tensors = read_progress(saved, identity | ({} if seed is None else {"seed": seed}), fleet.rounds)
            course, curve = Course.resumed(deployment, federation, record, tensors), record["curve"]
            log(" ".join([f"Going on after round {federation.round}.", *resumed_warnings(record)]))
        else:
            course = Course(deployment, federation)
        log(_on_first_weights(course))
        identity["seed"] = federation.seed
        rounds = Rounds(deployment, Openings(out / _OPENINGS), VectorLayout(federation.state).length, log, _ADVICE)
        stack.callback(rounds.hang_up)
        stack.callback(lobby.close)
        course.save(saved, identity, curve)
        lobby.open(listener)
        log(f"Listening on {address}, and waiting up to {deployment.waiting.patience:g} s for all clients.")
        lobby.wait_for_all(deployment.waiting.patience)

        while (round := course.position.round) <= fleet.rounds:
            mean = secure_round(course, lobby, rounds)
            entry: dict[str, Any] = {"round": round, "clients": mean.clients, "withheld": mean.withheld}
            curve.append(entry)
            if round and test is not None:
                entry[measure] = _score(deployment, federation, test)
            course.save(saved, identity, curve)
            score = f"; {measure} {entry[measure]:.4f}" if measure in entry else ""
            log(f"{round_name(round)} is done, over {len(mean.clients)} clients{score}.")

        rounds.finish()
        dismiss(course, lobby)
        result = {
            "format": FORMAT,
            measure: curve[-1].get(measure),
            "classes": deployment.classes,
            "image_shape": federation.task.image_shape,
            "settings": deployment.terms() | {"rounds": fleet.rounds, "seed": federation.seed},
            "rounds": curve,
        }
        write_checkpoint(federation.state, stage / "model.safetensors")
        (stage / "result.json").write_bytes(json_bytes(result))
    saved.unlink()
    return result
