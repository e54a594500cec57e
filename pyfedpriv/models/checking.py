"""Trying a segmenter before any long work. The model and the random state are left as they were."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..core.apart import copied
from ..core.errors import InputError
from ..core.plugins import describe
from ..core.recomputing import keeping_activations
from ..core.seeds import torch_stream
from ..core.task import Task
from ..data.candidates import Candidates
from .layers import Layers, title
from .losses import NamedLoss


def refuse(problems: list[str]) -> None:
    if problems:
        count = "a problem" if len(problems) == 1 else f"{len(problems)} problems"
        numbered = (f"({at}) " * (len(problems) > 1) + text for at, text in enumerate(problems, 1))
        raise InputError(f"The model has {count}: {' '.join(numbered)}")


def check_parts(model: nn.Module) -> None:
    """What shows without running it."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    problems = []
    for name, module in model.named_modules():
        tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        inside = name and isinstance(model.get_submodule(name.rpartition(".")[0]), torch.jit.ScriptModule)
        if "_orig_mod" in module._modules or (isinstance(module, torch.jit.ScriptModule) and not inside):
            problems.append(f"{title(name, module)} is compiled. Give it uncompiled; its checkpoints still fit.")
        elif any(map(nn.parameter.is_lazy, tensors)):
            problems.append(f"{title(name, module)} has no weights yet. Run the model once after building it.")
        elif any(value.is_meta for value in tensors) and torch.get_default_device().type != "meta":
            problems.append(f"{title(name, module)} has no values. Build the model on the CPU.")
    if not any(value.requires_grad for value in model.parameters()):
        problems.append("it has no trainable parameters. Unfreeze those that the clients train.")
    refuse(problems)


def check_ignored(task: Task, groups: Mapping[str, Candidates]) -> None:
    """Refuse masks with ignored pixels if the user's code would get them, as it would take them for a label."""
    users_part = "training function" if task.train else None if isinstance(task.loss, NamedLoss) else "loss"
    if users_part and (names := [name for name, masks in groups.items() if masks.pixels.min(initial=0) < 0]):
        raise InputError(
            f"The masks of {names[0]} have pixels to ignore (255 beside small labels), which only a built-in loss "
            f"leaves out, and the {users_part} is your own. Leave it out, or give those pixels a label in a "
            "pixels.toml in that folder. This makes them background: labels = [[0, 255], 1]"
        )


@contextmanager
def trying(model: nn.Module, shape: tuple[int, ...]) -> Iterator[tuple[nn.Module, Layers, Tensor]]:
    """A copy in training, its layers, and two images of that shape. A failure inside is blamed on its layer."""
    model = copied(model).float().train()
    layers = Layers(model)
    with torch.enable_grad(), torch_stream(0, "check"), keeping_activations():
        try:
            yield model, layers, torch.rand(2, *shape, device=next(model.parameters()).device, requires_grad=True)
        except (InputError, MemoryError):
            raise
        except Exception as error:
            raise InputError(
                f"The model cannot take images of shape {shape}: {layers.place or 'its transform, output or loss'} "
                f"fails ({describe(error)}). Check its channels, its depth and the size."
            ) from error


def check_segmenter(task: Task, labels: int = 1, *, inverting: bool = False) -> list[str]:
    """Refuse a model that cannot learn masks with labels up to `labels`, and list all that is found wrong with it.

    What bars only the inversion is returned, or counts as wrong too if `inverting`.
    """
    check_parts(task.model)
    problems, obstacles, size = [], [], task.image_shape[1:]
    with trying(task.model, task.image_shape) as (model, layers, images):
        logits = dataclasses.replace(task, model=model).logits(images)
        if not isinstance(logits, Tensor):
            refuse([f"it returns a {type(logits).__name__}. Use make_task, or give the Task a select."])
        if logits.ndim != 4 or len(logits) != 2 or logits.shape[2:] != size:
            problems.append(
                f"for images of shape {tuple(images.shape)} it returns shape {tuple(logits.shape)}. It must return "
                "(images, outputs, height, width) logits, or a half, a quarter or less of that height and width. Pad "
                "or resize them in the model."
            )
        elif logits.shape[1] < labels:
            problems.append(
                f"the masks hold labels up to {labels}, and it has {logits.shape[1]} output(s). Give a model with an "
                "output for each label, or masks of 0 and 1."
            )
        loss = logits.mean() if problems else task.loss(logits, images.detach()[:, :1].round())
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            refuse([*problems, "its loss is not one number. Return the mean over the batch, as a tensor."])
        if not loss.requires_grad:
            refuse([*problems, "its loss has no gradient. Return logits that are not detached or rounded."])
        obstacles += [f"{name} sees one value a channel, so it needs two images." for name in layers.needing_company]
        if not images.is_meta:
            trained = [images, *(value for value in model.parameters() if value.requires_grad)]
            obstacles += [f"{n} has no second derivative." for n in layers.without_second_derivative(loss, trained)]
    if inverting and obstacles:
        problems += [*obstacles[:-1], f"{obstacles[-1]} That bars only the inversion: --method unmix works."]
    refuse(problems)
    return obstacles
