"""The manual's links lead somewhere, and its commands use flags that exist. Blocks marked sh or python are run."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import click
import pytest

from pyfedpriv.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
SMALL = {
    "defend": ["--minutes=0.01", "--rounds=2", "--images=8", "--defence=secure", "--workers=1"],
    "attack": ["--replays=8", "--client-size=8"],
}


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
    text = "\n".join(page.read_text("utf-8") for page in PAGES if page.parent.name != "reference").replace("\\\n", "")
    code = "\n".join(found[1] for found in re.findall(r"(`+)([^`]+)\1", text))
    lines = re.findall(r"(?:^|do )pyfedpriv ([a-z].*)", code, re.MULTILINE)
    assert lines
    for words in map(str.split, lines):
        command = main
        while isinstance(command, click.Group) and words:
            command = command.get_command(click.Context(command), words.pop(0))
        flags = {"--help", *(flag for option in command.params for flag in option.opts + option.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= flags


def test_the_reference_is_that_of_the_code():
    for name, text in runpy.run_path(str(ROOT / "docs/reference.py"))["pages"]().items():
        assert (ROOT / "docs/reference" / name).read_text("utf-8").split() == text.split(), "Run make docs."


def test_the_manual_is_short():
    written = [page for page in PAGES if ROOT / "docs" in page.parents and page.parent.name != "reference"]
    assert sum(len(page.read_text("utf-8").split()) for page in written) <= 14_000


def test_the_guide_s_blocks_run(cli, monkeypatch, capsys):
    """At a small size. The README's example is the guide's first."""
    Path("examples").symlink_to(ROOT / "examples")
    text = "".join(page.read_text("utf-8") for page in sorted(ROOT.glob("docs/guide/*.md")))
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    example = re.search(r"^pyfedpriv defend.*?```", PAGES[0].read_text("utf-8"), re.MULTILINE | re.DOTALL)[0]
    assert example in text
    for language, code in blocks:
        if language == "python":
            exec(code.replace("minutes=3", "minutes=0.01, rounds=2, images=8"), {})
            assert len(capsys.readouterr().out.splitlines()) == 5
            continue
        for program, *words in map(shlex.split, code.replace("\\\n", "").splitlines()):
            if program == "python":
                monkeypatch.setattr(sys, "argv", words)
                runpy.run_path(words[0], run_name="__main__")
            else:
                cli(*words, *SMALL.get(words[0], ()))
    assert all(Path("lab", name, "result.json").exists() for name in ("assessment", "whole", "cover"))
