"""An update from the user's two checkpoints."""

from pathlib import Path

import torch
from torch import nn

from ..core.apart import plain_torch
from ..core.errors import InputError
from ..core.update import State, Update
from ..defences import DefenceSpec, load_defence
from ..models.checkpoints.matching import Weights, load_state

_COUNTER = "num_batches_tracked"


def _length(state: State, names: list[str]) -> float:
    return sum(float(state[name].double().square().sum()) for name in names) ** 0.5


def _sent_weights(before: State, after: State, model: nn.Module, names: list[str]) -> State:
    if any(after[name] < before[name] for name in after if name.endswith(_COUNTER) and after[name]):
        raise InputError(
            f"{names[1]} has counted fewer batches than {names[0]}, so they look swapped. Give the earlier one as "
            "--before."
        )
    parameters = [name for name, _ in model.named_parameters() if name in after]
    if parameters and _length(after, parameters) < 0.5 * _length(before, parameters):
        raise InputError(
            f"The weights in {names[1]} are far smaller than those in {names[0]}. If it holds a change, give it as "
            "--difference or --gradient."
        )
    # What only rounding changed was not trained.
    coarse = {k: min(after[k].dtype, before[k].dtype, key=lambda kind: kind.itemsize) for k in after}
    return {
        k: v for k, v in after.items() if k.endswith(_COUNTER) or not v.to(coarse[k]).equal(before[k].to(coarse[k]))
    }


@plain_torch()
def read_update(
    model: nn.Module,
    before: Weights,
    after: Weights | None = None,
    *,
    difference: Weights | None = None,
    gradient: Weights | None = None,
    rate: float = 0.01,
    defence: DefenceSpec = None,
) -> Update:
    """Read an update from files, state dicts or lists of arrays, under whatever keys and prefixes they were saved.

    In place of `after`, give the `difference` (after less before), or a `gradient`, which becomes one step of SGD at
    that `rate`. `defence` declares what the client applied: as text, FILE.py:CLASS, a `Defence`, or a list of these.
    """
    forms = {"after": after, "difference": difference, "gradient": gradient}
    if len(chosen := [(form, other) for form, other in forms.items() if other is not None]) != 1:
        raise InputError("Give one of after, difference and gradient.")
    if not rate > 0:
        raise InputError(f"rate must be above 0, not {rate!r}.")
    ((form, other),) = chosen
    names = [str(source) if isinstance(source, str | Path) else name for name, source in (("before", before), *chosen)]
    (start, filled), (given, _) = load_state(before, model, "before"), load_state(other, model, form, partial=True)
    given = {name: value for name, value in given.items() if name not in filled or form != "after"}
    if form == "after":
        given = _sent_weights(start, given, model, names)
    like = model.state_dict()
    start, given = (
        {
            name: value.to(torch.float32 if value.is_floating_point() else like[name].dtype, copy=True)
            for name, value in state.items()
        }
        for state in (start, given)
    )
    if form == "gradient":
        trained = {name for name, _ in model.named_parameters(remove_duplicate=False)}
        given = {name: start[name] - rate * value for name, value in given.items() if name in trained}
    elif form == "difference":
        if any(value < 0 for name, value in given.items() if name.endswith(_COUNTER)):
            raise InputError(f"{names[1]} counts batches backwards, so it looks like before less after. Negate it.")
        given = {name: start[name] + value for name, value in given.items()}
    if any(name.endswith("running_mean") for name in filled):
        given = {name: value for name, value in given.items() if name not in filled or not name.endswith(_COUNTER)}
    files = tuple(str(source) for source in (before, other) if isinstance(source, str | Path))
    update = Update(start, given, defence=load_defence(defence), files=files)
    update.check(model, *names)
    return update
