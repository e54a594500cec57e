"""Output folders, whose files appear whole or not at all."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..errors import ComputationError, InputError
from . import replacing, swapping
from .written import commands_in, written

_LOCK = ".pyfedpriv.lock"


def contents(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder and hold it against other commands. The system drops the lock if this process dies."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = FileLock(folder / _LOCK)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"{folder} is in use by another pyfedpriv command. Wait, or give another --out.") from None
    except OSError as error:
        raise InputError(f"{folder} cannot be used as a folder ({error.strerror}). Give another --out.") from error
    try:
        swapping.finish_moves(folder)
        yield
    finally:
        (folder / _LOCK).unlink(missing_ok=True)
        lock.release()
        for path in made:
            if not any(path.iterdir()):
                path.rmdir()


def check_output(out: Path, command: str, inputs: Iterable[Path] = ()) -> None:
    """Before any work, refuse an output that would replace an input, or what another command or the user wrote."""
    if (out / swapping.READY).exists():
        with locked(out):  # That finishes the moves of a command that was killed.
            pass
    replacing.require_replaceable(out, command, inputs)


@contextmanager
def staged(
    folder: Path, *, marker: str | None = None, force: bool = False, adding: bool = False, resumes: str | None = None
) -> Iterator[Path]:
    """Yield an empty folder, whose files move into `folder` if the block succeeds.

    A folder that holds anything is refused, unless with `force` or `adding`, or it has the file that work `resumes`
    from. The `marker` is the file that readers open first. The earlier marker's result must be of the same command,
    and its files are removed, unless the new marker names them too. Only `adding` may replace any other file.
    """
    with locked(folder):
        if contents(folder) and not (force or adding or (resumes and (folder / resumes).exists())):
            raise InputError(f"{folder} already holds files. Give another --out, or --force to replace the result.")
        swapping.clear_stage(folder)
        stage = folder / swapping.STAGE
        stage.mkdir()
        try:
            yield stage
            names = {path.relative_to(stage) for path in stage.rglob("*") if path.is_file()}
            earlier = written(folder, marker) if marker else set()
            for command in commands_in(stage):
                replacing.refuse_other_results(folder, command)
            if not adding:
                replacing.refuse_other_files(folder, sorted(names), earlier)
            replaced = names | (earlier - written(stage, marker) if marker and adding else earlier)
            if adding or not swapping.exchanged(folder, replaced):
                swapping.move_in(folder, replaced)
        finally:
            swapping.clear_stage(folder)


def write_files(stage: Path, files: Mapping[str, bytes]) -> None:
    """Write files into a stage. A name may begin with a subfolder."""
    for name, data in files.items():
        (stage / name).parent.mkdir(parents=True, exist_ok=True)
        (stage / name).write_bytes(data)


def _move(moves: list[tuple[Path, Path]]) -> None:
    """Move files into place. That destroys the earlier ones, so it goes on after Ctrl-C."""
    try:
        for source, target in moves:
            if source.exists():
                source.replace(target)
    except KeyboardInterrupt:
        _move(moves)
        raise


def write_together(files: dict[Path, bytes], *, durable: bool = False) -> None:
    """Write files into a folder that this process has locked. None is replaced until all are written.

    `durable` files also outlast a power cut.
    """
    moves = [(path.with_name(f".{path.name}.partial"), path) for path in files]
    try:
        for partial, path in moves:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(files[path])
            if durable:
                _sync(partial)
        _move(moves)
    finally:
        for partial, _ in moves:
            with suppress(OSError):
                partial.unlink()
    for folder in {path.parent for path in files} if durable else ():
        _sync(folder)


def write_whole(path: Path, data: bytes, *, durable: bool = False) -> None:
    write_together({path: data}, durable=durable)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_finite(value: Any, place: str = "result") -> None:
    """Fail on NaN or infinity anywhere in a result, and say where. Every comparison with NaN is silently false."""
    if isinstance(value, float) and not math.isfinite(value):
        raise ComputationError(
            f"The computation overflowed: {place} is {value}. Check the weights for extreme values, or lower the rate."
        )
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    for key, member in inner:
        require_finite(member, f"{place}.{key}")


def json_bytes(value: Any) -> bytes:
    require_finite(value)
    return (json.dumps(value, indent=1, allow_nan=False) + "\n").encode()


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """One of our JSON files, refused if a later release wrote it."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read ({error}). Restore it, or run the command again.") from error
    if not isinstance(value, dict) or type(value.get("format")) is not int:
        raise InputError(f"{path} has no format number, so pyfedpriv did not write it. Check the path.")
    if value["format"] > newest:
        raise InputError(f"{path} has format {value['format']}, and this release reads up to {newest}. Upgrade.")
    return value
