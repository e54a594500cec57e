"""`pyfedpriv mpc`"""

import dataclasses
from pathlib import Path

import click

from ..core.errors import InputError
from . import options
from .printing import display

_config = click.argument("config", type=options.PATH)
_listen = click.option("--listen", metavar="HOST:PORT", help="Listen here, not on the address in CONFIG.")


@click.group()
def mpc() -> None:
    """Run PPFLex across hosts. Each runs one role, with the same CONFIG file."""


@mpc.command()
@_config
@click.argument("names", nargs=-1)
@click.option("--force", is_flag=True, help="Replace existing keys.")
def certificates(config: Path, names: tuple[str, ...], force: bool) -> None:
    """Make keys and certificates for NAMES: coordinator, server0, server1, server2 or clients.

    Make each on its own host, and hand round only the .pem file. Without NAMES it makes all, for a trial.
    """
    from ..deployment.config import read_deployment

    deployment = read_deployment(config)
    wanted = [deployment.credentials(name) for name in dict.fromkeys(names or deployment.names())]
    if not force and (
        taken := [
            path for credentials in wanted for path in (credentials.key, credentials.certificate) if path.exists()
        ]
    ):
        raise InputError(f"{taken[0]} exists. Name only the members that have none, or give --force to replace it.")
    if deployment.certificates.is_file():
        raise InputError(f"{deployment.certificates} is a file. Set certificates to a folder.")
    for member in wanted:
        member.create(deployment.common_name(member.name))
        click.echo(f"{member.certificate}  SHA-256 {member.fingerprint()}")
    if not names:
        display.warn("Whoever holds all these keys can read every update. That is fine only for a trial.")


@mpc.command()
@_config
@click.argument("number", type=click.IntRange(0, 2))
@_listen
@click.option("--isolate/--no-isolate", default=True, help="Keep the party in a private network, which needs Linux.")
def server(config: Path, number: int, listen: str | None, isolate: bool) -> None:
    """Run server NUMBER until it is stopped. It needs MP-SPDZ, in the folder MP_SPDZ_HOME."""
    import asyncio

    from ..deployment import network
    from ..deployment.config import Address, read_deployment
    from ..deployment.servers.server import Server
    from ..mpc.spdz.parties import check_host
    from ..mpc.spdz.workspace import temporary_workspace

    deployment = read_deployment(config)
    settings = dataclasses.replace(deployment.secure, isolate=isolate)
    address = Address.parse(listen, "--listen") if listen else deployment.servers[number]
    display.warn(*settings.warnings(settings.min_clients))
    with temporary_workspace(check_host(settings)) as workspace:
        gate = Server(deployment, number, settings, workspace, display.note)
        with network.listen(address) as listener:
            display.note(f"Server {number} is listening on {address}.")
            asyncio.run(gate.serve(listener))


@mpc.command()
@_config
@click.option("--data", type=options.PATH, help="Labelled images, or images and masks, to score each round's model on.")
@options.model
@_listen
@options.out()
@click.option(
    "--seed",
    type=click.IntRange(min=0),
    help="Seeds the first weights and the batches. Never use one twice.  [default: fresh]",
)
@options.device
@options.force
def coordinator(
    config: Path,
    data: Path | None,
    model: str | None,
    listen: str | None,
    out: Path,
    seed: int | None,
    device: str,
    force: bool,
) -> None:
    """Start the rounds, and save the model. Repeat the command to resume after an interruption."""
    from ..deployment.config import Address, read_deployment

    deployment = read_deployment(config, model)
    address = Address.parse(listen, "--listen") if listen else deployment.coordinator
    display.warn(*deployment.secure.warnings(deployment.secure.min_clients))

    from ..core.devices import choose_device
    from ..deployment.coordination.coordinator import coordinate

    chosen = choose_device(device)
    result = coordinate(deployment, out, address, data=data, seed=seed, device=chosen, force=force, log=display.note)
    score = "".join(f" {key.title()} {result[key]:.4f}." for key in ("accuracy", "dice") if result.get(key) is not None)
    click.echo(f"Trained {deployment.fleet.rounds} rounds.{score} Wrote result.json and model.safetensors to {out}")


@mpc.command()
@_config
@click.argument("name")
@click.option("--data", type=options.PATH, required=True, help="This client's class folders, or images/ and masks/.")
@options.model
@click.option("--train", metavar="FILE.py:FUNCTION", help="A function (model, images, labels) that trains one round.")
@options.device
def client(config: Path, name: str, data: Path, model: str | None, train: str | None, device: str) -> None:
    """Train as the client NAME until the coordinator has finished."""
    from ..deployment.config import read_deployment

    deployment = read_deployment(config, model, train)
    display.warn(*deployment.secure.warnings(deployment.secure.min_clients))

    from ..core.devices import choose_device
    from ..deployment.clients.builtin import take_part

    rounds, finished = take_part(deployment, name, data, choose_device(device), display.note)
    ending = "The training is over" if finished else f"{name} has left the training, as its budget is spent"
    click.echo(f"{ending}. {name} gave input to {len(rounds)} of its rounds.")
