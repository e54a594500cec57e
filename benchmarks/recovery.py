"""How much `recover` redraws of the outside lab's clients, with no priors and no masks. Run it again to resume.

DATA is the folder of public data. The clients come from `lab/few_images.py`. Half of a row hold pieces of designs and
half real SEM pieces, and half of each have BatchNorm. The control is another client of the same source.
"""

import copy
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from matplotlib.figure import Figure
from measuring import RESULTS, publish
from torch.utils.data import TensorDataset

import pyfedpriv
from pyfedpriv.attacks.recovery.likeness import matched, psnr
from pyfedpriv.audit.recovery_scores import verdict_on
from pyfedpriv.studies.layers import as_noise

sys.path.append(str(Path(__file__).with_name("lab")))
from few_images import NORMS, Round, Source, sign_clients

NOISE = "Noise in place of an update of 1 image"
# Each row's round, and its number of clients.
ROWS = {
    "One step on 1 image": (Round(1, 1), 8),
    "One step on 4 images": (Round(4, 4), 8),
    "4 steps of SGD on 4 images": (Round(4, 1), 8),
    "One step on 1 image of 64 px": (Round(1, 1, size=64), 8),
    NOISE: (Round(1, 1), 4),
    "One step of Adam on 4 images": (Round(4, 4, adam=True), 4),
    "The paper's round: 50 images, two epochs": (Round(50, 10, 2), 4),
}
COUNTS, NOISE_SHARE, CURVE_ITERATIONS = (1, 2, 4, 8, 16, 32), 0.03, 500


def kept(path: Path, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def one_client(source: Source, training: Round, number: int, spoilt: str = "", **settings: int) -> dict[str, Any]:
    """An update is `spoilt` by "noise" in its place, or by a "defence" of noise that is a share of its length."""
    (sent, *truth), model = source.client(training, number), source.start()
    update = pyfedpriv.read_update(model, model.state_dict(), sent)
    if spoilt == "defence":
        change = torch.cat([values.flatten() for values in update.difference(model).values()])
        defence = f"noise:clip={change.norm():.3g},sigma={NOISE_SHARE / len(change) ** 0.5:.3g}"
        sent = pyfedpriv.apply_defence(defence, model, update.before, sent)
        update = pyfedpriv.read_update(model, update.before, sent, defence=defence)
    others, start = TensorDataset(*source.pieces(training.images, training.size, number + 100)), time.perf_counter()
    result = pyfedpriv.recover(
        model, as_noise(update, number) if spoilt == "noise" else update, training.images, training.size,
        train=training.train, truth=TensorDataset(*truth), others=others, **settings,
    )  # fmt: skip
    pictures = {"pictures": [values.tolist() for values in (*result.truth, result.images, result.labels)]}
    return result.to_dict() | {"real": source.real, "seconds": time.perf_counter() - start} | pictures


def row_of(title: str, results: list[dict[str, Any]]) -> dict[str, object]:
    def mean(score: str, side: str = "truth", real: tuple[bool, ...] = (False, True)) -> str:
        return f"{np.mean([found['scores'][side][score] for found in results if found['real'] in real]):.2f}"

    verdicts = [verdict_on(found["scores"], found["likeness"]) for found in results]
    return {
        "The update": title,
        "Correlation": mean("correlation"),
        "On designs": mean("correlation", real=(False,)),
        "On real SEM": mean("correlation", real=(True,)),
        "With another client's": mean("correlation", "others"),
        "Dice": f"{mean('dice')} ({mean('dice', 'others')})",
        "Patches": f"{mean('patches')} ({mean('patches', 'others')})",
        "Recovered, partly, not": ", ".join(
            str(sum(v.startswith(w) for v in verdicts)) for w in ("rec", "part", "not")
        ),
    }


def against_breaching(
    model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor, python: str, scratch: Path
) -> dict[str, Any]:
    """Each attack's PSNR, for the wall time that ours takes."""
    trained, count = copy.deepcopy(model), len(images)
    Round(count, count).train(trained, images, labels)
    update, start = pyfedpriv.read_update(model, model.state_dict(), trained.state_dict()), time.perf_counter()
    found = {
        "ours": pyfedpriv.recover(model, update, count, 32, truth=TensorDataset(images, labels), iterations=600).images
    }
    gradients = [(update.before[name] - trained.state_dict()[name]) / 0.01 for name, _ in model.named_parameters()]
    case = {"weights": [value.detach() for value in model.parameters()], "gradients": gradients, "labels": labels}
    torch.save(case | {"seconds": time.perf_counter() - start}, scratch)
    subprocess.run(
        [python, Path(__file__).with_name("recovery_breaching.py"), scratch], check=True, stdout=subprocess.DEVNULL
    )
    found |= {name: pictures.numpy() for name, pictures in torch.load(scratch, weights_only=True).items()}
    return {
        name: psnr(pictures, images.numpy()[matched(pictures, images.numpy())[0]]) for name, pictures in found.items()
    }


def draw_curves(curves: dict[str, list[list[dict[str, Any]]]]) -> None:
    figure = Figure((5.6, 3.2), layout="constrained")
    axes = figure.subplots()
    lines = [(name, "truth", "-o") for name in curves] + [(next(iter(curves)), "others", ":k")]
    for name, side, style in lines:
        means = [np.mean([found["scores"][side]["correlation"] for found in clients]) for clients in curves[name]]
        axes.plot(COUNTS, means, style, label=name if side == "truth" else "another client's images")
    axes.set(xscale="log", xlabel="Images in the update", ylabel="Correlation with the client's images", ylim=(0, 1))
    axes.set_xticks(COUNTS, list(map(str, COUNTS)))
    axes.minorticks_off()
    figure.legend(frameon=False, loc="outside upper center", ncols=2)
    figure.savefig(RESULTS.parents[1] / "docs/images/recovery-by-count.png", dpi=120)


def draw_example(found: dict[str, Any]) -> None:
    truth, _, images, masks = map(np.array, found["pictures"])
    figure = Figure((6, 4.3), layout="constrained")
    rows = {"The client's": truth[:, 0], "Recovered": images[:, 0], "Its mask": masks}
    for (title, pictures), row in zip(rows.items(), figure.subplots(3, len(truth)), strict=True):
        for picture, axes in zip(pictures, row, strict=True):
            axes.imshow(picture, cmap="gray")
            axes.set(xticks=[], yticks=[])
        row[0].set_ylabel(title)
    figure.savefig(RESULTS.parents[1] / "docs/images/recovered.png", dpi=90)


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--out", type=click.Path(path_type=Path), default="out/lab", help="Keeps the models and each result.")
@click.option("--split", type=click.Choice(["tune", "report"]), default="report")
@click.option("--breaching", metavar="PYTHON", help="The Python of an environment that has breaching.")
@click.option("--quick", is_flag=True, help="Two clients, and few iterations.")
def main(data: Path, out: Path, split: str, breaching: str | None, quick: bool) -> None:
    sources, folder = (
        [Source(data, out, split, *kind) for kind in product((False, True), NORMS)],
        out / "recovery" / split,
    )
    if quick:
        both = [one_client(source, Round(1, 1), 0, iterations=50) for source in sources[::2]]
        return publish("recovery", {"Recovery": [row_of("One step on 1 image", both)]})
    results = {
        title: [
            kept(
                folder / f"{title} {n}.json",
                partial(one_client, sources[(n + n // 4) % 4], training, n, "noise" * (title == NOISE)),
            )
            for n in range(clients)
        ]
        for title, (training, clients) in ROWS.items()
    }
    tables = {"Recovery from a U-Net of width 16": [row_of(title, found) for title, found in results.items()]}
    for count in (1, 8) if breaching else ():
        model, clients = sign_clients(data, out, split, count, 4)
        scores = [
            kept(
                folder / f"signs {count} {n}.json",
                partial(against_breaching, model, *client, breaching, folder / "case.pt"),
            )
            for n, client in enumerate(clients)
        ]
        means = {name: np.mean([found[name] for found in scores]) for name in scores[0]}
        best = max(means.keys() - {"ours"}, key=means.get)
        row = {
            "Images": count,
            "Ours": f"{means['ours']:.1f}",
            "breaching": f"{means[best]:.1f}",
            "Its best setting": best,
        }
        tables.setdefault("PSNR in dB on a GTSRB classifier, for the same wall time", []).append(row)
    measure = partial(one_client, iterations=CURVE_ITERATIONS, restarts=1)
    curves = {
        name: [
            [
                kept(
                    folder / f"curve {count} {n} {spoilt}.json",
                    partial(measure, sources[n], Round(count, count), n, spoilt),
                )
                for n in range(2)
            ]
            for count in COUNTS
        ]
        for name, spoilt in (("no defence", ""), (f"noise of {NOISE_SHARE} of the update's length", "defence"))
    }
    if split == "report":
        draw_curves(curves)
        draw_example(results["One step on 4 images"][0])
    return publish("recovery", tables)


if __name__ == "__main__":
    main()
