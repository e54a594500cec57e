"""The built-in models, and how a user's model and training function are read.

## A training function

- `function(model, images, labels)` trains the model in place for one round. Further parameters need defaults.
- The images are floats in 0..1 of shape (N, channels, height, width), with the grey repeated over the channels. They
  are not normalised, whatever `input_mean` says: the function does that. The labels are floats of shape (N, 1, height,
  width). From datasets, it gets their inputs as they are, and a classifier's labels as N class numbers.
- The model is a copy in `train()` mode, and only its weights and buffers are kept. The function may move it, freeze
  layers and change the images. What it prints goes to standard error.
- The global generators of torch, NumPy and `random` follow the seed, and are put back afterwards. A function that
  seeds one of them gets a warning, since all its rounds then shuffle alike. A generator that it makes itself is not
  controlled.

Before any long work it is started twice on made-up images, and stopped after three steps of a torch optimiser; without
one, it runs whole. It is refused if it raises, exits, changes no parameter, makes a weight infinite or NaN, returns a
new model in place of training the given one, or changes another model, such as a global.

Wherever `FILE.py:FUNCTION` is asked for, the file may lie in a package and use relative imports.
`package.module:FUNCTION` works too. The module is looked for in the working folder, or in that of a sweep's or a
deployment's file, and then among the installed packages.

## Models from libraries

These pass through `attack` and `records` as their libraries build them, with no flag that describes the model:

- `segmentation_models_pytorch` 0.6: `Unet("resnet18")`.
- MONAI 1.6: `UNet` and `SwinUNETR`, in two dimensions.
- `transformers` 5.27: `SegformerForSemanticSegmentation`, also where the training function gives it the labels.

`pytest tests/models/test_libraries.py` checks those that are installed, on a CPU at 64 pixels and with 8 replays a
class. Run it as `pytest`: `python -m pytest` makes `transformers` take this project's `kernels/` folder for its own
package of that name.

## How the model is fed and scored

`attack`, `simulate`, `defend` and sweeps take these. A simulated run remembers them.

- `--loss`. Also `dice` (a mean over images and outputs), `mse` (of probabilities), `raw-mse` (of the outputs as they
  are), or a sum such as `bce+dice`. Without it: `bce`, or `cross-entropy` if there is an output for the background.
- `--loss FILE.py:FUNCTION`. Gets the outputs and one-hot masks of the same shape, and returns the batch's mean.
- `--channels`. The grey image is repeated over them. Without it: What the model takes.
- `--input-mean`, `--input-std`. One number or three. Unmixing fits a single mean and deviation by itself; the
  inversion needs to be told. Without it: Images in 0..1.
- `--output-key`. A key of a dict, or a place in a tuple or in a stack of heads. Without it: `out`, `logits`, or the
  only output of the image's size.

A model that ends in its own sigmoid or softmax is recognised. A wrong loss can spoil the fit, which widens the
intervals or leaves the audit undecided.

**Small logits,** at a half to a thirty-second of the image's size as SegFormer's are, are enlarged bilinearly before
the loss.

**Deep supervision.** Of heads that are stacked in one tensor, as in MONAI's DynUNet, the main one is that which
depends on the most parameters. `records` adds the losses of the side heads that the update has trained. `attack`
scores the main head alone, so give it `--train`.

**Several outputs.** Priors may be label maps of several layers. If the model has more outputs than their highest
label, output 0 is the background. Otherwise output 0 is label 1. Unmixing fits each label's grey. The inversion's Dice
scores take all labels as one foreground.

**Layers.** Frozen, tied and unused parameters, dropout, in-place activations, activation checkpointing, and Batch-,
Group-, Instance- and LayerNorm need no flag. Only the tensors that moved count. A BatchNorm that counted no batch
while others did is taken as frozen. If your clients freeze all of them, keep them in `eval()` in the model's own
`train()`.

## The check

Before any long work the model runs forwards and backwards on two images. What is wrong is listed with each layer's
name: a layer that fails, a lazy or compiled one, outputs that do not fit the image, or too few for the labels.

An operation with no second derivative, or a BatchNorm on a single value, bars only the inversion. `auto` then gives
its verdicts without reconstructions, and says why.

Unmixing and `records` need each image's own gradient. Rules for convolutions and linear layers give those from one
backward pass, and each audit first compares them with autograd on your model. Any weight that they miss or get wrong
is read by autograd instead: standardised weights, `weight_norm`, attention, position embeddings and layers of your
own. That takes a further pass for each image, and if the model mixes its images, as BatchNorm does, each such pass
goes through the whole batch.
"""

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
