"""Wherever a command is stopped while it puts its result in place, the old result or the new one is left."""

import json
import multiprocessing
import os
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

import pytest

from pyfedpriv.core.output import swapping
from pyfedpriv.core.output.folders import check_output, staged, write_files


def replace_and_stop(steps, number):
    """Replace the cover in `out` by the one in `new`, with a signal after so many changes to any folder."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    changes = count()

    def stop(event, _):
        if event in ("os.rename", "os.remove", "os.rmdir", "os.link") and next(changes) == steps:
            os.kill(os.getpid(), number)

    with staged(Path("out"), marker="result.json", force=True) as stage:
        shutil.copytree("new", stage, dirs_exist_ok=True)
        sys.addaudithook(stop)


def cover(pairs, data):
    files = {f"{part}/{index:05}.png": data for part in ("images", "masks") for index in range(pairs)}
    return files | {"result.json": json.dumps({"format": 1, "covered": pairs}).encode(), "notes.txt": b"mine"}


def visible(folder):
    names = [path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file()]
    return {str(name): Path(folder, name).read_bytes() for name in names if not str(name).startswith(".")}


def can_exchange():
    for name in "ab":
        Path(name).mkdir()
    return swapping._exchange(Path("a"), Path("b"))


@pytest.mark.parametrize(
    ("way", "number"), [("exchange", signal.SIGKILL), ("moves", signal.SIGKILL), ("moves", signal.SIGINT)]
)
def test_a_signal_at_any_step(cli, monkeypatch, way, number):
    if way == "exchange" and not can_exchange():
        pytest.skip("this file system cannot exchange two folders")
    if way == "moves":
        monkeypatch.setattr(swapping, "_exchange", lambda *_: False)
    old, new = cover(2, b"old"), cover(1, b"new")
    write_files(Path("new"), {name: data for name, data in new.items() if name != "notes.txt"})
    outcomes = []
    for step in count():
        shutil.rmtree("out", ignore_errors=True)
        write_files(Path("out"), old)
        command = multiprocessing.get_context("fork").Process(target=replace_and_stop, args=(step, number))
        command.start()
        command.join()
        assert step < 100
        if (way, number) == ("moves", signal.SIGKILL):
            assert not {b"old", b"new"} <= set(visible("out").values())
            check_output(Path("out"), "cover")  # The next command finishes the moves.
        outcomes.append([old, new].index(visible("out")))
        if command.exitcode == 0:
            break
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}
    assert not list(Path().rglob(".*"))


def test_the_folder_keeps_its_rights_its_link_and_a_shell_that_is_in_it(cli, monkeypatch):
    def replace(folder, data):
        with staged(Path(folder), marker="result.json", force=True) as stage:
            write_files(stage, {name: data for name, data in cover(1, data).items() if name != "notes.txt"})
        assert visible(folder) == cover(1, data)

    write_files(Path("out"), cover(2, b"old"))
    Path("out").chmod(0o700)
    Path("link").symlink_to("out")
    replace("link", b"new")
    assert Path("link").is_symlink() and Path("out").stat().st_mode & 0o777 == 0o700
    monkeypatch.chdir("out")
    replace(".", b"newer")
    assert Path().samefile("../out")
