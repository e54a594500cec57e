"""What a client does with its result, whoever asked for it: defend it, and upload shares of it."""

import hmac
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...core.errors import ComputationError, InputError
from ...core.update import State, check_state, listing
from ...defences import parse_defence
from ...defences.payload import Payload, has_moved
from ...defences.randomness import keyed_bytes
from ...defences.step import RandomBytes
from ...federated.guidance import normalised
from ...mpc.grids import dithered, is_coarse, narrowed
from ...mpc.spdz.program import Program
from ...mpc.spdz.session import give_pieces, linked
from ...mpc.vectors import VectorLayout
from ..config import Deployment
from ..network import route_to_servers, tls_context
from ..statements import Start, Statement, as_words

_PIECE = 2**17  # Values that are encoded at a time: few enough to stay in the cache, so no client holds a whole vector.


def check_shapes(state: State, like: State, source: str, other: str) -> None:
    """`check_state`, without reading any values unless the names or shapes are wrong."""
    if {name: value.shape for name, value in state.items()} != {name: value.shape for name, value in like.items()}:
        check_state(state, like, source, other=other)


class Contribution(NamedTuple):
    """A client's part of one mean."""

    values: State
    start: Start
    moved: str
    """The tensors that it changed, as in `statements.py`."""
    mark: str
    """A keyed hash, by which the coordinator and the servers know it again."""


def _guidance_matrix(name: str, before: Tensor, after: Tensor) -> Tensor:
    """A client's part of one tensor's guidance, from its exploration."""
    wide = torch.promote_types(after.dtype, torch.float32)
    matrix = (before.to(wide) - after.to(before.device, wide)).square_()
    if not matrix.sum().isfinite():
        raise ComputationError(f"The exploration diverged in {name}. Lower its rate.")
    return normalised({name: matrix})[name]


def refuse_own_training(deployment: Deployment) -> None:
    if parse_defence(deployment.fleet.defence).trains:
        raise InputError(
            "dpsgd replaces the clients' training, and here that is your own. Train with Opacus, or choose a defence "
            "that applies to the update, such as noise."
        )


class Contributor:
    def __init__(self, deployment: Deployment, name: str) -> None:
        if name not in deployment.clients:
            raise InputError(f"{name} is not on the roster. The clients are {listing(deployment.clients, 20)}.")
        self.own, self.defence = deployment.credentials(name), parse_defence(deployment.fleet.defence)
        self._deployment, self._route = deployment, route_to_servers(deployment)
        tls_context(self.own, [self.own], server=False)  # It refuses a key that is missing or wrong.
        self._key = self.own.key.read_bytes()

    def secret(self, tensors: Iterable[Tensor], purpose: bytes = b"noise") -> RandomBytes:
        """Random bytes that only this client can work out, from its private key and the tensors that they will cover.

        So a round that is repeated, even after a restart, gives the very same update.
        """
        return keyed_bytes(purpose + self._key + repr(self._deployment.terms()).encode(), tensors)

    @torch.no_grad()
    def defended(self, model: nn.Module, before: State, after: State) -> State:
        """What takes the place of `after`, under the deployment's defence."""
        payload = Payload(model, self.defence).fitted(before, after)
        random = self.secret(state[name] for state in (before, after) for name in payload.sizes)
        return payload.defended(before, after, random, for_sum=True)

    @torch.no_grad()
    def contribution(
        self, start: Start, before: State, after: State, defend: Callable[[State], State], explored: Iterable[str]
    ) -> Contribution:
        """What to share of a training from `before` to `after`. In round 0, that is the `explored` tensors' matrix.

        `defend` applies the defence, if there is one, to the trained state.
        """
        if names := [name for name, value in after.items() if value.is_complex()]:
            raise InputError(f"The trained state holds complex numbers in {listing(names)}. Only real ones are shared.")
        sent = {name: narrowed(value.detach()) for name, value in after.items()}
        sent = defend(sent) if self.defence else sent
        values, moved = {}, ""
        for name in sorted(sent if start.round else explored):
            changed = has_moved(before[name], sent[name])
            value = self._off_its_grid(before[name], sent[name]) if changed else sent[name]
            values[name] = value if start.round else _guidance_matrix(name, before[name], value)
            moved += "01"[changed]
        return Contribution(values, start, moved, self._mark(sent if start.round else values))

    def _off_its_grid(self, before: Tensor, after: Tensor) -> Tensor:
        """A counter gains the same in every round. Its dither follows that gain, or the rounds would average it out."""
        if not is_coarse(after):
            return after
        covered = after if after.is_floating_point() else after.double() - before.to(after.device, torch.float64)
        return dithered(after, self.secret([covered], b"dither"))

    def _mark(self, result: State) -> str:
        """A result that cannot be shared is refused here."""
        mark = hmac.new(self._key, digestmod="sha256")
        try:
            for piece in VectorLayout(result).pieces(result, 1.0, _PIECE):
                mark.update(piece.data)
        except InputError as error:
            raise ComputationError(f"Training diverged: {error} Lower the rate.") from error
        return mark.hexdigest()

    def upload(self, result: Contribution, samples: int, order: dict[str, Any], going: Callable[[], None]) -> int:
        """Send shares of the weighted result to the servers, and return their bytes. `going` is called now and then.

        The order comes from the coordinator. So the servers are told what it was, and compare it with the others'.
        """
        program, layout = Program.deployed(self._deployment.secure, order["longest"]), VectorLayout(result.values)
        samples, total = (samples, order["samples"]) if result.start.round else (1, order["clients"])
        withheld = order["withheld"]
        statement = Statement(result.start, layout.length, samples, total, result.moved, withheld, result.mark)
        values = {
            name: result.values[name] if flag == "0" else torch.zeros_like(result.values[name])
            for name, flag in zip(layout.names, withheld, strict=True)
        }

        def pieces() -> Iterator[np.ndarray]:
            for piece in layout.pieces(values, samples / total, max(_PIECE // program.chunk, 1) * program.chunk):
                going()
                yield piece

        number = self._deployment.number(self.own.name)
        with linked(self._route, program, number, self.own, statement=as_words(statement)) as link:
            give_pieces(link, program, order["ticket"], layout.length, pieces())
        return link.sent
