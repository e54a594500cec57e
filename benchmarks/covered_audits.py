"""How often `attack --defence cover` says that a class stands out: of an honest cover, and of a client that used none.

DATA is the folder of public data. The labs, the model and the training are those of `cover.py`.
"""

import copy
from pathlib import Path

import click
import torch
from cover import ROUNDS, Lab, build, seed, train, trained, world
from measuring import publish

import pyfedpriv

PAIRS = 48


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--out", type=click.Path(path_type=Path), default="out/lab", help="Keeps the drawn layouts.")
@click.option("--quick", is_flag=True, help="Few clients and shadow rounds.")
def main(data: Path, out: Path, quick: bool) -> None:
    priors, labs = world(Lab(data, out / "cache", seed("report")), "report", False)
    start = trained(build(3), [pyfedpriv.cover(pairs, priors, count=PAIRS).tensors for pairs in labs.values()], ROUNDS)
    settings = pyfedpriv.Unmixing(replays=8 if quick else 48, client_size=PAIRS)
    observer, rows = pyfedpriv.Observer(pyfedpriv.make_task(start, priors, train=train), priors, settings), []
    for title, clients in (("Its cover", 60), ("Its own pairs, though it declares cover", 12)):
        results = []
        for images, labels in list(labs.values()) * (1 if quick else clients // len(labs)):
            chosen, model = torch.randperm(len(images))[:PAIRS], copy.deepcopy(start)
            held = images[chosen], labels[chosen]
            train(model, *(pyfedpriv.cover(held, priors).tensors if title == "Its cover" else held))
            results.append(
                observer.attack(pyfedpriv.read_update(start, start.state_dict(), model.state_dict(), defence="cover"))
            )
        counts = {
            "A class stands out": sum("present" in result.verdicts.values() for result in results),
            "It looks like its cover": sum(result.to_dict()["like_its_cover"] for result in results),
        }
        rows.append(
            {"The client trains on": title} | {name: f"{count} of {len(results)}" for name, count in counts.items()}
        )
    publish("covered_audits", {"Audits of an update that declares cover": rows})


if __name__ == "__main__":
    main()
