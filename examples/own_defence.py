"""A defence of your own: send only the sign of each weight's change, and flip some of the signs at random.

pyfedpriv defend --priors scll/ --defence examples/own_defence.py:Signs --out out/signs
"""

from collections.abc import Mapping

import torch

import pyfedpriv


class Signs(pyfedpriv.Defence):
    def __init__(self, flipped: float = 0.1) -> None:
        self.flipped = flipped

    def transform_update(
        self, change: Mapping[str, torch.Tensor], generator: torch.Generator
    ) -> dict[str, torch.Tensor]:
        sent = {}
        for name, value in change.items():
            flips = torch.rand(value.shape, generator=generator) < self.flipped
            sent[name] = torch.where(flips, -value, value).sign() * value.abs().mean()
        return sent
