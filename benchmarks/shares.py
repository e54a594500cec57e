"""Times splitting the TwoCNN into secret shares, against NumPy with os.urandom, and measures `aggregate`'s memory."""

import json
import os
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from measuring import RESULTS, machine, timed

from pyfedpriv.core.update import write_checkpoint
from pyfedpriv.models import build_classifier
from pyfedpriv.mpc.local import local_mean
from pyfedpriv.mpc.shares import LARGEST, SCALE, split


def plain_split(values: np.ndarray, weight: float) -> tuple[np.ndarray, ...]:
    if not np.abs(values).max() < LARGEST:
        raise ValueError("out of range")
    encoded = np.rint(values.astype(np.float64) * (weight * SCALE)).astype(np.int64).view(np.uint64)
    first, second = (np.frombuffer(os.urandom(8 * len(values)), np.uint64) for _ in range(2))
    return first, second, encoded - first - second


def aggregate_peak_gb(folder: Path, clients: int) -> float:
    """Through a small launcher: a child's peak starts at its parent's, and this process is large."""
    files = [folder / f"{client}.safetensors" for client in range(clients)]
    for client, path in enumerate(files):
        write_checkpoint(build_classifier(3, 43, client).state_dict(), path)
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-m", "pyfedpriv", "aggregate", *files, "--out", folder / "mean", "--force"]
    peak = int(subprocess.check_output([sys.executable, "-c", launcher, *command]).split()[-1])
    return round(peak * (1 if sys.platform == "darwin" else 1024) / 1e9, 3)


def main() -> None:
    cpu, state = torch.device("cpu"), build_classifier(3, 43).state_dict()
    values = torch.cat([value.reshape(-1) for value in state.values()]).numpy()
    results = {
        "values": len(values),
        "numpy": timed(lambda: plain_split(values, 0.1), cpu),
        "ours": timed(lambda: split(values, 0.1, "weights"), cpu),
        "local_mean_of_10": timed(lambda: local_mean([state] * 10, [1] * 10), cpu),
    }
    with tempfile.TemporaryDirectory() as folder:
        peaks = {clients: aggregate_peak_gb(Path(folder), clients) for clients in (5, 20, 100)}
    record = {"format": 1, "machine": machine(cpu), "openssl": ssl.OPENSSL_VERSION, **results, "aggregate_gb": peaks}
    (RESULTS / "shares.json").write_text(json.dumps(record, indent=1) + "\n")
    print(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
