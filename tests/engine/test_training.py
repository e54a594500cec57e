"""Rounds on the engine, against autograd's."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
from sides import kernels_of
from torch import nn
from torch.nn import functional

from pyfedpriv import InputError, Task, Update
from pyfedpriv.core.seeds import torch_stream
from pyfedpriv.core.update import snapshot
from pyfedpriv.data.candidates import Batch
from pyfedpriv.engine.training.side_by_side import PlannedCopies, SideBySide, VmappedCopies
from pyfedpriv.models import channels_last
from pyfedpriv.models.segmenters import ResidualSegmenter, UNet
from pyfedpriv.shadow.recipes import StandardRecipe
from pyfedpriv.shadow.rounds import Simulator
from pyfedpriv.shadow.runner import Runner

SHAPE = (1, 12, 10)
KERNELS, PLAIN = "CPU kernels", "plain autograd"


def client(number=0, count=11, shape=SHAPE):
    images = np.random.default_rng(number).random((count, *shape[1:]), np.float32)
    return Batch(images, images > 0.5)


def loss(outputs, labels):
    return functional.binary_cross_entropy_with_logits(outputs, labels)


def train(model, images, labels, loss=loss, before_step=lambda model, step: None):
    """Two epochs with a last short batch. Weight decay tells a missing gradient from one of zero."""
    optimiser = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.1)
    for step, batch in enumerate(batch for _ in range(2) for batch in torch.randperm(len(images)).split(4)):
        before_step(model, step)
        optimiser.zero_grad()
        loss(model(images[batch]), labels[batch]).backward()
        optimiser.step()


def simulator(build, train=None, planned=True, shape=SHAPE, device="cpu"):
    with torch_stream(0, "model"):
        model = build().to(device)
    before = snapshot(model)
    frozen = {name for name, value in model.named_parameters() if not value.requires_grad}
    like = Update(before, {name: value + (name not in frozen) for name, value in before.items()})
    return Simulator(Task(model, shape, train=train), like, 0, planned)


def assert_alike(sent, expected, start, tolerance=2e-3):
    """Each tensor's change, within a part of its length."""
    assert sent.keys() == expected.keys()
    for name, values in expected.items():
        error, change = (sent[name] - values).double().norm(), (values - start[name]).double().norm()
        assert error <= tolerance * change + 1e-6, name


def assert_as_under_autograd(build, train, engine, saying=""):
    fast, plain = simulator(build, train), simulator(build, train, planned=False)
    for number in range(2):  # The second round has new weights for the same plans.
        (sent, steps), (expected, expected_steps) = (own(None, client(number), number) for own in (fast, plain))
        assert_alike(sent, expected, fast.like.before)
        assert (steps, fast.choice.engine) == (expected_steps, engine), fast.choice
    assert saying in " ".join(fast.choice.passed_over.values())


def around(*layers):
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), *layers, nn.ReLU(), nn.Conv2d(4, 1, 1))


def partly_frozen():
    model = UNet(4, 2)
    model.down[0].requires_grad_(False)
    model.merge[0][0].requires_grad_(False)
    return model


def with_an_unused_layer():
    model = UNet(4, 1)
    model.unused = nn.Conv2d(1, 1, 1)
    return model


class Layer(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        vars(self).update(attributes)

    def forward(self, x):
        return self.function(self, x)


MODELS = {
    "unet": lambda: channels_last(UNet(4, 2)),
    "residual": lambda: ResidualSegmenter(4, 2, "group"),
    "frozen": partly_frozen,
    "unused layer": with_an_unused_layer,
    "dropout": lambda: around(nn.Dropout(0.3), nn.Conv2d(4, 4, 1), nn.Dropout2d(0.5, inplace=True)),
    "dropout, channels last": lambda: channels_last(around(nn.Conv2d(4, 4, 3, padding=1), nn.Dropout(0.3))),
    "layers without kernels": lambda: around(
        nn.PReLU(4), nn.LayerNorm(10), nn.InstanceNorm2d(4, track_running_stats=True)
    ),
}


@pytest.mark.parametrize("model", MODELS)
def test_a_round_gives_autograds_weights_and_statistics(model):
    assert_as_under_autograd(MODELS[model], train, KERNELS)


def counting(layer, x):
    layer.seen.append(1)
    return x * len(layer.seen)


UNRECORDABLE = {
    "keeps values on itself": lambda: Layer(counting, seen=[]),
    "outside torch": lambda: Layer(lambda _, x: x * random.uniform(1, 1.001)),
    "apart from the images": lambda: Layer(lambda _, x: x + 1e-3 * torch.rand(())),
    "cannot be recorded": lambda: Layer(lambda _, x: x if x.mean() > 0 else -x),
    "how many batches": lambda: nn.BatchNorm2d(4, momentum=None),
    "whether it computes": lambda: Layer(lambda _, x: x.detach()),
    "have no kernel": lambda: nn.Sequential(*[nn.Tanh()] * 7),
}


@pytest.mark.parametrize("reason", UNRECORDABLE)
def test_a_model_that_a_plan_would_get_wrong_trains_plainly(reason):
    assert_as_under_autograd(lambda: around(UNRECORDABLE[reason]()), train, PLAIN, reason)


def changing(model, step):
    if step == 1:
        model[1].eval()
    if step == 2:
        model[0].requires_grad_(False)
    if step == 3:
        model[2].p = 0.6
    if step == 4:
        model[3].register_forward_hook(lambda module, inputs, output: 2 * output)


def beside_a_copy(model, images, labels):
    """As FedProx and distillation do. It also looks at the model without gradients, and adds up two batches."""
    teacher, optimiser = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimiser.zero_grad(set_to_none=False)
        for part in (slice(4), slice(4, 8)):
            outputs = model(images[part]).mul_(2)
            with torch.no_grad():
                target = model(images[8:]).mean()
            (loss(outputs, labels[part]) + (outputs - teacher(images[part]) - target).square().mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimiser.step()


@pytest.mark.parametrize("function", [partial(train, before_step=changing), beside_a_copy])
def test_a_function_may_change_and_copy_the_model(function):
    assert_as_under_autograd(MODELS["dropout"], function, KERNELS)


def two_views(model, images, labels):
    (model(images) - model(images.flip(3))).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def with_a_penalty(model, images, labels):
    gradients = torch.autograd.grad(model(images).sum(), list(model.parameters()), create_graph=True)
    sum(gradient.square().mean() for gradient in gradients).backward()
    torch.optim.SGD(model.parameters(), 1e-7).step()


@pytest.mark.parametrize("function", [two_views, with_a_penalty])
def test_a_round_that_a_plan_cannot_finish_starts_again(function):
    assert_as_under_autograd(around, function, PLAIN, "one plain backward pass")


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.heads = nn.Conv2d(1, 4, 3, padding=1), nn.ModuleList(nn.Conv2d(4, 1, 1) for _ in range(2))

    def forward(self, x):
        x = self.body(x).relu()
        return {"out": self.heads[0](x), "aux": self.heads[1](x)}


@pytest.mark.parametrize(("used", "engine"), [(["out", "aux"], KERNELS), (["out"], PLAIN)])
def test_several_outputs(used, engine):
    function = partial(train, loss=lambda outputs, labels: sum(loss(outputs[key], labels) for key in used))
    assert_as_under_autograd(TwoHeads, function, engine)


def test_a_change_that_no_survey_sees_is_caught():
    gain = [1.0]
    function = partial(train, before_step=lambda _, step: gain.__setitem__(0, 1.0 + step))
    assert_as_under_autograd(lambda: around(Layer(lambda _, x: x * gain[0])), function, PLAIN, "are off by")


def test_a_faulty_function_keeps_its_own_error():
    with pytest.raises(InputError, match="ZeroDivisionError"):
        simulator(around, partial(train, before_step=lambda _, step: 1 / (2 - step)))(None, client(), 0)


RECIPES = [StandardRecipe("SGD", 5, 0.05), StandardRecipe("AdamW", 4, 1e-3, augmented=True)]


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
@pytest.mark.parametrize("kind", [PlannedCopies, VmappedCopies])
@pytest.mark.parametrize("model", ["unet", "residual", "frozen"])
def test_rounds_side_by_side_are_those_in_turn(model, kind, recipe):
    plain, orders = (
        simulator(MODELS[model], planned=False, shape=(1, 8, 8)),
        [(client(n, 17, (1, 8, 8)), n) for n in range(5)],
    )
    task, data = plain._at_the_start(recipe), torch.rand(2, 5, 17, 1, 8, 8)
    like = next(recipe.batches([recipe.schedule(17)] * 5, *data, task.image_shape))
    trainer = SideBySide(kind(task, like.images), recipe.make_optimiser, like)
    rounds = plain.together(trainer, recipe, orders) + plain.together(trainer, recipe, orders[3:])
    for (sent, steps), order in list(zip(rounds, orders + orders[3:], strict=True))[::3]:
        expected, expected_steps = plain(recipe, *order)
        # Adam magnifies the rounding of gradients that are nearly zero.
        assert_alike(sent, expected, plain.like.before, 2e-3 if recipe.optimiser == "SGD" else 0.05)
        assert steps == expected_steps


@pytest.mark.parametrize(("model", "engine"), [("unet", f"side by side with {KERNELS}"), ("dropout", KERNELS)])
def test_a_usual_recipe_trains_side_by_side_unless_the_model_draws_numbers(model, engine):
    runner, plain = Runner(simulator(MODELS[model])), simulator(MODELS[model], planned=False)
    orders = [(client(number), number) for number in range(3)]
    for (sent, _), order in zip(runner(RECIPES[0], orders, 3), orders, strict=True):
        assert_alike(sent, plain(RECIPES[0], *order)[0], plain.like.before)
    assert runner.choice.engine == engine


def small():
    return nn.Sequential(
        nn.Conv2d(1, 5, 3, padding=1, bias=False), nn.BatchNorm2d(5), nn.LeakyReLU(0.3), nn.Conv2d(5, 1, 1)
    )


@pytest.mark.parametrize("own_function", [False, True])
def test_a_round_on_the_triton_kernels_in_float16(own_function):
    def two_steps(model, images, labels):
        optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
        for _ in range(2):
            optimiser.zero_grad()
            loss(model(images), labels).backward()
            optimiser.step()

    recipe, orders = None if own_function else StandardRecipe("SGD", 2, 0.1), [(client(count=2), 0)]
    with kernels_of("gpu", torch.float16) as device:
        fast, plain = (simulator(small, two_steps, planned, device=device) for planned in (True, False))
        if device.type == "cuda":
            pytest.skip("on a card, the next test runs the race that guard bands would disturb")
        runner = Runner(fast)
        ((sent, _),) = runner(recipe, orders, 1)
    assert "kernels" in runner.choice.engine, runner.choice
    assert_alike(sent, plain(recipe, *orders[0])[0], plain.like.before, 0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [None, RECIPES[0]], ids=str)
@pytest.mark.parametrize("model", ["unet", "residual", "dropout"])
def test_on_a_card_both_entrants_agree_and_the_faster_runs_in_a_graph(model, recipe):
    runner, plain = (simulator(MODELS[model], train, planned, device="cuda") for planned in (True, False))
    runner, orders = Runner(runner), [(client(number), number) for number in range(6)]
    for (sent, _), order in zip(runner(recipe, orders, 6), orders, strict=True):
        assert_alike(sent, plain(recipe, *order)[0], plain.like.before, 0.25)
    assert runner.choice.engine.endswith("in a CUDA graph"), runner.choice
    assert (
        not any("off by" in reason or "Error" in reason for reason in runner.choice.passed_over.values())
        or model == "dropout"
    )
