"""Flags that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ..settings import PRESETS, Settings, value_type

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

PATH = click.Path(path_type=Path)

seed = click.option(
    "--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Seeds every random choice."
)
device = click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
force = click.option("--force", is_flag=True, help="Replace an earlier result.")
model = click.option("--model", metavar="FILE.py:FUNCTION", help="A function that returns your own torch.nn.Module.")
preset = click.option("--preset", type=click.Choice(list(PRESETS)), help="Start from the paper's values; flags win.")


def out(default: str | None = None) -> Decorator:
    choice: dict[str, Any] = {"default": default, "show_default": True} if default else {"required": True}
    return click.option("--out", type=PATH, metavar="DIR", help="The folder to write.", **choice)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _repeated(joint: str) -> dict[str, Any]:
    return {"multiple": True, "callback": lambda context, option, values: joint.join(values) if values else None}


def settings(defaults: Settings) -> Decorator:
    """A flag for each setting. One that is not given arrives as None."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for field, default in reversed(list(defaults.leaves())):
            kind, rules, name = value_type(field), field.metadata, flag(field.name)
            command = click.option(
                f"{name}/--no-{name[2:]}" if kind is bool else name,
                type=click.Choice(rules["choices"], case_sensitive=False) if rules["choices"] else kind,
                **(_repeated(rules["joined"]) if rules["joined"] else {"default": None}),
                metavar=rules["metavar"],
                help=rules["help"] + ("" if default is None else f"  [default: {default}]"),
            )(command)
        return command

    return decorate


def given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
