"""`job = "defend"`: a federation under one defence, and the attacks on it."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...chips.holdings import read_holding
from ...core.errors import InputError
from ...core.outputs import json_bytes
from ...core.seeds import digest
from ...core.update import State, checkpoint_bytes
from ...defences import parse_defence
from ...models import build_segmenter, load_model
from ...models.checkpoints.matching import load_state
from ...models.recipe_check import check_recipe
from ...settings import Network, Trial
from ...settings.conflicts import refuse_replaced, refuse_unused
from ...studies.defending.roles import Roles, assign_roles
from ...studies.defending.study import try_defence
from .attack import check_model, read_priors_input
from .base import Input, Job, Plan, Reader, with_code

_INPUTS = dict.fromkeys(["priors", "clients", "model", "weights"])


def _read_client(folder: Path, size: int | tuple[int, ...]) -> Input:
    holding = read_holding(folder, size)
    return Input(holding, digest(holding.label, *(*holding.examples.arrays(), None)[:2]))


def _build(values: dict[str, Any], reference: str | None, weights: State | None = None) -> nn.Module:
    seed = values["seed"]
    model = load_model(reference, seed) if reference else build_segmenter(Network().updated(values), seed)
    if weights is not None:
        model.load_state_dict(weights)
    return model


class DefendJob(Job):
    defaults = Trial().flat() | _INPUTS
    headlines = ("dice", "plain", "adapted", "pooled")

    def prepare(self, values: dict[str, Any], reader: Reader) -> tuple[Plan, Roles, nn.Module]:
        settings, given = Trial().updated(values), values
        values = self.defaults | values | settings.flat()
        refuse_unused(given, values["model"])
        refuse_replaced(given)
        if values["train"]:
            parse_defence(values["defence"]).check_beside_recipe()
        if not isinstance(values["clients"] or [], list):
            raise InputError('clients must be a list of folders, as in clients = ["a", "b"].')
        priors = reader.read("priors", values["priors"], read_priors_input, values["size"])
        size = values["size"] or next(iter(priors.content.values())).shape
        folders = [reader.path("clients", folder) for folder in values["clients"] or []]
        clients = [reader.once((folder, size), partial(_read_client, folder, size)) for folder in folders]
        inputs = {
            "priors": priors,
            "clients": Input([each.content for each in clients], digest("clients", *(each.digest for each in clients))),
            **reader.packed(values, "model", "loss", "train"),
        }
        reference = values["model"] and str(reader.path("model", values["model"]))

        def read_weights() -> Input:
            state, _ = load_state(reader.path("weights", values["weights"]), _build(values, reference))
            return Input(state, digest(checkpoint_bytes(state)))

        if values["weights"]:
            inputs["weights"] = reader.once((values["weights"], reference, settings.simulation.network), read_weights)

        def check() -> tuple[Roles, nn.Module, list[str]]:
            roles = assign_roles(inputs["clients"].content, inputs["priors"].content, values["size"], values["seed"])
            model = _build(values, reference, inputs["weights"].content if "weights" in inputs else None)
            task = check_model(model, roles.priors, reader.interface(values))
            fewest = min(values["images"], *(len(holding.examples) for holding in roles.training))
            return roles, model, [*roles.notes, *check_recipe(task, fewest, scoring=True)]

        key = (*(each.digest for each in inputs.values()), settings.simulation.network, values["size"], values["seed"])
        roles, model, notes = reader.once((*key, settings.simulation.interface, values["images"]), check)
        roles.check(values["defence"], model)
        return Plan(values, inputs, notes=notes), roles, model

    def plan(self, values: dict[str, Any], reader: Reader) -> Plan:
        return self.prepare(values, reader)[0]

    def run(
        self, values: dict[str, Any], inputs: dict[str, Any], shared: bytes | None, device: torch.device
    ) -> dict[str, bytes]:
        roles = assign_roles(inputs["clients"], inputs["priors"], values["size"], values["seed"])
        model = _build(values, inputs.get("model"), inputs.get("weights"))
        result = try_defence(roles, Trial().updated(with_code(values, inputs)), model, values["seed"], device)
        result["settings"] |= {name: values[name] for name in (*_INPUTS, "loss", "train")}
        return {"result.json": json_bytes(result)}

    def figures(self, result: dict[str, Any]) -> dict[str, float | None]:
        aucs = {name: result["attacks"].get(name, {}).get("auc") for name in ("plain", "adapted", "pooled")}
        for row in result["by_clients"] or []:
            aucs |= {f"{name}_of_{row['clients']}": found["auc"] for name, found in row["attacks"].items()}
        return {name: result[name] for name in ("dice", "round_seconds", "bytes", "trials")} | aucs

    def details(self, result: dict[str, Any]) -> dict[str, float | str | None]:
        counts, alone = result["verdicts"] or {}, result.get("alone") or {}
        aucs = {name: result.get(name) for name in ("many_rounds", "images")} | {
            "replayed": result["attacks"].get("replayed")
        }
        return (
            {"audits": counts.get("audits")}
            | {f"{name}_audits": counts.get(name) for name in ("right", "wrong")}
            | {f"{name}_auc": found["auc"] for name, found in aucs.items() if found}
            | {f"dice_alone_{name}": found["own"] for name, found in alone.items() if found}
        )
