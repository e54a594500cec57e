"""The user's recipe: a function `(model, images, labels)` that trains the model in place for one round."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from pathlib import Path

import torch
from torch import Tensor, nn

from ..core.apart import copied, plain_torch
from ..core.errors import InputError
from ..core.plugins import describe, load_function
from ..core.seeds import global_streams
from ..core.task import Recipe, Task


def recipe_title(task: Task) -> str:
    """How messages name the recipe. A sweep's worker has the file in a temporary folder, so the folder is left out."""
    return f"The training function {Path(task.about.get('train') or getattr(task.train, '__name__', 'train')).name}"


@contextmanager
def contained(title: str, seed: int) -> Iterator[None]:
    """Keep the user's code from our standard output, our random numbers, torch's modes and the process's exit."""
    threads = torch.get_num_threads()
    try:
        with redirect_stdout(sys.stderr), plain_torch(), global_streams(seed, "recipe"):
            yield
    except SystemExit as error:
        raise InputError(
            f"{title} calls sys.exit({error.code!r}). Let it return instead, and not read the command line."
        ) from error
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


def _origin(kind: type) -> tuple[str, str]:
    return Path(getattr(sys.modules.get(kind.__module__), "__file__", None) or "").name, kind.__qualname__


def load_recipe(reference: str, model: nn.Module) -> Recipe:
    """The function that FILE.py:FUNCTION names.

    Running its file defines the model's classes a second time, and `isinstance(layer, Block)` would then be false for
    every layer. So the function is given the model's own classes.
    """
    with contained(f"The file of {reference}", 0):
        function = load_function(reference)
    classes, names = (
        {_origin(type(layer)): type(layer) for layer in model.modules()},
        getattr(function, "__globals__", {}),
    )
    names.update({name: classes.get(_origin(kind), kind) for name, kind in names.items() if isinstance(kind, type)})
    return function


def _place(error: Exception) -> str:
    """The last line that ran in the file of the function that `call_recipe` called."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    users_frames = [frame for frame in frames if frame.filename == frames[0].filename]
    return f" at line {users_frames[-1].lineno} of {Path(users_frames[-1].filename).name}" if users_frames else ""


def call_recipe(task: Task, model: nn.Module, images: Tensor, labels: Tensor) -> object:
    """Hand the recipe a model and copies of the data, and return what it returns. Call it inside `contained`."""
    assert task.train
    images, labels = (
        images.detach().repeat(1, (task.about.get("channels") or 1) if images.shape[1] == 1 else 1, 1, 1),
        labels.detach().clone(),
    )
    kind = "float" if labels.is_floating_point() else "integer"
    given = f"images of shape {tuple(images.shape)} in 0..1 and {kind} labels of shape {tuple(labels.shape)}"
    model.train()
    model.zero_grad()
    try:
        return task.train(model, images, labels)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"{recipe_title(task)} fails{_place(error)} ({describe(error)}). Make it work on {given}, both on "
            f"{images.device}."
        ) from error


def take_weights(task: Task, trained: nn.Module, model: nn.Module) -> None:
    """Copy what the recipe left in `trained` to `model`, whatever device and precision it left it in."""
    try:
        model.load_state_dict(trained.state_dict())
    except RuntimeError as error:
        raise InputError(
            f"{recipe_title(task)} adds, removes or reshapes the model's tensors, or leaves them without values. "
            "Build the whole model in its own function, and only train it here."
        ) from error


def run_recipe(
    task: Task, images: Tensor, labels: Tensor, around: Callable[[nn.Module], AbstractContextManager] = nullcontext
) -> None:
    """Train `task.model` for one round with `task.train`, on images (N, 1, H, W) in 0..1 and labels of that shape.

    The function works on a copy, of which only the weights and buffers come back. So it may move the model, freeze
    layers or add hooks, and the next round still starts clean. Its random numbers follow from one draw of torch's
    global generator, which is all that it takes from the caller's streams, even if it seeds them.
    `around` is given that copy, and is entered while the function runs.
    """
    with contained(recipe_title(task), int(torch.randint(2**62, (), device="cpu"))):
        with around(model := copied(task.model)):
            call_recipe(task, model, images, labels)
        take_weights(task, model, task.model)
