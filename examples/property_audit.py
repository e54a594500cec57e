"""Did a client's photographs show day or night? A property audit of a colour classifier, from two Datasets.

    python examples/property_audit.py

The pictures here are made up, so that it runs with no download. Any Dataset of (image, class number) takes their place.
"""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import pyfedpriv


def photographs(light: float, count: int) -> TensorDataset:
    """Noisy pictures with a red, green or blue square, whose colour is the label."""
    labels, images = torch.randint(3, (count,)), 0.5 * torch.rand(count, 3, 16, 16)
    images[torch.arange(count), labels, 4:12, 4:12] += 0.5
    return TensorDataset(images * light * (0.8 + 0.2 * torch.rand(count, 1, 1, 1)), labels)


def train(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    """One round of a client."""
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    for batch in torch.randperm(len(images)).split(10):
        optimiser.zero_grad()
        functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimiser.step()


def main() -> pyfedpriv.Result:
    torch.manual_seed(0)
    blocks = [(nn.Conv2d(inputs, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for inputs in (3, 8)]
    model = nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(8 * 4 * 4, 3))

    # The client trains at night, and sends its weights.
    trained = copy.deepcopy(model)
    train(trained, *photographs(0.4, 100).tensors)

    # The observer has the model, the training function, and other photographs of both kinds.
    priors = pyfedpriv.read_priors({"day": photographs(1.0, 400), "night": photographs(0.4, 400)})
    task = pyfedpriv.make_task(model, priors, train=train)
    update = pyfedpriv.read_update(model, model.state_dict(), trained.state_dict())
    return pyfedpriv.attack(task, update, priors, pyfedpriv.Unmixing(replays=16))


if __name__ == "__main__":
    result = main()
    print(result.summary, result.verdicts)
