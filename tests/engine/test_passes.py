"""Each kernel of both sides against torch, as a model of one or two layers."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sides import guard_bands, kernels_of
from torch import nn
from torch.nn import functional

from pyfedpriv.core.devices import tensor_float
from pyfedpriv.engine.grouped import convolve
from pyfedpriv.engine.layers import layers
from pyfedpriv.engine.plan import Plan
from pyfedpriv.engine.tracing import trace
from pyfedpriv.engine.training.recording import named_tensors

# Each takes whole copies; one copy is shared; every copy is shared.
THREADS = st.sampled_from([1, 2, 9])
BATCHES = st.sampled_from([1, 3])
both_sides = pytest.mark.parametrize("side", ["cpu", "gpu"])


class Calls(nn.Module):
    """A function of the image and of some layers."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def randomised(model, seed=0):
    torch.manual_seed(seed)
    for name, value in model.state_dict().items():
        if value.is_floating_point():
            value.normal_(std=value[0].numel() ** -0.5)
            if name.endswith("running_var"):
                value.abs_().add_(0.5)
    return model


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def assert_close(result, expected, tolerance=2e-4):
    size = max(1, float(expected.detach().abs().max()))
    torch.testing.assert_close(result, expected.detach(), rtol=5 * tolerance, atol=tolerance * size)


def planned(model, images, trained=None, steady=False):
    variables = {name: value for name, value in named_tensors(model).items() if value.is_floating_point()}
    recorded = trace(model, images[0], variables.values())
    trained = trained or dict(model.named_parameters())
    return Plan(recorded, variables, trained, len(images), images.device, steady=steady)


@tensor_float(False)
def assert_like_torch(model, shape, kinds, side="cpu", threads=1, steady=False, images=noise, dtype=torch.float32):
    """Outputs, running statistics and both gradients of a few copies, whose weights differ unless `steady`."""
    tolerance = 2e-4 if dtype == torch.float32 else 4e-3
    with kernels_of(side, dtype) as device, mock.patch("torch.get_num_threads", return_value=threads):
        x = images(3 if side == "cpu" else 2, *shape).to(device)
        models = [copy.deepcopy(model) if steady else randomised(copy.deepcopy(model), seed) for seed in range(len(x))]
        plan = planned(model.to(device), x, steady=steady)
        if side == "cpu":
            assert (
                " ".join(type(layer).__name__ for layer, _ in layers(plan.trace, model.parameters(), steady=steady))
                == kinds
            )
        weights, gradients = plan.weights(), plan.gradients()
        passes = plan.add_passes("test", weights, gradients, to_images=True)
        plan.link()
        for row, own in zip(weights.memory, models, strict=True):
            for name, positions in plan.layout.positions.items():
                row[positions] = own.state_dict()[name].to(device)
        (outputs,) = passes.forward(x)
        slopes = noise(*outputs.shape).to(device) * 1e-7  # Float16 has no room for these, unless they are scaled.
        to_x = passes.backward([slopes])
    for index, own in enumerate(models):
        leaf, parameters = x[index].clone().requires_grad_(), dict(own.to(device).named_parameters())
        expected = own(leaf)
        of_x, *of_weights = torch.autograd.grad(expected, [leaf, *parameters.values()], slopes[index] * 1e7)
        assert_close(outputs[index], expected, tolerance)
        assert_close(to_x[index] * 1e7, of_x, tolerance)
        arranged = [plan.layout.arranged(*item).flatten() for item in zip(parameters, of_weights, strict=True)]
        assert_close(gradients.memory[index] * 1e7, torch.cat(arranged), tolerance)  # With zeros as padding.
        for name, values in weights.state(index).items():
            assert_close(values, own.state_dict()[name], tolerance)


CHANNELS = st.tuples(st.integers(1, 35), st.integers(1, 35))
GEOMETRY = {
    "kernel": st.sampled_from([(1, 1), (2, 2), (3, 3), (1, 3), (4, 3)]),
    "stride": st.integers(1, 3),
    "padding": st.integers(0, 2),
    "dilation": st.integers(1, 2),
    "transposed": st.booleans(),
    "size": st.tuples(st.integers(7, 21), st.integers(7, 35)),
}


@given(CHANNELS, st.tuples(st.integers(3, 23), st.integers(3, 23)), st.integers(0, 3), st.booleans(), BATCHES, THREADS)
@example((141, 203), (7, 9), 1, False, 1, 1)  # Several runs of channels.
@example((9, 33), (45, 47), 1, True, 2, 2)  # Several blocks of tiles.
def test_3x3_convolution(channels, size, padding, bias, batch, threads):
    model = nn.Conv2d(*channels, 3, padding=padding, bias=bias)
    assert_like_torch(model, (batch, channels[0], *size), "Conv", threads=threads)


def convolution(channels, kernel, stride, padding, dilation, transposed):
    extra = {"output_padding": stride - 1} if transposed else {}
    return (nn.ConvTranspose2d if transposed else nn.Conv2d)(
        *channels, kernel, stride, padding, dilation=dilation, **extra
    )


@given(channels=CHANNELS, batch=BATCHES, threads=THREADS, **GEOMETRY)
@example(
    channels=(3, 2), batch=1, threads=1, kernel=(3, 3), stride=3, padding=1, dilation=1, transposed=False, size=(1, 2)
)
def test_any_convolution(channels, batch, threads, size, **geometry):
    assert_like_torch(convolution(channels, **geometry), (batch, channels[0], *size), "Conv", threads=threads)


@pytest.mark.parametrize(
    ("channels", "shape", "geometry", "dtype"),
    [
        ((17, 33), (2, 9, 8), (3, 1, 1, 1, False), torch.float32),
        ((64, 128), (1, 5, 3), ((1, 3), 1, 2, 2, False), torch.float16),
        ((3, 2), (3, 7, 6), (1, 2, 0, 1, False), torch.float32),  # Three of its phases have no tap.
        ((3, 2), (1, 1, 2), (3, 3, 1, 1, False), torch.float32),  # Most have no pixel.
        ((20, 5), (2, 4, 5), ((4, 3), 2, 1, 1, True), torch.float16),
        ((2, 3), (1, 47, 45), (1, 1, 0, 1, False), torch.float32),  # The weight gradient has two segments.
    ],
)
def test_convolutions_on_tensor_cores(channels, shape, geometry, dtype):
    batch, *size = shape
    assert_like_torch(convolution(channels, *geometry), (batch, channels[0], *size), "Conv", "gpu", dtype=dtype)


@given(st.integers(1, 5), st.integers(1, 12), st.tuples(st.integers(3, 19), st.integers(3, 19)), BATCHES, THREADS)
@settings(max_examples=15)
def test_group_normalisation(groups, size, sides, batch, threads):
    norm, shape = nn.GroupNorm(groups, groups * size), (batch, groups * size, *sides)
    assert_like_torch(nn.Sequential(norm, nn.LeakyReLU(0.2)), shape, "Norm", threads=threads)
    # Far from zero the variance must not cancel. There, some ReLU would round to the other side.
    assert_like_torch(norm, shape, "Norm", threads=threads, images=lambda *shape: noise(*shape) + 50)


NORMS = {
    "batch": lambda: nn.BatchNorm2d(21, momentum=0.3),
    "stored": lambda: nn.BatchNorm2d(21).eval(),
    "group": lambda: nn.GroupNorm(3, 21),
    "instance": lambda: nn.InstanceNorm2d(21, affine=True),
}


@both_sides
@pytest.mark.parametrize("norm", NORMS)
def test_normalisation_with_a_residual_sum_and_its_relu(side, norm):
    model = Calls(lambda x, norm: functional.leaky_relu(norm(x) + x, 0.1), NORMS[norm]())
    assert_like_torch(model, (2, 21, 9, 8), "Norm", side, threads=2)


@both_sides
def test_sums_without_a_normalisation_or_without_a_relu(side):
    def function(x, one, norm):
        y = (one(x) + x).relu()
        return norm(y) + x + y

    model = Calls(function, nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
    assert_like_torch(model, (2, 3, 5, 7), "Conv Norm Norm Add", side)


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
    assert_like_torch(model, (2, 3, 13, 10), kinds, steady=True)


def test_only_a_relu_is_folded_where_weights_move_or_are_zero():
    model = randomised(nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ReLU(), nn.Conv2d(5, 2, 1), nn.ReLU()))
    assert_like_torch(model.eval(), (2, 3, 13, 10), "Conv Norm Conv")
    model[1].weight.data[2] = 0
    assert_like_torch(model, (1, 3, 13, 10), "Conv Norm Conv", steady=True)


def test_a_convolution_with_a_second_use_is_not_folded():
    model = Calls(lambda x, conv, norm: norm(y := conv(x)).relu() + y, nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5))
    assert_like_torch(randomised(model).eval(), (1, 3, 13, 10), "Conv Norm Add", steady=True)


@both_sides
@pytest.mark.parametrize("shape", [(1, 9, 2, 2), (3, 9, 7, 5), (2, 17, 4, 13), (1, 2, 25, 24)])
def test_pooling_breaks_ties_as_torch_does(side, shape):
    model = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(shape[1], 2, 1))
    assert_like_torch(model, shape, "Pool Conv", side, threads=2, images=lambda *shape: noise(*shape).round())


@both_sides
@pytest.mark.parametrize(
    "how",
    [
        {"mode": "nearest", "scale_factor": (2, 1.3)},
        {"mode": "bilinear", "align_corners": True, "size": (3, 11)},
        {"mode": "bicubic", "scale_factor": (0.6, 1.3)},
    ],
)
def test_resampling(side, how):
    assert_like_torch(nn.Sequential(nn.Upsample(**how), nn.Conv2d(9, 2, 1)), (2, 9, 7, 5), "Resample Conv", side, 2)


@both_sides
def test_concatenations_that_leave_gaps_between_channels(side):
    def function(x, one, norm, two, three, last):
        joined = torch.cat([x, one(x), x], 1)
        return last(three(torch.cat([norm(joined), joined + two(joined)], dim=1)))

    parts = (nn.Conv2d(3, 9, 1), nn.GroupNorm(3, 15), nn.Conv2d(15, 15, 1), nn.BatchNorm2d(30), nn.Conv2d(30, 2, 3))
    kinds = "Conv Concatenate Norm Conv Add Concatenate Norm Conv"
    assert_like_torch(Calls(function, *parts), (2, 3, 5, 6), kinds, side)


@both_sides
def test_other_calls_and_tied_weights_run_in_torch(side):
    def function(x, depthwise, tied, last):
        first, second = depthwise(x).chunk(2, 1)
        mixed = first.mul(second > 0).tanh_() * second.mean((0, 2, 3), True)
        return last(functional.pad(tied(tied(mixed)), (0, 1)))

    model = Calls(function, nn.Conv2d(6, 6, 3, groups=6), nn.Conv2d(3, 3, 1), nn.Conv2d(3, 2, 3))
    assert_like_torch(model, (2, 6, 9, 10), "Call " * 10 + "Conv", side)


@both_sides
@tensor_float(False)
def test_per_sample_gradients_of_chosen_entries_and_moments(side):
    def function(x, first, norm, up, scale):
        hidden = norm(first(x)).relu()
        return scale(up(torch.cat([x, hidden], 1)))

    model = randomised(
        Calls(
            function, nn.Conv2d(3, 50, 3, padding=1), nn.GroupNorm(5, 50), nn.ConvTranspose2d(53, 2, 2, 2), nn.PReLU(2)
        )
    )
    entries = {
        name: torch.tensor([value.numel() - 1, 0, value.numel() // 40]) for name, value in model.named_parameters()
    }
    with kernels_of(side) as device:
        x = noise(2, 3, 3, 6, 5).to(device)
        plan = planned(model.to(device), x, entries)
        weights, gradients, scale = plan.weights(shared=True), plan.sample_gradients(entries), model.parts[1].weight
        passes = plan.add_passes("test", weights, gradients, observed=[scale])
        plan.link()
        weights.load(model.state_dict())
        (outputs,) = passes.forward(x)
        passes.backward([slopes := noise(*outputs.shape).to(device)])
    expected = torch.autograd.grad(model(x[1, 2:]), list(model.parameters()), slopes[1, 2:])
    for (name, chosen), gradient in zip(entries.items(), expected, strict=True):
        assert_close(gradients.read()[name][1, 2], gradient.flatten()[chosen])
    image, moments = passes.moments[id(scale)]
    variance, mean = torch.var_mean(model.parts[0](x[1]), (2, 3), correction=0)
    assert_close(image.unpadded(moments[1]), torch.stack([mean, variance], 1))


def test_the_guard_bands_catch_a_stray_write():
    addition = pytest.importorskip("pyfedpriv.kernels.gpu.addition", reason="Triton exists only for Linux")
    rows = torch.zeros(2, 32, device="cuda" if torch.cuda.is_available() else "cpu")[:, :16]
    with guard_bands():
        addition._add[1, 2]((rows + 1, 16), (rows + 1, 16), (rows, 32), 16, BLOCK=32)
        assert rows.eq(2).all()
        with pytest.raises(AssertionError, match="wrote outside"):
            addition._add[1, 2]((rows.new_ones(2, 32), 32), (rows.new_ones(2, 32), 32), (rows, 32), 17, BLOCK=32)


@given(channels=st.tuples(st.integers(1, 5), st.integers(1, 5)), groups=st.integers(1, 2), **GEOMETRY)
def test_grouped_convolution_as_on_a_gpu(channels, groups, size, kernel, stride, padding, dilation, transposed):
    extra = stride - 1 if transposed else None

    def one(x, w, b):
        if transposed:
            return functional.conv_transpose2d(x, w, b, stride, padding, extra, groups, dilation)
        return functional.conv2d(x, w, b, stride, padding, dilation, groups)

    rows, columns = channels[:: 1 if transposed else -1]
    shapes = (groups * channels[0], *size), (groups * rows, columns, *kernel), (groups * channels[1],)
    inputs = [noise(3, *shape).requires_grad_() for shape in shapes]
    result = convolve(*inputs, stride, padding, dilation, groups, extra)
    expected = torch.stack([one(*own) for own in zip(*inputs, strict=True)])
    torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-3)
    slope = torch.randn_like(expected)
    gradients = (torch.autograd.grad(value, inputs, slope) for value in (result, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=2e-3)
