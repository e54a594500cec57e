"""`job = "train"` and `job = "labels"`."""

from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from torch import nn

from ...attacks.labels.views import Features
from ...core.errors import InputError
from ...core.output.folders import json_bytes
from ...core.release import release
from ...core.update import checkpoint_bytes
from ...data.folders import read_labelled
from ...data.partitions import check_few_classes, check_partition
from ...federated.classification import classifier_task
from ...federated.fleet import after_head_start, classification, train_fleet
from ...models import load_model
from ...mpc.backends import NOTICES
from ...settings import Fleet, Leak
from ...studies.labels import check_size, measure_leak
from .base import Input, Job, Plan, Reader

_INPUTS = dict.fromkeys(["data", "model"])
# What acts only in the rounds. Points that agree on all else have the same head start.
_AFTER_HEAD_START = {
    *("algorithm", "rounds", "per_round", "epochs", "rate", "rate_decay", "server_momentum"),
    *("guide", "normalise", "refresh", "every"),
}


def _plan(values: dict[str, Any], reader: Reader) -> tuple[Plan, nn.Module]:
    path = None if values["data"] is None else reader.path("data", values["data"])

    def read() -> Input:
        try:
            data = read_labelled(path, values["size"])
        except InputError as error:
            raise InputError(f"data: {error}") from error
        return Input(data, data.digest())

    def build() -> nn.Module:
        model = load_model(str(reader.path("model", values["model"]))) if "model" in inputs else None
        return classifier_task(inputs["data"].content, model, 0, "cpu").model

    inputs = {"data": reader.once((path, values["size"]), read)} | reader.packed(values, "model")
    return Plan(values, inputs), reader.once(tuple(source.digest for source in inputs.values()), build)


def _arguments(values: dict[str, Any], inputs: dict[str, Any], device: torch.device) -> dict[str, Any]:
    model = load_model(inputs["model"], values["seed"]) if "model" in inputs else None
    return {"model": model, "seed": values["seed"], "device": device}


def _result_file(result: dict[str, Any], values: dict[str, Any]) -> dict[str, bytes]:
    return {
        "result.json": json_bytes(result | {"settings": result["settings"] | {key: values[key] for key in _INPUTS}})
    }


class TrainJob(Job):
    defaults = Fleet().flat() | _INPUTS | {"preset": None}
    headlines = ("accuracy",)

    def plan(self, values: dict[str, Any], reader: Reader) -> Plan:
        settings = Fleet.of(values)
        if settings.algorithm == "ppflex":  # Spelled out, since points filed without it had an earlier default.
            settings = replace(settings, normalise=settings.normaliser())
        plan, _ = _plan(self.defaults | values | settings.flat() | {"preset": None}, reader)
        data, share = plan.inputs["data"], settings.validation
        samples = reader.once((data.digest, share), lambda: len(data.content.for_scoring(share)[0]))
        check_partition(samples, settings.clients)
        return replace(plan, shared=plan.values.keys() - _AFTER_HEAD_START) if settings.head_start else plan

    def share(self, values: dict[str, Any], inputs: dict[str, Any], device: torch.device) -> bytes:
        settings = Fleet().updated(values)
        work = classification(inputs["data"], settings, **_arguments(values, inputs, device))
        state = after_head_start(work, settings, values["seed"])
        tensors = {name: value.cpu().contiguous() for name, value in state.items()}
        return safetensors.torch.save(tensors, {"release": release()})

    def warnings(self, values: dict[str, Any]) -> list[str]:
        settings = Fleet().updated(values)
        return [NOTICES[settings.secure.backend], *settings.warnings()] if settings.algorithm == "ppflex" else []

    def run(
        self, values: dict[str, Any], inputs: dict[str, Any], shared: bytes | None, device: torch.device
    ) -> dict[str, bytes]:
        settings, started = Fleet().updated(values), safetensors.torch.load(shared) if shared else None
        result, state = train_fleet(inputs["data"], settings, started=started, **_arguments(values, inputs, device))
        return _result_file(result, values) | {"model.safetensors": checkpoint_bytes(state)}

    def figures(self, result: dict[str, Any]) -> dict[str, float | str | None]:
        return {name: result[name] for name in ("accuracy", "images_processed")}


class LabelsJob(Job):
    defaults = Leak().flat() | _INPUTS
    headlines = ("forest", "direct", "ppflex_forest", "ppflex_direct", "commonest_class")

    def plan(self, values: dict[str, Any], reader: Reader) -> Plan:
        settings = Leak().updated(values)
        plan, model = _plan(self.defaults | values | settings.flat(), reader)
        data = plan.inputs["data"].content
        check_few_classes(len(data.classes), settings.classes_per_client)
        check_size(data, settings)
        reader.once(("head", id(model)), lambda: Features(model, len(data.classes), 0, 0))
        return plan

    def run(
        self, values: dict[str, Any], inputs: dict[str, Any], shared: bytes | None, device: torch.device
    ) -> dict[str, bytes]:
        result = measure_leak(inputs["data"], Leak().updated(values), **_arguments(values, inputs, device))
        return _result_file(result, values)

    def figures(self, result: dict[str, Any]) -> dict[str, float | str | None]:
        plain, *hidden = result["views"]
        best = {f"ppflex_{name}": max((view[name] for view in hidden), default=None) for name in ("forest", "direct")}
        seen = {name: plain[name] for name in ("forest", "forest_80_20", "direct")}
        return seen | best | {"commonest_class": result["commonest_class"]}
