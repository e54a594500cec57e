"""Models and training functions as libraries and labs write them, each through `records`."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import pyfedpriv
from pyfedpriv.attacks.records.views import replayed
from pyfedpriv.audit.examples import Examples
from pyfedpriv.core.progress import silent
from pyfedpriv.core.update import snapshot
from pyfedpriv.models.tasks import build_task, classifier_shape
from pyfedpriv.settings import Interface

BCE = functional.binary_cross_entropy_with_logits


class Net(nn.Module):
    """`answer` makes its output from the main head's logits and from a side head's."""

    def __init__(self, answer=lambda main, side: main, stride=1, run=lambda layer, x: layer(x), wrap=lambda conv: conv):
        super().__init__()
        self.first = nn.Sequential(wrap(nn.Conv2d(1, 8, 2 * stride + 1, stride, stride)), nn.GroupNorm(2, 8), nn.ReLU())
        self.second = nn.Sequential(wrap(nn.Conv2d(8, 8, 3, padding=1)), nn.GroupNorm(2, 8), nn.ReLU())
        self.head, self.side = wrap(nn.Conv2d(8, 1, 1)), nn.Conv2d(8, 1, 1)
        self.answer, self.run = answer, run

    def forward(self, x):
        early = self.first(x)
        return self.answer(self.head(self.run(self.second, early)), self.side(early))


class WithLoss(Net):
    """As Hugging Face's segmenters are."""

    def forward(self, pixel_values, labels=None):
        logits = super().forward(pixel_values)
        return {"logits": logits} | ({} if labels is None else {"loss": enlarged_loss(logits, labels)})


def enlarged_loss(logits, masks):
    return BCE(functional.interpolate(logits, masks.shape[2:], mode="bilinear"), masks)


def sgd(loss):
    def train(model, images, labels):
        optimiser = torch.optim.SGD(model.parameters(), 0.02)
        for batch in torch.randperm(len(images)).split(4):
            optimiser.zero_grad()
            loss(model(images[batch]), labels[batch]).backward()
            optimiser.step()

    return train


def auc(build, train, /, **told):
    torch.manual_seed(0)
    model, masks = build(), functional.interpolate(torch.rand(24, 1, 8, 8).round(), 16)
    images, before = 0.3 + 0.3 * masks + 0.1 * torch.randn(masks.shape), snapshot(model)
    train(model, images[:12], masks[:12])
    names = list(map(str, range(24)))
    candidates = Examples(names, [()] * 24, [None] * 24, images.numpy(), masks[:, 0].bool().numpy())
    task, update = (
        pyfedpriv.make_task(build(), candidates, **told),
        pyfedpriv.read_update(model, before, snapshot(model)),
    )
    return pyfedpriv.records(task, update, candidates, members=names[:12], client_size=12).metrics["auc"]


MODELS = {
    "weight_norm": ({"wrap": nn.utils.parametrizations.weight_norm}, BCE),
    "reentrant": ({"run": lambda layer, x: checkpoint(layer, x, use_reentrant=True)}, BCE),
    "quarter size": ({"stride": 4}, enlarged_loss),
    "stacked": (
        {"answer": lambda main, side: torch.stack([main, side], 1)},
        lambda heads, masks: BCE(heads[:, 0], masks) + 0.5 * BCE(heads[:, 1], masks),
    ),
    "stacked first, the main head last": (
        {"answer": lambda main, side: torch.stack([side, main])},
        lambda heads, masks: BCE(heads[0], masks) + BCE(heads[1], masks),
    ),
    "a small side head by name": (
        {"answer": lambda main, side: {"out": main, "aux": functional.avg_pool2d(side, 2)}},
        lambda heads, masks: BCE(heads["out"], masks) + 0.4 * enlarged_loss(heads["aux"], masks),
    ),
}


@pytest.mark.parametrize("kind", MODELS)
def test_records_finds_the_members(kind):
    options, loss = MODELS[kind]
    assert auc(lambda: Net(**options), sgd(loss)) == 1


def test_the_main_head_of_a_stack_is_the_deepest_unless_it_is_named():
    model = Net(lambda main, side: torch.stack([side, main, side], 1))
    nn.init.zeros_(model.head.weight)
    heads = [build_task(model, (8, 8), 1, Interface(output_key=key)).select.head for key in (None, "2")]
    assert heads == [(1, 1), (1, 2)]
    with pytest.raises(pyfedpriv.InputError, match="stacks 3 heads"):
        build_task(model, (8, 8), 1, Interface(output_key="3"))


def test_small_logits_are_a_segmenters_at_any_size():
    model = WithLoss(stride=4)
    assert build_task(model, (18, 13), 1, Interface()).logits(torch.rand(1, 1, 18, 13)).shape == (1, 1, 18, 13)
    assert classifier_shape(model, (16, 16), Interface()) is None


@pytest.mark.parametrize(
    "loss",
    [
        lambda model, images, masks: model(pixel_values=images, labels=masks)["loss"],
        lambda model, images, masks: enlarged_loss(model(images)["logits"], masks),
    ],
)
def test_a_replay_finds_masks_of_full_size_behind_small_logits(loss):
    def train(model, images, labels):
        for turns in range(2):
            loss(model, images.rot90(turns, (2, 3)), labels.rot90(turns, (2, 3))).backward()

    torch.manual_seed(0)
    task = build_task(WithLoss(stride=4), (8, 8), 1, Interface(), recipe=train)
    images, masks = torch.rand(2, 1, 8, 8), torch.rand(2, 1, 8, 8).round()
    labels = [labels for _, labels in replayed(task, [(images, masks)], 3, 0, silent)]
    assert torch.stack(labels).float().equal(torch.stack([masks, masks.rot90(1, (2, 3))]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("poisson_sampling", [False, True])
def test_a_recipe_may_use_opacus(poisson_sampling):
    opacus = pytest.importorskip("opacus")

    def train(model, images, labels):
        model.side.requires_grad_(False)
        private, optimiser, loader = opacus.PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD([value for value in model.parameters() if value.requires_grad], 0.02),
            data_loader=DataLoader(TensorDataset(images, labels), 2),
            poisson_sampling=poisson_sampling,
            noise_multiplier=0,
            max_grad_norm=100,
        )
        for batch, masks in loader:
            optimiser.zero_grad()
            BCE(private(batch), masks).backward()
            optimiser.step()

    assert auc(Net, train, train=train) > (0.7 if poisson_sampling else 0.9)  # Poisson sampling misses some members.
