"""`job = "records"`: membership inference on the updates of a run folder, or of checkpoints."""

import dataclasses
from typing import Any

import torch

from ...audit.examples import members_of, read_names
from ...audit.records import read_candidates, records
from ...core.errors import InputError
from ...core.seeds import digest
from ...core.update import checkpoint_bytes
from ...federated.runs import Run
from ...federated.updates import read_update
from ...models import build_segmenter, load_model
from ...models.tasks import task_for_examples
from ...report.records import records_files
from ...settings import Interface, Unmixing
from ...settings.conflicts import refuse_sources
from ...settings.interface import names_code
from .base import Input, Job, Plan, Reader, naming_defence, require_whole, with_code, with_defence

_FILES = ("candidates", "members", "model", "run", "before", "after")
_NUMBERS = {"client": 0, "round": 1, "size": 8}  # With the least value of each.
_METRICS = ("auc", "tpr_at_1_percent", "tpr_at_0.1_percent")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _read(values: dict[str, Any], reader: Reader) -> Input:
    """The updates, the candidates, and how the model is built and fed. Their digest stands for all their files."""
    model = load_model(str(reader.path("model", values["model"]))) if values["model"] else None
    interface = reader.interface(values)
    run = Run(reader.path("run", values["run"]), values["defence"]) if values["run"] else None
    if run:
        model = run.model(model)
        interface = run.interface(interface)
        updates = list(run.updates(model, values["client"] or 0, values["round"]))
    else:
        assert model is not None
        befores, afters = ([reader.path(name, file) for file in _as_list(values[name])] for name in ("before", "after"))
        updates = [read_update(model, *pair, defence=values["defence"]) for pair in zip(befores, afters, strict=True)]
    size = values["size"] or (run.mask_shape if run else None)
    candidates = read_candidates(reader.path("candidates", values["candidates"]), model, size)
    task = task_for_examples(model, candidates, interface)
    if run:
        run.check_size(task.image_shape[1:])
    members = None
    if values["members"] is not None:
        members = read_names(reader.path("members", values["members"]))
        members_of(candidates, members, values["members"])
    content = {
        "updates": list(map(naming_defence, updates)),
        "candidates": candidates,
        "members": members,
        "network": run and run.network,
        "interface": {name: value for name, value in interface.flat().items() if value and not names_code(value)},
    }
    tensors = [checkpoint_bytes(state) for update in updates for state in (update.before, update.sent)]
    about = [(update.round, update.clients, update.defence) for update in updates]
    examples = candidates.names, candidates.folders, candidates.images, candidates.labels
    return Input(content, digest(*tensors, about, *examples, members, content["network"], content["interface"]))


class RecordsJob(Job):
    defaults = Interface().flat() | dict.fromkeys([*_FILES, *_NUMBERS, "client_size", "defence"])
    headlines = _METRICS

    def plan(self, values: dict[str, Any], reader: Reader) -> Plan:
        values = self.defaults | values | ({"round": None} if values.get("round") == "all" else {})
        refuse_sources([name for name, value in values.items() if value is not None])
        befores = _as_list(values["before"])
        if len(befores) != len(_as_list(values["after"])) or not (values["run"] or befores):
            raise InputError("Give either run, or model with as many files in after as in before.")
        require_whole(values, _NUMBERS)
        Unmixing(client_size=values["client_size"])
        inputs = reader.packed(values, "model", "loss", "train")
        read_from = repr([value for name, value in values.items() if name not in ("seed", "client_size")])
        inputs["candidates"] = reader.once(read_from, lambda: _read(values, reader))
        files = [name for name in _FILES if name != "model" and values[name] is not None]
        return Plan(values, inputs | dict.fromkeys(files, inputs["candidates"]))

    def run(
        self, values: dict[str, Any], inputs: dict[str, Any], shared: bytes | None, device: torch.device
    ) -> dict[str, bytes]:
        read = inputs["candidates"]
        seed = values["seed"]
        model = load_model(inputs["model"], seed) if "model" in inputs else build_segmenter(read["network"])
        task = task_for_examples(model, read["candidates"], Interface().updated(with_code(read["interface"], inputs)))
        updates = [with_defence(update, values["defence"]) for update in read["updates"]]
        result = records(
            task, updates, read["candidates"], members=read["members"], client_size=values["client_size"], seed=seed,
            device=device,
        )  # fmt: skip
        named = {name: values[name] for name in ("model", "candidates", "loss", "train") if values[name]}
        return records_files(dataclasses.replace(result, settings=result.settings | named))

    def figures(self, result: dict[str, Any]) -> dict[str, float | str | None]:
        """The metrics with their bounds, if the members are known, and each group's share, which needs no truth."""
        figures: dict[str, float | str | None] = {}
        for name in _METRICS if result["metrics"] else ():
            low, high = result["metrics"]["intervals"][name]
            figures |= {name: result["metrics"][name], f"{name}_low": low, f"{name}_high": high}
        shares = {f"share:{group['name']}": group["share"] for group in result["groups"]}
        return figures | {"updates": len(result["updates"])} | shares
