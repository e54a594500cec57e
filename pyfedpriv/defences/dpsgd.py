"""DP-SGD, with Opacus's optimiser and accountant."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ..core.errors import InputError
from ..settings import Training
from ..settings.base import setting
from .step import BuiltIn
from .withholding import batch_norms

if TYPE_CHECKING:
    from torch import Tensor, nn, optim

    from ..core.task import Recipe, Task
    from .change import Change
    from .randomness import Randomness

PROTECTS = (
    "Epsilon bounds what the updates tell about any one image of a client. It does not hide which class a client "
    "holds, since all its images share that."
)
_SIMULATED = (
    "It is what a real training with these settings would earn. This one is a simulation whose noise follows --seed, "
    "so whoever knows the seed can take the noise out, and the saved weights have no such guarantee."
)
_MEDIAN_SQUARE = 0.455  # Of a standard normal variable.


class Spending(NamedTuple):
    """Some steps of DP-SGD, as Opacus's accountant takes them."""

    sigma: float
    chance: float
    steps: int


def _schedule(samples: int, training: Training) -> tuple[float, int]:
    """The chance that a step sees an image, and the steps in a round."""
    steps = -(-samples // training.batch_size)
    return (1.0, 1) if training.algorithm == "fedsgd" else (1 / steps, steps * training.epochs)


def _require_unchanged(model: "nn.Module", before: dict[str, "Tensor"]) -> None:
    """Refuse a model that writes to its own tensors as it runs. They get no noise, and pass one image on to others."""
    for name, value in (*model.named_parameters(), *model.named_buffers()):
        if name not in before or not value.equal(before[name]):
            raise InputError(
                f"dpsgd cannot protect this model: it writes to {name} as it runs, so that could record an image with "
                "no noise. Keep that tensor fixed, or choose another defence."
            )


@dataclass(frozen=True, kw_only=True)
class PrivateSgd(BuiltIn):
    name = "dpsgd"
    stage = 0
    extra = "opacus"
    changes_entries = random = trains = True
    ladder = ("sigma=1", "sigma=10", "sigma=30")
    sigma: float = setting(1.0, "The noise multiplier.", low=0.01, high=1e6)
    clip: float = setting(1.0, "Each image's gradient is shortened to this length.", above=0)
    delta: float = setting(1e-5, "The delta that epsilon is stated for.", above=0, high=0.5)

    def described(self) -> str:
        return f"train with DP-SGD at a noise multiplier of {self.sigma:g}"

    def check(self, model: "nn.Module") -> None:
        tracking = [name for name, module in model.named_modules() if getattr(module, "track_running_stats", False)]
        if layers := [*batch_norms(model), *tracking]:
            raise InputError(
                f"dpsgd cannot protect this model: its layer {layers[0]} mixes or records the images of a batch, as "
                "BatchNorm does. Use GroupNorm: --norm group for the built-in segmenter, or opacus.validators."
                "ModuleValidator.fix for your own. Or choose another defence."
            )

    def wrap_training(self, train: Any, generator: Any) -> "Recipe":
        """`train` is the standard training, which keeps its optimiser and its guidance, and takes our steps."""
        return replace(train, steps=partial(self._steps, generator=generator))

    def _steps(
        self, task: "Task", images: "Tensor", labels: "Tensor", optimiser: "optim.Optimizer", training: Training,
        generator: "Randomness",
    ) -> Iterator[None]:  # fmt: skip
        """Train for one round on Poisson samples, as the accountant assumes. An empty one still gets noise.

        Gradients are taken one image at a time. The guarantee needs every parameter of any model, where the
        attack's faster `Probe` reads only samples of some layers.

        A real client's samples and noise come from secret bytes. A seed would not do, as torch's holds only 32 bits.
        Each step's gradients go into the secret before its noise is drawn. So no noise ever covers two different
        gradients, which their difference would give away.
        """
        import torch
        from opacus.optimizers import DPOptimizer

        from .randomness import Randomness, keyed_bytes

        chance, steps = _schedule(len(images), training)
        size = chance * len(images)
        secret = generator.secret
        sigma = 0 if secret else self.sigma
        noisy = DPOptimizer(optimiser, noise_multiplier=sigma, max_grad_norm=self.clip, expected_batch_size=size)
        for _ in range(steps):
            draws = generator.uniform(torch.empty(len(images))) if secret else generator.numpy.random(len(images))
            batch = [index for index, draw in enumerate(draws.tolist()) if draw < chance]
            for value in noisy.params:
                value.grad_sample = value.new_zeros(len(batch), *value.shape)
            tensors = *task.model.named_parameters(), *task.model.named_buffers()
            before = {name: value.detach().clone() for name, value in tensors}
            for row, index in enumerate(batch):
                loss = task.loss(task.logits(images[index, None]), labels[index, None])
                gradients = torch.autograd.grad(loss, noisy.params, materialize_grads=True)
                for value, gradient in zip(noisy.params, gradients, strict=True):
                    value.grad_sample[row] = gradient
            _require_unchanged(task.model, before)
            noisy.pre_step()
            if secret:
                generator = Randomness(keyed_bytes(generator.bytes(32), (value.grad for value in noisy.params)))
            for value in noisy.params:  # A fused optimiser pairs entries by their place in memory.
                value.grad = torch.empty_like(value).copy_(value.grad)
                if secret:
                    value.grad.add_(generator.normal(value).to(value), alpha=self.sigma * self.clip / size)
            optimiser.step()
            noisy.zero_grad(set_to_none=True)
            yield

    def spending(self, samples: int, training: Training, rounds: int = 1) -> Spending:
        """What a client with that many images spends in that many rounds."""
        chance, steps = _schedule(samples, training)
        return Spending(self.sigma, chance, steps * rounds)

    def epsilon(self, history: Iterable[Spending]) -> float:
        from opacus.accountants import RDPAccountant

        steps = Counter[tuple[float, float]]()
        for spent in history:
            steps[spent.sigma, spent.chance] += spent.steps
        accountant = RDPAccountant()
        accountant.history = [(sigma, chance, count) for (sigma, chance), count in steps.items() if count]
        with warnings.catch_warnings(action="ignore"):  # That other orders might give a smaller epsilon.
            return float(accountant.get_epsilon(self.delta))

    def privacy(self, samples: Sequence[int], *ways: tuple[Training, Any], secret: bool = False) -> dict[str, Any]:
        """The worst client's epsilon. Each way of training comes with how often each client trained so.

        Unless the noise was `secret`, it is only what a real training would earn.
        """
        histories = {
            tuple(self.spending(count, training, int(rounds[client])) for training, rounds in ways)
            for client, count in enumerate(samples)
        }
        protects = PROTECTS if secret else f"{PROTECTS} {_SIMULATED}"
        return {"epsilon": max(map(self.epsilon, histories)), "delta": self.delta, "protects": protects}

    def simulate(self, gradients: "Tensor") -> "Tensor":
        return gradients * (self.clip / gradients.norm(dim=1, keepdim=True)).clamp(max=1)

    def variance(self, sent: "Change", clients: int) -> float:
        """The noise's variance, read from the update: the rate is unknown, but most entries hold nothing else."""
        return float(sent.vector[: sent.trained].square().median()) / _MEDIAN_SQUARE


def privacy_text(spent: dict[str, Any], *, secret: bool = False) -> str:
    """For a training whose noise was `secret`, or else for a simulation."""
    amount = f"epsilon {spent['epsilon']:.3g} at delta {spent['delta']:g}, over all rounds"
    if secret:
        return f"DP-SGD spent {amount}. {PROTECTS}"
    return f"DP-SGD would spend {amount}. {PROTECTS} {_SIMULATED}"
