import re
from dataclasses import dataclass

import click
import pytest

from pyfedpriv import Attack, InputError, Inversion, Unmixing
from pyfedpriv.cli import main, options
from pyfedpriv.settings import Settings
from pyfedpriv.settings.base import SPELLINGS, setting, value_type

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


@pytest.mark.parametrize(("field", "default"), list(Attack().leaves()), ids=lambda each: getattr(each, "name", ""))
def test_python_and_the_flags_give_the_same_settings_or_the_same_refusal(field, default):
    def outcome(build, value):
        try:
            return build(value)
        except (InputError, click.BadParameter):
            return "refused"

    def called(value):
        for name, group in (("unmixing", Unmixing), ("inversion", Inversion)):
            if field.name in group().flat():
                return Attack(**{name: group(**{field.name: value})})
        return Attack(**{field.name: value})

    def typed(value):
        flag = options.flag(field.name if value is not False else f"no_{field.name}")
        word = flag if isinstance(value, bool) else f"{flag}={value}"
        return Attack().updated(options.given(main.commands["attack"].make_context("", ["--priors=x", word]).params))

    texts = ["x", *field.metadata["choices"], *map(str.upper, field.metadata["choices"])]
    others = {bool: [True, False], int: [-1, 0, 1, 9], float: [-1, 0, 0.1, float("nan")], str: texts}
    for value in [default] * (default is not None) + others[value_type(field)]:
        assert outcome(called, value) == outcome(typed, value), value


def test_a_tuned_setting_that_is_given_is_kept_even_at_its_usual_value():
    assert Inversion().tune and not Inversion(lambda_dummy=0).tune
    with pytest.raises(InputError, match="inversion must be of type Inversion, not Unmixing"):
        Attack(inversion=Unmixing())
