"""PPFLex in a Flower app: a strategy that acts as the coordinator, and a mod that makes each node a client.

Flower carries the global weights and the orders. Shares go straight from each node to the three servers, so Flower's
server gets only the mean. Flower is optional, and is imported by the two modules that do the work.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..core.errors import InputError
from ..deployment.clients.contributor import refuse_own_training
from ..deployment.config import read_deployment


def _require_flower() -> None:
    if not find_spec("flwr"):
        raise InputError("This needs Flower. Install it with `pip install 'pyfedpriv[flower]'`.")


def flower_strategy(strategy: Any, config: str | Path) -> Any:
    """A Flower strategy that trains as `strategy` does, with the guidance and the secure mean of a deployment.

    `config` is that deployment's file, and this host holds the coordinator's key. Every node needs `flower_mod`.
    """
    _require_flower()
    from .strategy import SecureStrategy

    refuse_own_training(deployment := read_deployment(Path(config).absolute()))
    return SecureStrategy(strategy, deployment)


def flower_mod(config: str | Path) -> Callable[[Any, Any, Any], Any]:
    """A mod for a Flower ClientApp, which guides its training and sends nothing of the result but shares.

    A node reads the deployment's file `config` when it gets a message. Put this first among the app's mods.
    """
    _require_flower()
    from .mod import answer

    return partial(answer, Path(config).absolute())
