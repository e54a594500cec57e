import re
from dataclasses import dataclass

import click
import pytest

from pyfedpriv.cli import main, options
from pyfedpriv.settings import Settings
from pyfedpriv.settings.base import SPELLINGS, setting

GROUPED = [name for name, command in main.commands.items() if isinstance(command, options.Command)]


def groups(command):
    """The flags under each title of its help, apart from --help itself."""
    parts = re.split(
        r"^(\S.*):\n", command.get_help(click.Context(command, **main.context_settings)), flags=re.MULTILINE
    )[1:]
    flags = [re.findall(r"^  (?!--help)(--[\w-]+)", text, re.MULTILINE) for text in parts[1::2]]
    return dict(zip(parts[::2], flags, strict=True))


def test_attack_starts_with_six_flags():
    first = next(iter(groups(main.commands["attack"]).values()))
    assert first == ["--priors", "--model", "--before", "--after", "--train", "--run"]


@pytest.mark.parametrize("name", GROUPED)
def test_help_lists_each_flag_once(name):
    command = main.commands[name]
    flags = [each.opts[0] for each in command.params if isinstance(each, click.Option)]
    assert sorted(flag for group in groups(command).values() for flag in group) == sorted(flags)


def test_a_new_setting_falls_into_the_group_of_its_class():
    @dataclass(frozen=True, kw_only=True)
    class Lens(Settings):
        zoom: int = setting(1, "How close.")

    @dataclass(frozen=True, kw_only=True)
    class Camera(Settings):
        iso: int = setting(100, "How sensitive.")
        lens: Lens = Lens()
        flash: bool = setting(False, "Whether it flashes.")

    command = options.Command([Camera()], "--iso", name="shoot")
    assert groups(command) == {
        "Start here": ["--iso"],
        "More options": [],
        "Lens": ["--zoom"],
        "Camera": ["--flash"],
    }


@pytest.mark.parametrize("name", ["attack", "simulate", "defend", "train", "labels"])
def test_other_spellings_parse_alike(name):
    command = main.commands[name]
    needed = [word for each in command.params if each.required for word in (each.opts[0], "x")]
    values = {"lr": "0.5", "optimizer": "adam"} | ({} if name == "labels" else {"defense": "quantize"})

    def parsed(flags):
        return command.make_context(name, [*needed, *(f"--{flag}={value}" for flag, value in flags.items())]).params

    assert parsed(values) == parsed({SPELLINGS[flag]: value for flag, value in values.items()}) != parsed({})
