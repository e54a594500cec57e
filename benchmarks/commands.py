"""Time and memory of whole commands with their defaults, on made-up data. Use a quiet Linux machine.

Each command has its own process, and all share a new cache of shadow rounds. The memory is the peak of that process and
its workers together, with shared pages counted once. The kernels have been compiled before.
"""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import click
import cv2
import numpy as np
import torch
from measuring import digits, keep, publish
from safetensors.torch import save_file

from pyfedpriv.chips.masks import write_masks
from pyfedpriv.chips.synthetic import synthetic_priors

sys.path.append(str(LAB := Path(__file__).resolve().with_name("lab")))
import model as models
import recipes
from few_images import Round

EXAMPLES = LAB.parents[1] / "examples"
AUDIT = ["attack", "--priors=priors", f"--model={LAB}/model.py:batch", "--before=before.safetensors"]
TRAINED = [*AUDIT, f"--train={LAB}/recipes.py:adamw100", "--imaging-from=pairs"]
RECOVER = ["recover", f"--model={LAB}/model.py:wide_batch", "--before=wide.safetensors", "--size=32"]
MY_LAB = [f"--model={EXAMPLES}/my_lab.py:build", f"--train={EXAMPLES}/my_lab.py:train"]
# What each is called, and its arguments.
CASES = {
    "gradients": ("`attack`: four classes at 32 px, after a short round of SGD", [*AUDIT, "--after=sgd.safetensors"]),
    "shadows": ("After 100 AdamW steps, with `--train` and `--imaging-from`", [*TRAINED, "--after=0.safetensors"]),
    "again": ("Another client of that checkpoint", [*TRAINED, "--after=1.safetensors"]),
    "one": ("`recover`: one image, from a U-Net of width 16", [*RECOVER, "--after=wide-1.safetensors", "--count=1"]),
    "four": ("The same for four images", [*RECOVER, "--after=wide-4.safetensors", "--count=4"]),
    "defend": (
        "`defend`: 32 pairs of 256 px with three labels, and ten minutes to spend",
        ["defend", "--client=lab/pairs", "--priors=lab/priors", *MY_LAB],
    ),
}  # fmt: skip


def pairs_of(masks: np.ndarray, rng: np.random.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    images = np.stack([cv2.GaussianBlur(0.3 + 0.3 * mask.astype(np.float32), (0, 0), 0.7) for mask in masks])
    images = (images + rng.normal(0, 0.05, images.shape)).clip(0, 1)
    return torch.tensor(images[:, None]).float(), torch.tensor(masks[:, None]).float()


def prepare(folder: Path, quick: bool) -> None:
    """Priors, a lab's pairs, and the checkpoints of its clients."""
    torch.manual_seed(0)
    rng, classes = np.random.default_rng(0), synthetic_priors(24 if quick else 200, 32)
    for name, masks in classes.items():
        write_masks(masks, folder / "priors" / name)
        coarse = type(masks)(masks.names, masks.pixels[:, :16, :16].repeat(2, 1).repeat(2, 2))
        write_masks(coarse, folder / "priors" / f"coarse {name}")
    held = [pairs_of(masks.pixels, rng) for masks in synthetic_priors(100, 32, seed=1).values()]
    for part, pictures in zip(("images", "masks"), held[0], strict=True):
        (folder / "pairs" / part).mkdir(parents=True)
        for number, picture in enumerate(pictures[:32, 0]):
            cv2.imwrite(f"{folder}/pairs/{part}/{number}.png", (255 * picture).byte().numpy())

    def save_rounds(model: torch.nn.Module, start: str, rounds: dict) -> None:
        recipes.adamw(model, *map(torch.cat, zip(*held, strict=True)), 10 if quick else 200)
        save_file(before := {k: v.clone() for k, v in model.state_dict().items()}, folder / f"{start}.safetensors")
        for name, (train, pairs) in rounds.items():
            model.load_state_dict(before)
            train(model, *pairs)
            save_file(model.state_dict(), folder / f"{name}.safetensors")

    long_rounds = {} if quick else {str(number): (recipes.adamw100, pairs) for number, pairs in enumerate(held)}
    save_rounds(models.batch(), "before", {"sgd": (recipes.short_sgd, held[0])} | long_rounds)
    if not quick:
        steps = {f"wide-{count}": (Round(count, count).train, [side[:count] for side in held[0]]) for count in (1, 4)}
        save_rounds(models.wide_batch(), "wide", steps)
        subprocess.run([sys.executable, EXAMPLES / "made_up_lab.py", folder / "lab", "32", "256"], check=True)


def bytes_of(process: int) -> int:
    """The proportional memory of a process and its descendants."""
    with suppress(OSError, IndexError):  # It may end while we look.
        own = int(Path(f"/proc/{process}/smaps_rollup").read_text().partition("Pss:")[2].split()[0]) * 1024
        children = (
            child for path in Path(f"/proc/{process}/task").glob("*/children") for child in path.read_text().split()
        )
        return own + sum(bytes_of(int(child)) for child in children)
    return 0


def measure(arguments: list[str], folder: Path) -> dict[str, object]:
    start, peak = time.perf_counter(), 0
    environment = os.environ | {"PYFEDPRIV_CACHE": str(folder / "cache")}
    with subprocess.Popen([sys.executable, "-m", "pyfedpriv", *arguments], cwd=folder, env=environment) as process:
        while process.returncode is None:
            peak = max(peak, bytes_of(process.pid))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
    if process.returncode:
        raise click.ClickException(f"{arguments[0]} failed with status {process.returncode}.")
    return {"Seconds": digits(time.perf_counter() - start), "GB": f"{peak / 1e9:.1f}"}


@click.command(help=__doc__)
@click.option("--out", type=click.Path(path_type=Path), default="out/lab", help="Gets commands/, with their results.")
@click.option("--case", "cases", type=click.Choice(list(CASES)), multiple=True, help="Only these commands.")
@click.option("--device", default="cpu", show_default=True)
@click.option("--result", type=click.Path(path_type=Path), help="Also write the figures there, after each command.")
@click.option("--quick", is_flag=True, help="Only an audit by a few gradients.")
def main(out: Path, cases: list[str], device: str, result: Path | None, quick: bool) -> None:
    folder, rows = out.resolve() / "commands", []
    shutil.rmtree(folder, ignore_errors=True)
    prepare(folder, quick)
    tables = {"Whole commands": rows}
    for name in ["gradients"] if quick else cases or CASES:
        title, arguments = CASES[name]
        few = ["--batches=3", "--replays=0", "--method=unmix"] * quick
        rows.append({"Command": title} | measure([*arguments, *few, f"--out={name}", f"--device={device}"], folder))
        if result:
            keep(result, "commands", tables, device)
    publish("commands", tables, device)


if __name__ == "__main__":
    main()
