"""Times shadow rounds of 100 AdamW steps in batches of 8, on the engine and on plain torch. Use a quiet machine.

"own" is a user's training function, and "usual" a recipe that the observer guessed. On a CPU, plain torch has a process
for each core, and its best memory layout. On a GPU it runs eagerly with its defaults, as a CUDA graph, and under vmap.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from measuring import digits, keep, publish
from torch import nn

from pyfedpriv import Task, Update
from pyfedpriv.core.devices import choose_device
from pyfedpriv.core.plugins import load_function
from pyfedpriv.core.update import snapshot
from pyfedpriv.data.candidates import Batch
from pyfedpriv.engine.graphs import captured
from pyfedpriv.engine.training.side_by_side import SideBySide, VmappedCopies
from pyfedpriv.models import channels_last
from pyfedpriv.models.segmenters import ResidualSegmenter, UNet
from pyfedpriv.shadow import runner
from pyfedpriv.shadow.constants import LONG
from pyfedpriv.shadow.recipes import StandardRecipe
from pyfedpriv.shadow.rounds import Order, Simulator

LAB = Path(__file__).with_name("lab")
USUAL = StandardRecipe("AdamW", LONG, 1e-3, augmented=True)
# Each model's layouts. The residual one has only the first: see `build_segmenter`.
MODELS: dict[str, list[Callable[[], nn.Module]]] = {
    "unet": [lambda: UNet(8, 3), lambda: channels_last(UNet(8, 3))],
    "residual": [lambda: ResidualSegmenter(8, 3, "group")],
}
TITLES = {"unet": "U-Net, width 8", "residual": "Residual, width 8, with GroupNorm"}


def simulator(model: nn.Module, size: int, device: torch.device, planned: bool) -> Simulator:
    before = snapshot(model.to(device))
    task = Task(model, (1, size, size), train=load_function(f"{LAB}/recipes.py:adamw100"))
    return Simulator(task, Update(before, {name: value + 1 for name, value in before.items()}), 0, planned)


def orders(size: int, count: int) -> list[Order]:
    images = np.random.default_rng(0).random((100, size, size), np.float32)
    return [(Batch(images, images > 0.5), number) for number in range(count)]


def seconds_a_round(run: Callable[[int], Any], rounds: int, warming: int, device: torch.device) -> float:
    """After some rounds in which workers start, kernels compile and engines race."""
    times = []
    for count in (warming, rounds):
        start = time.perf_counter()
        run(count)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - start) / count)
    return round(times[1], 4)


def through_a_runner(
    model: nn.Module, recipe: StandardRecipe | None, planned: bool, size: int, rounds: int, device: torch.device
) -> dict[str, Any]:
    run = runner.Runner(simulator(model, size, device, planned))
    side_by_side = device.type == "cuda" and recipe and planned
    rounds = rounds if device.type == "cpu" or side_by_side else 2
    warming = rounds if side_by_side else 1 + 2 * torch.get_num_threads() if device.type == "cpu" else 1
    seconds = seconds_a_round(lambda count: list(run(recipe, orders(size, count), count)), rounds, warming, device)
    return {"seconds": seconds, "engine": run.choice.engine, "passed_over": run.choice.passed_over}


def gpu_baselines(model: nn.Module, size: int, rounds: int, device: torch.device) -> Iterator[tuple[str, float]]:
    """Bare steps on one batch, which flatters them: one round as a CUDA graph, and all rounds under vmap."""
    task, data = Task(model.to(device), (1, size, size)), torch.rand((2, rounds, 8, 1, size, size), device=device)
    optimiser = USUAL.make_optimiser(list(model.parameters()))

    def step() -> None:
        optimiser.zero_grad()
        task.loss(task.logits(data[0, 0]), data[1, 0]).backward()
        optimiser.step()

    like = next(USUAL.batches([USUAL.schedule(8)] * rounds, *data, task.image_shape))
    vmapped = SideBySide(VmappedCopies(task, like.images), USUAL.make_optimiser, like, graphed=True)
    for name, replay, copies in (("CUDA graph", captured(device, step)[0], 1), ("vmap", vmapped.step, rounds)):
        yield name, seconds_a_round(lambda _, replay=replay: [replay() for _ in range(LONG)], copies, 1, device)


@click.command(help=__doc__)
@click.option("--case", "models", type=click.Choice(list(MODELS)), multiple=True, help="Only these models.")
@click.option("--size", default=32, show_default=True)
@click.option("--rounds", default=8, show_default=True)
@click.option("--device", default="auto")
@click.option("--result", type=click.Path(path_type=Path), help="Also write the figures there, after each model.")
@click.option("--quick", is_flag=True, help="One round of one model at 8 pixels, in this process.")
def main(models: tuple[str, ...], size: int, rounds: int, device: str, result: Path | None, quick: bool) -> None:
    chosen, details, rows = choose_device(device), {}, []
    if quick:
        models, size, rounds = ("residual",), 8, 1
    else:
        runner.WORTH_WORKERS = 0
    tables = {f"Seconds for a shadow round of 100 AdamW steps, at {size} px": rows}
    measure = partial(through_a_runner, size=size, rounds=rounds, device=chosen)
    for name in models or MODELS:
        layouts = MODELS[name]
        plain = {f"plain, layout {at}": measure(build(), None, False)["seconds"] for at, build in enumerate(layouts)}
        if chosen.type == "cuda":
            plain |= dict(gpu_baselines(layouts[-1](), size, rounds, chosen))
        own, usual = (measure(layouts[0](), recipe, True) for recipe in (None, USUAL))
        details[name] = {"baselines": plain, "own": own, "usual": usual}
        rows.append(
            {
                "Model": TITLES[name],
                "Your own `--train`": digits(own["seconds"]),
                "A standard recipe": digits(usual["seconds"]),
                "Plain torch": digits(min(plain.values())),
            }
        )
        if result:
            keep(result, "shadow_rounds", tables, chosen, details)
    publish("shadow_rounds", tables, chosen, details)


if __name__ == "__main__":
    main()
