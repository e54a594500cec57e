"""Built-in models, and the user's own."""

import torch
from torch import nn

from ..core.errors import InputError
from ..core.plugins import blaming, load_function
from ..core.seeds import torch_stream
from ..settings import Network
from .classifiers import TwoCNN
from .segmenters import ResidualSegmenter, UNet


def build_segmenter(network: Network, seed: int = 0) -> nn.Module:
    with torch_stream(seed, "weights"):
        model = {"unet": UNet, "residual": ResidualSegmenter}[network.architecture](
            network.width, network.depth, network.norm
        )
    # torch 2.13 corrupts memory on a CPU when it differentiates a strided 1x1 convolution in that layout.
    return channels_last(model) if network.architecture == "unet" else model


def build_classifier(channels: int, classes: int, seed: int = 0) -> nn.Module:
    with torch_stream(seed, "weights"):
        return channels_last(TwoCNN(channels, classes))


def channels_last(model: nn.Module) -> nn.Module:
    """The layout in which torch trains convolutions fastest. A user's model may not survive it, so only ours get it."""
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def load_model(reference: str, seed: int = 0) -> nn.Module:
    """Call the function that `FILE.py:FUNCTION` names."""
    with torch_stream(seed, "weights"):
        function = load_function(reference)
        with blaming(f"{reference} must build the model when called without arguments"):
            model = function()
    if not isinstance(model, nn.Module):
        raise InputError(f"{reference} returned {type(model).__name__}. It must return a torch.nn.Module.")
    return model
