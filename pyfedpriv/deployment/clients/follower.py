"""A client's checks on the weights that it is sent, so that a coordinator cannot craft them.

The first weights must follow from a seed, or from a digest in the client's own file. All later ones it works out
itself, from a mean that all three servers say they opened.
"""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from blake3 import blake3
from torch import nn
from torch.overrides import TorchFunctionMode

from ..._core import Link
from ...core.apart import copied
from ...core.errors import ComputationError, InputError
from ...core.seeds import stream
from ...core.update import State
from ...mpc.certificates import Credentials
from ...mpc.spdz.session import bare_link
from ..config import Deployment
from ..network import route_to_servers
from ..position import Origin, Position, contents_digest
from ..statements import Start, as_words, from_words, word_count
from ..training import first_model


class MistrustError(ComputationError):
    """The coordinator sent weights that this client cannot account for."""


class _DrawingFrom(TorchFunctionMode):
    """Has torch's initialisers use this generator. The global one is shared with the caller's other threads."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        named = named or {}
        return function(*arguments, **(named | {"generator": self._generator} if "generator" in named else named))


def _reinitialised(model: nn.Module, seed: int) -> State:
    """The weights that `first_model` gives from that seed, if the model keeps torch's own initialisation."""
    model = copied(model).to("cpu", torch.float32, memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    with _DrawingFrom(torch.Generator().manual_seed(int(stream(seed, "weights").integers(2**63)))):
        for layer in model.modules():
            getattr(layer, "reset_parameters", lambda: None)()
    return model.state_dict()


class Follower:
    """Follows a training from one checked position to the next. A server out of reach raises ConnectionError."""

    def __init__(self, deployment: Deployment, credentials: Credentials, model: nn.Module) -> None:
        self._deployment, self._credentials, self._model = deployment, credentials, model
        self._route = route_to_servers(deployment)
        self._held = contents_digest(model.state_dict(), {}, {})  # Before any training.
        self._trusted: Origin | None = None
        self._stack = ExitStack()
        self._link: Link | None = None

    def follow(self, position: Position, opened: np.ndarray | None) -> None:
        """Move a position on by the mean that was `opened` from it. Without one, it must be the training's first."""
        if position.origin != self._trusted:
            self._check_origin(position.origin)
            self._trusted = position.origin
        if opened is None:
            if not position.is_first():
                raise MistrustError(f"The coordinator's weights for round {position.round} follow from no opened mean.")
            return
        receipts = self._ask_servers(position.start(self._deployment))
        mean = blake3(opened.view(np.uint8).data).hexdigest()
        if mean not in receipts:
            cause = "opened another mean" if receipts else "have no record of a mean from the weights before"
            raise MistrustError(
                f"The coordinator's weights do not follow from the mean of round {position.round}: the servers {cause}."
            )
        position.move_on(opened, receipts[mean], self._model, self._deployment.fleet.server_momentum)

    def _ask_servers(self, start: Start) -> dict[str, str]:
        """The means that all three opened from that start. The link is kept, as handshakes would slow each round."""
        if self._link:
            with suppress(ConnectionError):  # A server may have closed it since.
                return self._ask(self._link, start)
        number = -self._deployment.number(self._credentials.name)  # Negated, for a client that only asks.
        self._link = self._stack.enter_context(bare_link(self._route, number, self._credentials))
        return self._ask(self._link, start)

    def _ask(self, link: Link, start: Start) -> dict[str, str]:
        words = as_words(start)
        try:
            link.send([len(words)])
            link.send(words)
            return from_words(link.receive(word_count(link.receive(1))))
        except ConnectionError:
            self.hang_up()
            raise

    def hang_up(self) -> None:
        self._link = None
        self._stack.close()

    def _check_origin(self, origin: Origin) -> None:
        trust = self._deployment.trust
        if trust.seed not in (None, origin.seed):
            raise MistrustError(f"The coordinator's seed is {origin.seed}, and this client's file gives {trust.seed}.")
        if trust.first_weights:
            if trust.first_weights != origin.contents:
                raise MistrustError(
                    f"The coordinator's first weights have the digest {origin.contents}, and first_weights in this "
                    "client's file is another. If that one is for an earlier training, remove it."
                )
            return
        from_the_start = origin.round == self._deployment.first_round()
        seeded = (contents_digest(state, {}, {}) for state in self._seeded_weights(origin.seed))
        if not (from_the_start and (origin.contents == self._held or origin.contents in seeded)):
            raise MistrustError(
                "The coordinator's first weights do not follow from its seed and this client's model. Name the "
                "coordinator's model in this client's file. Or, if you know where they come from, add "
                f'first_weights = "{origin.contents}" to it.'
            )

    def _seeded_weights(self, seed: int) -> Iterator[State]:
        """The weights that an honest coordinator may get from a seed. It can craft none of them."""
        fresh, like = _reinitialised(self._model, seed), self._model.state_dict()
        yield fresh
        yield {name: value.to(like[name].dtype) for name, value in fresh.items()}
        with suppress(InputError):  # A client with a loop of its own need not hold the file's model.
            yield first_model(self._deployment, seed).state_dict()
