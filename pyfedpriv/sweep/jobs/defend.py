"""`job = "defend"`: a federation under one defence, and the attacks on it."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...chips.holdings import Holding, read_holding
from ...core.errors import ComputationError, InputError
from ...core.output.folders import json_bytes
from ...core.plugins import load_function
from ...core.seeds import digest
from ...core.task import Task
from ...core.update import State, checkpoint_bytes
from ...data.candidates import require_priors
from ...defences import DefenceChain, parse_defence
from ...defences.user_defined import OBJECT
from ...federated.simulation import simulate
from ...models import build_segmenter, load_model
from ...models.checkpoints.matching import load_state
from ...models.recipe_check import check_recipe
from ...settings import Network, Simulation, Trial
from ...settings.conflicts import refuse_replaced, refuse_unused
from ...shadow.store import code_digest, state_digest
from ...studies.defending.questions import judged
from ...studies.defending.roles import Roles, assign_roles
from ...studies.defending.study import try_defence
from .attack import check_model, priors_input, read_priors_input
from .base import Input, Job, Plan, Reader, with_code

_INPUTS = dict.fromkeys(["priors", "clients", "model", "weights"])


def _client_input(holding: Holding) -> Input:
    return Input(holding, digest(holding.label, *(*holding.examples.arrays(), None)[:2]))


def _read_client(folder: Path, size: int | tuple[int, ...]) -> Input:
    return _client_input(read_holding(folder, size))


def _build(values: dict[str, Any], reference: str | None, weights: State | None = None) -> nn.Module:
    seed = values["seed"]
    model = load_model(reference, seed) if reference else build_segmenter(Network().updated(values), seed)
    if weights is not None:
        model.load_state_dict(weights)
    return model


def _behaviour(task: Task, defence: DefenceChain, roles: Roles, settings: Simulation, seed: int) -> str:
    """A digest of objects that are in no file: of their code, and of a round that they train on the CPU.

    The round shows what their code alone does not, such as the values that a function reads from around it.
    """
    first = settings.updated({"rounds": 1, "defence": DefenceChain(defence.user_defined)})
    try:
        trained = simulate(
            roles.training[:2], first, lambda update: None, rounds=(), model=task, priors=roles.priors, seed=seed
        )
        outcome = state_digest(trained.final)
    except ComputationError as error:
        outcome = str(error)
    start = state_digest(task.model.state_dict())
    return digest(code_digest(task), task.about, start, defence.fingerprint(), outcome)


class DefendJob(Job):
    defaults = Trial().flat() | _INPUTS
    headlines = ("dice", "auc", "plain", "adapted", "pooled")

    def prepare(self, given: dict[str, Any], reader: Reader) -> tuple[Plan, Roles, Task]:
        """From Python, the `priors` and the `defence` may be objects, and there may be a `task` and `holdings`."""
        settings = Trial().updated(given)
        values = self.defaults | given | settings.flat()
        given_task = values.pop("task", None)
        holdings = values.pop("holdings", ())
        refuse_unused(given, values["model"])
        refuse_replaced(given)
        if not isinstance(values["clients"] or [], list):
            raise InputError('clients must be a list of folders, as in clients = ["a", "b"].')
        if "task" in given and not isinstance(values["priors"], str):
            require_priors(values["priors"])
            priors = reader.once("priors", lambda: priors_input(given["priors"]))
            values["priors"] = None
        else:
            priors = reader.read("priors", values["priors"], read_priors_input, values["size"])
        size = values["size"] or next(iter(priors.content.values())).shape
        folders = [reader.path("clients", folder) for folder in values["clients"] or []]
        clients = [reader.once((folder, size), partial(_read_client, folder, size)) for folder in folders]
        clients += map(_client_input, holdings)
        inputs = {
            "priors": priors,
            "clients": Input([one.content for one in clients], digest("clients", *(one.digest for one in clients))),
            **reader.packed(values, "model", "loss", "train", "metric"),
        }
        reference = values["model"] and str(reader.path("model", values["model"]))

        def read_weights() -> Input:
            state, _ = load_state(reader.path("weights", values["weights"]), _build(values, reference))
            return Input(state, digest(checkpoint_bytes(state)))

        if values["weights"]:
            inputs["weights"] = reader.once((values["weights"], reference, settings.simulation.network), read_weights)

        def check() -> tuple[Roles, Task, list[str]]:
            roles = assign_roles(inputs["clients"].content, inputs["priors"].content, values["size"], values["seed"])
            task = given_task
            if task is None:
                model = _build(values, reference, inputs["weights"].content if "weights" in inputs else None)
                task = check_model(model, roles.priors, reader.interface(values))
            if values["metric"]:
                load_function(str(reader.path("metric", values["metric"])))
            fewest = min(values["images"], *(len(holding.examples) for holding in roles.training))
            return roles, task, [*roles.notes, *check_recipe(task, fewest, scoring=True)]

        simulation = settings.simulation
        digests = [source.digest for source in inputs.values()]
        key = (*digests, simulation.network, simulation.interface, values["size"], values["seed"], values["images"])
        roles, task, notes = reader.once(key, check)
        defence = parse_defence(values["defence"])
        roles.check(defence, task)
        if given_task or OBJECT in defence:
            behaviour = partial(_behaviour, task, defence, roles, simulation, values["seed"])
            inputs["task"] = Input(given_task, reader.once(("behaviour", *map(str, defence.user_defined)), behaviour))
        return Plan(values, inputs, notes=notes), roles, task

    def plan(self, values: dict[str, Any], reader: Reader) -> Plan:
        return self.prepare(values, reader)[0]

    def run(
        self, values: dict[str, Any], inputs: dict[str, Any], shared: bytes | None, device: torch.device
    ) -> dict[str, bytes]:
        roles = assign_roles(inputs["clients"], inputs["priors"], values["size"], values["seed"])
        model = inputs.get("task") or _build(values, inputs.get("model"), inputs.get("weights"))
        result = try_defence(
            roles, Trial().updated(with_code(values, inputs)), model, values["seed"], device, values.get("seconds")
        )
        result["settings"] |= {name: values[name] for name in (*_INPUTS, "loss", "train", "metric")}
        return {"result.json": json_bytes(result)}

    def figures(self, result: dict[str, Any]) -> dict[str, float | str | None]:
        figures = {name: result[name] for name in ("dice", "round_seconds", "bytes", "trials")}
        figures |= {name: result["attacks"].get(name, {}).get("auc") for name in ("plain", "adapted", "pooled")}
        for row in result["by_clients"] or []:
            figures |= {f"{name}_of_{row['clients']}": auc["auc"] for name, auc in row["attacks"].items()}
        counts = result["verdicts"] or {}
        figures["audits"] = counts.get("audits")
        figures |= {f"{name}_audits": counts.get(name) for name in ("right", "wrong")}
        aucs = {name: result.get(name) for name in ("many_rounds", "images")}
        aucs["replayed"] = result["attacks"].get("replayed")
        figures |= {f"{name}_auc": auc["auc"] for name, auc in aucs.items() if auc}
        figures |= {f"dice_alone_{name}": dice["own"] for name, dice in (result.get("alone") or {}).items() if dice}
        return figures

    def compared(self, result: dict[str, Any], undefended: dict[str, Any] | None) -> dict[str, float | str | None]:
        """The verdicts of `defend`, and the strongest attack's AUC. Without an undefended point, none is `held`."""
        on_class = judged(result, undefended or result)
        on_images = judged(result, undefended or result, "image")
        strongest = on_class["strongest"] or {}
        return {
            "verdict": on_class["verdict"],
            "auc": strongest.get("auc"),
            "auc_low": strongest.get("low"),
            "auc_high": strongest.get("high"),
            "images_verdict": on_images["verdict"],
        }
