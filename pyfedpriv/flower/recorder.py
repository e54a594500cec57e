"""Recording a Flower federation as a run folder."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from ..core.errors import InputError
from ..core.output.folders import check_output, contents, locked, staged
from ..core.output.written import RECORDER
from ..core.plugins import describe
from ..core.update import Update
from ..defences import load_defence, parse_defence
from ..federated.runs import MANIFEST, RunWriter, as_seen
from ..federated.updates import read_update
from ..models.checkpoints.matching import load_state

Strategy = TypeVar("Strategy")
_LOG = logging.getLogger("pyfedpriv")


@contextmanager
def _harmless(what: str) -> Iterator[None]:
    """Log a failure to record `what`, since it must not stop the training."""
    try:
        yield
    except Exception as error:
        _LOG.warning("pyfedpriv did not record %s: %s", what, describe(error))


@dataclass(frozen=True)
class _Exchange:
    """One update: the metrics of each node that is in it, what the server configured, and the weights both ways."""

    metrics: dict[str, Mapping[str, Any]]
    config: Mapping[str, Any]
    before: Callable[[], Any]
    after: Callable[[], Any]


def _partition(metrics: Mapping[str, Any]) -> int | None:
    text = str(metrics.get("partition-id", metrics.get("partition_id"))).removesuffix(".0")
    return int(text) if text.isdecimal() else None


def _ordered_defence(config: Mapping[str, Any]) -> str | None:
    """The clipping and noise that Flower's strategies for differential privacy tell their clients to apply."""
    clip = config.get("clipping_norm", config.get("dpfedavg_clip_norm"))
    return f"noise:sigma={config.get('dpfedavg_noise_stddev', 0)},clip={clip}" if clip else None


class _Recording:
    def __init__(self, model: nn.Module, folder: Path, keep: int, defence: str | None) -> None:
        self._model, self._folder, self._keep, self._defence = model, folder, keep, defence
        self._nodes: dict[int, str] = {}  # The latest of each client.
        self._partitions: set[int] = set()
        self._kept: list[dict[str, Any]] = []

    def _numbered(self, metrics: dict[str, Mapping[str, Any]]) -> dict[str, int]:
        """Each node's client. A partition keeps its number when its node restarts, and others take a free one."""
        claims = {_partition(metrics[node]): node for node in sorted(metrics, reverse=True)}
        claimed = {number: node for number, node in claims.items() if number is not None}

        def free() -> int:
            return next(number for number in count() if number not in self._nodes and number not in claimed)

        for number in (claimed.keys() & self._nodes.keys()) - self._partitions:
            if self._nodes[number] != claimed[number]:  # A node that reports none got here first, and makes way.
                self._nodes[moved := free()] = self._nodes[number]
                for entry in self._kept:
                    entry["clients"] = [moved if client == number else client for client in entry["clients"]]
        self._partitions |= claimed.keys()
        self._nodes |= claimed
        for node in sorted(metrics.keys() - self._nodes.values()):
            self._nodes[free()] = node
        return {node: number for number, node in (*self._nodes.items(), *claimed.items())}

    def _update(self, exchange: _Exchange, clients: tuple[int, ...]) -> Update:
        defence, after = as_seen(self._defence or _ordered_defence(exchange.config), len(clients)), exchange.after()
        if (parsed := parse_defence(defence)).secure or parsed.keeps_counters:
            # SecAgg+ clips BatchNorm's counters and LocalDpMod adds noise to them, so they no longer count steps.
            state, _ = load_state(after, self._model, "after", partial=True)
            after = {name: value for name, value in state.items() if not name.endswith("num_batches_tracked")}
        return dataclasses.replace(read_update(self._model, exchange.before(), after, defence=defence), clients=clients)

    def add(self, round: int, exchanges: Iterable[_Exchange]) -> None:
        """Save a round, and drop those that are no longer kept, with any run that was in the folder before."""
        with _harmless(f"round {round}"):
            with staged(self._folder, marker=MANIFEST, adding=True) as stage:
                writer, exchanges = RunWriter(stage), list(exchanges)
                numbers = self._numbered(
                    {node: node_metrics for exchange in exchanges for node, node_metrics in exchange.metrics.items()}
                )
                for reply_set in sorted(
                    exchanges, key=lambda exchange: min(map(numbers.__getitem__, exchange.metrics))
                ):
                    with _harmless(f"node {', '.join(reply_set.metrics)} in round {round}"):
                        update = self._update(reply_set, tuple(sorted(numbers[node] for node in reply_set.metrics)))
                        writer.add(dataclasses.replace(update, round=round))
                if not writer.updates:
                    raise InputError("no client sent an update that fits the model.")
                rounds = sorted({entry["round"] for entry in self._kept if entry["round"] < round})[::-1]
                writer.updates[:0] = [entry for entry in self._kept if entry["round"] in rounds[: self._keep - 1]]
                writer.write_manifest(nodes=dict(sorted(self._nodes.items())))
            self._kept = writer.updates


def _tensors(message: Any) -> Any:
    """A message's arrays: by name, or as a list if the names are only their positions."""
    if len(records := list(message.content.array_records.values())) != 1:
        raise InputError(f"a message holds {len(records)} records of arrays, and not one.")
    listed = list(records[0]) == list(map(str, range(len(records[0]))))
    return records[0].to_numpy_ndarrays() if listed else {name: array.numpy() for name, array in records[0].items()}


def _merged(records: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for record in records.values() for key, value in record.items()}


def _watch_messages(strategy: Any, recording: _Recording) -> None:
    configure, aggregate = strategy.configure_train, strategy.aggregate_train
    sent: list[Any] = []

    def configure_train(*arguments: Any, **named: Any) -> list[Any]:
        sent[:] = configure(*arguments, **named)
        return list(sent)

    def exchanges(replies: list[Any]) -> Iterator[_Exchange]:
        given = {message.metadata.dst_node_id: message for message in sent}
        for reply in replies:
            if not reply.has_error():
                order = given[node := reply.metadata.src_node_id]
                metrics, config = _merged(reply.content.metric_records), _merged(order.content.config_records)
                yield _Exchange({str(node): metrics}, config, partial(_tensors, order), partial(_tensors, reply))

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

    def exchanges(results: list[Any]) -> Iterator[_Exchange]:
        """SecAgg and SecAgg+ hand the strategy the opened mean as every client's result: the very same object."""
        given = {client.cid: order for client, order in sent}
        is_mean = len({id(result.parameters) for _, result in results}) == 1
        for group in [results] if is_mean else [[pair] for pair in results]:
            order, after = given[group[0][0].cid], group[0][1].parameters
            metrics = {client.cid: result.metrics for client, result in group}
            yield _Exchange(metrics, order.config, partial(arrays, order.parameters), partial(arrays, after))

    def aggregate_fit(server_round: int, results: list[Any], failures: list[Any]) -> Any:
        recording.add(server_round, exchanges(results))
        return aggregate(server_round, results, failures)

    strategy.configure_fit, strategy.aggregate_fit = configure_fit, aggregate_fit


def _declared(defence: Any) -> str | None:
    """A defence as text. Flower's `LocalDpMod` is the Gaussian mechanism on a clipped update."""
    if all(hasattr(defence, name) for name in ("clipping_norm", "sensitivity", "epsilon", "delta")):
        if not (defence.epsilon > 0 and 0 < defence.delta < 1):
            raise InputError("A LocalDpMod needs an epsilon above 0, and a delta between 0 and 1.")
        sigma = defence.sensitivity * math.sqrt(2 * math.log(1.25 / defence.delta)) / defence.epsilon
        defence = f"noise:sigma={sigma},clip={defence.clipping_norm}"
    return load_defence(defence)


def record_flower(
    strategy: Strategy,
    model: nn.Module,
    folder: str | Path,
    *,
    keep: int = 1,
    force: bool = False,
    defence: object = None,
) -> Strategy:
    """Make a Flower strategy save the updates of its last `keep` rounds for `attack --run`, and return it.

    The `model` only gives the arrays their names. `defence` declares what the clients apply, as text or as their
    `LocalDpMod`. A round that cannot be saved is logged, and training goes on.
    """
    if not hasattr(strategy, "aggregate_train") and not hasattr(strategy, "aggregate_fit"):
        raise InputError(f"A {type(strategy).__name__} is no Flower strategy. Give one such as FedAvg().")
    if not isinstance(model, nn.Module) or type(keep) is not int or keep < 1:
        raise InputError("Give the torch.nn.Module that the clients train, and a keep of at least 1.")
    declared = _declared(defence)
    check_output(folder := Path(folder).absolute(), RECORDER)
    with locked(folder):
        if contents(folder) and not force:
            raise InputError(f"{folder} already holds files. Give another folder, or force=True to replace the run.")
    watch = _watch_messages if hasattr(strategy, "aggregate_train") else _watch_parameters
    watch(strategy, _Recording(model, folder, keep, declared))
    return strategy
