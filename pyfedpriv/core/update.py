"""What an observer sees of one round, and the checkpoints it comes in."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor, nn

from . import limits
from .apart import copied
from .errors import InputError

State = dict[str, Tensor]
"""A model's tensors by name, as in its state dict."""

Aggregator = Callable[[Iterable[State], Sequence[int]], State]
"""Takes the clients' tensors and weights to their mean, in float64."""


@dataclass(frozen=True)
class Update:
    """The weights that a round started from, and the tensors that came back, which may be only some of them."""

    before: State
    sent: State
    round: int | None = None
    clients: tuple[int, ...] = ()
    defence: str | None = None  # A `DefenceChain`, which is also its own text.
    files: tuple[str, ...] = ()  # That it was read from, for the report.

    @property
    def change(self) -> State:
        """After less before, in float32, for each tensor of floats that was sent."""
        floats = [name for name, values in self.sent.items() if values.is_floating_point()]
        return {name: self.sent[name].float() - self.before[name].float() for name in floats}

    def moved(self, model: nn.Module) -> list[str]:
        """The model's trained parameters that were sent and that changed."""
        names = [name for name, value in model.named_parameters() if value.requires_grad and name in self.sent]
        return [name for name in names if not self.before[name].float().equal(self.sent[name].float())]

    def difference(self, model: nn.Module) -> State:
        """before - sent, for each parameter that moved."""
        return {name: self.before[name].float() - self.sent[name].float() for name in self.moved(model)}

    def less_own(self, own: State, share: float) -> "Update":
        """The others' mean, as a client works it out from this mean, its `own` weights and its `share` of the mean."""
        rest = {}
        for name, value in self.sent.items():
            start = self.before[name].double()
            rest[name] = start + (value.double() - start - share * (own.get(name, start).double() - start)) / (
                1 - share
            )
        return replace(self, sent=rounded_like(rest, self.before))

    def as_trained(self, model: nn.Module) -> nn.Module:
        """A copy at the starting weights, in training. A BatchNorm that counted no batch while others did is frozen."""
        model = copied(model).float().train()
        model.load_state_dict(self.before)
        keys = {name: f"{name}.num_batches_tracked" for name, _ in model.named_modules()}
        counters = {name: key for name, key in keys.items() if key in self.sent}
        idle = [name for name, key in counters.items() if float(self.sent[key]) == float(self.before[key])]
        for name in idle if len(idle) < len(counters) else ():
            model.get_submodule(name).eval()
        return model

    def check(self, model: nn.Module, before_name: str = "before", sent_name: str = "after") -> None:
        """Refuse an update that does not fit the model or that carries nothing."""
        check_state(self.before, model.state_dict(), before_name)
        check_state(self.sent, model.state_dict(), sent_name, partial=True)
        weights = {name for name, _ in model.named_parameters()}
        for source, state in ((before_name, self.before), (sent_name, self.sent)):
            if large := [k for k, v in state.items() if k in weights and (v.float().abs() > limits.WEIGHT).any()]:
                raise InputError(
                    f"{source} holds a value past the limit of {limits.WEIGHT:g} in {listing(large)}. Training "
                    "probably diverged: use an earlier round."
                )
        if not self.moved(model):
            raise InputError(
                f"The update is zero: no trained parameter differs between {before_name} and {sent_name}. "
                "Give the weights from before and after one round of local training. In Python, copy the first "
                "state_dict(), as training changes it in place."
            )


def listing(names: Iterable[str], most: int = 4) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def check_state(
    state: Mapping[str, Tensor],
    expected: Mapping[str, Tensor],
    source: str,
    *,
    partial: bool = False,
    other: str = "the model",
) -> None:
    """Refuse tensors whose names or shapes are not those expected, or whose values are not finite."""
    shapes = [
        f"{name} is {tuple(value.shape)}, not {tuple(expected[name].shape)}"
        for name, value in state.items()
        if name in expected and value.shape != expected[name].shape
    ]
    faults = {
        "it lacks ": [] if partial else [name for name in expected if name not in state],
        f"{other} has no ": [name for name in state if name not in expected],
        "": shapes,
    }
    if any(faults.values()):
        causes = "; ".join(opening + listing(names) for opening, names in faults.items() if names)
        raise InputError(f"{source} does not fit {other}: {causes}. Use checkpoints saved from the same model.")
    if broken := [name for name, value in state.items() if not value.isfinite().all()]:
        raise InputError(
            f"{source} holds NaN or infinity in {listing(broken)}. Training probably diverged: use an earlier round."
        )


def read_checkpoint(path: Path) -> State:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give the path of a safetensors checkpoint.")
    try:
        return safetensors.torch.load_file(path)
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is not a whole safetensors file ({error}). "
            "Save it with safetensors.torch.save_file(model.state_dict(), path)."
        ) from error


def checkpoint_bytes(state: Mapping[str, Tensor]) -> bytes:
    # Copies, because safetensors refuses tied tensors.
    return safetensors.torch.save({name: value.cpu().contiguous().clone() for name, value in state.items()})


def write_checkpoint(state: Mapping[str, Tensor], path: Path) -> None:
    path.write_bytes(checkpoint_bytes(state))


def rounded_like(mean: State, like: State) -> State:
    """Back to each tensor's own type. Counters go to the nearest whole number."""
    return {
        name: (value if like[name].is_floating_point() else value.round()).to(like[name])
        for name, value in mean.items()
    }


def snapshot(model: nn.Module) -> State:
    return {name: value.detach().clone() for name, value in model.state_dict().items()}
