"""Each kernel against torch, as a model of one or two layers. test_engines.py tests whole models."""

from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from pyfedpriv import Inversion, Task
from pyfedpriv.attacks.inversion.cpu.matching import LayerPasses
from pyfedpriv.attacks.inversion.engines.convolutions import convolve
from pyfedpriv.attacks.inversion.engines.planned.engine import Plan
from pyfedpriv.attacks.inversion.engines.planned.layers import layers
from pyfedpriv.attacks.inversion.engines.planned.tracing import trace
from pyfedpriv.attacks.inversion.engines.switches import Switches
from pyfedpriv.attacks.inversion.objective import Objective

PRIORS = 3
# Each takes whole priors; one prior is shared; every prior is shared.
THREADS = st.sampled_from([1, 2, 9])


class Calls(nn.Module):
    """A function of the image and of some layers."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def randomised(model):
    torch.manual_seed(0)
    for name, value in model.state_dict().items():
        if value.is_floating_point():
            value.normal_(std=value[0].numel() ** -0.5)
            if name.endswith("running_var"):
                value.abs_().add_(0.5)
    return model


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-4 * max(1, float(expected.abs().max())))


def assert_like_torch(model, images, kinds, threads=1):
    """Outputs and both gradients, with shared weights and then with the last prior's read from a row of its own."""
    found = layers(trace(model, images))
    assert " ".join(type(layer).__name__ for layer, _ in found) == kinds
    x, weights = images.clone().requires_grad_(), dict(model.named_parameters())
    outputs = [model(image[None]) for image in x]
    slope = torch.randn_like(torch.cat(outputs))
    (to_x,) = torch.autograd.grad(torch.cat(outputs), x, slope, retain_graph=True)
    last = torch.autograd.grad(outputs[-1], list(weights.values()), slope[-1:])
    objective = Objective(Task(model, images.shape[1:]), dict(zip(weights, last, strict=True)), Inversion())
    switches = Switches()
    with mock.patch("torch.get_num_threads", return_value=threads):
        plan = Plan(objective, images, switches)
    for name, checked in {"first": slice(None), "moved": -1}.items():
        x = images.clone().requires_grad_()
        output = plan.logits(x, name)
        assert_close(output.detach()[checked], torch.cat(outputs).detach()[checked])
        assert_close(torch.autograd.grad(output, x, slope)[0][checked], to_x[checked])
        if name == "first":
            assert_close(plan.parameters.rows[-1], torch.cat([target.flatten() for target in plan.targets]))
            plan.parameters.rows.zero_()[-1] = plan.parameters.origin
            switches.replay()


def images(*shape):
    return torch.randn((PRIORS, *shape), generator=torch.Generator().manual_seed(1))


CHANNELS = st.tuples(st.integers(1, 35), st.integers(1, 35))
GEOMETRY = {
    "kernel": st.sampled_from([(1, 1), (2, 2), (3, 3), (1, 3), (4, 3)]),
    "stride": st.integers(1, 3),
    "padding": st.integers(0, 2),
    "dilation": st.integers(1, 2),
    "transposed": st.booleans(),
    "size": st.tuples(st.integers(7, 21), st.integers(7, 35)),
}


@given(CHANNELS, st.tuples(st.integers(3, 23), st.integers(3, 23)), st.integers(0, 3), st.booleans(), THREADS)
@example((141, 203), (7, 9), 1, False, 1)  # Several runs of channels.
@example((9, 33), (45, 47), 1, True, 2)  # Several blocks of tiles.
def test_3x3_convolution(channels, size, padding, bias, threads):
    model = randomised(nn.Conv2d(*channels, 3, padding=padding, bias=bias))
    assert_like_torch(model, images(channels[0], *size), "Conv", threads)


@given(channels=CHANNELS, threads=THREADS, **GEOMETRY)
@example(channels=(3, 2), threads=1, kernel=(3, 3), stride=3, padding=1, dilation=1, transposed=False, size=(1, 2))
def test_any_convolution(channels, threads, size, kernel, stride, padding, dilation, transposed):
    extra = {"output_padding": stride - 1} if transposed else {}
    kind = nn.ConvTranspose2d if transposed else nn.Conv2d
    model = randomised(kind(*channels, kernel, stride, padding, dilation=dilation, **extra))
    assert_like_torch(model, images(channels[0], *size), "Conv", threads)


@given(st.integers(1, 5), st.integers(1, 12), st.tuples(st.integers(3, 19), st.integers(3, 19)), THREADS)
def test_group_normalisation(groups, each, size, threads):
    model = randomised(nn.Sequential(nn.GroupNorm(groups, groups * each), nn.LeakyReLU(0.2)))
    assert_like_torch(model, images(groups * each, *size) + 50, "Norm", threads)


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize(
    ("training", "activation", "kinds"),
    [
        (True, nn.ReLU, "Conv Norm"),
        (False, nn.ReLU, "Conv"),
        (False, nn.Identity, "Conv"),
        (False, nn.LeakyReLU, "Conv Norm"),
    ],
)
def test_stored_statistics_fold_into_the_convolution(kernel, training, activation, kinds):
    model = nn.Sequential(nn.Conv2d(3, 10, kernel, padding="same"), nn.BatchNorm2d(10), activation())
    model = randomised(model).train(training)
    model[1].weight.data.uniform_(0.5, 2)[::2] *= -1
    assert_like_torch(model, images(3, 13, 10), kinds)


def test_a_weight_of_zero_is_not_folded():
    model = randomised(nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ReLU())).eval()
    model[1].weight.data[2] = 0
    assert_like_torch(model, images(3, 13, 10), "Conv Norm")


def test_a_convolution_with_a_second_use_is_not_folded():
    model = Calls(lambda x, conv, norm: norm(y := conv(x)).relu() + y, nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5))
    assert_like_torch(randomised(model).eval(), images(3, 13, 10), "Conv Norm Add")


@given(st.integers(2, 13), st.integers(2, 13), THREADS)
def test_pooling_breaks_ties_as_torch_does(height, width, threads):
    model = randomised(nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(9, 2, 1)))
    assert_like_torch(model, images(9, height, width).round(), "Pool Conv", threads)


@pytest.mark.parametrize("how", [{"mode": "nearest"}, {"mode": "bilinear", "align_corners": True}, {"mode": "bicubic"}])
@pytest.mark.parametrize("size", [{"scale_factor": (2, 1.3)}, {"size": (3, 11)}])
def test_resampling(how, size):
    model = randomised(nn.Sequential(nn.Upsample(**size, **how), nn.Conv2d(9, 2, 1)))
    assert_like_torch(model, images(9, 7, 5), "Resample Conv", threads=2)


def test_concatenations_that_leave_gaps_between_channels():
    def function(x, one, norm, two, three):
        joined = torch.cat([x, one(x), x], 1)
        return three(torch.cat([norm(joined), joined + two(joined)], dim=1))

    model = Calls(function, nn.Conv2d(3, 9, 1), nn.GroupNorm(3, 15), nn.Conv2d(15, 15, 1), nn.Conv2d(30, 2, 3))
    kinds = "Conv Concatenate Norm Conv Add Concatenate Conv"
    assert_like_torch(randomised(model), images(3, 9, 10), kinds)


def test_matching_a_layer_that_is_cut_into_pieces():
    sizes = [5, 140_001, 3]
    rows, factors = images(sum(sizes)), images(len(sizes), 2)
    target, origin = rows[0] + rows[1], rows[2].flip(0)
    passes, parts = LayerPasses(target, sizes), list(zip(rows.split(sizes, 1), target.split(sizes), strict=True))
    sums = [torch.stack([g * g, g * t, (g - t) ** 2], 1).double().sum(2) for g, t in parts]
    torch.testing.assert_close(passes.sums(rows), torch.stack(sums, 1), rtol=1e-4, atol=1e-3)
    combined = [f[:, :1] * g + f[:, 1:] * t for f, (g, t) in zip(factors.unbind(1), parts, strict=True)]
    passes.combine(rows, factors, origin)
    assert_close(rows, torch.cat(combined, 1) + origin)


def test_other_calls_run_in_torch():
    def function(x, depthwise, last):
        first, second = depthwise(x).chunk(2, 1)
        return last(functional.pad(first.mul(second > 0).tanh_() * second.mean((2, 3), True), (0, 1)))

    model = Calls(function, nn.Conv2d(6, 6, 3, groups=6), nn.Conv2d(3, 2, 3))
    assert_like_torch(randomised(model), images(6, 9, 10), "Call " * 8 + "Conv")


@given(channels=st.tuples(st.integers(1, 5), st.integers(1, 5)), groups=st.integers(1, 2), **GEOMETRY)
def test_grouped_convolution_as_on_a_gpu(channels, groups, size, kernel, stride, padding, dilation, transposed):
    extra = stride - 1 if transposed else None

    def one(x, w, b):
        if transposed:
            return functional.conv_transpose2d(x, w, b, stride, padding, extra, groups, dilation)
        return functional.conv2d(x, w, b, stride, padding, dilation, groups)

    rows, columns = channels[:: 1 if transposed else -1]
    shapes = (groups * channels[0], *size), (groups * rows, columns, *kernel), (groups * channels[1],)
    inputs = [images(*shape).requires_grad_() for shape in shapes]
    found = convolve(*inputs, stride, padding, dilation, groups, extra)
    expected = torch.stack([one(*own) for own in zip(*inputs, strict=True)])
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    slope = torch.randn_like(expected)
    gradients = (torch.autograd.grad(value, inputs, slope) for value in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=2e-3)
