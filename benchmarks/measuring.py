"""Timing, and describing the machine. Each environment that is benchmarked imports this, so it needs torch alone."""

import json
import os
import platform
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.metadata import distributions
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

RESULTS = Path(__file__).parent / "results"
# Taken at the start, as a long run may outlast it.
COMMIT = subprocess.run(
    "git rev-parse --short HEAD && git diff --quiet HEAD -- :/ :!results || echo dirty",
    shell=True, capture_output=True, text=True, cwd=RESULTS.parent,
).stdout.strip().replace("\n", "-")  # fmt: skip
PARTIAL = ("--quick", "--only", "--world", "--row", "--case")
Tables = dict[str, list[dict[str, object]]]
"""Each is a list of rows, under its title."""


def spread(seconds: list[float], per: int = 1) -> dict[str, float]:
    """The median and the quartiles, in milliseconds."""
    quartiles = statistics.quantiles(seconds, method="inclusive") if len(seconds) > 1 else seconds * 3
    low, median, high = (1000 * value / per for value in quartiles)
    return {"ms": round(median, 4), "low": round(low, 4), "high": round(high, 4), "repeats": len(seconds)}


def timed(
    step: Callable[[], Any], device: torch.device, *, per: int = 1, budget: float = 3, least: int = 5
) -> dict[str, float]:
    """After a call to warm up: at least `least` calls, and as many as fit in the budget's seconds."""
    seconds: list[float] = []
    while len(seconds) <= least or sum(seconds[1:]) < budget:
        start = time.perf_counter()
        step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds.append(time.perf_counter() - start)
    return spread(seconds[1:], per)


def peak_gb(device: torch.device) -> float:
    """On a CPU the whole process, with Python and torch. On a GPU, what torch reserved there."""
    if device.type == "cuda":
        return round(torch.cuda.max_memory_reserved(device) / 1e9, 2)
    if sys.platform == "linux":  # There, a process's ru_maxrss starts at its parent's.
        return round(int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9, 2)
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9, 2)


def versions() -> dict[str, str]:
    wanted = {"torch", "triton", "numba", "numpy", "breaching", "cryptography"}
    return {"python": platform.python_version()} | {d.name: d.version for d in distributions() if d.name in wanted}


def machine(device: torch.device) -> dict[str, Any]:
    listing = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    names = [line.partition(":")[2].strip() for line in listing if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.processor(),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "versions": versions(),
    }


def keep(path: Path, name: str, tables: Tables, device: torch.device | str = "cpu", details: Any = None) -> None:
    """Write the tables, and any details behind them, with the command, commit and hardware."""
    names = {"--out": "DIR", "--breaching": "PYTHON", "--result": "FILE"}  # In place of the paths of whoever runs it.
    words = [names.get(flag, "DATA") if "/" in word else word for flag, word in pairwise(sys.argv)]
    record = {
        "format": 2,
        "command": " ".join(["python -m benchmarks", name, *words]),
        "commit": COMMIT,
        "machine": machine(torch.device(device)),
        "tables": tables,
    }
    path.write_text(json.dumps(record | ({"details": details} if details else {}), indent=1) + "\n")


def publish(name: str, tables: Tables, device: torch.device | str = "cpu", details: Any = None) -> None:
    """Print the tables, and keep them in results/.

    Only a whole run is kept: not a quick one, and not one on the tuning split or on some of the cases.
    """
    for title, rows in tables.items():
        print(f"\n{title}\n\n{markdown(rows)}")
    if not any(word.startswith(PARTIAL) or word.endswith("tune") for word in sys.argv):
        on_a_gpu = torch.device(device).type == "cuda"
        keep(RESULTS / f"{name}{'_gpu' * on_a_gpu}.json", name, tables, device, details)


def digits(value: float) -> str:
    """Three of them, and no exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def markdown(rows: list[dict[str, object]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([str(row.get(column, "")) for column in columns] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
