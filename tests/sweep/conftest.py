import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

HEAD = """
seeds = [0, 1]
[settings]
priors = "scll"
width = 4
depth = 2
rounds = 2
per_class = 3
iterations = 2
method = "inversion"
tune = false
engine = "reference"  # The fast one would compile its kernels in every worker at once.
"""


class Sweeps:
    """Sweep files and their outputs, in the working folder."""

    def write(self, tail="[grid]\nclient = ['metal', 'diffusion']\nlambda_dummy = [0, 1, 5]\n"):
        Path("sweep.toml").write_text(HEAD + tail)

    def start(self, *flags):
        command = [sys.executable, "-m", "pyfedpriv", "sweep", "sweep.toml", *flags]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def finished(self, out):
        """When each finished point and each shared federation was written."""
        paths = [*Path(out).glob("points/*/result.json"), *Path(out).glob("shared/[!.]*")]
        return {path: path.stat().st_mtime_ns for path in paths}

    def until(self, condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.fixture
def sweeps(cli, priors_folder):
    shutil.copytree(priors_folder, "scll")
    return Sweeps()
