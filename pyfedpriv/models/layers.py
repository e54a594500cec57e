"""Which layer of a model is at work, so that a fault can be given its name."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves


def title(name: str, module: nn.Module) -> str:
    return f"{f'layer {name}' if name else 'the model itself'} ({type(module).__name__})"


class Layers:
    """Hooks into a model for good, so give it a copy. `place` is the layer at work, forwards or backwards."""

    def __init__(self, model: nn.Module) -> None:
        self._open: list[str] = []
        self._owners: dict[Node, str] = {}
        self._steps: list[tuple[str, Any, Any]] = []
        self.place: str | None = None
        self.needing_company: list[str] = []
        for name, module in model.named_modules():
            module.register_forward_pre_hook(partial(self._enter, title(name, module)))
            module.register_forward_hook(self._leave)

    def reset(self) -> None:
        self._open, self._owners, self._steps, self.place = [], {}, [], None

    def _enter(self, name: str, module: nn.Module, inputs: Any) -> None:
        self.claim(inputs, self._open[-1] if self._open else "the input's transform")
        self._open.append(name)
        self.place = name
        if isinstance(module, _BatchNorm) and module.training and inputs and inputs[0][0, 0].numel() == 1:
            self.needing_company.append(name)

    def _leave(self, module: nn.Module, inputs: Any, outputs: Any) -> None:
        self.claim(outputs, self._open.pop())
        self.place = self._open[-1] if self._open else None

    def claim(self, results: Any, name: str) -> None:
        """The operations behind these results that no inner layer has claimed are this one's."""
        nodes = [result.grad_fn for result in tree_leaves(results) if isinstance(result, Tensor)]
        while nodes:
            if (node := nodes.pop()) is not None and node not in self._owners:
                self._owners[node] = name
                nodes += [earlier for earlier, _ in node.next_functions]

    def without_second_derivative(self, loss: Tensor, inputs: list[Tensor]) -> list[str]:
        """Runs the backward pass, and then differentiates each of its operations.

        One that torch cannot differentiate either raises, or quietly cuts the graph.
        """
        self.claim(loss, "the loss")
        hooks = [node.register_prehook(partial(self._arrive, name)) for node, name in self._owners.items()]
        hooks += [node.register_hook(partial(self._note, name)) for node, name in self._owners.items()]
        torch.autograd.grad(loss, inputs, torch.ones_like(loss, requires_grad=True), True, True, allow_unused=True)
        for hook in hooks:
            hook.remove()
        self.place = None
        return list(dict.fromkeys(name for name, *step in reversed(self._steps) if not _differentiable(*step)))

    def _arrive(self, name: str, gradients: Any) -> None:
        self.place = name

    def _note(self, name: str, results: Any, sources: Any) -> None:
        self._steps.append((name, results, sources))


def _differentiable(results: Any, sources: Any) -> bool:
    sources = [source for source in sources if source is not None and source.requires_grad]
    results = [result for result in results if result is not None and result.any()]
    if not sources or not results:
        return True
    try:
        total = torch.stack([result.sum() for result in results]).sum()
        gradients = torch.autograd.grad(total, sources, retain_graph=True, allow_unused=True)
    except RuntimeError:
        return False
    return any(gradient is not None for gradient in gradients)
