"""Cover, as a step of a defence. `drawing.py` makes the data."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...core.errors import InputError
from ...settings.base import setting
from ..step import BuiltIn

if TYPE_CHECKING:
    from torch import Tensor

    from ...data.candidates import Priors

KEEPS = {
    "imaging": "train on simulated images of public layouts of all classes, in place of the real ones",
    "layouts": "train on its own layouts among public ones of all classes, all in simulated images",
    "pairs": "add drawn images of the other classes to its real ones: the naive way, as a control",
}
NAIVE = "cover:keep=pairs"  # It shows that the observer tries, and is never recommended.
GIVES_AWAY = {
    "imaging": "An update still gives away the size of the set.",
    "layouts": "An update still gives away the size of the set, any class of yours that is not among the priors, and "
    "something of your layouts, which in our trials hinted at the class.",
}


@dataclass(frozen=True, kw_only=True)
class Covering(BuiltIn):
    name = "cover"
    stage = -1
    ladder = ("keep=pairs", "keep=layouts", "keep=imaging")
    keep: str = setting("imaging", "What is kept of the client's own data.", choices=tuple(KEEPS))

    def described(self) -> str:
        return KEEPS[self.keep]

    def prepare_data(
        self, images: "Tensor", labels: "Tensor", priors: "Priors", generator: Any
    ) -> tuple["Tensor", "Tensor"]:
        import torch

        from ...data.candidates import Batch, Pairs
        from .drawing import check_cover, covered

        if not priors:
            raise InputError("cover draws public layouts of every class. Give their folder as --priors.")
        pairs = Batch(images[:, 0].numpy(force=True), labels[:, 0].to(torch.int8).numpy(force=True))
        classes = list(priors.values())
        check_cover(Pairs((), pairs.masks, pairs.images), classes, "a client")
        drawn = covered(pairs, classes, self.keep, generator.numpy)
        return torch.from_numpy(drawn.images)[:, None].to(images), torch.from_numpy(drawn.masks)[:, None].to(images)
