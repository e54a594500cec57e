"""What every defence has in common."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ..settings import Settings

if TYPE_CHECKING:
    from torch import Tensor, nn

    from .payload import Payload

RandomBytes = Callable[[int], bytes]


class Encoding(NamedTuple):
    """How the parameters travel: so many entries of so many bits, some scale factors, and the cost of sharing."""

    entries: int
    bits: int = 32
    scales: int = 0
    share_bytes: int = 0


class Step(Settings):
    """One defence, with its strength in its fields. It overrides the flags and methods that apply to it."""

    name: ClassVar[str]
    stage: ClassVar[int] = 2  # Steps run by stage, and within a stage in the order written.
    changes_entries: ClassVar[bool] = False  # The values sent are not those that plain training gives.
    random: ClassVar[bool] = False  # It draws random numbers, which an observer can average away.
    trains: ClassVar[bool] = False  # It replaces the training, with `train`.
    keeps_statistics: ClassVar[bool] = False  # BatchNorm's buffers are not sent.
    keeps_counters: ClassVar[bool] = False  # Buffers of whole numbers are not sent.
    secure: ClassVar[bool] = False  # The observer sees only the mean of all clients.
    extra: ClassVar[str | None] = None  # The optional package that it needs.
    ladder: ClassVar[tuple[str, ...]] = ()  # Its strengths from weak to strong, as written after the colon.

    def __str__(self) -> str:
        values = ",".join(
            f"{key}={value if isinstance(value, str) else format(value, '.12g')}"
            for key, value in self.flat().items()
            if value is not None
        )
        return f"{self.name}:{values}" if values else self.name

    def described(self) -> str:
        """What the client does, in words for a report."""
        raise NotImplementedError

    def strengths(self, length: Callable[[], float], model: nn.Module) -> list[str]:
        """What `defend` tries when it is given the name alone. `length` measures a first update."""
        return [f"{self.name}:{strength}" for strength in self.ladder] or [self.name]

    def check(self, model: nn.Module) -> None:
        """Refuse a model to which this would not do what its name says."""

    def train(self, *arguments: Any, **named: Any) -> Iterator[None]:
        """Train for one round, and yield after each step of the optimiser."""
        raise NotImplementedError

    def privacy(self, *arguments: Any, **named: Any) -> dict[str, Any] | None:
        """The guarantee that a training under it earns, if there is one."""
        return None

    def apply(self, change: Tensor, payload: Payload, random: RandomBytes) -> Tensor:
        """What to send in place of a finished update, which is a vector laid out by the payload."""
        return change

    def apply_for_sum(self, change: Tensor, payload: Payload, random: RandomBytes) -> Tensor:
        """The same for a secure sum, which must show no grid or gaps by which it could be split into its parts."""
        return self.apply(change, payload, random)

    def encoded(self, encoding: Encoding, payload: Payload) -> Encoding:
        """How the update travels after this step."""
        return encoding

    def simulate(self, gradients: Tensor) -> Tensor:
        """For an observer: what becomes of the gradients of single images, a row each."""
        return gradients

    def variance(self, sent: Tensor, payload: Payload, clients: int) -> Tensor | float:
        """For an observer: the variance of the error that it left in each entry of a mean over that many clients."""
        return 0.0
