"""Rendering masks on a GPU, by the model of `chips/sem/plain.py`. The random numbers are the GPU's, so they differ."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from ...chips.sem.conditions import Conditions
from ...core.devices import on_device
from ...settings import Imaging


def render(masks: np.ndarray, imaging: Imaging, generator: torch.Generator, levels: Sequence[float]) -> Tensor:
    """`sem.render` on the generator's device, with greys in 0..1."""
    device = generator.device
    cover = on_device(np.array(levels, np.float32), device)[on_device(masks, device).long().clamp_min(0)]
    if imaging.beam_width:  # A blur along one axis is a matrix: the blur of the identity.
        blurs = (cv2.GaussianBlur(np.eye(side, dtype="f"), (1, 0), imaging.beam_width) for side in masks.shape[1:])
        down, across = (on_device(blur, device) for blur in blurs)
        cover = down @ cover @ across.T
    grey, exposure = imaging.background + (imaging.foreground - imaging.background) * cover, imaging.dwell / 10
    if imaging.shot_noise > 1e-3:
        electrons = (100 / imaging.shot_noise) ** 2 * exposure
        grey = grey * torch.poisson(torch.full_like(grey, electrons), generator) / electrons
    grey = grey + torch.empty_like(grey).normal_(0, imaging.deviation / exposure**0.5, generator=generator)
    return grey.round().clamp(0, 255) / 255


@dataclass(frozen=True, kw_only=True)
class _OnDevice(Conditions):
    device: torch.device

    def render(self, masks: np.ndarray, generator: np.random.Generator) -> Any:
        device_generator = torch.Generator(self.device).manual_seed(int(generator.integers(2**63)))
        return render(masks, self.imaging, device_generator, self.greys)


def rendering_on(device: torch.device, conditions: Conditions) -> Conditions:
    """The same conditions. For a GPU, the batches that are drawn under them have their images there already."""
    return conditions if device.type == "cpu" else _OnDevice(**asdict(conditions), device=device)
