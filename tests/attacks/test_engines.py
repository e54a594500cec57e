import copy

import pytest
import torch
from sides import kernels_of
from torch import nn

from pyfedpriv import ComputationError, InputError, Inversion, Task, Update
from pyfedpriv.attacks.inversion.descent import descend, starting_images
from pyfedpriv.attacks.inversion.engines.base import Engine, Evaluation
from pyfedpriv.attacks.inversion.engines.chunks import Chunked, chunk_size
from pyfedpriv.attacks.inversion.engines.five_pass import ROUNDED_STEP, FivePass
from pyfedpriv.attacks.inversion.engines.planned import Planned
from pyfedpriv.attacks.inversion.engines.reference import Reference
from pyfedpriv.attacks.inversion.engines.selection import choose_engine, disagreement
from pyfedpriv.attacks.inversion.engines.vmapped import Vmapped
from pyfedpriv.attacks.inversion.objective import build_objective
from pyfedpriv.core.update import snapshot
from pyfedpriv.models.segmenters import ResidualSegmenter, UNet


def around(*layers):
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), *layers, nn.Conv2d(4, 1, 1))


class Scaled(nn.Module):
    """Uses a parameter outside any layer."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(4, 1, 1) + 0.5)

    def forward(self, x):
        return (x * self.scale).tanh()


class MixesTheBatch(nn.Module):
    def forward(self, x):
        return (5 * (x - x.mean((0, 2, 3), keepdim=True)) / x.std((0, 2, 3), keepdim=True) + x.mean(0)).tanh()


class AsksTheHost(Scaled):
    def forward(self, x):
        return super().forward(x) if x.sum().item() != 0 else x


class WritesToAView(nn.Module):
    def forward(self, x):
        x = x.tanh().clone()
        x[:, :2].mul_(3)
        return x


class Twice(nn.Conv2d):
    def __init__(self):
        super().__init__(4, 4, 1)

    def forward(self, x):
        return super().forward(super().forward(x).tanh())


def with_stored_statistics():
    """The first BatchNorm trains, which shows in the update that the others were frozen."""
    model = UNet(4, 2)
    for norm in [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)][1:]:
        for values in (norm.running_mean, norm.bias.data):
            values.uniform_(-0.2, 0.2)
        for values in (norm.running_var, norm.weight.data):
            values.uniform_(0.5, 1)
        norm.eval()
    return model


def frozen():
    model = around(nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3, padding=1), nn.Tanh())
    model[0].requires_grad_(False)
    return model


def tied():
    layer, twin = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
    twin.weight = layer.weight
    return around(layer, nn.SiLU(), layer, twin, nn.Dropout2d(0.5), nn.ReLU(True))


MODELS = {
    "unet": lambda: UNet(4, 2),
    "group norm": lambda: UNet(4, 2, "group"),
    "residual": lambda: ResidualSegmenter(4, 2),
    "dilated": lambda: around(nn.Conv2d(4, 4, 3, padding="same", dilation=2, groups=2), nn.LeakyReLU(0.1), nn.PReLU(4)),
    "instance norm": lambda: around(nn.InstanceNorm2d(4, affine=True), nn.GELU(), nn.MaxPool2d(3, 1, 1)),
    "layer norm": lambda: around(nn.LayerNorm(22), nn.Linear(22, 22), nn.ReLU6()),
    "stored statistics": with_stored_statistics,
    "frozen": frozen,
    "tied": tied,
}


def problem(build, device="cpu", term=None, count=5, shape=(1, 18, 22), **settings):
    torch.manual_seed(0)
    model = build()
    images, masks = torch.rand(count, *shape), (torch.rand(count, *shape) > 0.5).float()
    client = copy.deepcopy(model)
    Task(client, shape).loss(client(0.3 * images + 0.4 * masks), masks).backward()
    torch.optim.SGD(client.parameters(), 0.05).step()
    images, masks = images.to(device), masks.flip(0).to(device)
    update = Update(snapshot(model), snapshot(client))
    return (
        build_objective(Task(model, shape), update, Inversion(**settings), images[:1], masks[:1], term),
        images,
        masks,
    )


def assert_agrees(found, expected, rounded=False):
    """In float32 an engine is held to far more than the attack needs."""
    tolerances = (0.99, 0.05) if rounded else (0.999, 0.01)
    faults = [disagreement(*pair, *tolerances) for pair in zip(found.gradient, expected.gradient, strict=True)]
    assert faults == [None] * len(found.loss)
    torch.testing.assert_close(found.loss, expected.loss, rtol=2e-2 if rounded else 2e-3, atol=1e-4)


@pytest.mark.parametrize("engine", [FivePass, Vmapped])
@pytest.mark.parametrize("model", MODELS)
def test_engine_matches_the_reference(engine, model, device):
    objective, images, masks = problem(MODELS[model], device)
    assert_agrees(engine(objective)(images, masks), Reference(objective)(images, masks))


@pytest.mark.parametrize("model", MODELS)
def test_the_cpu_kernels_match_the_reference(model):
    objective, images, masks = problem(MODELS[model], count=3)
    assert_agrees(Planned(objective)(images, masks), Reference(objective)(images, masks))


class EveryKernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(1, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6)
        self.down, self.head = nn.Conv2d(6, 6, 3, 2, 1), nn.Conv2d(12, 1, 1)

    def forward(self, x):
        x = self.norm(self.first(x)).relu()
        coarse = nn.functional.max_pool2d(x, 2) + self.down(x)
        return self.head(torch.cat([x, nn.functional.interpolate(coarse, scale_factor=2.0, mode="bilinear")], 1))


def test_a_whole_step_on_the_triton_kernels_in_float16():
    with kernels_of("gpu", torch.float16) as device:
        objective, images, masks = problem(EveryKernel, device, count=2, shape=(1, 10, 12))
        moved, engine, results = images.clone(), Planned(objective, ROUNDED_STEP), []
        loss = next(
            descend(lambda *given: results.append(engine(*given)) or results[0], moved, masks, Inversion(jitter=0), 0)
        )
    expected = images.clone()
    steps = descend(
        lambda *given: results.append(Reference(objective)(*given)) or results[1],
        expected,
        masks,
        Inversion(jitter=0),
        0,
    )
    torch.testing.assert_close(loss, next(steps), rtol=2e-2, atol=0)
    assert_agrees(*results, rounded=True)
    assert torch.isclose(moved, expected, atol=1e-3).float().mean() > 0.95  # Adam's first step is the gradient's sign.


def test_a_plan_serves_batches_of_any_size():
    objective, images, masks = problem(MODELS["unet"], lambda_dummy=5, alpha=1)
    engine, expected = Planned(objective), Reference(objective)(images, masks)
    for most in (2, 5, 3):
        assert_agrees(Chunked(engine, most)(images, masks), expected)


@pytest.mark.parametrize("engine", [FivePass, Vmapped])
@pytest.mark.parametrize("settings", [{"alpha": 1}, {"alpha": 0, "layer_power": 0}, {"lambda_dummy": 5}])
def test_every_term_of_the_loss(engine, settings, device):
    def term(images, masks, logits):
        return (images * logits).square().mean((1, 2, 3))

    objective, images, masks = problem(MODELS["unet"], device, term if "lambda_dummy" in settings else None, **settings)
    assert_agrees(engine(objective)(images, masks), Reference(objective)(images, masks))


@pytest.mark.parametrize("most", [1, 2, 3, 7])
def test_a_gradient_does_not_depend_on_its_batch(most, device):
    objective, images, masks = problem(MODELS["unet"], device, count=7)
    assert_agrees(Chunked(FivePass(objective), most)(images, masks), Reference(objective)(images, masks))


def test_it_still_agrees_late_in_an_inversion(trained, priors):
    task, updates = trained
    pixels = priors["metal"].pixels[:4]
    masks, images = torch.from_numpy(pixels)[:, None].float(), starting_images(pixels, task.image_shape, "random", 0)
    objective = build_objective(task, updates[1], Inversion(), images[:1], masks[:1])
    steps = descend(Planned(objective), images, masks, Inversion(jitter=0, step_size=0.04), 0)
    losses = [next(steps) for _ in range(100)]
    assert (losses[-1] < losses[0]).all()
    for engine in (Planned, FivePass):
        assert_agrees(engine(objective)(images, masks), Reference(objective)(images, masks))


@pytest.mark.parametrize(
    ("layer", "name", "reason"),
    [
        (nn.ReLU, "five-pass with CPU kernels", ""),
        (Scaled, "five-pass with CPU kernels", ""),
        (MixesTheBatch, "five-pass with CPU kernels", ""),
        (Twice, "five-pass with CPU kernels", ""),
        (WritesToAView, "five-pass", "through a view"),
        (lambda: nn.Sequential(WritesToAView(), Scaled()), "vmap", "parameter is used in mul"),
        (AsksTheHost, "reference", "cannot be recorded"),
    ],
)
def test_an_unusual_model_falls_back_and_says_why(layer, name, reason):
    objective, images, masks = problem(lambda: around(layer()), count=3)
    engine, choice = choose_engine(objective, images, masks)
    order = ["five-pass with CPU kernels", "five-pass", "vmap", "reference"]
    assert (choice.engine, list(choice.passed_over)) == (name, order[: order.index(name)])
    assert reason in " ".join(choice.passed_over.values())
    assert_agrees(engine(images, masks), Reference(objective)(images, masks))


def test_an_engine_that_was_asked_for_is_not_replaced():
    with pytest.raises(InputError, match=r"five-pass engine cannot run this model: .*parameter is used in mul"):
        choose_engine(*problem(lambda: around(AsksTheHost()), engine="five-pass"))


def test_chunks_follow_the_memory_budget(device):
    sizes = []
    for memory in (1e-6, 0.002, 0.02):
        objective, images, _ = problem(MODELS["unet"], device, memory=memory)
        sizes.append(chunk_size(FivePass(objective), images[:1]))
    assert 1 == sizes[0] < sizes[1] < sizes[2]


class Cramped(Engine):
    def __init__(self, room):
        self.room = room

    def __call__(self, images, masks):
        if len(images) > self.room:
            raise torch.OutOfMemoryError
        return Evaluation(images.sum((1, 2, 3)), images)


def test_running_out_of_memory_shrinks_the_chunk():
    images, engine = torch.rand(20, 1, 2, 2), Chunked(Cramped(3), 20)
    assert torch.equal(engine(images, images).gradient, images)
    assert engine.most <= 3
    with pytest.raises(ComputationError, match="One prior does not fit"):
        Chunked(Cramped(0), 20)(images, images)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", [FivePass, Planned])
def test_a_gpu_that_really_runs_out_goes_on(engine):
    objective, images, masks = problem(lambda: UNet(32, 2), "cuda", count=4)
    expected, engine = FivePass(objective)(images, masks), Chunked(engine(objective, ROUNDED_STEP), 4000)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2e9 / torch.cuda.mem_get_info()[1])
    try:
        found = engine(images.repeat(1000, 1, 1, 1), masks.repeat(1000, 1, 1, 1))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert 50 < engine.most < 4000
    assert_agrees(Evaluation(found.loss[-4:], found.gradient[-4:]), expected, rounded=True)


@pytest.mark.gpu
def test_a_term_that_waits_for_the_gpu_runs_without_a_graph():
    objective, images, masks = problem(MODELS["unet"], "cuda", lambda x, *_: x.mean((1, 2, 3)) * (x.max().item() < 2))
    engine, choice = choose_engine(objective, images, masks)
    assert (choice.engine, engine.graphed) == ("five-pass with Triton kernels", False)
    assert "waits for the GPU" in choice.passed_over["five-pass in a CUDA graph"]
    assert_agrees(engine(images, masks), Reference(objective)(images, masks), rounded=True)


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["unet", "residual"])
def test_every_entrant_agrees_and_an_iteration_is_one_graph_that_never_waits(model):
    objective, images, masks = problem(MODELS[model], "cuda", count=7)
    engine, choice = choose_engine(objective, images, masks)
    assert engine.graphed
    assert [reason.split()[1] for reason in choice.passed_over.values()] == ["takes"] * 2
    engine.most = 3  # Several chunks in the one graph.
    eager, graphed = (descend(engine, images.clone(), masks, Inversion(), 0, graphed) for graphed in (False, True))
    torch.testing.assert_close(next(graphed), next(eager))
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = next(graphed)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(losses, next(eager), rtol=1e-3, atol=0)
