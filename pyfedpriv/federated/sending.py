"""Defending a real update, as a client does before it sends."""

import ssl
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..core.errors import InputError
from ..core.update import State, listing
from ..defences import DefenceSpec, load_defence, parse_defence
from ..defences.payload import Payload
from ..models.checking import check_parts
from ..models.checkpoints.matching import Weights, load_state
from .averaging import check_averageable
from .updates import read_update


@torch.no_grad()
def apply_defence(defence: DefenceSpec, model: nn.Module, before: Weights, after: Weights) -> State:
    """The state to send in place of `after`, which `model` reached from `before` in one round.

    The random numbers come from OpenSSL, and no seed repeats them. Under `local-bn` BatchNorm's statistics are those
    of a new layer, since even `before` may hold the client's own.

    Args:
        defence: Text such as "noise:sigma=0.01", FILE.py:CLASS, a `Defence`, or a list of these.
        model: The model that was trained.
        before: The weights that the round began with, in any form that `read_update` takes.
        after: The weights that it ended with.

    Returns:
        The tensors that `after` has, under the model's names and in its order.

    Raises:
        InputError: `read_update` refuses the weights, or the defence does not apply to a finished update.
    """
    parsed = parse_defence(load_defence(defence))
    parsed.refuse_cover()
    if parsed.trains or parsed.secure:
        raise InputError(
            "dpsgd changes the training and secure the averaging, so neither applies to a finished update. "
            "Train with Opacus, or deploy `pyfedpriv mpc`."
        )
    for hook in ("prepare_data", "wrap_training"):
        if steps := parsed.having(hook):
            raise InputError(
                f"{steps[0]} has a {hook}, which cannot apply to a finished update. Call that in your own training, "
                "and give here a defence with transform_update alone."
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
    after_state = after if isinstance(after, Mapping) else {}
    return {
        name: sent[name].to(after_state[name].device if isinstance(after_state.get(name), Tensor) else "cpu", copy=True)
        for name in given
    }
