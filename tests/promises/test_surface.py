"""Programs written against a release keep working. surface.txt may gain lines, and never lose or change one."""

import dataclasses
import inspect
import typing
from pathlib import Path

import click

import pyfedpriv
from pyfedpriv.cli import main
from pyfedpriv.deployment import config
from pyfedpriv.sweep import grid
from pyfedpriv.sweep.jobs import JOBS

MEMBERS = {
    "Observer": ["attack"],
    "Participant": ["explore", "guided", "rounds", "mean", "close"],
    "Records": ["names", "scores", "groups", "metrics", "to_dict"],
    "Recovery": ["images", "labels", "verdict", "summary", "to_dict"],
    "Result": ["verdicts", "summary", "layouts", "shares", "scores", "metrics", "to_dict"],
    "Task": ["logits"],
}


def arguments(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = "by name" if each.kind is each.KEYWORD_ONLY else f"at {place}"
        yield f"{name}({each.name}) {where}, {'required' if each.default is each.empty else 'optional'}"


def api():
    for name in pyfedpriv.__all__:
        yield name
        value = getattr(pyfedpriv, name)
        built = name == "Observer" or (
            dataclasses.is_dataclass(value) and name not in ("Result", "Records", "Recovery")
        )
        yield from arguments(name, value) if built or inspect.isfunction(value) else ()
        for member in MEMBERS.get(name, ()):
            yield f"{name}.{member}"
            if inspect.isfunction(method := getattr(value, member)):
                yield from arguments(f"{name}.{member}", method)


def flags(name, command):
    yield name
    for place, option in enumerate(command.params):
        words = [*option.opts, *option.secondary_opts] if isinstance(option, click.Option) else [f"argument {place}"]
        kind = "flag" if getattr(option, "is_flag", False) else "values" if option.multiple else "value"
        yield from (f"{name} {word}: {kind}, {'required' if option.required else 'optional'}" for word in words)
        yield from (f"{name} {words[0]} {choice}" for choice in getattr(option.type, "choices", ()))
    for inner, each in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {inner}", each)


def surface():
    keys = [f"sweep file, {name}: {key}" for name, job in JOBS.items() for key in job.defaults]
    keys += [f"sweep file: {key}" for key in (*grid._TOP, "sweeps")]
    return sorted([*api(), *flags("pyfedpriv", main), *keys, *(f"mpc file: {key}" for key in config.KEYS)])


def test_the_surface_is_the_pinned_one():
    pinned, found = set(Path(__file__).with_name("surface.txt").read_text().splitlines()), set(surface())
    assert pinned - found == set(), "A release promised these."
    assert found - pinned == set(), "Add these to surface.txt, if they are to be promised."


def test_every_public_function_is_typed():
    assert Path(pyfedpriv.__file__).with_name("py.typed").exists()
    for value in filter(inspect.isfunction, (getattr(pyfedpriv, name) for name in pyfedpriv.__all__)):
        assert typing.get_type_hints(value).keys() == {*inspect.signature(value).parameters, "return"}
