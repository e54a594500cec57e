"""Putting a finished result in the place of an earlier one, so that even SIGKILL loses neither.

The two folders are exchanged in one system call. Where that cannot be done, the files are moved one by one, after a
note of what is to be done, from which the next command finishes the moves.
"""

import ctypes
import json
import os
import shutil
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from .written import MANIFEST, RESULT

STAGE = ".pyfedpriv.partial"  # Where a result is written.
READY = ".pyfedpriv.ready"  # The stage once it is complete, while its files move.
_REMOVALS = ".pyfedpriv.removals"  # In it, the list of the files that it replaces.
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _beside(folder: Path) -> Path:
    """Where the stage waits for the exchange, and the earlier result for its removal."""
    folder = folder.resolve()
    return folder.parent / f".{folder.name}{STAGE}"


def _is_marker(path: Path) -> bool:
    """Readers open such a file first. It is removed before the others and moved in after them."""
    return path.name in (RESULT, MANIFEST)


def _exchange(first: Path, second: Path) -> bool:
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(renameat2 and renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)


def _other_files(folder: Path, replaced: Collection[Path]) -> list[Path] | None:
    """The files that stay in the folder. None if it has a subfolder of the user's, in which others may be at work."""
    subfolders = {parent for name in replaced for parent in name.parents}
    others = []
    for subfolder in subfolders:
        for path in (folder / subfolder).iterdir() if (folder / subfolder).is_dir() else ():
            name = subfolder / path.name
            if name in replaced or name == Path(STAGE) or (name in subfolders and not path.is_symlink()):
                continue
            if path.is_dir():
                return None
            others.append(name)
    return others


def exchanged(folder: Path, replaced: Collection[Path]) -> bool:
    """Try to exchange the folder with its stage, which gets a hard link to every file that is not `replaced`.

    Network file systems, mount points and other systems than Linux refuse. The working folder is never exchanged, as
    the user's shell would be left in the removed one.
    """
    folder = folder.resolve()
    stage, beside, others = folder / STAGE, _beside(folder), _other_files(folder, replaced)
    owners = {(status.st_uid, status.st_gid) for status in (folder.stat(), stage.stat())}
    if others is None or len(owners) > 1 or Path.cwd().is_relative_to(folder):
        return False
    try:
        for name in others:
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(folder / name, stage / name, follow_symlinks=False)
        shutil.copystat(folder, stage)
        stage.rename(beside)
    except OSError:
        return False
    if _exchange(beside, folder):
        return True
    beside.rename(stage)
    return False


def move_in(folder: Path, replaced: Collection[Path]) -> None:
    """Remove the `replaced` files, and move the stage's into the folder."""
    (folder / STAGE / _REMOVALS).write_text(json.dumps(list(map(str, replaced))))
    try:
        (folder / STAGE).rename(folder / READY)
        finish_moves(folder)
    except KeyboardInterrupt:
        finish_moves(folder)
        raise


def _merge(source: Path, target: Path) -> None:
    """A subfolder that the target lacks moves in whole."""
    for path in sorted(source.iterdir(), key=_is_marker):
        if path.is_dir() and (target / path.name).is_dir():
            _merge(path, target / path.name)
        else:
            path.replace(target / path.name)


def _remove(folder: Path, names: list[Path]) -> None:
    """Remove files, and the subfolders that this empties. Names that lead out of the folder are passed over."""
    root = folder.resolve()
    subfolders = {parent for name in names for parent in name.parents}
    subfolders = {name for name in subfolders if (folder / name).resolve().is_relative_to(root)}
    for name in sorted(names, key=_is_marker, reverse=True):
        if name.parent in subfolders:
            (folder / name).unlink(missing_ok=True)
    for subfolder in sorted(subfolders - {Path()}, reverse=True):
        with suppress(OSError):
            (folder / subfolder).rmdir()


def finish_moves(folder: Path) -> None:
    """Do what is left of `move_in`, if anything is. It may be stopped at any point, and called again."""
    ready = folder / READY
    if ready.is_symlink() or not ready.is_dir():
        return
    if (ready / _REMOVALS).exists():
        _remove(folder, list(map(Path, json.loads((ready / _REMOVALS).read_bytes()))))
        (ready / _REMOVALS).unlink()
    _merge(ready, folder)
    shutil.rmtree(ready)


def clear_stage(folder: Path) -> None:
    """Remove a result that was never finished, or one that was exchanged for a newer."""
    for leftover in (folder / STAGE, _beside(folder)):
        shutil.rmtree(leftover, ignore_errors=True)
