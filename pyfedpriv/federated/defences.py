"""What a client does to its update before it sends it."""

import math
import ssl
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..core.errors import InputError
from ..core.update import State, check_state
from ..settings.defences import Defence, LocalStatistics, Noise, PrivateSgd, Quantise, SecureMean, TopK

RandomBytes = Callable[[int], bytes]
_REPLICATED_SHARES = 48  # Bytes for a value: two shares of 8 to each of three servers.


def batch_norms(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if isinstance(module, _BatchNorm)}


def _uniform(like: Tensor, random: RandomBytes) -> Tensor:
    """Strictly between 0 and 1, in float64."""
    bits = np.frombuffer(random(8 * like.numel()), np.uint64) >> 12
    return torch.from_numpy((bits + 0.5) / 2.0**52).view(like.shape).to(like.device)


class Payload:
    """What a client sends under a defence, as one vector of changes: trained parameters first, and then buffers.

    A tied tensor is in it once. Frozen parameters are not, nor are statistics that stay local.
    """

    def __init__(self, model: nn.Module, defence: Defence) -> None:
        self.defence, state = defence, model.state_dict(keep_vars=True)
        first: dict[int, str] = {}
        self._aliases = {name: first.setdefault(id(value), name) for name, value in state.items()}
        local = batch_norms(model).values() if defence.find(LocalStatistics) else ()
        withheld = {id(value) for module in local for value in module.buffers()}
        buffers = [
            name for key, name in first.items() if not isinstance(state[name], nn.Parameter) and key not in withheld
        ]
        self.parameters = [name for name in first.values() if state[name].requires_grad]
        self.buffers = [name for name in buffers if state[name].is_floating_point()]
        # Noise cannot cover a whole number, and BatchNorm's counter tells how much data there is.
        self._counters = [] if defence.find(Noise) else [name for name in buffers if name not in self.buffers]
        self.sizes = {name: state[name].numel() for name in (*self.parameters, *self.buffers)}
        self.trained = sum(self.sizes[name] for name in self.parameters)

    def change(self, before: State, after: State) -> Tensor:
        """In float32, or in float64 for a model that has any."""
        changes = [after[name].double() - before[name].to(after[name].device, torch.float64) for name in self.sizes]
        wide = any(after[name].dtype == torch.float64 for name in self.sizes)
        return torch.cat([change.flatten() for change in changes]).to(torch.float64 if wide else torch.float32)

    def stepped(self, change: Tensor, step: object, random: RandomBytes) -> Tensor:
        """One step of the defence. Those that do not act on a finished update leave it as it is."""
        parameters, buffers = change[: self.trained], change[self.trained :]
        if isinstance(step, Noise):
            if step.clip and (length := float(change.double().norm())) > step.clip:
                change = change * (step.clip / length)
            return change + (step.sigma * torch.special.ndtri(_uniform(change, random))).to(change.dtype)
        if isinstance(step, TopK):
            largest = parameters.abs().topk(math.ceil(step.keep * self.trained), sorted=False).indices
            return torch.cat([torch.zeros_like(parameters).index_copy_(0, largest, parameters[largest]), buffers])
        if isinstance(step, Quantise):
            parts = [part for part in parameters.split([self.sizes[name] for name in self.parameters]) if len(part)]
            gaps = torch.cat([(part.abs().max() / (2 ** (step.bits - 1) - 1)).expand_as(part) for part in parts])
            # Rounded up or down at random, so that the mean is right.
            levels = (parameters.double() / gaps.clamp_min(1e-37) + _uniform(parameters, random)).floor()
            return torch.cat([levels.to(gaps) * gaps, buffers])
        return change

    def defended(self, before: State, after: State, random: RandomBytes) -> State:
        """A whole state, in which whatever is not sent keeps its value from before."""
        if not any(isinstance(step, Noise | TopK | Quantise) for step in self.defence.steps):
            return self.completed(before, after)
        change = self.change(before, after)
        for step in self.defence.steps:
            change = self.stepped(change, step, random)
        sent = dict(after)
        for name, part in zip(self.sizes, change.split(list(self.sizes.values())), strict=True):
            sent[name] = (before[name].to(part.device) + part.view(before[name].shape)).to(after[name].dtype)
            if name.rpartition(".")[2] == "running_var":
                sent[name].clamp_(min=0)
        return self.completed(before, sent)

    def completed(self, before: State, sent: State) -> State:
        going = {*self.sizes, *self._counters}
        return {name: (sent if own in going else before)[own] for name, own in self._aliases.items()}

    def bytes_sent(self) -> int:
        """For one client and round, in the plainest encoding: 32-bit floats, and 32-bit places for sparse entries."""
        others = sum(self.sizes.values()) - self.trained + len(self._counters)
        if self.defence.find(SecureMean):
            return _REPLICATED_SHARES * (self.trained + others)
        entries, bits, scales = self.trained, 32, 0
        for step in self.defence.steps:
            if isinstance(step, Noise) and step.sigma:
                entries, bits, scales = self.trained, 32, 0
            elif isinstance(step, TopK):
                entries = math.ceil(step.keep * self.trained)
            elif isinstance(step, Quantise):
                bits, scales = step.bits, len(self.parameters)
        return math.ceil(min(entries * (bits + 32), self.trained * bits) / 8) + 4 * (others + scales)


def check_defence(defence: Defence, model: nn.Module) -> None:
    """Refuse one that would not do to this model what its name says."""
    norms = batch_norms(model)
    tracking = [name for name, module in model.named_modules() if getattr(module, "track_running_stats", False)]
    if defence.find(PrivateSgd) and (layers := [*norms, *tracking]):
        raise InputError(
            f"dpsgd cannot protect this model: its layer {layers[0]} mixes or records the images of a batch, as "
            "BatchNorm does. Use GroupNorm: --norm group for the built-in segmenter, or opacus.validators."
            "ModuleValidator.fix for your own. Or choose another defence."
        )
    if defence.find(LocalStatistics) and not norms.keys() & tracking:
        raise InputError("local-bn keeps BatchNorm's statistics back, and this model has none. Leave it out.")


def apply_defence(defence: str, model: nn.Module, before: State, after: State) -> State:
    """The state to send in place of `after`, which `model` reached from `before` in one round.

    Its random numbers come from OpenSSL, and no seed repeats them.
    """
    parsed = Defence.parse(defence)
    if parsed.find(PrivateSgd) or parsed.find(SecureMean):
        raise InputError(
            "dpsgd changes the training and secure the averaging, so neither applies to a finished update. "
            "Train with Opacus, or deploy `pyfedpriv mpc`."
        )
    check_defence(parsed, model)
    check_state(before, model.state_dict(), "before")
    check_state(after, model.state_dict(), "after")
    with torch.no_grad():
        return {name: v.clone() for name, v in Payload(model, parsed).defended(before, after, ssl.RAND_bytes).items()}
