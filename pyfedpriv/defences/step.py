"""A defence as one step of a chain: its hooks, and what an observer and a report need to know about it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ..settings import Settings
from .hooks import Defence

if TYPE_CHECKING:
    from torch import Tensor, nn

    from .change import Change

RandomBytes = Callable[[int], bytes]


class Encoding(NamedTuple):
    """How the parameters travel: `sent` of their `entries` in so many `bits`, and what else that takes.

    With `scaled`, each tensor has a scale factor. `share_bytes` is the cost of sharing one value among servers.
    """

    entries: int
    sent: int
    bits: int = 32
    scaled: bool = False
    share_bytes: int = 0


class Step(Defence):
    """One defence of a chain. It overrides the flags and methods that apply to it."""

    stage = 2  # Steps run by stage, and within a stage in the order written.
    changes_entries = False  # The values sent are not those that plain training gives.
    random = False  # It draws random numbers, which an observer can average away.
    trains = False  # It replaces the steps of the standard training, so it cannot wrap a user's recipe.
    keeps_statistics = False  # BatchNorm's buffers are not sent.
    keeps_counters = False  # Buffers of whole numbers are not sent.
    secure = False  # The observer sees only the mean of all clients.

    def has(self, hook: str) -> bool:
        """Whether it overrides the hook of that name."""
        return getattr(type(self), hook) is not getattr(Defence, hook)

    def described(self) -> str:
        """What the client does, in words for a report."""
        raise NotImplementedError

    def check(self, model: nn.Module) -> None:
        """Refuse a model to which this would not do what its name says."""

    def privacy(self, *arguments: Any, **named: Any) -> dict[str, Any] | None:
        """The guarantee that a training under it earns, if there is one."""
        return None

    def encoded(self, encoding: Encoding) -> Encoding:
        """How the update travels after this step."""
        return encoding

    def simulate(self, gradients: Tensor) -> Tensor:
        """For an observer: what becomes of per-sample gradients, a row each."""
        return gradients

    def variance(self, sent: Change, clients: int) -> Tensor | float:
        """For an observer: the variance of the error that it left in each entry of a mean over that many clients."""
        return 0.0


class BuiltIn(Step, Settings):
    """One of our defences, with its strength in its fields.

    Its hooks get a `Change` and a `Randomness`, which are the mapping and the generator of `Defence` with more to them.
    """

    name: ClassVar[str]
    extra: ClassVar[str | None] = None  # The optional package that it needs.
    ladder: ClassVar[tuple[str, ...]] = ()  # Its strengths from weak to strong, as written after the colon.

    def __str__(self) -> str:
        values = ",".join(
            f"{key}={value if isinstance(value, str) else format(value, '.12g')}"
            for key, value in self.flat().items()
            if value is not None
        )
        return f"{self.name}:{values}" if values else self.name

    def strengths(self, length: Callable[[], float], model: nn.Module) -> list[str]:
        """What `defend` tries when it is given the name alone. `length` measures a first update."""
        return [f"{self.name}:{strength}" for strength in self.ladder] or [self.name]
