"""Recording a Flower federation as a run folder."""

import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from ..core.errors import InputError
from ..core.outputs import contents, locked, staged
from ..core.plugins import describe
from ..core.update import Update
from .runs import MANIFEST, TRUTH, RunWriter
from .updates import read_update

Strategy = TypeVar("Strategy")
_NUMBER = "partition-id"
_LOG = logging.getLogger("pyfedpriv")


@contextmanager
def _harmless(what: str) -> Iterator[None]:
    """Log a failure to record `what`, since it must not stop the training."""
    try:
        yield
    except Exception as error:
        _LOG.warning("pyfedpriv did not record %s: %s", what, describe(error))


class _Recording:
    def __init__(self, model: nn.Module, folder: Path, keep: int) -> None:
        self._model, self._folder, self._keep = model, folder, keep
        self._numbers: dict[str, int] = {}
        self._kept: list[dict[str, Any]] = []

    def _number(self, node: str, wanted: Any) -> int:
        taken = set(self._numbers.values())
        if type(wanted) is not int or wanted < 0 or wanted in taken:
            wanted = min(set(range(len(taken) + 1)) - taken)
        return self._numbers.setdefault(node, wanted)

    def add(self, round: int, exchanges: Iterable[tuple[str, Any, Any, Any]]) -> None:
        """Save a round. An exchange is a node, the number that it reports, and the weights that it got and sent."""
        with _harmless(f"round {round}"):
            with staged(self._folder, marker=MANIFEST, adding=True) as stage:
                writer = RunWriter(stage)
                for node, wanted, before, after in exchanges:
                    with _harmless(f"node {node} in round {round}"):
                        seen = read_update(self._model, before, after)
                        writer.add(Update(seen.before, seen.sent, round, (self._number(node, wanted),)))
                if not writer.updates:
                    raise InputError("no client sent an update that fits the model.")
                rounds = sorted({entry["round"] for entry in self._kept if entry["round"] < round})[::-1]
                writer.updates[:0] = [entry for entry in self._kept if entry["round"] in rounds[: self._keep - 1]]
                writer.write_manifest(nodes={number: node for node, number in self._numbers.items()})
            (self._folder / TRUTH).unlink(missing_ok=True)  # Of a simulation that this replaces.
            for old in {entry["round"] for entry in self._kept} - {entry["round"] for entry in writer.updates}:
                shutil.rmtree(self._folder / RunWriter.round_folder(old))
            self._kept = writer.updates


def _tensors(message: Any) -> Any:
    """A message's arrays: by name, or as a list if the names are only their positions."""
    if len(records := list(message.content.array_records.values())) != 1:
        raise InputError(f"a message holds {len(records)} records of arrays, and not one.")
    listed = list(records[0]) == list(map(str, range(len(records[0]))))
    return records[0].to_numpy_ndarrays() if listed else {name: array.numpy() for name, array in records[0].items()}


def _watch_messages(strategy: Any, recording: _Recording) -> None:
    configure, aggregate = strategy.configure_train, strategy.aggregate_train
    sent: list[Any] = []

    def configure_train(*arguments: Any, **named: Any) -> list[Any]:
        sent[:] = configure(*arguments, **named)
        return list(sent)

    def exchanges(replies: list[Any]) -> Iterator[tuple[str, Any, Any, Any]]:
        given = {message.metadata.dst_node_id: message for message in sent}
        for reply in sorted(replies, key=lambda reply: reply.metadata.src_node_id):
            if not reply.has_error():
                node, metrics = reply.metadata.src_node_id, reply.content.metric_records.values()
                number = next((record[_NUMBER] for record in metrics if _NUMBER in record), None)
                yield str(node), number, _tensors(given[node]), _tensors(reply)

    def aggregate_train(server_round: int, replies: Iterable[Any]) -> Any:
        recording.add(server_round, exchanges(replies := list(replies)))
        return aggregate(server_round, replies)

    strategy.configure_train, strategy.aggregate_train = configure_train, aggregate_train


def _watch_parameters(strategy: Any, recording: _Recording) -> None:
    from flwr.common import parameters_to_ndarrays as arrays

    configure, aggregate = strategy.configure_fit, strategy.aggregate_fit
    sent: list[Any] = []

    def configure_fit(*arguments: Any, **named: Any) -> list[Any]:
        sent[:] = configure(*arguments, **named)
        return list(sent)

    def aggregate_fit(server_round: int, results: list[Any], failures: list[Any]) -> Any:
        given = {client.cid: order.parameters for client, order in sent}
        exchanges = (
            (client.cid, result.metrics.get(_NUMBER), arrays(given[client.cid]), arrays(result.parameters))
            for client, result in sorted(results, key=lambda pair: pair[0].cid)
        )
        recording.add(server_round, exchanges)
        return aggregate(server_round, results, failures)

    strategy.configure_fit, strategy.aggregate_fit = configure_fit, aggregate_fit


def record_flower(
    strategy: Strategy, model: nn.Module, folder: str | Path, *, keep: int = 1, force: bool = False
) -> Strategy:
    """Make a Flower strategy save the updates of its last `keep` rounds for `attack --run`, and return it.

    The `model` only gives the arrays their names. A round that cannot be saved is logged, and training goes on.
    """
    if not hasattr(strategy, "aggregate_train") and not hasattr(strategy, "aggregate_fit"):
        raise InputError(f"A {type(strategy).__name__} is no Flower strategy. Give one such as FedAvg().")
    if not isinstance(model, nn.Module) or type(keep) is not int or keep < 1:
        raise InputError("Give the torch.nn.Module that the clients train, and a keep of at least 1.")
    with locked(folder := Path(folder).absolute()):
        if contents(folder) and not force:
            raise InputError(f"{folder} already holds files. Give another folder, or force=True to replace the run.")
    watch = _watch_messages if hasattr(strategy, "aggregate_train") else _watch_parameters
    watch(strategy, _Recording(model, folder, keep))
    return strategy
