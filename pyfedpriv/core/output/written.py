"""Which command wrote the result in a folder, and which files are that result's and not the user's.

Each result tells by its own contents, so those of earlier releases do too.
"""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from .. import limits

RESULT, MANIFEST, TRUTH = "result.json", "manifest.json", "truth.json"
PROGRESS = "progress.safetensors"
PRIVATE = "private"  # The folder, inside a result, of every picture that comes from a user's data.
SHEET = "contact-sheet.png"  # `cells` draws it beside the classes of priors.
RECORDER = "Flower recorder"

# The command that wrote a `result.json` with that key. The first key that is found decides.
_COMMAND_BY_KEY = {
    "records": "records",
    "recovered": "recover",
    "covered": "cover",
    "defences": "defend",
    "scored_on": "train",
    "method": "attack",
    "views": "labels",
    "histogram": "labels",
    "rounds": "mpc coordinator",
}
# The files that a command always writes.
ALWAYS_WRITTEN = {
    "attack": (RESULT, "report.html"),
    "records": (RESULT, "report.html"),
    "recover": (RESULT, "report.html"),
    "defend": (RESULT, "report.html", "trade-off.png"),
    "cover": (RESULT, "pixels.toml"),
    "train": (RESULT, "model.safetensors", "accuracy.png"),
    "labels": (RESULT,),
    "mpc coordinator": (RESULT, "model.safetensors"),  # Its record of openings must outlast every training.
    "simulate": (MANIFEST, TRUTH, "final.safetensors"),
    RECORDER: (MANIFEST,),
}


def _read_ours(path: Path) -> dict[str, Any]:
    """The contents of a JSON file of ours. Empty for any other file."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) and type(value.get("format")) is int else {}


def cover_name(index: int) -> str:
    """The name of a cover's image, and of its mask."""
    return f"{index:05}.png"


def _command_of(result: dict[str, Any]) -> str | None:
    return next((command for key, command in _COMMAND_BY_KEY.items() if key in result), None)


def _client_folders(folder: Path) -> list[str]:
    """The folders that an attack on several clients has written."""
    numbered = [path for path in folder.glob("client-*") if path.name.removeprefix("client-").isdecimal()]
    return [path.name for path in numbered if _command_of(_read_ours(path / RESULT)) == "attack"]


def _trainer_of(progress: Path) -> str | None:
    """The command that left an unfinished training. Only a coordinator is told the classes."""
    try:
        with safe_open(progress, "numpy") as file:
            identity = json.loads(file.metadata()["progress"])["identity"]
    except (SafetensorError, OSError, LookupError, TypeError, ValueError):
        return None
    return "mpc coordinator" if "classes" in identity else "train"


def commands_in(folder: Path) -> set[str]:
    """The commands whose work, finished or not, lies in a folder."""
    commands = {_command_of(_read_ours(folder / RESULT)), _trainer_of(folder / PROGRESS)}
    if _client_folders(folder):
        commands.add("attack")
    if manifest := _read_ours(folder / MANIFEST):
        commands.add(RECORDER if "nodes" in manifest else "simulate")
    if _read_ours(folder / "sweep.json"):
        commands.add("sweep")
    if (folder / SHEET).exists():
        commands.add("cells")
    return {command for command in commands if command}


def _private_picture(folder: Path, name: str) -> str:
    """Release 0.1.0 had no private folder, and wrote such pictures beside the report."""
    return f"{PRIVATE}/{name}" if (folder / PRIVATE / name).exists() else name


def _files_of_result(folder: Path) -> set[str]:
    result = _read_ours(folder / RESULT)
    if not (command := _command_of(result)):
        return set()
    names = set(ALWAYS_WRITTEN[command])
    if command in ("attack", "records", "recover"):
        names.add(f"{PRIVATE}/report.html")
    if command == "recover" and type(result["recovered"]) is int:
        count = min(result["recovered"], limits.MASKS_PER_CLASS)
        names |= {f"{PRIVATE}/{part}/{index}.png" for part in ("images", "masks") for index in range(count)}
    if command == "attack" and result.get("priors"):
        names |= {_private_picture(folder, "reconstructions.png"), "scores.png"}
    if command == "cover" and type(result["covered"]) is int:
        count = min(result["covered"], limits.MASKS_PER_CLASS)
        names |= {f"{part}/{cover_name(index)}" for part in ("images", "masks") for index in range(count)}
    if result.get("fitted_to_real_images"):
        names.add(_private_picture(folder, "preview.png"))
    return names


def _files_of_run(folder: Path) -> set[str]:
    """A truth of ours counts even without a manifest, as it would be taken for the next run's."""
    manifest = _read_ours(folder / MANIFEST)
    entries = [entry for key in ("updates", "own") if isinstance(manifest.get(key), list) for entry in manifest[key]]
    names = [entry.get(key) for entry in entries if isinstance(entry, dict) for key in ("before", "sent")]
    names.append(manifest.get("final"))
    weights = {name for name in names if isinstance(name, str) and name.endswith(".safetensors")}
    return weights | {name for name in (MANIFEST, TRUTH) if _read_ours(folder / name)}


def written(folder: Path, marker: str) -> set[Path]:
    """The files, relative to the folder, of the result or the run that `marker` opens. None lies outside it."""
    if marker == MANIFEST:
        names = _files_of_run(folder)
    else:
        names = _files_of_result(folder)
        audits = _read_ours(folder / RESULT).get("audits")  # Of an attack on a whole run.
        for inner in [*_client_folders(folder), *(audits if isinstance(audits, list) else ())]:
            names |= {f"{inner}/{name}" for name in _files_of_result(folder / str(inner))}
    root = folder.resolve()
    parents = {Path(name).parent for name in names}
    inside = {parent for parent in parents if (folder / parent).resolve().is_relative_to(root)}
    return {path for path in map(Path, names) if path.parent in inside}
