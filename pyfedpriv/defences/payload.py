"""What a client sends under a defence."""

import math
from collections.abc import Collection

import torch
from torch import Tensor, nn

from ..core.task import Recipe
from ..core.update import State, Update, snapshot
from ..data.candidates import Priors
from .chain import DefenceChain
from .change import Change
from .dpsgd import PrivateSgd
from .randomness import Source
from .step import Encoding
from .withholding import batch_norms

_ROUNDING = 2**-22, 2**-30  # What float32 may change, relatively, and a secure mean's fixed point, absolutely.
_GLANCE = 1024  # Entries. They settle it for nearly every tensor that was trained.
_FRESH_STATISTICS = {"running_mean": 0, "running_var": 1, "num_batches_tracked": 0}


def has_moved(before: Tensor, after: Tensor) -> bool:
    """Whether training changed a tensor, by more than a conversion or a mean of equal values would."""
    if not (before.is_floating_point() and after.is_floating_point()):
        return not before.to(after.device, torch.float64).equal(after.double())
    coarser = max(before.dtype, after.dtype, key=lambda dtype: torch.finfo(dtype).eps)
    start, end = (value.detach().to(after.device, coarser).reshape(-1) for value in (before, after))
    if not torch.allclose(start[:_GLANCE].double(), end[:_GLANCE].double(), *_ROUNDING):
        return True
    return not start.equal(end) and not torch.allclose(start.double(), end.double(), *_ROUNDING)


def _moved_by(change: Change, before: State, like: State) -> State:
    """The state `like`, in which each tensor of the change is its value from before plus that change."""
    state = dict(like)
    for name, value in change.items():
        state[name] = (before[name].to(value.device) + value).to(like[name].dtype)
        if name.rpartition(".")[2] == "running_var":
            state[name].clamp_(min=0)
    return state


class Payload:
    """A client's update as one vector of changes: trained parameters first, and then buffers.

    A tied tensor is in it once. Statistics that stay local are not, nor are frozen parameters, unless they are among
    the `thawed`: those that were trained all the same, as when a layer is frozen only after the round.
    """

    def __init__(self, model: nn.Module, defence: DefenceChain, thawed: Collection[str] = ()) -> None:
        self.defence, self._model, state = defence, model, model.state_dict(keep_vars=True)
        first: dict[int, str] = {}
        self._aliases = {name: first.setdefault(id(value), name) for name, value in state.items()}
        local = batch_norms(model).values() if defence.keeps_statistics else ()
        withheld = {id(value) for module in local for value in module.buffers()}
        buffers = [
            name for key, name in first.items() if not isinstance(state[name], nn.Parameter) and key not in withheld
        ]
        self.statistics = [name for name, value in state.items() if id(value) in withheld]
        self.parameters = [name for name in first.values() if state[name].requires_grad or name in thawed]
        weights = [name for name in first.values() if isinstance(state[name], nn.Parameter)]
        self._frozen = [name for name in weights if not state[name].requires_grad]
        floats = [name for name in buffers if state[name].is_floating_point()]
        self._counters = [] if defence.keeps_counters else [name for name in buffers if name not in floats]
        self.sizes = {name: state[name].numel() for name in (*self.parameters, *floats)}
        self.trained = sum(self.sizes[name] for name in self.parameters)

    def change(self, before: State, after: State, for_sum: bool = False) -> Change:
        """From `before` to `after`: in float32, or in float64 for a model that has any."""
        changes = [after[name].double() - before[name].to(after[name].device, torch.float64) for name in self.sizes]
        wide = any(after[name].dtype == torch.float64 for name in self.sizes)
        vector = torch.cat([change.flatten() for change in changes]).to(torch.float64 if wide else torch.float32)
        return Change(vector, {name: before[name].shape for name in self.sizes}, self.parameters, for_sum)

    def fitted(self, before: State, after: State) -> "Payload":
        """The payload of one update, which also holds the frozen parameters that moved in it."""
        thawed = [name for name in self._frozen if has_moved(before[name], after[name])]
        return Payload(self._model, self.defence, thawed) if thawed else self

    def defended(self, before: State, after: State, source: Source, *, for_sum: bool = False) -> State:
        """The state that the client sends in place of `after`. With `for_sum`, it goes into a real secure mean."""
        payload = self.fitted(before, after)
        if self.defence.having("transform_update"):
            change = self.defence.transform_update(payload.change(before, after, for_sum), source)
            after = _moved_by(change, before, after)
        return payload.completed(before, after)

    def aggregated(self, before: State, states: list[State], weights: list[int], mean: State, source: Source) -> State:
        """What takes the place of the states' `mean`, under a defence that combines them in its own way."""
        payload = self.fitted(before, mean)
        changes = [payload.change(before, state) for state in states]
        return payload.completed(before, _moved_by(self.defence.aggregate(changes, weights, source), before, mean))

    def completed(self, before: State, sent: State) -> State:
        """A whole state, in which whatever is not sent keeps its value from before."""
        going = {*self.sizes, *self._counters}
        return {name: (sent if first in going else before)[first] for name, first in self._aliases.items()}

    def without_statistics(self, state: State) -> State:
        """The state with the statistics that stay local as in a new layer, whoever's they were."""
        return state | {
            name: torch.full_like(state[name], _FRESH_STATISTICS.get(name.rpartition(".")[2], 0))
            for name in self.statistics
        }

    def variance(self, update: Update, added: bool = False) -> State:
        """For an observer: the variance of the error that the defence left in each entry of an update.

        With `added`, only of its random numbers, which lengthen the update. Dropping entries does not.
        """
        steps = [step for step in self.defence.steps if step.random or not added]
        sent = self.change(update.before, update.before | update.sent)
        total = sent.zeros()
        for step in steps:
            total.vector.add_(step.variance(sent, max(len(update.clients), 1)))
        return {name: total[first] for name, first in self._aliases.items() if first in total}

    def bytes_sent(self) -> int:
        """For one client and round, in the plainest encoding: 32-bit floats, and 32-bit places for sparse entries."""
        others = sum(self.sizes.values()) - self.trained + len(self._counters)
        encoding = Encoding(self.trained, self.trained)
        for step in self.defence.steps:
            encoding = step.encoded(encoding)
        if encoding.share_bytes:
            return encoding.share_bytes * (self.trained + others)
        bits = min(encoding.sent * (encoding.bits + 32), self.trained * encoding.bits)
        return math.ceil(bits / 8) + 4 * (others + encoding.scaled * len(self.parameters))


def defended_round(
    defence: DefenceChain, train: Recipe, model: nn.Module, images: Tensor, labels: Tensor, priors: Priors,
    source: Source,
) -> State:  # fmt: skip
    """One round of a fresh client, with each of the defence's hooks on its data, its training and its update.

    Args:
        defence: What the client does. DP-SGD cannot wrap a recipe, so it acts only if `train` runs it.
        train: The undefended training.
        model: The model at the round's first weights. It is trained in place.
        images: The client's images.
        labels: Their labels.
        priors: The public classes, which cover draws on.
        source: Where the defence's random numbers come from.

    Returns:
        The whole state that the client sends.
    """
    before = snapshot(model)
    images, labels = defence.prepare_data(images, labels, priors, source)
    defence.without(PrivateSgd).wrap_training(train, source)(model, images, labels)
    return Payload(model, defence).defended(before, model.state_dict(), source)
