"""Per-image gradients of layers that the rules miss, or would get wrong."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from pyfedpriv import Task, Update
from pyfedpriv.attacks.per_sample.by_rules import ImageGradients
from pyfedpriv.attacks.records.gradients import gradients_at
from pyfedpriv.attacks.unmixing.probe import Probe
from pyfedpriv.core.update import snapshot
from pyfedpriv.data.candidates import Batch
from pyfedpriv.shadow.features import as_matrix

CPU = torch.device("cpu")


class Standardised(nn.Conv2d):
    def forward(self, x):
        weight = functional.layer_norm(self.weight, self.weight.shape[1:])
        return functional.conv2d(x, weight, self.bias, padding=1)


class Layer(nn.Module):
    """Applies a function of a module and the activations."""

    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, x):
        return self.function(self.inner, x)


def conv():
    return nn.Conv2d(4, 4, 3, padding=1)


def attend(attention, x):
    tokens = x.flatten(2).permute(2, 0, 1)
    return attention(tokens, tokens, tokens)[0].permute(1, 2, 0).reshape(x.shape)


def without_cudnn(layer, x):
    with torch.backends.cudnn.flags(enabled=False):
        return layer(x)


# Each layer, and whether the rules read it.
LAYERS = {
    "standardised": (lambda: Standardised(4, 4, 3), False),
    "weight_norm": (lambda: parametrizations.weight_norm(conv()), False),
    "older weight_norm": (lambda: nn.utils.weight_norm(conv()), False),
    "attention": (lambda: Layer(nn.MultiheadAttention(4, 2), attend), False),
    "position table": (lambda: Layer(nn.ParameterList([torch.randn(1, 4, 6, 6)]), lambda p, x: x + p[0]), False),
    "conv1d": (lambda: Layer(nn.Conv1d(4, 4, 1), lambda f, x: f(x.flatten(2)).view(x.shape)), False),
    "also used by hand": (lambda: Layer(conv(), lambda f, x: f(x) + x * f.weight.sum()), False),
    "batch second": (lambda: Layer(nn.Linear(6, 6), lambda f, x: f(x.transpose(0, 1)).transpose(0, 1)), False),
    "windows": (lambda: Layer(nn.Linear(6, 6), lambda f, x: f(x.reshape(-1, 3, 6)).view(x.shape)), True),
    "cudnn flags": (lambda: Layer(conv(), without_cudnn), True),
    "reentrant": (lambda: Layer(conv(), lambda f, x: checkpoint(f, x, use_reentrant=True)), True),
    "not reentrant": (lambda: Layer(conv(), lambda f, x: checkpoint(f, x, use_reentrant=False)), True),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")


def around(layer, norm):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), layer(), norm, nn.Tanh(), nn.Conv2d(4, 1, 1))
    return Task(model, (1, 6, 6)), torch.rand(4, 1, 6, 6), torch.rand(4, 1, 6, 6).round()


def stepped(task, images, labels):
    """The update of one step at a rate of 1."""
    before = snapshot(task.model)
    task.model.zero_grad()
    task.loss(task.model(images), labels).backward()
    return Update(before, {name: before[name] - value.grad for name, value in task.model.named_parameters()})


@pytest.mark.parametrize("kind", LAYERS)
def test_records_reads_every_weight_as_autograd_does(kind):
    task, images, labels = around(LAYERS[kind][0], nn.GroupNorm(2, 4))
    gradients = gradients_at(task, stepped(task, images, labels), [(images, labels)], [{}], 1, CPU)
    change = stepped(task, images[2:3], labels[2:3]).difference(task.model)
    assert gradients.means.keys() == {name for name, value in change.items() if value.ndim > 1}
    for name, rows in gradients.means.items():
        torch.testing.assert_close(rows[2], change[name].flatten())
    assert "apply" not in vars(CheckpointFunction)


@pytest.mark.parametrize("kind", LAYERS)
def test_unmixings_rows_add_up_to_a_step_through_batch_norm(kind):
    layer, by_rules = LAYERS[kind]
    task, images, labels = around(layer, nn.BatchNorm2d(4))
    probe = Probe(task, update := stepped(task, images, labels), CPU)
    assert set(probe.watched) == {name for name, value in update.sent.items() if value.ndim > 1}
    assert {name[0] for name in probe._plain.general} == (set() if by_rules else {"1"})
    effects = probe(Batch(images[:, 0].numpy(), labels[:, 0].numpy()))
    torch.testing.assert_close(effects.weights.mean(0), probe.read(update).weights)


def test_clients_in_one_pass_get_their_own_rows():
    task, images, labels = around(LAYERS["standardised"][0], nn.BatchNorm2d(4, track_running_stats=False))
    gradients = ImageGradients(task, ["1.weight"], [])
    gradients.check(task.image_shape)
    together, apart = gradients(images, labels, 2)[0], gradients(images[1::2], labels[1::2])[0]
    torch.testing.assert_close(together["1.weight"][1::2], apart["1.weight"])


def test_records_reads_a_model_that_trains_only_its_biases():
    task, images, labels = around(conv, nn.Identity())
    update, change = stepped(task, images, labels), stepped(task, images[:1], labels[:1]).difference(task.model)
    for name, value in task.model.named_parameters():
        value.requires_grad_(name.endswith("bias"))
    gradients = gradients_at(task, update, [(images, labels)], [{}], 1, CPU)
    torch.testing.assert_close(gradients.means["1.bias"][0], change["1.bias"])


def test_a_long_table_is_whitened_as_a_matrix():
    assert as_matrix(torch.zeros(1, 64, 768)).shape == (64, 768)
    assert as_matrix(torch.zeros(8, 64, 3, 3)).shape == (8, 576)
