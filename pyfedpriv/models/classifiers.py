"""The classifier of the FedLEx and PPFLex papers."""

from torch import Tensor, nn
from torch.nn import functional


class TwoCNN(nn.Module):
    """Takes images of any size from 8 pixels. With three channels and 43 classes it has 1,681,899 parameters."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, 32, 5, padding=1)
        self.second = nn.Conv2d(32, 64, 5, padding=1)
        self.hidden = nn.Linear(64 * 7 * 7, 512)
        self.head = nn.Linear(512, classes)
        for value in self.parameters():
            (nn.init.xavier_normal_ if value.ndim > 1 else nn.init.zeros_)(value)

    def forward(self, images: Tensor) -> Tensor:
        x = images
        for convolution in (self.first, self.second):
            x = functional.max_pool2d(convolution(x), 2, padding=1).relu()  # The same as ReLU first, on fewer values.
        if x.shape[2:] != (7, 7):
            x = functional.adaptive_avg_pool2d(x, 7)
        return self.head(self.hidden(x.flatten(1)).relu())
