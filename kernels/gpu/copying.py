"""Moving values between torch's tensors and the kernels' layouts, for which torch's own kernels serve."""

import torch
from torch import Tensor


def gather(source: Tensor, places: Tensor, result: Tensor) -> Tensor:
    """result = source[places], for vectors."""
    return torch.index_select(source, 0, places, out=result)


def copy_planes(memory: Tensor, values: Tensor, reading: bool) -> None:
    """Between a buffer's `memory` and (copies, batch, channels, height, width)."""
    channels, padding = memory.flatten(4).tensor_split([values.shape[2]], 4)
    if reading:
        values.copy_(channels.movedim(4, 2))
    else:
        padding.zero_()
        channels.copy_(values.movedim(2, 4))
