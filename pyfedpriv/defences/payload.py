"""What a client sends under a defence."""

import math
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..core.update import State, Update
from .spec import Defence
from .step import Encoding, RandomBytes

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


def batch_norms(model: nn.Module) -> dict[str, _BatchNorm]:
    return {name: module for name, module in model.named_modules() if isinstance(module, _BatchNorm)}


class Payload:
    """A client's update as one vector of changes: trained parameters first, and then buffers.

    A tied tensor is in it once. Statistics that stay local are not, nor are frozen parameters, unless they are among
    the `thawed`: those that were trained all the same, as when a layer is frozen only after the round.
    """

    def __init__(self, model: nn.Module, defence: Defence, thawed: Collection[str] = ()) -> None:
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

    @staticmethod
    def uniform(like: Tensor, random: RandomBytes) -> Tensor:
        """Random numbers strictly between 0 and 1, in float64."""
        bits = np.frombuffer(random(8 * like.numel()), np.uint64) >> 12
        return torch.from_numpy((bits + 0.5) / 2.0**52).view(like.shape).to(like.device)

    @staticmethod
    def normal(like: Tensor, random: RandomBytes) -> Tensor:
        return torch.special.ndtri(Payload.uniform(like, random))

    def change(self, before: State, after: State) -> Tensor:
        """The vector from `before` to `after`: in float32, or in float64 for a model that has any."""
        changes = [after[name].double() - before[name].to(after[name].device, torch.float64) for name in self.sizes]
        wide = any(after[name].dtype == torch.float64 for name in self.sizes)
        return torch.cat([change.flatten() for change in changes]).to(torch.float64 if wide else torch.float32)

    def split(self, change: Tensor) -> State:
        """Each tensor's part of such a vector, as a flat view."""
        return dict(zip(self.sizes, change.split(list(self.sizes.values())), strict=True))

    def fitted(self, before: State, after: State) -> "Payload":
        """The payload of one update, which also holds the frozen parameters that moved in it."""
        thawed = [name for name in self._frozen if has_moved(before[name], after[name])]
        return Payload(self._model, self.defence, thawed) if thawed else self

    def defended(self, before: State, after: State, random: RandomBytes, *, for_sum: bool = False) -> State:
        """The state that the client sends in place of `after`. With `for_sum`, it goes into a real secure mean."""
        return self.fitted(before, after)._defended(before, after, random, for_sum)

    def _defended(self, before: State, after: State, random: RandomBytes, for_sum: bool) -> State:
        sent = dict(after)
        if any(step.changes_entries and not step.trains for step in self.defence.steps):
            change = self.change(before, after)
            for step in self.defence.steps:
                change = (step.apply_for_sum if for_sum else step.apply)(change, self, random)
            for name, part in self.split(change).items():
                sent[name] = (before[name].to(part.device) + part.view(before[name].shape)).to(after[name].dtype)
                if name.rpartition(".")[2] == "running_var":
                    sent[name].clamp_(min=0)
        return self.completed(before, sent)

    def completed(self, before: State, sent: State) -> State:
        """A whole state, in which whatever is not sent keeps its value from before."""
        going = {*self.sizes, *self._counters}
        return {name: (sent if own in going else before)[own] for name, own in self._aliases.items()}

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
        sent, clients = self.change(update.before, update.before | update.sent), max(len(update.clients), 1)
        total = sum((step.variance(sent, self, clients) for step in steps), torch.zeros_like(sent))
        parts = self.split(torch.as_tensor(total))
        return {name: parts[own].view(update.before[name].shape) for name, own in self._aliases.items() if own in parts}

    def bytes_sent(self) -> int:
        """For one client and round, in the plainest encoding: 32-bit floats, and 32-bit places for sparse entries."""
        others, encoding = sum(self.sizes.values()) - self.trained + len(self._counters), Encoding(self.trained)
        for step in self.defence.steps:
            encoding = step.encoded(encoding, self)
        entries, bits, scales, share_bytes = encoding
        plain = math.ceil(min(entries * (bits + 32), self.trained * bits) / 8) + 4 * (others + scales)
        return share_bytes * (self.trained + others) or plain
