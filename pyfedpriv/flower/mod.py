"""The mod on a Flower node. Flower starts it afresh for each message, and keeps its state on the node."""

import json
import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict

from ..core.errors import ComputationError, InputError
from ..core.seeds import digest
from ..core.update import State, listing
from ..defences.payload import Payload
from ..deployment.clients.contributor import Contribution, Contributor, check_shapes, refuse_own_training
from ..deployment.config import Deployment, read_deployment
from ..deployment.messages import VERSION
from ..deployment.position import state_digest
from ..deployment.statements import Start
from ..federated.steering import steering
from .keys import GUIDANCE, ORDER
from .models import Match, ModelFinder

_NAME = "pyfedpriv-name"  # In a node's configuration.
_RESULT, _ABOUT = "pyfedpriv-result", "pyfedpriv-about"  # In its state, from the training until the upload.
_STATISTICS = "pyfedpriv-statistics"  # In its state too, under local-bn.
_LOG = logging.getLogger("pyfedpriv")

App = Callable[[Message, Context], Message]


def _own_name(deployment: Deployment, context: Context) -> str:
    if _NAME in context.node_config:
        return str(context.node_config[_NAME])
    if (place := str(context.node_config.get("partition-id"))).isdecimal() and int(place) < len(deployment.clients):
        return deployment.clients[int(place)]
    raise InputError(
        f"This node has no name. Give it --node-config \"{_NAME}='{deployment.clients[0]}'\", or a partition-id below "
        f"{len(deployment.clients)}, which is its place in the alphabetical roster."
    )


def _weights(content: RecordDict, what: str) -> State:
    if len(records := list(content.array_records.values())) != 1:
        raise InputError(f"{what} holds {len(records)} records of arrays. It must hold one: the model's state dict.")
    return records[0].to_torch_state_dict()


def _samples(reply: Message, key: str) -> int:
    counts = [record[key] for record in reply.content.metric_records.values() if key in record]
    if len(counts) != 1 or isinstance(counts[0], list) or counts[0] < 1 or counts[0] % 1:
        raise InputError(f"The reply's metrics must give {key!r} once, as a whole number above 0. It weighs the node.")
    return int(counts[0])


def _trained_model(finder: ModelFinder) -> Match:
    if not finder.matches:
        raise InputError("A defence needs the model, and no module that ran has the arrays. Send a whole state dict.")
    return max(finder.matches, key=lambda match: sum(value.requires_grad for value in match.model.parameters()))


def _defended(contributor: Contributor, finder: ModelFinder, before: State, after: State) -> State:
    model, keys = _trained_model(finder)
    contributor.defence.check(model)
    start, end = ({name: state[key] for name, key in keys.items()} for state in (before, after))
    return {keys[name]: value for name, value in contributor.defended(model, start, end).items()}


def _keep_statistics(contributor: Contributor, finder: ModelFinder, trained: State, context: Context) -> None:
    model, keys = _trained_model(finder)
    statistics = Payload(model, contributor.defence).statistics
    context.state[_STATISTICS] = ArrayRecord({keys[name]: trained[keys[name]] for name in statistics})


def _restore_statistics(message: Message, context: Context) -> None:
    """Give the app its own statistics in place of the server's, which under local-bn never move."""
    if _STATISTICS in context.state:
        kept = dict(context.state[_STATISTICS])
        for key, arrays in list(message.content.array_records.items()):
            if all(name in arrays and arrays[name].shape == array.shape for name, array in kept.items()):
                message.content[key] = ArrayRecord(dict(arrays) | kept)


def _start(order: dict[str, Any], message: Message, before: State, guidance: State | None) -> Start:
    """It covers all that the server sent, since a rate of nearly 0 for all nodes but one would single that one out."""
    records = *message.content.config_records.items(), *message.content.metric_records.items()
    settings = sorted((key, sorted(record.items())) for key, record in records)
    sent = order, message.metadata.message_type, settings, list(before), state_digest(guidance or {})
    return Start(digest(order["training"]), order["round"], state_digest(before), digest(*sent))


def _said(message: Message, **answer: Any) -> Message:
    return Message(RecordDict({ORDER: ConfigRecord({"json": json.dumps(answer)})}), reply_to=message)


def _train(contributor: Contributor, order: dict[str, Any], message: Message, context: Context, app: App) -> Message:
    """Let the app train, and keep its result here. Of its reply, only the number of samples goes back."""
    guidance = message.content[GUIDANCE].to_torch_state_dict() if GUIDANCE in message.content else None
    message.content = RecordDict({k: record for k, record in message.content.items() if k not in (ORDER, GUIDANCE)})
    finder = ModelFinder(before := _weights(message.content, "The server's message"))
    start = _start(order, message, before, guidance)
    _restore_statistics(message, context)
    looking = finder.looking() if guidance or contributor.defence else nullcontext()
    with looking, steering(finder.parameters, guidance, "The app"):
        reply = app(message, context)
        if reply.has_error():
            raise ComputationError(f"The app answered with an error: {reply.error.reason}")
    result, samples = _weights(reply.content, "The app's reply"), _samples(reply, order["weight"])
    check_shapes(result, before, "The app's reply", "the server's message")
    try:
        defend = partial(_defended, contributor, finder, before)
        contribution = contributor.contribution(start, before, result, defend, order.get("explored", ()))
    except ComputationError as error:  # Flower would send its text, which tells of the update, to the server.
        _LOG.error("%s", error)
        return Message(Error(0, "Training diverged. The node's own log says where."), reply_to=message)
    if contributor.defence.keeps_statistics and start.round:
        _keep_statistics(contributor, finder, result, context)
    # NumPy has no bfloat16. A tensor that is still that narrow has not moved, and float32 holds it exactly.
    values = {k: v.float() if v.dtype == torch.bfloat16 else v for k, v in contribution.values.items()}
    about = {"start": start, "moved": contribution.moved, "mark": contribution.mark, "samples": samples}
    context.state[_RESULT], context.state[_ABOUT] = ArrayRecord(values), ConfigRecord({"json": json.dumps(about)})
    return _said(message, samples=samples, moved=contribution.moved)


def _upload(contributor: Contributor, order: dict[str, Any], message: Message, context: Context) -> Message:
    about = json.loads(context.state[_ABOUT]["json"]) if _ABOUT in context.state else None
    if not about or (start := Start(*about["start"]))[:2] != (digest(order["training"]), order["round"]):
        return _said(message, failed="it no longer holds its result of this round")
    result = Contribution(context.state[_RESULT].to_torch_state_dict(), start, about["moved"], about["mark"])
    try:
        contributor.upload(result, about["samples"], order, lambda: None)
    except ConnectionError as error:
        return _said(message, failed=str(error))
    return _said(message)


def answer(config: Path, message: Message, context: Context, app: App) -> Message:
    """No reply that leaves here holds an array, whatever the server asks."""
    if message.metadata.message_type.partition(".")[0] != "train":
        _restore_statistics(message, context)
        reply = app(message, context)
        if not reply.has_error() and reply.content.array_records:
            raise InputError(
                f"The app's reply to {message.metadata.message_type} holds arrays, which stay on the node."
            )
        return reply
    if ORDER not in message.content:
        raise InputError("This node sends its update only as shares. Wrap the server's strategy in flower_strategy.")
    order, deployment = json.loads(message.content[ORDER]["json"]), read_deployment(config)
    refuse_own_training(deployment)
    contributor = Contributor(deployment, _own_name(deployment, context))
    if order["do"] == "train":
        return _train(contributor, order, message, context, app)
    if order["do"] == "upload":
        return _upload(contributor, order, message, context)
    if order["version"] != VERSION:
        raise InputError("The server runs another release of pyfedpriv. Install the same on every host.")
    if other := deployment.differing(order["terms"]):
        raise InputError(f"The server's configuration differs in {listing(other)}. Use the same file as it.")
    return _said(message, name=contributor.own.name)
