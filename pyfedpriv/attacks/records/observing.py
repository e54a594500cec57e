"""Noting what a training function shows the model in each step: the first image of the batch, and its mask.

A model never sees its labels. But any loss falls as the output for the right label rises, so the gradient at the
outputs gives the masks away, however the recipe has turned or cut them.
"""

from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ...core.apart import copied
from ...core.errors import InputError
from ...core.task import Task
from ...models.outputs import Selection
from ...models.recipes import call_recipe, recipe_title

_MARK = "_observed_by_pyfedpriv"  # An attribute of the model, which any copy that the recipe makes has too.
_UNDECIDED = 0.5  # An output at which every loss has a gradient, be it read as a logit or as a probability.


class _Enough(BaseException):
    """Ends a replay from inside it. It is no Exception, so that the recipe's own handlers let it pass."""


class _Steps(TorchFunctionMode):
    """The steps of one replay. As a mode it also watches small logits being enlarged, as their mask is of full size."""

    def __init__(self, task: Task, most: int) -> None:
        super().__init__()
        self._select, self._most = task.select, most
        self.noted: dict[int, tuple[Tensor, Tensor]] = {}  # By step: the image, and the gradient at its logits.
        self._latest: tuple[int, Tensor, torch.Size] | None = None  # The step, its image, and its logits' shape.

    def watch(self, inputs: Tensor, outputs: Any) -> None:
        logits = self._select.part(outputs) if isinstance(self._select, Selection) else self._select(outputs)
        if logits._base is not None and all(logits is not output for output in tree_leaves(outputs)):
            logits = logits._base  # The task made this view, and the recipe's loss starts from its base.
        if logits.requires_grad and len(inputs):  # Opacus may draw an empty batch.
            step, image = self._latest[0] + 1 if self._latest else 0, inputs[0].detach().float().clone()
            self._latest = step, image, self._planes(logits).shape
            logits.register_hook(lambda slopes: self._note(step, image, self._planes(slopes)))

    def _planes(self, logits: Tensor) -> Tensor:
        return self._select.planes(logits) if isinstance(self._select, Selection) else logits

    def _note(self, step: int, image: Tensor, slopes: Tensor) -> None:
        self.noted.setdefault(step, (image, slopes[0]))
        if len(self.noted) >= self._most:
            raise _Enough

    def _note_enlarged(self, small: torch.Size, slopes: Tensor) -> None:
        if self._latest and small == self._latest[2] and slopes.shape[2:] == self._latest[1].shape[1:]:
            self._note(*self._latest[:2], slopes)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        if func is functional.interpolate and output.requires_grad:
            output.register_hook(partial(self._note_enlarged, args[0].shape))
        return output


class RecipeObserver:
    """Replays a task's recipe, at first with a stand-in for the model's forward pass, which computes nothing.

    A recipe that needs the real one gets it from then on. Opacus does, as it hooks into the layers, and so does a
    model that is given the labels and returns its own loss.
    """

    def __init__(self, task: Task) -> None:
        self._task = task
        self._stand_in: nn.Module | None = copied(task.model)
        forward, weights = self._stand_in.forward, list(self._stand_in.parameters())
        outputs_for = cache(torch.no_grad()(lambda shape: forward(weights[0].new_zeros(shape))))

        def stand_in(inputs: Tensor) -> Any:
            weight = next(value for value in reversed(weights) if value.requires_grad)  # The recipe may freeze some.
            trained = 0 * weight.flatten()[0].nan_to_num()  # So that the optimiser has something to do.
            like = outputs_for(inputs.shape)
            outputs = tree_map_only(Tensor, lambda output: torch.full_like(output, _UNDECIDED) + trained, like)
            self._steps.watch(inputs, outputs)
            return outputs

        self._stand_in.forward = stand_in

    def replay(self, image: Tensor, label: Tensor, size: int, steps: int) -> list[tuple[Tensor, Tensor]]:
        """What the first steps show, for a client that holds only copies of this example."""
        if self._stand_in is not None:
            with suppress(InputError):
                return self._replay(self._stand_in, image, label, size, steps)
            self._stand_in = None
        model = copied(self._task.model)
        setattr(model, _MARK, True)
        with register_module_forward_hook(self._after_forward, with_kwargs=True):
            return self._replay(model, image, label, size, steps)

    def _after_forward(self, module: nn.Module, arguments: Any, named: Any, outputs: Any) -> Any:
        if _MARK not in vars(module):
            return outputs

        def undecided(output: Tensor) -> Tensor:
            """A sure answer would have no gradient. The layers still get theirs, and a loss keeps its value."""
            return output - output.detach() + _UNDECIDED if output.ndim > 1 and output.requires_grad else output

        inputs = next(value for value in tree_leaves((arguments, named)) if getattr(value, "ndim", 0) == 4)
        self._steps.watch(inputs, outputs)
        return tree_map_only(Tensor, undecided, outputs)

    def _replay(
        self, model: nn.Module, image: Tensor, label: Tensor, size: int, steps: int
    ) -> list[tuple[Tensor, Tensor]]:
        self._steps = _Steps(self._task, steps)
        with suppress(_Enough), ExitStack() as stack:
            if getattr(self._task.select, "zoom", None):
                stack.enter_context(self._steps)
            call_recipe(self._task, model, image.expand(size, *image.shape), label.expand(size, *label.shape))
        if not self._steps.noted:
            raise InputError(
                f"{recipe_title(self._task)} trains without calling the model as model(images), so records cannot "
                "see what it shows the model. Call it so, or leave out --train."
            )
        noted = self._steps.noted.values()
        return [(inputs, self._mask(slope, inputs.shape[1:]) if label.ndim else label) for inputs, slope in noted]

    def _mask(self, slope: Tensor, size: torch.Size) -> Tensor:
        """Output 0 stands for the background if the model has one for it, and otherwise for label 1."""
        slope = slope.reshape(-1, *slope.shape[-2:])
        if slope.shape[1:] != size and getattr(self._task.select, "zoom", None):  # The recipe shrinks the masks.
            slope = functional.interpolate(slope[None], size)[0]
        lowest, output = slope.min(0, keepdim=True)
        background = getattr(getattr(self._task.loss, "head", None), "background", len(slope) > 1)
        return (output if background else (output + 1) * (lowest < 0)).to(torch.int8)
