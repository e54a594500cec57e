"""All that needs a GPU, in ten minutes: the tests, kernels against eager torch, and the attacks end to end.

It runs from the checkout, installs nothing, and needs no data. The most valuable steps come first. Each has a time
budget, and what it leaves goes to the next. gpu.json and gpu.log are saved after every step, in $OUT or in out/gpu.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
RESULT, SCRATCH = "RESULT", "SCRATCH"  # In a command: the JSON file that it writes, and a folder for anything else.
_ATTACK = ("click", "cloudpickle", "cv2", "jinja2", "joblib", "matplotlib", "numba", "rich", "safetensors", "sklearn")
_TESTS = (*_ATTACK, "hypothesis", "pytest")


class Step(NamedTuple):
    """Python's arguments, the seconds that they may take, and the modules without which they are skipped."""

    name: str
    seconds: float
    arguments: list[str]
    needs: tuple[str, ...] = _ATTACK


def steps(device: str) -> list[Step]:
    """On the CPU, a small step of each kind: a dry run."""
    pytest, on = ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"], f"--device={device}"
    kernels = [*pytest, "tests/kernels/test_values.py", "tests/engine/test_passes.py", "-k"]
    # Only these files, as others import what a GPU machine may lack.
    marks = re.compile(r"mark\.gpu|def test.*\bdevice\b")
    marked = [
        *pytest,
        "-m",
        "gpu",
        *(str(p) for p in sorted(ROOT.glob("tests/*/test_*.py")) if marks.search(p.read_text())),
    ]
    fused = ["benchmarks/fused.py", on, "--result", RESULT]
    commands = ["benchmarks/commands.py", on, "--out", SCRATCH, "--result", RESULT]
    rounds = ["benchmarks/shadow_rounds.py", on, "--result", RESULT, "--case=residual"]

    def inversion(case: str, seconds: int, *names: str) -> Step:
        flags = [f"--case={case}", f"--timeout={seconds // len(names)}", *(f"--only={name}" for name in names)]
        return Step(
            f"inversion, {case}: {', '.join(names)}",
            seconds,
            ["benchmarks/inversion.py", on, "--result", RESULT, *flags],
        )

    in_parallel = ["--numprocesses=8"] * bool(find_spec("xdist"))
    if device == "cpu":
        return [
            Step("kernel tests", 90, [*kernels, "gpu-shape0"], _TESTS),
            Step("GPU tests", 90, marked, _TESTS),
            Step("kernels against eager", 90, [*fused, "--quick"]),
            inversion("small", 90, "reference"),
            Step("shadow rounds", 90, [*rounds, "--quick"]),
            Step("whole commands", 90, [*commands, "--quick"]),
        ]
    return [
        Step("kernel tests", 60, [*kernels, "gpu or tensor_cores or guard", *in_parallel], _TESTS),
        inversion("small", 100, "ours", "reference", "graph", "vmap"),
        Step("shadow rounds", 80, [*rounds, "--size=32", "--rounds=256"]),
        Step("GPU tests", 110, [*marked, *in_parallel], _TESTS),
        inversion("paper", 120, "ours", "reference", "graph"),
        Step("whole commands", 85, [*commands, "--case=gradients", "--case=one", "--case=shadows"]),
        Step("kernels against eager", 30, fused),
    ]


def as_installed(site: Path) -> dict[str, str]:
    """An environment in which the checkout imports as its wheel would, less the compiled core. Links fill `site`."""
    (site / "pyfedpriv").mkdir(parents=True)
    for path in [*(ROOT / "pyfedpriv").iterdir(), ROOT / "kernels"]:
        (site / "pyfedpriv" / path.name).symlink_to(path)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    (about := site / f"pyfedpriv-{version}.dist-info").mkdir()
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: pyfedpriv\nVersion: {version}\n")
    paths = filter(None, [str(site), str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH")])
    # A safe path leaves out the working folder, whose pyfedpriv has no kernels.
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1"}


def run(step: Step, seconds: float, scratch: Path, environment: dict[str, str], log: Path) -> dict[str, Any]:
    """How the step ended, and what it had measured by then."""
    if missing := [name for name in step.needs if find_spec(name) is None]:
        return {"status": f"skipped, for lack of {', '.join(missing)}"}
    places, start = {RESULT: scratch / "result.json", SCRATCH: scratch}, time.monotonic()
    places[RESULT].unlink(missing_ok=True)
    with log.open("a") as file:
        print(f"==== {step.name}", file=file, flush=True)
        command = [sys.executable, *(places.get(word, word) for word in step.arguments)]
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file, process_group=0)
    try:
        status = f"failed with status {code}" if (code := process.wait(seconds)) else "done"
    except subprocess.TimeoutExpired:
        status = "stopped, as its time was up"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # With all that it started.
        process.wait()
    record: dict[str, Any] = {"status": status, "seconds": round(time.monotonic() - start, 1)}
    with suppress(FileNotFoundError, json.JSONDecodeError):
        record["result"] = json.loads(text := places[RESULT].read_text())
        if status == "done" and '"error"' in text:
            record["status"] = "failed for a contender"
    return record


def run_all(plan: list[Step], out: Path, card: str) -> bool:
    """Whether no step failed or ran out of time."""
    out.mkdir(parents=True, exist_ok=True)
    (log := out / "gpu.log").write_text("")
    records, deadline = {}, time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        environment = as_installed(Path(scratch, "site"))
        for step in plan:
            deadline, seen = deadline + step.seconds, len(log.read_text(errors="replace"))
            records[step.name] = record = run(step, deadline - time.monotonic(), Path(scratch), environment, log)
            (out / "gpu.json").write_text(json.dumps({"format": 1, "gpu": card, "steps": records}, indent=1) + "\n")
            print(*log.read_text(errors="replace")[seen:].splitlines()[1:][-8:], sep="\n")
            print(f"==== {step.name}: {record['status']}\n", flush=True)
    print(f"Wrote gpu.json and gpu.log to {out}")
    return all(record["status"].startswith(("done", "skipped")) for record in records.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="Run a small step of each kind on the CPU.")
    dry, out = parser.parse_args().dry_run, Path(os.environ.get("OUT") or ROOT / "out/gpu").resolve()
    if missing := [name for name in ("torch", "triton") if find_spec(name) is None]:
        sys.exit(f"{sys.executable} lacks {' and '.join(missing)}. Run 'make install', or name another as PYTHON.")
    import torch

    if not dry and not torch.cuda.is_available():
        sys.exit(
            f"There is no GPU here that torch {torch.__version__} can use, so nothing was run. "
            "'python benchmarks/gpu.py --dry-run' tries the steps on the CPU."
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the running step ends too.
    card = "none: a dry run on the CPU" if dry else torch.cuda.get_device_name()
    sys.exit(not run_all(steps("cpu" if dry else "cuda"), out, card))


if __name__ == "__main__":
    main()
