import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from pyfedpriv.attacks.inversion.cpu.normalisation import GroupNorm
from pyfedpriv.attacks.inversion.cpu.pooling import maxima_2x2
from pyfedpriv.attacks.inversion.engines.convolutions import convolve


def assert_same_function(ours, plain, *inputs):
    found, expected = ours(*inputs), plain(*inputs)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    slope = torch.randn_like(expected)
    gradients = (torch.autograd.grad(value, inputs, slope) for value in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=2e-3)


def randoms(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@given(
    channels=st.tuples(st.integers(1, 19), st.integers(1, 19)),
    size=st.tuples(st.integers(7, 21), st.integers(7, 35)),
    kernel=st.sampled_from([(1, 1), (2, 2), (3, 3), (1, 3), (4, 3)]),
    stride=st.integers(1, 3),
    padding=st.integers(0, 2),
    dilation=st.integers(1, 2),
    transposed=st.booleans(),
)
@pytest.mark.parametrize("groups", [1, 2], ids=["our kernels", "grouped, as on a GPU"])
def test_convolution_with_weights_per_prior(groups, channels, size, kernel, stride, padding, dilation, transposed):
    priors, extra = torch.get_num_threads() + 1, stride - 1 if transposed else None

    def one(x, w, b):
        if transposed:
            return functional.conv_transpose2d(x, w, b, stride, padding, extra, groups, dilation)
        return functional.conv2d(x, w, b, stride, padding, dilation, groups)

    rows, columns = channels[:: 1 if transposed else -1]
    assert_same_function(
        lambda x, w, b: convolve(x, w, b, stride, padding, dilation, groups, extra),
        lambda *inputs: torch.stack([one(*own) for own in zip(*inputs, strict=True)]),
        *randoms(
            (priors, groups * channels[0], *size),
            (priors, groups * rows, columns, *kernel),
            (priors, groups * channels[1]),
        ),
    )


@given(groups=st.integers(1, 3), each=st.integers(1, 3), size=st.tuples(st.integers(3, 70), st.integers(3, 70)))
def test_normalisation_with_weights_per_prior(groups, each, size):
    assert_same_function(
        lambda x, w, b: GroupNorm.apply(x + 5, w, b, groups, 1e-5),
        lambda x, w, b: functional.group_norm(x + 5, groups) * w[..., None, None] + b[..., None, None],
        *randoms((3, groups * each, *size), (3, groups * each), (3, groups * each)),
    )


@given(height=st.integers(2, 13), width=st.integers(2, 13))
def test_pooling_breaks_ties_as_torch_does(height, width):
    x = torch.randint(3, (2, 3, height, width), generator=torch.Generator().manual_seed(0)).float()
    assert torch.equal(maxima_2x2(x), functional.max_pool2d(x, 2, return_indices=True)[1])
