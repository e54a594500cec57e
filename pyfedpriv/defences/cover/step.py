"""Cover, as a step of a defence. `drawing.py` makes the data."""

from dataclasses import dataclass

from ...settings.base import setting
from ..step import Step

KEEPS = {
    "imaging": "train on public layouts of all classes, drawn to look like its own images",
    "layouts": "train on its own layouts among public ones of all classes, all drawn to look like its own images",
    "pairs": "add drawn images of the other classes to its real ones: the naive way, as a control",
}
NAIVE = "cover:keep=pairs"  # It shows that the observer tries, and is never recommended.
GIVES_AWAY = {
    "imaging": "An update still gives away roughly how your microscope images, and the size of the set. Where "
    "microscope and class go together, that names the class.",
    "layouts": "An update still gives away roughly how your microscope images, the size of the set, any class of "
    "yours that is not among the priors, and something of your single layouts.",
}


@dataclass(frozen=True, kw_only=True)
class Covering(Step):
    name, stage = "cover", -1
    ladder = ("keep=pairs", "keep=layouts", "keep=imaging")
    keep: str = setting("imaging", "What is kept of the client's own data.", choices=tuple(KEEPS))

    def described(self) -> str:
        return KEEPS[self.keep]
