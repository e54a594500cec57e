"""A recorded model as one program for many copies."""

from collections.abc import Collection

import torch
from torch import Tensor

from ..core.update import State
from ..kernels import kernels_for
from .layers import Conv, layers
from .parameters import Layout, Rows
from .passes import Passes
from .per_sample import SampleGradients
from .tracing import Call, Trace, UnsupportedError

# Calls left to torch, for each convolution of ours. Each costs two changes of layout, and past this they eat the gain.
_MOST_TORCH_CALLS = 3


def kernels_name(device: torch.device) -> str:
    """What results call our kernels."""
    return "Triton kernels" if device.type == "cuda" else "CPU kernels"


class Plan:
    """Make the rows that you need, `add_passes` that use them, and `link`. Then the rows have memory, and passes run.

    `variables` are the model's tensors that the trace took for such, and the `trained` ones have gradients. They are
    `steady` if they will stay near their present values. Without `kernels`, torch runs every call.
    """

    def __init__(
        self,
        trace: Trace,
        variables: State,
        trained: Collection[str],
        copies: int,
        device: torch.device,
        *,
        steady: bool = False,
        kernels: bool = True,
    ) -> None:
        self.trace = trace
        self.layout = Layout(variables, trained)
        convolutions = (call for call in trace.calls if call.function in (torch.conv2d, torch.conv_transpose2d))
        self.kernels = kernels_for(device, [call.outputs[0].shape for call in convolutions])
        self.program = self.kernels.Program(copies, device)
        self._layers = layers(trace, variables.values(), kernels=kernels, folds=self.program.folds, steady=steady)

    def require_mostly_kernels(self) -> None:
        """Refuse a model that torch would run faster by itself."""
        kinds = [type(layer) for layer, _ in self._layers]
        if kinds.count(Call) > _MOST_TORCH_CALLS * kinds.count(Conv):
            raise UnsupportedError(f"{kinds.count(Call)} of the model's {len(kinds)} layers have no kernel")

    def weights(self, shared: bool = False) -> Rows:
        return Rows(self.layout, self.program, shared=shared)

    def gradients(self) -> Rows:
        return Rows(self.layout, self.program, trained_only=True)

    def sample_gradients(self, entries: State) -> SampleGradients:
        return SampleGradients(self.layout, self.program, self.trace.images.shape[0], entries)

    def add_passes(
        self,
        name: str,
        weights: Rows,
        gradients: Rows | SampleGradients | None,
        *,
        to_images: bool = False,
        keeps_choices: bool = False,
        replayed: Passes | None = None,
        observed: Collection[Tensor] = (),
    ) -> Passes:
        """A forward pass at the `weights`, and a backward pass to the `gradients` and, if asked, `to_images`.

        Passes must run in the order in which they were added. ReLU and pooling follow the choices of the `replayed`
        ones, which need `keeps_choices`. Normalisations whose weights are `observed` give each picture's moments.
        """
        passes = Passes(
            name,
            self.kernels,
            self.program,
            self.trace,
            weights,
            gradients,
            to_images=to_images,
            keeps_choices=keeps_choices,
            replayed=replayed,
            observed=observed,
        )
        passes.build(self._layers)
        return passes

    def link(self) -> None:
        self.program.link()
