"""How a segmenter is fed, scored and trained. An observer is taken to know this, as it knows the model."""

import math
from dataclasses import dataclass

from ..core.errors import InputError
from ..core.references import is_reference
from .base import Settings, plain, setting

LOSSES = ("bce", "cross-entropy", "dice", "mse", "raw-mse")
_ALIASES = {"ce": "cross-entropy", "crossentropy": "cross-entropy"}


def names_code(loss: object) -> bool:
    return is_reference(loss)


def numbers(text: str | None, default: float) -> list[float]:
    return [default] if text is None else [float(part) for part in text.strip("()[] ").replace(",", " ").split()]


@dataclass(frozen=True, kw_only=True)
class Interface(Settings):
    loss: str | None = setting(
        None,
        f"The clients' loss: {', '.join(LOSSES)}, a sum such as bce+dice, or FILE.py:FUNCTION. Without it: bce, or "
        "cross-entropy if the model has an output for the background.",
        metavar="NAME",
    )
    channels: int | None = setting(
        None, "Repeat the grey image over this many channels. Without it: what the model takes.", low=1, high=64
    )
    input_mean: str | None = setting(
        None, "Subtracted from images in 0..1: one number, or one for each channel.", metavar="M[,M,M]"
    )
    input_std: str | None = setting(None, "What they are then divided by.", metavar="S[,S,S]")
    output_key: str | None = setting(None, "Which of several outputs of the model was trained.", metavar="KEY")
    train: str | None = setting(
        None,
        "The clients' training: a function (model, images, labels) that trains the model in place for one round.",
        metavar="FILE.py:FUNCTION",
    )

    def __post_init__(self) -> None:
        for name in ("input_mean", "input_std", "output_key"):  # Python and TOML give numbers and lists.
            if isinstance(value := plain(getattr(self, name)), int | float | list | tuple):
                text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
                object.__setattr__(self, name, text)
        super().__post_init__()
        if self.loss is not None and not names_code(self.loss):
            terms = [term.strip().lower().replace("_", "-") for term in self.loss.split("+")]
            object.__setattr__(self, "loss", "+".join(terms := [_ALIASES.get(term, term) for term in terms]))
            if not set(terms) <= set(LOSSES):
                raise InputError(
                    f"loss must be one of {', '.join(LOSSES)}, a sum such as bce+dice, or FILE.py:FUNCTION, "
                    f"not {self.loss!r}."
                )
        if self.train is not None and not names_code(self.train):
            raise InputError(f"train must name a function as FILE.py:FUNCTION or MODULE:FUNCTION, not {self.train!r}.")
        self._check_numbers("input_mean", -math.inf, "a number")
        self._check_numbers("input_std", 0, "a number above 0")

    def _check_numbers(self, name: str, above: float, wanted: str) -> None:
        try:
            values = numbers(getattr(self, name), 1)
        except ValueError:
            values = []
        if len(values) not in (1, self.channels or 3) or not all(above < value < math.inf for value in values):
            raise InputError(
                f"{name} must be {wanted}, or {self.channels or 3} such with commas between, not "
                f"{getattr(self, name)!r}."
            )
