"""Flags that several commands share."""

import shlex
from collections.abc import Callable, Collection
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
weights = click.option("--weights", type=PATH, metavar="FILE", help="Start from this checkpoint.")
priors = click.option(
    "--priors", "folder", type=PATH, metavar="DIR", required=True, help="A folder of masks per class."
)
workers = click.option(
    "--workers", type=click.IntRange(1, 10_000), help="Points at a time.  [default: one per GPU, else all cores]"
)
preset = click.option("--preset", type=click.Choice(list(PRESETS)), help="Start from the paper's values; flags win.")


def out(default: str | None = None) -> Decorator:
    choice: dict[str, Any] = {"default": default, "show_default": True} if default else {"required": True}
    return click.option("--out", type=PATH, metavar="DIR", help="The folder to write.", **choice)


def clients(required: bool) -> Decorator:
    text = "A folder of masks, or one with images/ and masks/. Repeat it for each client."
    return click.option("--client", "clients", type=PATH, metavar="DIR", multiple=True, required=required, help=text)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _repeated(joint: str) -> dict[str, Any]:
    return {"multiple": True, "callback": lambda context, option, values: joint.join(values) if values else None}


def settings(defaults: Settings, without: Collection[str] = ()) -> Decorator:
    """A flag for each setting. One that is not given arrives as None."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for field, default in reversed([leaf for leaf in defaults.leaves() if leaf[0].name not in without]):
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


def command_line() -> str:
    """This command as it could be typed again, without where it wrote to."""
    context = click.get_current_context()
    words = ["pyfedpriv", str(context.command.name)]
    for option in context.command.params:
        value, flag = context.params[str(option.name)], option.opts[0]
        if option.name in ("out", "force") or value is None or (option.name, value) == ("device", "auto"):
            continue
        if isinstance(value, bool):
            words.append(flag if value else option.secondary_opts[0])
        else:
            words += [word for each in (value if isinstance(value, tuple) else [value]) for word in (flag, str(each))]
    return shlex.join([*words, "--out", "repeated"])
