"""Flags that several commands share, and how help lists them."""

import dataclasses
import functools
import shlex
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import click

from ..core.references import is_reference
from ..defences import CHOICES, load_defence
from ..settings import PRESETS, Settings, value_type
from ..settings.base import SPELLINGS

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

PATH = click.Path(path_type=Path)
_TITLES = {  # Of the groups in help, by their class of settings. Any other goes by its own name.
    "Simulation": "The simulated clients' data",
    "Imaging": "The simulated clients' SEM imaging",
    "Training": "The simulated clients' training",
    "Network": "The built-in model",
    "Interface": "How the model is fed and scored",
    "Recovering": "The search",
    "Secure": "Secure aggregation",
    "Leak": "The simulated fleet",
}

seed = click.option(
    "--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Seeds every random choice."
)
device = click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
model = click.option("--model", metavar="FILE.py:FUNCTION", help="A function that returns your own torch.nn.Module.")
weights = click.option("--weights", type=PATH, metavar="FILE", help="Start from this checkpoint.")
priors = click.option(
    "--priors",
    "folder",
    type=PATH,
    metavar="DIR",
    required=True,
    help="A folder for each class, of masks or real pairs.",
)
workers = click.option(
    "--workers", type=click.IntRange(1, 10_000), help="Experiments at a time.  [default: one per GPU, else all cores]"
)
preset = click.option("--preset", type=click.Choice(list(PRESETS)), help="Start from the paper's values; flags win.")


class NumberOrAll(click.ParamType):
    name = "number or all"

    def __init__(self, least: int) -> None:
        self._least = least

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int | str:
        if str(value).lower() == "all":
            return "all"
        if not str(value).isdecimal() or int(value) < self._least:
            self.fail(f"{value!r} is neither a whole number from {self._least} nor all.", param, ctx)
        return int(value)


class NumberOrFile(click.ParamType):
    name = "number or file"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int | Path:
        return int(value) if str(value).isdecimal() else Path(value)


def out(default: str | None = None) -> Decorator:
    choice: dict[str, Any] = {"default": default, "show_default": True} if default else {"required": True}
    return click.option("--out", type=PATH, metavar="DIR", help="The folder to write.", **choice)


def _inputs(flags: dict[str, Any]) -> Iterator[Path]:
    """The files and folders that a command reads. A checkpoint may be followed by a key, as in last.ckpt:ema."""
    for name, given in flags.items():
        for value in given if isinstance(given, tuple) else [given]:
            if name != "out" and value is not None and (isinstance(value, Path) or name == "imaging_from"):
                path = Path(value)
                yield path if path.exists() else path.parent / path.name.rsplit(":", 1)[0]


def force(command: Callable[..., None]) -> Callable[..., None]:
    """Add --force to a command, and check its --out before it runs."""

    @functools.wraps(command)
    def checked(**flags: Any) -> None:
        from ..core.output.folders import check_output

        context = click.get_current_context()
        name = context.command_path.removeprefix(context.find_root().command_path).strip()
        if flags["out"] is not None:
            check_output(flags["out"], "attack" if name == "demo" else name, _inputs(flags))
        command(**flags)

    return click.option("--force", is_flag=True, help="Replace an earlier result of this command.")(checked)


def common(default: str | None = None) -> Decorator:
    """--out, --seed, --device and --force."""
    return lambda command: out(default)(seed(device(force(command))))


def clients(required: bool) -> Decorator:
    text = "A folder of masks, or one with images/ and masks/. Repeat it for each client."
    return click.option("--client", "clients", type=PATH, metavar="DIR", multiple=True, required=required, help=text)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def spellings(name: str) -> list[str]:
    return [flag(name), *(flag(other) for other, ours in SPELLINGS.items() if ours == name)]


class _ChoiceOrClass(click.Choice[str]):
    """One of the choices, or a user's FILE.py:CLASS."""

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return f"[{'|'.join(self.choices)}|FILE.py:CLASS]"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if is_reference(value) else super().convert(value, param, ctx)


def _options(defaults: Settings) -> Iterator[tuple[str, click.Option]]:
    """A flag for each setting, with the title of its group. One that is not given arrives as None."""
    for field in dataclasses.fields(defaults):
        if isinstance(default := getattr(defaults, field.name), Settings):
            yield from _options(default)
            continue
        kind, rules, name = value_type(field), field.metadata, flag(field.name)
        options: dict[str, Any] = {"default": None}
        text = rules["help"]
        if field.name == "defence":
            options, text = {"multiple": True, "callback": _defence}, f"{text} Choose from {CHOICES}."
        option = click.Option(
            [f"{name}/--no-{name[2:]}"] if kind is bool else [*spellings(field.name), field.name],
            type=(_ChoiceOrClass if rules["or_users"] else click.Choice)(rules["choices"], case_sensitive=False)
            if rules["choices"]
            else kind,
            **options,
            metavar=rules["metavar"],
            help=text + ("" if default is None else f"  [default: {default}]"),
        )
        yield _TITLES.get(type(defaults).__name__, type(defaults).__name__), option


def _defence(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
    return load_defence(values)


class Command(click.Command):
    """A command that also has a flag for each of its `settings`. Help lists flags in groups, those in `first` first."""

    def __init__(self, settings: list[Settings], first: str, without: Collection[str] = (), **others: Any) -> None:
        super().__init__(**others)
        titled = [
            (title, option) for group in settings for title, option in _options(group) if option.name not in without
        ]
        self.params += [option for _, option in titled]
        self._first, self._titles = first.split(), {option.opts[0]: title for title, option in titled}

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = {option.opts[0]: row for option in self.get_params(ctx) if (row := option.get_help_record(ctx))}
        groups = {"Start here": [rows.pop(name) for name in self._first], "More options": []}
        for name, row in rows.items():
            groups.setdefault(self._titles.get(name, "More options"), []).append(row)
        for title, group in groups.items():
            with formatter.section(title):
                formatter.write_dl(group)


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
            words += [word for part in (value if isinstance(value, tuple) else [value]) for word in (flag, str(part))]
    return shlex.join([*words, "--out", "repeated"])
