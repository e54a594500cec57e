"""The strategy on Flower's server. It wraps the app's own, and hands that one reply a round: the secure mean."""

import json
import logging
import secrets
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from ..core.errors import ComputationError, InputError
from ..core.update import State, rounded_like
from ..deployment.config import COORDINATOR, Deployment
from ..deployment.coordination.openings import Openings
from ..deployment.coordination.rounds import Answer, Order, Rounds, round_name
from ..deployment.messages import VERSION
from ..deployment.network import tls_context
from ..federated.averaging import check_averageable
from ..federated.guidance import normalised
from ..mpc.vectors import VectorLayout
from .keys import GUIDANCE, ORDER

# Given only the mean, these would run without the protection or the weighting that they promise.
_NEED_UPDATES = ("Bulyan", "DifferentialPrivacy", "FedMedian", "FedTrimmedAvg", "FedXgb", "MultiKrum", "QFedAvg")
_LOG = logging.getLogger("pyfedpriv")


def _ordered(like: Message, records: dict[str, Any], **order: Any) -> Message:
    """A message to the same node and handler as `like`."""
    content = RecordDict(records | {ORDER: ConfigRecord({"json": json.dumps(order)})})
    return Message(content, like.metadata.dst_node_id, like.metadata.message_type)


def _answers(replies: Iterable[Message]) -> tuple[dict[int, dict[str, Any]], str]:
    """What each node's mod said, and a sentence on the last node that failed."""
    answers, failure = {}, ""
    for reply in replies:
        if not reply.has_error() and ORDER in reply.content:
            answers[reply.metadata.src_node_id] = json.loads(reply.content[ORDER]["json"])
        else:
            reason = reply.error.reason.strip().splitlines()[-1:] if reply.has_error() else []
            failure = f"Node {reply.metadata.src_node_id} failed: {''.join(reason) or 'its reply is not from the mod'}"
            _LOG.warning("%s", failure)
    return answers, failure


class _Trained(NamedTuple):
    """A node that has trained in this round."""

    sent: Message
    samples: int
    moved: str


class _Nodes:
    """The nodes that have trained in a round, as `Rounds` asks them. Each holds its result, so none needs a mark."""

    def __init__(self, grid: Grid, timeout: float, training: str, trained: dict[str, _Trained]) -> None:
        self._grid, self._timeout, self._training, self._trained = grid, timeout, training, trained

    def present(self) -> dict[str, int]:
        online, nodes = set(self._grid.get_node_ids()), sorted(self._trained.items())
        return {name: node.samples for name, node in nodes if node.sent.metadata.dst_node_id in online}

    def ask(self, names: Collection[str], order: Order | None) -> dict[str, Answer]:
        trained = self._trained
        if order is None:
            return {name: Answer(moved=trained[name].moved) for name in names}
        asked = [_ordered(trained[name].sent, {}, do="upload", training=self._training, **order) for name in names]
        nodes = {trained[name].sent.metadata.dst_node_id: name for name in names}
        answers, _ = _answers(self._grid.send_and_receive(asked, timeout=self._timeout))
        failures = {nodes[node]: answer.get("failed") for node, answer in answers.items()}
        return {name: Answer(moved=trained[name].moved, failed=failed) for name, failed in failures.items()}


class SecureStrategy(Strategy):
    def __init__(self, strategy: Strategy, deployment: Deployment) -> None:
        if not isinstance(strategy, Strategy):
            raise InputError(
                f"A {type(strategy).__name__} is no strategy of Flower's Message API. Give one such as "
                "flwr.serverapp.strategy.FedAvg()."
            )
        if any(kind.__name__.startswith(_NEED_UPDATES) for kind in type(strategy).__mro__):
            raise InputError(
                f"{type(strategy).__name__} needs each client's own reply, and would get only their mean. Give one "
                "such as FedAvg or FedAdam. For noise, set defence in the deployment's file."
            )
        credentials = deployment.credentials(COORDINATOR)
        tls_context(credentials, [credentials], server=False)  # It refuses a key that is missing or wrong.
        self._inner, self._deployment = strategy, deployment
        self._configure, self._aggregate = strategy.configure_train, strategy.aggregate_train
        self._weight = getattr(strategy, "weighted_by_key", "num-examples")
        self._names: dict[int, str] = {}  # Of the nodes whose mod has answered.
        self._guidance: State | None = None
        self._sent: list[Message] = []  # This round's messages, as the app's strategy made them.
        self._rounds: Rounds | None = None

    def start(self, grid: Grid, initial_arrays: ArrayRecord, *arguments: Any, **named: Any) -> Any:
        check_averageable(first := initial_arrays.to_torch_state_dict(), secure=True)
        self._counters = {name: value for name, value in first.items() if not value.is_floating_point()}
        deployment, longest = self._deployment, VectorLayout(first).length
        self._grid, self._run, self._guidance = grid, secrets.token_hex(8), None
        rounds = self._rounds = Rounds(deployment, Openings(None), longest, _LOG.warning)
        for warning in deployment.secure.warnings(deployment.secure.min_clients):
            _LOG.warning(warning)
        end = time.monotonic() + deployment.waiting.patience  # FedAvg sizes its sample by the nodes that it finds.
        while len(list(grid.get_node_ids())) < len(deployment.clients) and time.monotonic() < end:
            time.sleep(0.5)
        try:
            with self._standing_in():
                return self._inner.start(grid, initial_arrays, *arguments, **named)
        finally:
            rounds.finish()
            rounds.hang_up()

    @contextmanager
    def _standing_in(self) -> Iterator[None]:
        """The app's strategy runs its own `start`, which it may have overridden. Meanwhile it trains through us."""
        attributes = vars(self._inner)
        ours = {"configure_train": self.configure_train, "aggregate_train": self.aggregate_train}
        replaced = {name: attributes[name] for name in ours if name in attributes}
        attributes.update(ours)
        try:
            yield
        finally:
            for name in ours:
                del attributes[name]
            attributes.update(replaced)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        if self._rounds is None:
            raise InputError("Run the strategy that flower_strategy returns by its own start(), and do not wrap it.")
        self._sent = list(self._configure(server_round, arrays, config, grid))
        if not self._sent:
            return []
        self._greet(server_round)
        self._like = next(iter(self._sent[0].content.array_records.values()), arrays).to_torch_state_dict()
        if self._deployment.fleet.algorithm == "ppflex" and self._guidance is None:
            # The server cannot tell parameters from buffers, so both get factors, and the nodes use the parameters'.
            like = {name: value for name, value in self._like.items() if value.is_floating_point() and value.numel()}
            replies = grid.send_and_receive(self._orders(0, explored=list(like)), timeout=self._timeout())
            self._guidance = normalised(self._mean(0, replies, like)[0])
        return self._orders(server_round)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
        if not self._sent:
            return self._aggregate(server_round, [])
        mean, samples = self._mean(server_round, replies := list(replies), self._like)
        reply = next(reply for reply in replies if not reply.has_error())
        key = next(iter(self._sent[0].content.array_records))
        reply.content = RecordDict({key: ArrayRecord(mean), "metrics": MetricRecord({self._weight: samples})})
        return self._aggregate(server_round, [reply])

    def configure_evaluate(self, *arguments: Any, **named: Any) -> Iterable[Message]:
        return self._inner.configure_evaluate(*arguments, **named)

    def aggregate_evaluate(self, *arguments: Any, **named: Any) -> MetricRecord | None:
        return self._inner.aggregate_evaluate(*arguments, **named)

    def summary(self) -> None:
        self._inner.summary()

    def _timeout(self) -> float:
        return self._deployment.waiting.train_timeout

    def _require_enough(self, round: int, count: int, what: str, failure: str) -> None:
        if count < (fewest := self._deployment.secure.min_clients):
            raise ComputationError(
                f"{round_name(round)} failed: a mean needs {fewest} clients, and {count} of the {len(self._sent)} "
                f"nodes that were asked {what}. {failure}".strip()
            )

    def _greet(self, round: int) -> None:
        """Keep the nodes that run the mod. One without it would answer with its update, so it gets no weights."""
        hello, failure = {"do": "greet", "version": VERSION, "terms": self._deployment.terms()}, ""
        if new := [_ordered(sent, {}, **hello) for sent in self._sent if sent.metadata.dst_node_id not in self._names]:
            answers, failure = _answers(self._grid.send_and_receive(new, timeout=self._timeout()))
            self._names |= {node: answer["name"] for node, answer in answers.items()}
        known = [sent for sent in self._sent if sent.metadata.dst_node_id in self._names]
        by_name = {self._names[sent.metadata.dst_node_id]: sent for sent in known}
        if len(by_name) < len(known):
            _LOG.warning(failure := "Two nodes have one name, so only one of them is used.")
        self._require_enough(round, len(by_name), "run flower_mod under a name of their own", failure)
        self._sent = list(by_name.values())

    def _orders(self, round: int, **more: Any) -> list[Message]:
        guidance = {GUIDANCE: ArrayRecord(self._guidance)} if self._guidance else {}
        order = {"do": "train", "round": round, "training": self._run, "weight": self._weight} | more
        return [_ordered(sent, dict(sent.content) | guidance, **order) for sent in self._sent]

    def _mean(self, round: int, replies: Iterable[Message], like: State) -> tuple[State, int]:
        """The mean of the nodes that trained, and their samples together."""
        assert self._rounds
        (answers, failure), key, layout = _answers(replies), f"{self._run} {round}", VectorLayout(like)
        sent = {message.metadata.dst_node_id: message for message in self._sent}
        trained = {
            self._names[node]: _Trained(sent[node], answer["samples"], answer["moved"])
            for node, answer in answers.items()
        }
        self._require_enough(round, len(trained), "trained", failure)
        opened = self._rounds.mean(_Nodes(self._grid, self._timeout(), self._run, trained), round, key, layout)
        # Counters stay whole, although Flower's strategies turn them into floats.
        mean = rounded_like(layout.decode(opened.total), like | self._counters)
        if round:
            mean |= {name: like[name] for name, flag in zip(layout.names, opened.moved, strict=True) if flag == "0"}
        return mean, sum(trained[name].samples for name in opened.clients)
