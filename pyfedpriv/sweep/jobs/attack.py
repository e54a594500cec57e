"""`job = "attack"`: the attack, on a simulated federation or on a run folder."""

import dataclasses
from pathlib import Path
from statistics import fmean
from typing import Any

import safetensors.torch
import torch
from torch import nn

from ...attacks.unmixing.requirements import check_priors
from ...audit.observed import Observed, attack_observed, from_run
from ...audit.result import Result
from ...core.errors import InputError
from ...core.seeds import digest
from ...core.task import Task
from ...core.update import Update
from ...data.candidates import Priors, Tiles, highest_label
from ...data.masks import read_priors
from ...data.tiles import cells_bytes
from ...defences import Defence
from ...experiments.layers import as_noise, attack_client, check_client, train_clients
from ...federated.local import check_beside_recipe
from ...federated.simulation import split_classes
from ...models import build_segmenter, load_model
from ...models.checking import check_segmenter
from ...models.recipe_check import check_recipe
from ...models.tasks import task_for
from ...report.attack import attack_files
from ...settings import Experiment, Interface, Network, Simulation
from ...settings.conflicts import refuse_replaced, refuse_unused
from ...settings.interface import names_code
from .base import PACKED, Input, Job, Plan, Reader, resolved, with_code

_BEFORE = "before"


def read_priors_input(folder: Path, size: int | None) -> Input:
    priors = read_priors(folder, size)
    parts = [digest(name, masks.names, *masks.arrays()) for name, masks in priors.items()]
    return Input(
        priors, digest(*parts, *(cells_bytes(masks.cells) for masks in priors.values() if isinstance(masks, Tiles)))
    )


def _run_input(observed: Observed, model: nn.Module | None, priors: Priors) -> Input:
    check_segmenter(observed.task(model, priors), highest_label(priors.values()))
    update, interface = observed.update, observed.interface.flat()
    stored = {name: value for name, value in interface.items() if value is not None and not names_code(value)}
    tensors = safetensors.torch.save(update.before), safetensors.torch.save(update.sent)
    return Input(observed, digest((observed.network, stored, observed.held), update.round, update.defence, *tensors))


def _check_on_run(observed: Observed, model: nn.Module | None, priors: Priors, images: int | None) -> list[str]:
    return check_recipe(observed.task(model, priors), images)


def check_model(model: nn.Module, priors: Priors, interface: Interface) -> Task:
    check_segmenter(task := task_for(model, priors, interface), highest_label(priors.values()))
    return task


def _check_simulated(
    network: Network, model: nn.Module | None, priors: Priors, interface: Interface, images: int
) -> list[str]:
    try:
        # Ours needs no weights to be checked, unless a recipe is to train it.
        with torch.device("meta" if model is None and interface.train is None else "cpu"):
            task = check_model(build_segmenter(network) if model is None else model, priors, interface)
    except InputError as error:
        raise InputError(f"{'depth, size' if model is None else 'model'}: {error}") from error
    return check_recipe(task, images)


def _resized(priors: Priors, size: int | None) -> Priors:
    return {name: masks.resized(size) for name, masks in priors.items()}


def _client(value: Any, classes: list[str]) -> int:
    if value in classes:
        return classes.index(value)
    if type(value) is not int:
        raise InputError(f"client must be a number{''.join(f' or {name!r}' for name in classes)}, not {value!r}.")
    return value


class AttackJob(Job):
    defaults = (
        Experiment().flat() | dict.fromkeys(["priors", "model", "preset", "run", "round", "control"]) | {"client": 0}
    )
    headlines = ("auc", "accuracy", "member_dice", "other_dice", "held_share", "right", "wrong")

    def plan(self, values: dict[str, Any], reader: Reader) -> Plan:
        settings, given, values = resolved(Experiment(), values), values, self.defaults | values
        if values["control"] not in (None, "noise"):
            raise InputError(f'control must be "noise" or false, not {values["control"]!r}.')
        refuse_unused(given, values["model"], values["run"])
        refuse_replaced(given)
        size = values["size"] if values["run"] else settings.simulation.size  # A preset's is for its simulation.
        inputs = {"priors": reader.read("priors", values["priors"], read_priors_input, size)}
        inputs |= reader.packed(values, "model", *PACKED)
        priors, model = inputs["priors"].content, None
        if "model" in inputs:
            model = reader.once(inputs["model"].digest, lambda: load_model(str(reader.path("model", values["model"]))))
        check_priors(priors, settings, simulated=values["run"] is None)
        if values["run"] is not None:
            return self._plan_on_run(values | settings.attack_alone().flat(), inputs, model, reader)
        if values["round"] is not None:
            raise InputError("round picks an update of a run. A simulation is attacked after its last: set rounds.")
        values |= settings.flat() | {"client": _client(values["client"], list(priors))}
        check_client(values["client"], len(priors))
        reader.once(("split", inputs["priors"].digest), lambda: split_classes(priors, 0))
        network, interface = settings.simulation.network, reader.interface(values)
        if interface.train:
            check_beside_recipe(values["defence"])
        notes = reader.once(
            (network, id(model), inputs["priors"].digest, size, interface, values["images"]),
            lambda: _check_simulated(network, model, _resized(priors, size), interface, values["images"]),
        )
        return Plan(values, inputs, [*Simulation().flat(), "priors", "model", "seed"], notes)

    def _plan_on_run(
        self, values: dict[str, Any], inputs: dict[str, Input], model: nn.Module | None, reader: Reader
    ) -> Plan:
        folder, client, round = reader.path("run", values["run"]), _client(values["client"], []), values["round"]
        if round is not None and type(round) is not int:
            raise InputError(f"round must be a whole number, not {round!r}.")
        priors, interface = _resized(inputs["priors"].content, values["size"]), reader.interface(values)
        observed = reader.once(
            (folder, client, round, id(model), inputs["priors"].digest, values["size"], interface),
            lambda: _run_input(next(from_run(folder, model, priors, interface, [client], round)), model, priors),
        )
        notes = interface.train and reader.once(
            ("recipe", observed.digest, id(model), interface, values["client_size"]),
            lambda: _check_on_run(observed.content, model, priors, values["client_size"]),
        )
        return Plan(values, inputs | {"run": observed}, notes=notes or ())

    def share(self, values: dict[str, Any], inputs: dict[str, Any], device: torch.device) -> bytes:
        model = load_model(inputs["model"], values["seed"]) if "model" in inputs else None
        settings = Simulation().updated(with_code(values, inputs))
        _, updates = train_clients(inputs["priors"], settings, model=model, seed=values["seed"], device=device)
        states = {_BEFORE: updates[0].before} | {str(client): u.sent for u in updates for client in u.clients}
        return safetensors.torch.save(
            {
                f"{who}/{name}": value.cpu().contiguous().clone()
                for who, state in states.items()
                for name, value in state.items()
            }
        )

    def run(
        self, values: dict[str, Any], inputs: dict[str, Any], shared: bytes | None, device: torch.device
    ) -> dict[str, bytes]:
        result = self._attack(values, inputs, shared, device)
        named = {name: values[name] for name in ("priors", "model", "preset", "run", "control")}
        named |= {name: values[name] for name in PACKED if name in inputs}
        found = result.reconstruction
        found = found and dataclasses.replace(found, engine=values["attack"] or found.engine)
        return attack_files(dataclasses.replace(result, reconstruction=found, settings=result.settings | named))

    def _attack(
        self, values: dict[str, Any], inputs: dict[str, Any], shared: bytes | None, device: torch.device
    ) -> Result:
        settings = Experiment().updated(with_code(values, inputs))
        priors, seed, client = _resized(inputs["priors"], values["size"]), values["seed"], values["client"]
        if shared is None:
            observed: Observed = inputs["run"]
            interface = observed.interface.updated(with_code({}, inputs))
        else:
            tensors = safetensors.torch.load(shared)
            before, sent = (
                {name.removeprefix(who): value for name, value in sorted(tensors.items()) if name.startswith(who)}
                for who in (f"{_BEFORE}/", f"{client}/")
            )
            secure = Defence.parse(values["defence"]).secure
            clients = tuple(range(len(priors))) if secure else (client,)
            update = Update(before, sent, values["rounds"], clients, values["defence"])
            interface = settings.simulation.interface
            observed = Observed(update, interface, settings.simulation.network)
        model = load_model(inputs["model"], seed) if "model" in inputs else None
        update = as_noise(observed.update, seed) if values["control"] else observed.update
        observed = dataclasses.replace(observed, update=update, interface=interface)
        if shared is None:
            return next(attack_observed([observed], model, priors, settings.attack_alone(), seed=seed, device=device))
        return attack_client(observed.task(model, priors), update, inputs["priors"], settings, seed=seed, device=device)

    def figures(self, result: dict[str, Any]) -> dict[str, float | None]:
        figures = dict.fromkeys(["auc", "accuracy", "precision", "recall"]) | (result["metrics"] or {})
        held, classes = result["held"], result["classes"]
        for name, member in (("member_dice", True), ("other_dice", False)):
            scores = [prior["score"] for prior in result["priors"] if held and (prior["class"] in held) == member]
            figures[name] = fmean(scores) if scores else None
        present = {name for name in classes if classes[name]["verdict"] == "present"}
        figures["right"] = float(bool(present & set(held))) if held else None
        figures["wrong"] = float(bool(present - set(held))) if held else None
        shares = [classes[name]["share"] for name in held or []]
        figures["held_share"] = sum(shares) if shares and None not in shares else None
        return figures | {"iterations": result["iterations"]}
