"""Models as users write them, trained by a plain loop."""

import copy
import threading
from collections import namedtuple
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

import pyfedpriv
from pyfedpriv import InputError, Inversion, Unmixing, make_task
from pyfedpriv.chips.synthetic import synthetic_priors
from pyfedpriv.data.candidates import Masks

QUICK = Unmixing(batches=3)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BCE = functional.binary_cross_entropy_with_logits


class Net(nn.Module):
    def __init__(self, inputs=1, outputs=1, norm=nn.BatchNorm2d, middle=nn.Identity, end=lambda logits: logits):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(inputs, 8, 3, padding=1), norm(8), nn.ReLU(inplace=True))
        self.second = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), norm(8), nn.LeakyReLU(inplace=True), middle())
        self.third, self.head, self.end = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, outputs, 1), end

    def forward(self, x):
        return self.end(self.head(self.third(self.second(self.first(x))).relu_()))


class Awkward(Net):
    """Frozen, tied and unused parameters, and dropout."""

    def __init__(self):
        super().__init__(middle=lambda: nn.Dropout(0.1))
        self.first.requires_grad_(False)
        self.third.weight = self.second[0].weight
        self.unused = nn.Linear(3, 3)


class Pruned(Net):
    """The pruned weight is a result of autograd, as under weight_norm."""

    def __init__(self):
        super().__init__()
        prune.l1_unstructured(self.third, "weight", 0.3)


class Once(nn.Module):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.tanh()

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, gradient):
            return gradient / ctx.saved_tensors[0].cosh() ** 2

    def forward(self, x):
        return self.Function.apply(x)


def dice(logits, masks):
    found = logits.sigmoid()
    return 1 - 2 * (found * masks).sum() / (found + masks).sum()


def one_round(model, masks, loss=BCE, feed=lambda x: x, greys=(0.3, 0.53), prepare=lambda model: None):
    """Two epochs, after five on the same images."""
    masks = torch.from_numpy(masks)[:, None].long()
    images = feed(torch.tensor(greys)[masks] + 0.1 * torch.randn(masks.shape))
    optimiser = torch.optim.SGD(model.parameters(), 0.02, weight_decay=1e-4)
    prepare(model)
    for epoch in range(7):
        if epoch == 5:
            before = copy.deepcopy(model.state_dict())
        for batch in torch.randperm(len(masks)).split(10):
            optimiser.zero_grad()
            loss(model(images[batch]), masks[batch].float()).backward()
            optimiser.step()
    return pyfedpriv.read_update(model, before, model.state_dict())


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


@pytest.fixture(scope="module")
def unseen():
    return {name: masks.pixels for name, masks in synthetic_priors(30, 24, seed=1).items()}


def present(result):
    return [name for name, verdict in result.verdicts.items() if verdict == "present"]


def imagenet(images):
    return (images - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]


MODELS = {
    "awkward": (Awkward, {}, {}),
    "pruned": (Pruned, {}, {}),
    "frozen norm": (Net, {"prepare": lambda model: model.first.eval()}, {}),
    "group norm": (lambda: Net(norm=lambda n: nn.GroupNorm(2, n)), {"loss": dice}, {"loss": "dice"}),
    "instance norm": (
        lambda: Net(norm=lambda n: nn.InstanceNorm2d(n, affine=True)),
        {"loss": lambda logits, masks: functional.mse_loss(logits.sigmoid(), masks)},
        {"loss": "mse"},
    ),
    "layer norm": (lambda: Net(norm=lambda n: nn.LayerNorm([n, 24, 24])), {"loss": dice}, {"loss": dice}),
    "imagenet": (lambda: Net(3), {"feed": imagenet}, {"input_mean": MEAN, "input_std": STD}),
    "dict": (
        lambda: Net(end=lambda logits: {"aux": -logits, "out": logits}),
        {"loss": lambda output, masks: BCE(output["out"], masks)},
        {},
    ),
    "softmax": (lambda: Net(3, 2), {
        "feed": lambda x: x.repeat(1, 3, 1, 1),
        "loss": lambda logits, masks: functional.cross_entropy(logits, masks[:, 0].long()),
    }, {}),
}  # fmt: skip


@pytest.mark.parametrize("name", MODELS)
def test_both_methods_take_the_model(name, priors, unseen, device):
    build, training, told = MODELS[name]
    update = one_round(model := build(), unseen["metal"], **training)
    settings = pyfedpriv.Attack(unmixing=QUICK, inversion=Inversion(per_class=2, iterations=1))
    result = pyfedpriv.attack(make_task(model, priors, **told), update, priors, settings, device=device)
    assert present(result) == ["metal"]
    assert result.to_dict()["unmixing"]["residual"] < 0.6
    assert len(result.scores["metal"]) == 2


def test_label_maps_that_are_not_square_and_their_greys():
    def maps(count, seed):
        metal, diffusion = (synthetic_priors(count, 32, seed=seed)[name].pixels for name in ("metal", "diffusion"))
        layers = {"upright": (diffusion, metal), "turned": (diffusion.mT, metal.mT)}
        return {name: np.where(top, np.uint8(2), below)[:, 4:28] for name, (below, top) in layers.items()}

    priors, model = {name: Masks(tuple(map(str, range(16))), pixels) for name, pixels in maps(16, 0).items()}, Net(1, 3)
    loss = lambda logits, masks: functional.cross_entropy(logits, masks[:, 0].long())  # noqa: E731
    update = one_round(model, maps(30, 1)["turned"], loss, greys=(0.3, 0.53, 0.41))
    settings = pyfedpriv.Attack(unmixing=QUICK, inversion=Inversion(per_class=2, iterations=1, lambda_dummy=5))
    result = pyfedpriv.attack(make_task(model, priors), update, priors, settings)
    assert present(result) == ["turned"]
    assert result.to_dict()["unmixing"]["fitted"]["label_2"] < 1
    with pytest.raises(InputError, match="labels up to 2, and it has 1 output"):
        pyfedpriv.Observer(make_task(Net(), priors), priors)


def test_swapped_weights_are_named_without_any_counter(priors, unseen):
    update = one_round(model := Net(norm=lambda n: nn.GroupNorm(2, n)), unseen["metal"])
    swapped = pyfedpriv.read_update(model, update.before | update.sent, update.before)
    result = pyfedpriv.attack(make_task(model, priors), swapped, priors, QUICK)
    assert set(result.verdicts.values()) == {"undecided"}
    assert "look swapped" in result.summary


Outputs = namedtuple("Outputs", "features logits")
ONE_HOT = lambda labels: functional.one_hot(labels[:, 0].long(), 2).movedim(-1, 1).float()  # noqa: E731


@pytest.mark.parametrize(
    ("outputs", "end", "told", "reference"),
    [
        (1, torch.sigmoid, {}, functional.binary_cross_entropy),
        (1, lambda x: x.sigmoid().squeeze(), {}, lambda p, y: functional.binary_cross_entropy(p, y[:, 0])),
        (1, lambda x: x, {"loss": "raw-mse"}, functional.mse_loss),
        (1, lambda x: x, {"loss": "BCE + Dice"}, lambda x, y: BCE(x, y) + (dice(x[0], y[0]) + dice(x[1], y[1])) / 2),
        (1, lambda x: (x, x.mean((2, 3))), {}, lambda x, y: BCE(x[0], y)),
        (1, lambda x: [x, -x], {"output_key": 1}, lambda x, y: BCE(x[1], y)),
        (1, lambda x: Outputs(-x, x), {}, lambda x, y: BCE(x.logits, y)),
        (2, lambda x: x.softmax(1), {}, lambda p, y: functional.nll_loss(p.log(), y[:, 0].long())),
        (2, lambda x: x.log_softmax(1), {}, lambda x, y: functional.nll_loss(x, y[:, 0].long())),
        (2, lambda x: x, {"loss": "bce"}, lambda x, y: BCE(x, ONE_HOT(y))),
        (2, lambda x: x, {"loss": nn.CrossEntropyLoss()}, lambda x, y: functional.cross_entropy(x, y[:, 0].long())),
    ],
)
def test_the_loss_is_the_clients(priors, outputs, end, told, reference):
    task, images = make_task(model := Net(1, outputs, end=end), priors, **told), torch.rand(2, 1, 24, 24)
    masks = images.round()
    torch.testing.assert_close(task.loss(task.logits(images), masks), reference(model(images), masks))


@pytest.mark.parametrize(
    ("build", "told", "saying"),
    [
        (lambda: Net(end=lambda x: {"a": x, "b": x}), {}, "returns a, b. Name the one"),
        (Net, {"output_key": "out"}, "returns one tensor"),
        (Net, {"loss": "focal"}, "loss must be one of bce"),
        (Net, {"input_std": 0}, "input_std must be a number above 0"),
        (Net, {"input_mean": "0,485"}, "input_mean must be a number, or 3"),
        (Net, {"channels": 3}, r"layer first.0 \(Conv2d\) fails"),
        (Net, {"loss": nn.MSELoss(reduction="none")}, "not one number"),
        (lambda: Net(middle=lambda: nn.MaxPool2d(13, 1)), {}, r"returns shape \(2, 1, 12, 12\)"),
        (lambda: Net(middle=lambda: nn.MaxPool2d(25)), {}, r"layer second.3 \(MaxPool2d\) fails"),
        (lambda: Net(middle=lambda: nn.Sequential(nn.Sigmoid(), nn.SELU(True))), {}, r"second.3.0 \(Sigmoid\) fails"),
        (lambda: Net(end=torch.Tensor.detach), {}, "has no gradient"),
        (lambda: Net(norm=lambda n: nn.LazyBatchNorm2d()), {}, "2 problems.*first.1 .*no weights.*second.1 "),
        (lambda: Net().requires_grad_(False), {}, "no trainable parameters"),
    ],
)
def test_problems_are_named_before_any_work(priors, build, told, saying):
    with pytest.raises(InputError, match=saying):
        pyfedpriv.Observer(make_task(build(), priors, **told), priors)


def test_without_a_second_derivative_there_are_verdicts_and_no_pictures(priors, unseen):
    update = one_round(model := Net(middle=Once), unseen["diffusion"])
    result = pyfedpriv.attack(make_task(model, priors), update, priors, pyfedpriv.Attack(unmixing=QUICK))
    assert (present(result), result.scores) == (["diffusion"], {})
    assert "Nothing was inverted, as layer second.3 (Once) has no second derivative." in result.to_dict()["warnings"]


def test_all_that_bars_the_inversion_is_listed(priors):
    pooled = lambda: nn.Sequential(Once(), nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(8), Once(), nn.Upsample(24))  # noqa: E731
    with pytest.raises(InputError, match=r"3 problems.*second.3.2 .*two images.*second.3.0 .*second.3.3 .*unmix works"):
        pyfedpriv.Observer(make_task(Net(middle=pooled), priors), priors, Inversion())


def test_an_audit_of_two_state_dicts_leaves_the_caller_alone(priors, unseen, tmp_path, capfd):
    seen = one_round(model := Awkward(), unseen["metal"])
    before, after = ({f"module.{k}": v for k, v in state.items()} for state in (seen.before, model.state_dict()))
    weights, random, numpy = copy.deepcopy(model.eval().state_dict()), torch.get_rng_state(), np.random.get_state()
    result = pyfedpriv.attack(make_task(model, priors), pyfedpriv.read_update(model, before, after), priors, QUICK)
    pyfedpriv.write_report(result, tmp_path)
    assert result.summary in (tmp_path / "report.html").read_text()
    assert present(result) == ["metal"]
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), (weights, random), rtol=0, atol=0)
    np.testing.assert_equal(np.random.get_state(), numpy)
    assert not any(module.training or module._forward_hooks for module in model.modules())
    assert capfd.readouterr() == ("", "")
    with pytest.raises(InputError, match="already holds files"):
        pyfedpriv.write_report(result, tmp_path)


@contextmanager
def default_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_callers_modes_and_kinds_of_number_change_nothing(priors, unseen):
    seen = one_round(model := Net(), unseen["metal"])

    def audit(number=int):
        task = make_task(model, priors, input_mean=number(0))
        update = pyfedpriv.read_update(model, seen.before, seen.sent)
        return pyfedpriv.attack(task, update, priors, Unmixing(batches=number(3)), seed=number(1)).shares

    expected = audit()
    with torch.inference_mode(), torch.autocast("cpu"), default_float64():
        assert audit(np.int64) == expected


def test_wrong_arguments_are_named(priors, unseen):
    update = one_round(model := Net(), unseen["metal"])
    right = {"task": make_task(model, priors), "update": update, "priors": priors}
    wrong = {"task": model, "update": update.sent, "priors": unseen, "settings": "unmix", "seed": None}
    for name, value in wrong.items():
        with pytest.raises(InputError, match=f"^{name} must"):
            pyfedpriv.attack(**right | {name: value})
    with pytest.raises(InputError, match="rate must be above 0"):
        pyfedpriv.read_update(model, update.before, gradient=update.sent, rate=-1)
    model.lock = threading.Lock()
    with pytest.raises(InputError, match=r"deepcopy.*lock"):
        make_task(model, priors)
