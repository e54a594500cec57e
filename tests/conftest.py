import gc
import os
import shutil
import sys
import uuid
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import hypothesis
import pytest
import torch
from click.testing import CliRunner

# Before anything imports Triton, as parts of torch do.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import warm

from pyfedpriv.chips.masks import write_masks
from pyfedpriv.chips.synthetic import synthetic_priors
from pyfedpriv.cli import main
from pyfedpriv.core.devices import tensor_float
from pyfedpriv.settings import Simulation
from pyfedpriv.studies.layers import train_clients
from pyfedpriv.sweep import executors

gc.set_threshold(50_000)  # As the command line does, and for the same reason.
hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
hypothesis.settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def away_from_the_users_cache(tmp_path_factory):
    os.environ["PYFEDPRIV_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def empty_cache(away_from_the_users_cache, monkeypatch):
    """Every test races its engines and trains its shadow rounds anew."""
    folder = Path(os.environ["PYFEDPRIV_CACHE"], uuid.uuid4().hex)
    monkeypatch.setenv("PYFEDPRIV_CACHE", str(folder))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(autouse=True)
def warm_workers(monkeypatch):
    """Sweeps in this process fork their workers. Those that run as a command of their own still spawn them."""

    def pool(count, _, start, arguments):
        return ProcessPoolExecutor(count, warm.CONTEXT, warm.start_worker, (dict(os.environ), *arguments))

    if sys.platform == "linux" and not torch.cuda.is_available():
        monkeypatch.setattr(executors, "ProcessPoolExecutor", pool)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with tensor_float(False):  # These tests compare numbers closely.
        yield torch.device(request.param)


@pytest.fixture(scope="session")
def priors():
    return synthetic_priors(16, 24)


@pytest.fixture(scope="session")
def priors_folder(priors, tmp_path_factory):
    folder = tmp_path_factory.mktemp("priors")
    for name, masks in priors.items():
        write_masks(masks, folder / name)
    return folder


@pytest.fixture(scope="session")
def trained(priors):
    """A small task, and each client's update."""
    return train_clients(priors, Simulation().updated({"width": 4, "depth": 2, "rounds": 3}))


class Command:
    def __call__(self, *arguments, code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    def fails(self, *arguments, saying, code=2):
        result = self(*arguments, code=code)
        assert result.stderr.splitlines()[-1].startswith("Error:")
        assert saying in result.stderr.partition("Error:")[2]
        assert "TRACEBACK" not in result.output.upper()


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """The command line, run in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return Command()
