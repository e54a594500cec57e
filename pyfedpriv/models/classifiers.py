"""The classifier of the FedLEx and PPFLex papers."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_POOLED = 7


def _halved(x: Tensor) -> Tensor:
    return functional.max_pool2d(x, 2, padding=1).relu()  # The same as ReLU first, on fewer values.


def _pooled(x: Tensor) -> Tensor:
    """Adaptive average pooling as matrix products, whose backward pass is faster, and repeatable on a GPU."""
    if x.shape[2:] == (_POOLED, _POOLED):
        return x
    down, across = (
        functional.adaptive_avg_pool1d(torch.eye(side, dtype=x.dtype, device=x.device), _POOLED) for side in x.shape[2:]
    )
    if x.shape[2:].numel() > 100:  # Past this, one product for both axes costs more than one for each.
        return down.T @ x @ across
    return x.flatten(2).flatten(0, 1) @ torch.kron(down, across)


class TwoCNN(nn.Module):
    """Takes images of any size from 8 pixels. With three channels and 43 classes it has 1,681,899 parameters."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, 32, 5, padding=1)
        self.second = nn.Conv2d(32, 64, 5, padding=1)
        self.hidden = nn.Linear(64 * _POOLED**2, 512)
        self.head = nn.Linear(512, classes)
        for value in self.parameters():
            (nn.init.xavier_normal_ if value.ndim > 1 else nn.init.zeros_)(value)

    def forward(self, images: Tensor) -> Tensor:
        x = _pooled(_halved(self.second(_halved(self.first(images)))))
        return self.head(self.hidden(x.reshape(len(images), -1)).relu())
