import pytest
import torch
from torch.nn import functional

from pyfedpriv.models import build_classifier


def assert_alike(fast, plain, inputs):
    """The values and the gradients, each within 1e-4 of its length."""
    weights = torch.randn_like(plain)
    found, expected = ([result, *torch.autograd.grad(result, inputs, weights)] for result in (fast, plain))
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize("shape", [(8, 8), (24, 24), (28, 28), (20, 33), (50, 44)])
def test_twocnn_is_the_plain_network(shape):
    torch.manual_seed(0)
    model, images = build_classifier(3, 5), torch.rand(8, 3, *shape)
    x = images
    for layer in (model.first, model.second):
        x = functional.max_pool2d(layer(x).relu(), 2, padding=1)
    plain = model.head(model.hidden(functional.adaptive_avg_pool2d(x, 7).flatten(1)).relu())
    assert_alike(model(images), plain, list(model.parameters()))
