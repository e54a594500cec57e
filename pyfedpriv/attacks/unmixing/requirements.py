"""What the priors must offer before an attack starts."""

from ...chips.layout.tiled import Tiles
from ...core import limits
from ...core.errors import InputError
from ...core.update import listing
from ...data.candidates import Priors
from ...data.datasets import Items
from ...settings import Attack
from .constants import LEAST_PRIORS


def check_priors(priors: Priors, settings: Attack, simulated: bool = False) -> None:
    """Refuse priors that are too few to calibrate a verdict. A `simulated` federation gives half to its clients."""
    if len(priors) < 2:
        raise InputError("The attack compares classes of priors. Give at least two.")
    if len({isinstance(examples, Items) for examples in priors.values()}) > 1:
        raise InputError("Some classes come from datasets and others from folders. Read them all in one way.")
    halves = (1 + simulated) * (settings.method != "inversion")
    for name, members in priors.items():
        counts = {"cells" if isinstance(members, Tiles) else "priors": members.distinct, "images": members.most_parts}
        for (unit, count), needed in zip(
            counts.items(), (LEAST_PRIORS * halves, 2 * members.real * halves), strict=True
        ):
            if count < needed:
                raise InputError(
                    f"The class {name} has {count} distinct {unit}, and needs {needed} to calibrate a verdict"
                    f"{', as a simulation takes half' * simulated}. Add {needed - count} more, or use "
                    "--method inversion."
                )
    if (label := settings.unmixing.single_cells) is None:
        return
    if simulated:
        raise InputError(
            "single_cells needs an update from a run or from checkpoints: a simulated client holds no prior."
        )
    if label not in priors:
        raise InputError(f"single_cells names {label!r}, which is no class. Choose from: {listing(priors, 20)}.")
    if isinstance(priors[label], Tiles) or priors[label].distinct > limits.SINGLE_CELLS:
        raise InputError(
            f"single_cells needs a class of at most {limits.SINGLE_CELLS:,} masks that each show one cell, and {label} "
            f"has {len(priors[label]):,} {priors[label].kind}. Draw it without --nm-per-pixel, or with --limit."
        )
