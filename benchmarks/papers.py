"""Both papers' figures beside ours. It runs the two sweeps of `examples/paper/`. Run it again to resume.

DATA is the folder of public data.
"""

import csv
import re
import shutil
from pathlib import Path

import click
from measuring import publish

from pyfedpriv.cli import main as command
from pyfedpriv.sweep.tables import Mean

FILES = Path(__file__).resolve().parents[1] / "examples/paper"
Rows = list[dict[str, str]]
SIZES = r"\b(rounds|iterations|per_class|ITERATIONS) = \d+"  # What a quick run makes small.


def swept(file: Path, data: Path, out: Path, workers: int | None) -> None:
    flags = [f"--data={data}", f"--out={out}", *([f"--workers={workers}"] if workers else [])]
    command(["sweep", str(file), *flags], standalone_mode=False)


def read(folder: Path) -> Rows:
    return list(csv.DictReader((folder / "results.csv").read_text().splitlines()))


def figures(rows: Rows, column: str, **where: str) -> list[float]:
    """Of the rows whose values end as `where` says."""
    return [float(row[column]) for row in rows if all(row[key].endswith(value) for key, value in where.items())]


def lee(rows: Rows) -> list[dict[str, object]]:
    papers, whitened = ([row for row in rows if bool(row["attack"]) == own] for own in (False, True))

    def ours(client: str, columns: str, weights: str = "0", among: Rows = papers) -> str:
        chosen = [row for weight in weights.split() for row in among if row["lambda_dummy"] == weight]
        return " / ".join(f"{v:.2f}" for column in columns.split() for v in figures(chosen, column, client=client))

    dice, metrics, both = (
        "member_dice other_dice",
        "accuracy precision recall auc",
        "Dice of the held / the other class",
    )
    lines = [
        ("I", "Metal", both, "0.72 / 0.59", ours("metal", dice)),
        ("I", "Metal", "The same, whitened", "", ours("metal", dice, among=whitened)),
        ("I", "Metal", "Dice of a white picture / of noise", "", ours("metal", "white_dice noise_dice")),
        ("I", "Diffusion", both, "0.82 / 0.71", ours("diffusion", dice)),
        ("I", "Diffusion", "The same, whitened", "", ours("diffusion", dice, among=whitened)),
        ("I", "Diffusion", "Dice of a white picture / of noise", "", ours("diffusion", "white_dice noise_dice")),
        ("II", "Metal", "Accuracy / precision / recall / AUC", "0.78 / 0.75 / 0.84 / 0.89", ours("metal", metrics)),
        ("II", "Diffusion", "The same", "0.94 / 0.98 / 0.90 / 0.98", ours("diffusion", metrics)),
        ("III", "Metal", "AUC at `lambda_dummy` 0 / 5 / 10", "0.89 / 0.98 / 0.91", ours("metal", "auc", "0 5 10")),
        ("III", "Diffusion", "The same", "0.98 / 0.92 / 0.91", ours("diffusion", "auc", "0 5 10")),
        ("IV", "The smaller node", "AUC at `lambda_dummy` 0 / 5", "0.67 / 0.99", ours("asap7", "auc", "0 5")),
        ("IV", "The larger node", "The same", "0.81 / 0.71", ours("sky130hd", "auc", "0 5")),
    ]
    return [dict(zip(("Table", "Held", "Figure", "The paper", "Ours"), line, strict=True)) for line in lines]


def yuca(folder: Path) -> list[dict[str, object]]:
    training, secure, labels = (read(folder / name) for name in ("fedlex-small", "ppflex-cpu", "labels-ppflex"))

    def gain(rows: Rows, first: str, second: str) -> str:
        """In points of accuracy, seed by seed."""
        ahead, behind = ([float(row["accuracy"]) for row in rows if row["case"] == case] for case in (first, second))
        mean = Mean.of([100 * (one - other) for one, other in zip(ahead, behind, strict=True)])
        return f"{mean.value:+.1f} ± {mean.margin:.1f}"

    def fedlex_less(data: str, other: str) -> str:
        return gain(training, f"{data}, fedlex", f"{data}, {other}")

    def named(column: str) -> str:
        return " / ".join(f"{figures(labels, column, case=data)[0]:.0%}" for data in ("gtsrb", "btsc"))

    lines = [
        ("FedLEx less FedAvg, in points: BTSC", "+28.75", fedlex_less("btsc", "fedavg")),
        ("The same: GTSRB", "+18.66", fedlex_less("gtsrb", "fedavg")),
        ("FedLEx less FedAvg with the same head start: BTSC", "", fedlex_less("btsc", "fedavg with the head start")),
        ("The same: GTSRB", "", fedlex_less("gtsrb", "fedavg with the head start")),
        ("FedLEx less a tuned FedAvg: BTSC", "", fedlex_less("btsc", "fedavg tuned")),
        ("The same: GTSRB", "", fedlex_less("gtsrb", "fedavg tuned")),
        ("PPFLex less FedLEx: BTSC", "", gain(secure, "ppflex", "fedlex")),
        ("On a FedLEx server, the forest names a client's commonest class: GTSRB / BTSC", "50 to 84%", named("forest")),
        ("The direct attack does so", "", named("direct")),
        ("The direct attack on a PPFLex server", "", named("ppflex_direct")),
        ("A guess", "", named("commonest_class")),
    ]
    return [dict(zip(("Figure", "The paper", "Ours"), line, strict=True)) for line in lines]


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--out", type=click.Path(path_type=Path), default="out/lab", help="Keeps the sweeps.")
@click.option("--workers", type=int, help="Points at a time.")
@click.option("--quick", is_flag=True, help="Only Lee et al., for two rounds and two iterations.")
def main(data: Path, out: Path, workers: int | None, quick: bool) -> None:
    folder, file = out / ("papers-quick" if quick else "papers"), FILES / "inversion-cpu.toml"
    if quick:
        file = shutil.copytree(FILES, folder / "files", dirs_exist_ok=True) / file.name
        for path in (file, file.with_name("whitened.py")):
            path.write_text(re.sub(SIZES, r"\1 = 2", path.read_text()))
    swept(file, data, folder / "lee", workers)
    tables = {"Beside Lee et al.": lee(read(folder / "lee"))}
    if not quick:
        swept(FILES / "yuca.toml", data, folder / "yuca", workers)
        tables["Beside Yuca et al."] = yuca(folder / "yuca")
    publish("papers", tables)


if __name__ == "__main__":
    main()
