"""Defending a real update, as a client does before it sends."""

import ssl
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..core.errors import InputError
from ..core.update import State, listing
from ..defences import Defence
from ..defences.payload import Payload
from ..models.checking import check_parts
from ..models.checkpoints.matching import Weights, load_state
from .averaging import check_averageable
from .updates import read_update


@torch.no_grad()
def apply_defence(defence: str, model: nn.Module, before: Weights, after: Weights) -> State:
    """The state to send in place of `after`, which `model` reached from `before` in one round.

    Both are read, and refused, as by `read_update`. The result has the tensors that `after` has, under the model's
    names and in its order. Its random numbers come from OpenSSL, and no seed repeats them. Under `local-bn`
    BatchNorm's statistics are those of a new layer, since even `before` may hold the client's own.
    """
    parsed = Defence.parse(defence)
    parsed.refuse_cover()
    if parsed.trains or parsed.secure:
        raise InputError(
            "dpsgd changes the training and secure the averaging, so neither applies to a finished update. "
            "Train with Opacus, or deploy `pyfedpriv mpc`."
        )
    check_parts(model)
    check_averageable(model.state_dict(), secure=False)
    parsed.check(model)
    read_update(model, before, after)
    (start, filled), (given, _) = load_state(before, model, "before"), load_state(after, model, "after", partial=True)
    # What `before` lacks was filled in from the model, which has been trained since: sending it would leak.
    if lacking := [name for name in given if name in filled]:
        raise InputError(f"before lacks {listing(lacking)}, which after has. Save the same tensors in both.")
    payload = Payload(model, parsed)
    sent = payload.without_statistics(payload.defended(start, start | given, ssl.RAND_bytes))
    if broken := [name for name in given if not sent[name].isfinite().all()]:
        raise InputError(f"Under {parsed}, {listing(broken)} would overflow. Lower the noise, or send float32.")
    own = after if isinstance(after, Mapping) else {}
    return {
        name: sent[name].to(own[name].device if isinstance(own.get(name), Tensor) else "cpu", copy=True)
        for name in given
    }
