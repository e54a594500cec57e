"""`job = "attack"`: the attack, on a simulated federation, a run folder or two checkpoints."""

import dataclasses
from pathlib import Path
from statistics import fmean
from typing import Any

import safetensors.torch
import torch
from torch import nn

from ...attacks.unmixing.requirements import check_priors
from ...audit.observed import Observed, attack_observed, from_checkpoints, from_run
from ...audit.observer import check_pooling
from ...audit.result import Result
from ...chips.layout.tiled import Tiles
from ...chips.layout.tiles import cells_bytes
from ...chips.masks import read_priors
from ...core.errors import InputError
from ...core.release import release
from ...core.seeds import digest
from ...core.task import Task
from ...core.update import Update, checkpoint_bytes
from ...data.candidates import Priors, highest_label
from ...defences import parse_defence
from ...federated.runs import Run
from ...federated.simulation import split_classes
from ...models import build_segmenter, load_model
from ...models.checking import check_segmenter
from ...models.recipe_check import check_recipe
from ...models.tasks import task_for
from ...report.attack import attack_files
from ...settings import Experiment, Interface, Network, Simulation
from ...settings.conflicts import refuse_replaced, refuse_sources, refuse_unused
from ...settings.interface import names_code
from ...shadow.method import load_method
from ...studies.layers import as_noise, attack_client, check_client, train_clients
from .base import PACKED, Input, Job, Plan, Reader, naming_defence, require_whole, resolved, with_code, with_defence

_BEFORE = "before"
_SOURCES = ("run", "before", "after", "difference", "gradient")
_OF_A_RUN = {"round": 1, "pool": 1, "participant": 0}  # With the least value of each.


def read_priors_input(folder: Path, size: int | tuple[int, ...] | None) -> Input:
    return priors_input(read_priors(folder, size))


def priors_input(priors: Priors) -> Input:
    parts = [digest(name, masks.names, *masks.arrays()) for name, masks in priors.items()]
    return Input(
        priors, digest(*parts, *(cells_bytes(masks.cells) for masks in priors.values() if isinstance(masks, Tiles)))
    )


def _observed_input(observed: Observed, model: nn.Module | None, priors: Priors) -> Input:
    check_segmenter(observed.task(model, priors), highest_label(priors.values()))
    update, interface = observed.update, observed.interface.flat()
    stored = {name: value for name, value in interface.items() if value is not None and not names_code(value)}
    tensors = [checkpoint_bytes(state) for sent in (update, *observed.earlier) for state in (sent.before, sent.sent)]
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
        Experiment().flat()
        | dict.fromkeys(["priors", "model", "preset", "control", *_SOURCES, *_OF_A_RUN])
        | {"client": 0}
    )
    rates = ("right", "wrong")
    headlines = ("auc", "accuracy", "member_dice", "other_dice", "noise_dice", "white_dice", "held_share", *rates)

    def plan(self, values: dict[str, Any], reader: Reader) -> Plan:
        settings, given, values = resolved(Experiment(), values), values, self.defaults | values
        if values["control"] not in (None, "noise"):
            raise InputError(f'control must be "noise" or false, not {values["control"]!r}.')
        require_whole(values, _OF_A_RUN)
        refuse_sources([name for name, value in given.items() if value is not None])
        real = values["run"] is not None or values["before"] is not None
        refuse_unused(given, values["model"], real)
        refuse_replaced(given)
        size = pieces = values["size"] if real else settings.simulation.size  # A preset's is for its simulation.
        if values["run"] is not None and size is None:
            folder = reader.path("run", values["run"])
            pieces = reader.once(("shape", folder), lambda: Run(folder).mask_shape)
        inputs = {"priors": reader.read("priors", values["priors"], read_priors_input, pieces)}
        inputs |= reader.packed(values, "model", *PACKED)
        priors, model = inputs["priors"].content, None
        if "model" in inputs:
            model = reader.once(inputs["model"].digest, lambda: load_model(str(reader.path("model", values["model"]))))
        check_priors(priors, settings, simulated=not real)
        if "method" in inputs:
            reader.once(inputs["method"].digest, lambda: load_method(str(reader.path("method", values["method"]))))
        if real:
            return self._plan_on_update(values | settings.attack_alone().flat(), settings, inputs, model, reader)
        if values["round"] is not None:
            raise InputError("round picks an update of a run. A simulation is attacked after its last: set rounds.")
        values |= settings.flat() | {"client": _client(values["client"], list(priors))}
        check_client(values["client"], len(priors))
        reader.once(("split", inputs["priors"].digest), lambda: split_classes(priors, 0))
        network, interface = settings.simulation.network, reader.interface(values)
        if interface.train:
            parse_defence(values["defence"]).check_beside_recipe()
        notes = reader.once(
            (network, id(model), inputs["priors"].digest, size, interface, values["images"]),
            lambda: _check_simulated(network, model, _resized(priors, size), interface, values["images"]),
        )
        return Plan(values, inputs, [*Simulation().flat(), "priors", "model", "seed"], notes)

    def _plan_on_update(
        self, values: dict[str, Any], settings: Experiment, inputs: dict[str, Input], model: nn.Module | None,
        reader: Reader,
    ) -> Plan:  # fmt: skip
        priors, interface = _resized(inputs["priors"].content, values["size"]), reader.interface(values)
        paths = {name: reader.path(name, values[name]) for name in _SOURCES if values[name] is not None}
        client, round, pool, participant = _client(values["client"], []), *(values[name] for name in _OF_A_RUN)

        def read() -> Input:
            if "run" in paths:
                picks = [client], round, pool or 1, participant, values["defence"]
                observed = next(from_run(paths["run"], model, priors, interface, *picks))
            else:
                assert model is not None
                observed = from_checkpoints(model, settings.updated(interface.flat()), **paths)
            update, *earlier = map(naming_defence, (observed.update, *observed.earlier))
            return _observed_input(dataclasses.replace(observed, update=update, earlier=earlier), model, priors)

        about = (*paths.items(), client, round, pool, participant, values["defence"], id(model), interface)
        rate = "gradient" in paths and values["assumed_rate"]
        observed = reader.once((*about, rate, inputs["priors"].digest, values["size"]), read)
        if observed.content.earlier:
            check_pooling(settings, observed.content.update)
        notes = interface.train and reader.once(
            ("recipe", observed.digest, id(model), interface, values["client_size"]),
            lambda: _check_on_run(observed.content, model, priors, values["client_size"]),
        )
        # The update's digest stands for its files, wherever they lie.
        return Plan(values, inputs | dict.fromkeys(paths, observed), notes=notes or ())

    def share(self, values: dict[str, Any], inputs: dict[str, Any], device: torch.device) -> bytes:
        model = load_model(inputs["model"], values["seed"]) if "model" in inputs else None
        settings = Simulation().updated(with_code(values, inputs))
        _, updates = train_clients(inputs["priors"], settings, model=model, seed=values["seed"], device=device)
        states = {_BEFORE: updates[0].before} | {str(client): u.sent for u in updates for client in u.clients}
        tensors = {
            f"{who}/{name}": value.cpu().contiguous().clone()
            for who, state in states.items()
            for name, value in state.items()
        }
        return safetensors.torch.save(tensors, {"release": release()})

    def run(
        self, values: dict[str, Any], inputs: dict[str, Any], shared: bytes | None, device: torch.device
    ) -> dict[str, bytes]:
        result = self._attack(values, inputs, shared, device)
        named = {name: values[name] for name in ("priors", "model", "preset", "run", "control")}
        named |= {name: values[name] for name in PACKED if name in inputs}
        inverted = result.reconstruction
        inverted = inverted and dataclasses.replace(inverted, engine=values["attack"] or inverted.engine)
        return attack_files(dataclasses.replace(result, reconstruction=inverted, settings=result.settings | named))

    def _attack(
        self, values: dict[str, Any], inputs: dict[str, Any], shared: bytes | None, device: torch.device
    ) -> Result:
        settings = Experiment().updated(with_code(values, inputs))
        priors, seed, client = _resized(inputs["priors"], values["size"]), values["seed"], values["client"]
        if shared is None:
            observed: Observed = inputs["run" if "run" in inputs else "before"]
            interface = observed.interface.updated(with_code({}, inputs))
        else:
            tensors = safetensors.torch.load(shared)
            before, sent = (
                {name.removeprefix(who): value for name, value in sorted(tensors.items()) if name.startswith(who)}
                for who in (f"{_BEFORE}/", f"{client}/")
            )
            secure = parse_defence(values["defence"]).secure
            clients = tuple(range(len(priors))) if secure else (client,)
            update = Update(before, sent, values["rounds"], clients, values["defence"])
            interface = settings.simulation.interface
            observed = Observed(update, interface, settings.simulation.network)
        model = load_model(inputs["model"], seed) if "model" in inputs else None
        update, *earlier = (with_defence(sent, values["defence"]) for sent in (observed.update, *observed.earlier))
        if values["control"]:
            update, *earlier = (as_noise(sent, seed + back) for back, sent in enumerate((update, *earlier)))
        observed = dataclasses.replace(observed, update=update, earlier=earlier, interface=interface)
        if shared is None:
            return next(attack_observed([observed], model, priors, settings.attack_alone(), seed=seed, device=device))
        return attack_client(observed.task(model, priors), update, inputs["priors"], settings, seed=seed, device=device)

    def figures(self, result: dict[str, Any]) -> dict[str, float | str | None]:
        figures = dict.fromkeys(["auc", "accuracy", "precision", "recall"]) | (result["metrics"] or {})
        held, classes = result["held"], result["classes"]
        for name, member in (("member_dice", True), ("other_dice", False)):
            scores = [prior["score"] for prior in result["priors"] if held and (prior["class"] in held) == member]
            figures[name] = fmean(scores) if scores else None
        trivial = [classes[name].get("trivial_scores") for name in held or []]
        if trivial and all(trivial):  # On the members' priors. A result of release 0.1.0 has none.
            figures |= {
                f"{picture}_dice": fmean(scores_of_class[picture] for scores_of_class in trivial)
                for picture in trivial[0]
            }
        present = {name for name in classes if classes[name]["verdict"] == "present"}
        figures["right"] = float(bool(present & set(held))) if held else None
        figures["wrong"] = float(bool(present - set(held))) if held else None
        shares = [classes[name]["share"] for name in held or []]
        figures["held_share"] = sum(shares) if shares and None not in shares else None
        figures["iterations"] = result["iterations"]
        for name, entry in classes.items():  # These need no truth.
            low, high = entry["interval"] or (None, None)
            columns = {"verdict": entry["verdict"], "share": entry["share"], "share_low": low, "share_high": high}
            columns |= {"present_above": entry["present_above"], "score": entry["score"]}
            figures |= {f"{column}:{name}": value for column, value in columns.items() if value is not None}
        return figures
