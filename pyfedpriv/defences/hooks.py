"""The four places at which a defence can act."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from ..core.task import Recipe
    from ..data.candidates import Priors


class Defence:
    """A defence. Subclass it, and override any of its four hooks.

    Give an object of the subclass, or FILE.py:CLASS, wherever a built-in defence goes. One object serves all clients,
    and the observer's shadow rounds too, so a hook must keep nothing from one call to the next.

    Each hook gets a `generator`, a `torch.Generator` on the CPU, for its random numbers. In a simulation they follow
    the seed. For a real client they are secret, and the uniform and normal ones are cryptographically random.
    """

    def prepare_data(
        self, images: Tensor, labels: Tensor, priors: Priors, generator: Generator
    ) -> tuple[Tensor, Tensor]:
        """Replace a client's data, once, before its first round.

        Args:
            images: The client's images, (N, channels, height, width).
            labels: Their labels or masks.
            priors: The public classes by name, as from `read_priors`. It is empty if none were given.
            generator: The source of random numbers.

        Returns:
            The images and labels to train on. There may be more or fewer of them.
        """
        return images, labels

    def wrap_training(self, train: Recipe, generator: Generator) -> Recipe:
        """Change one round of a client's training.

        Args:
            train: A function `(model, images, labels)` that trains the model in place for the round.
            generator: The source of random numbers.

        Returns:
            The function to call in its place. It may call `train`, or train in its own way.
        """
        return train

    def transform_update(self, change: Mapping[str, Tensor], generator: Generator) -> Mapping[str, Tensor]:
        """Change a finished update before the client sends it.

        Args:
            change: After less before, by name, for each trained parameter and each buffer of floats.
            generator: The source of random numbers.

        Returns:
            The change to send. A tensor that is left out is sent unchanged, as it was before the round.
        """
        return change

    def aggregate(
        self, changes: Sequence[Mapping[str, Tensor]], weights: Sequence[int], generator: Generator
    ) -> Mapping[str, Tensor]:
        """Combine the clients' updates on the server, which has seen each of them.

        Args:
            changes: What each client of the round sent, as for `transform_update`.
            weights: How many samples each of them has.
            generator: The source of random numbers.

        Returns:
            The change of the global model. Unless this is overridden, it is the weighted mean.
        """
        shares = [weight / sum(weights) for weight in weights]
        mean = {name: value * shares[0] for name, value in changes[0].items()}
        for change, share in zip(changes[1:], shares[1:], strict=True):
            mean = {name: value + share * change[name] for name, value in mean.items()}
        return mean
