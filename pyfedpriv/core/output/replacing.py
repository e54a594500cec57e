"""What a command may replace: an earlier result of the same command. Never an input, or any other file."""

from collections.abc import Collection, Iterable
from pathlib import Path

from ..errors import InputError
from .written import ALWAYS_WRITTEN, MANIFEST, RESULT, commands_in, written

_DEEPEST = 3  # A result's files lie at most this many folders below it.


def _files_of_results(folder: Path) -> set[Path]:
    return written(folder, RESULT) | written(folder, MANIFEST)


def refuse_other_results(folder: Path, command: str) -> None:
    shared = {"sweep"} if command == "defend" else set()  # Its folder is a sweep's.
    if others := sorted(commands_in(folder) - {command} - shared):
        raise InputError(
            f"{folder} holds the work of another command ({others[0]}), which even --force does not replace. "
            "Give another --out."
        )


def refuse_other_files(folder: Path, names: Iterable[Path], earlier: Collection[Path]) -> None:
    """Refuse to write these names over anything but the files of the `earlier` result."""
    for name in names:
        if name not in earlier and (folder / name).exists():
            raise InputError(
                f"{folder / name} is not part of an earlier result, so even --force does not replace it. Move it, or "
                "give another --out."
            )


def _refuse_part_of_a_result(out: Path, command: str) -> None:
    """As `--out cover/images` is, or `--out run/final.safetensors`."""
    out = out.resolve()
    for folder in out.parents[:_DEEPEST]:
        part = out.relative_to(folder)
        others = sorted(commands_in(folder) - {command})
        if others and any(name.is_relative_to(part) for name in _files_of_results(folder)):
            raise InputError(f"{out} is part of the work of another command ({others[0]}). Give another --out.")


def _refuse_inputs(out: Path, earlier: Collection[Path], inputs: Iterable[Path]) -> None:
    root = out.resolve()
    for source in inputs:
        # A file in the folder may be a link to one elsewhere, and the other way round.
        for place in (source.resolve(), source.parent.resolve() / source.name):
            if not place.is_relative_to(root):
                continue
            if place == root or any(name.is_relative_to(place.relative_to(root)) for name in earlier):
                raise InputError(
                    f"{source} is an input of this command, and writing {out} would change it. Give another --out."
                )


def require_replaceable(out: Path, command: str, inputs: Iterable[Path] = ()) -> None:
    """Refuse an output folder or file where writing would harm more than an earlier result of this command.

    It is called before the work starts. `staged` checks again when it knows every file of the new result.
    """
    earlier = _files_of_results(out)
    if command != "cells":  # It writes only masks and reads only layouts, so they may share a folder.
        _refuse_inputs(out, earlier, inputs)
    refuse_other_results(out, command)
    _refuse_part_of_a_result(out, command)
    if "sweep" not in commands_in(out):  # There, `defend` may have been stopped between its page and its result.
        refuse_other_files(out, map(Path, ALWAYS_WRITTEN.get(command, ())), earlier)
