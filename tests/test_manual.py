"""The manual's links lead somewhere, and its commands use flags that exist."""

import re
from pathlib import Path

import click
import pytest

from pyfedpriv.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_commands():
    text = "\n".join(page.read_text("utf-8") for page in PAGES).replace("\\\n", "")
    code = "\n".join(found[1] for found in re.findall(r"(`+)([^`]+)\1", text))
    lines = re.findall(r"(?:^|do )pyfedpriv ([a-z].*)", code, re.MULTILINE)
    assert lines
    for words in map(str.split, lines):
        command = main
        while isinstance(command, click.Group) and words:
            command = command.get_command(click.Context(command), words.pop(0))
        flags = {"--help", *(flag for option in command.params for flag in option.opts + option.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= flags
