"""Triton's kernels (on a GPU, or else interpreted) and numba's, against plain torch."""

import sys

import pytest
import torch
from pyfedpriv.kernels.cpu.matching import LayerPasses
from sides import kernels_of

from pyfedpriv.attacks.inversion import fused
from pyfedpriv.attacks.inversion.objective import layer_weights, matching_loss, total_variation


@pytest.fixture(params=["gpu", "cpu"])
def place(request):
    torch.manual_seed(0)
    with kernels_of(request.param) as device:
        yield device


@pytest.mark.parametrize("alpha", [0, 0.5, 1])
@pytest.mark.parametrize("sizes", [[1, 1, 1, 2, 3, 4, 5], [3, 2048, 2049, 1], [4095, 7, 6145, 130]])
def test_matching_loss_and_gradient(place, sizes, alpha):
    targets = [torch.randn(size, device=place) * 10.0**-i for i, size in enumerate(sizes)]
    rows = torch.randn(3, sum(sizes), device=place)
    targets[1].zero_()
    rows[0, : sizes[0]] = rows[1] = 0
    weights = layer_weights(targets, 0.5) + 0.5
    plain = rows.double().requires_grad_()
    losses = torch.stack(
        [matching_loss(row.split(sizes), [t.double() for t in targets], alpha, weights) for row in plain]
    )
    (expected,) = torch.autograd.grad(losses.sum(), plain)

    matching, origin = fused.Matching(targets, alpha, weights), torch.randn_like(rows[0])
    rows, moved = matching.rows(rows.split(sizes, 1)), rows.clone()  # With aligned rows, and without.
    match = matching.measure(rows)
    matching.differentiate(rows, match.factors)
    matching.differentiate(moved, match.factors, origin)
    torch.testing.assert_close(match.loss, losses.float(), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(rows, expected.float(), rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(moved, rows + origin)


def test_a_layer_with_more_blocks_than_one_pass_sums(place, monkeypatch):
    target, rows = torch.randn(61, device=place), torch.randn(1, 61, device=place)
    module = sys.modules[fused.kernels_for(place).LayerPasses.__module__]
    if in_triton := hasattr(module, "PARTIALS"):
        monkeypatch.setattr(module, "PARTIALS", 4)
    passes = module.LayerPasses(target, [61], **({"block": 8} if in_triton else {}))
    expected = torch.stack([rows.square().sum(), (rows * target).sum(), (rows - target).square().sum()])
    torch.testing.assert_close(passes.sums(rows)[0, 0].float(), expected, rtol=1e-4, atol=1e-3)


def test_matching_a_layer_that_is_cut_into_pieces():
    sizes = [5, 140_001, 3]
    rows, factors = torch.randn(3, sum(sizes)), torch.randn(3, len(sizes), 2)
    target, origin = rows[0] + rows[1], rows[2].flip(0)
    passes, parts = LayerPasses(target, sizes), list(zip(rows.split(sizes, 1), target.split(sizes), strict=True))
    sums = [torch.stack([g * g, g * t, (g - t) ** 2], 1).double().sum(2) for g, t in parts]
    torch.testing.assert_close(passes.sums(rows), torch.stack(sums, 1), rtol=1e-4, atol=1e-3)
    combined = [f[:, :1] * g + f[:, 1:] * t for f, (g, t) in zip(factors.unbind(1), parts, strict=True)]
    passes.combine(rows, factors, origin)
    torch.testing.assert_close(rows, torch.cat(combined, 1) + origin, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 1, 1, 9), (2, 3, 7, 1), (3, 2, 33, 31), (1, 1, 32, 32)])
def test_total_variation_and_gradient(place, shape):
    images = (torch.rand(shape, device=place) * 4).round() / 4  # With ties, whose derivative is zero.
    gradient, plain = torch.randn_like(images), images.clone().requires_grad_()
    losses = 0.7 * total_variation(plain)
    expected = gradient + torch.autograd.grad(losses.sum(), plain)[0]
    torch.testing.assert_close(fused.add_total_variation(images, gradient, 0.7), losses)
    torch.testing.assert_close(gradient, expected)


@pytest.mark.parametrize(("channels", "is_narrow"), [((8, 16, 32), True), ((16, 32, 64), False), ((), False)])
def test_narrow_models_get_vectors_of_eight_lanes(channels, is_narrow):
    maps = [torch.Size((8, count, 32 >> level, 32 >> level)) for level, count in enumerate(channels)]
    widest = fused.kernels_for(torch.device("cpu")).Program.lanes
    assert fused.kernels_for(torch.device("cpu"), maps).Program.lanes == (min(8, widest) if is_narrow else widest)
