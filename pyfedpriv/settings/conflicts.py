"""Settings that would have no effect beside the user's own model or update."""

from collections.abc import Callable, Collection

from ..core.errors import InputError
from .interface import Interface
from .segmentation import Network, Simulation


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
