"""Settings that would have no effect beside the user's own model, recipe or update."""

from collections.abc import Callable, Collection, Mapping

from ..core.errors import InputError
from .interface import Interface
from .segmentation import Network, Simulation

_REPLACED = ("epochs", "rate", "optimiser", "batch_size", "momentum", "algorithm")


def refuse_unused(
    given: Collection[str], model: object, update: object = None, spell: Callable[[str], str] = str
) -> None:
    """Refuse a `given` setting that a `model` or an `update` makes void. `spell` writes its name as the user did."""
    unused = [name for name in Simulation().flat() if name in given and name not in ("size", *Interface().flat())]
    if update and unused:
        raise InputError(f"{spell(unused[0])} describes a simulation, but an update is given. Leave it out.")
    if model and (names := [name for name in unused if name in Network().flat()]):
        raise InputError(
            f"{spell(names[0])} shapes the built-in model, which {spell('model')} replaces. Give one of them."
        )


def refuse_replaced(given: Mapping[str, object], spell: Callable[[str], str] = str) -> None:
    """Refuse a setting of the built-in training that is `given` beside a recipe."""
    if given.get("train") and (names := [name for name in _REPLACED if given.get(name) is not None]):
        raise InputError(
            f"{spell(names[0])} sets the built-in training, which {spell('train')} replaces. Leave it out, and set it "
            "in your function."
        )
