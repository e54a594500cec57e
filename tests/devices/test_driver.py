"""`make gpu`'s driver, with steps that need no GPU."""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch


@pytest.fixture(scope="module")
def driver():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/gpu.py")))


def test_the_plan_fits_ten_minutes(driver):
    assert sum(step.seconds for step in driver.steps("cuda")) <= 10 * 60 - 10


def test_each_step_is_saved_however_it_ends(driver, tmp_path):
    def step(name, seconds, code):  # -S: with no installed package at all.
        return driver.Step(name, seconds, ["-S", "-c", code, driver.RESULT], ())

    checkout = "import sys, pyfedpriv.kernels, importlib.metadata as m; m.version('pyfedpriv')"
    plan = [
        step("slow", 0.1, "import time; time.sleep(600)"),
        driver.Step("lacking", 0, [], ("no_such_module",)),
        step("broken", 60, "import sys; open(sys.argv[1], 'w').write('[1]'); sys.exit('why')"),
        step("uninstalled", 60, checkout),
    ]
    assert not driver.run_all(plan, tmp_path, "none")
    records = json.loads((tmp_path / "gpu.json").read_text())["steps"]
    assert [(each["status"].split()[0], each.get("result")) for each in records.values()] == [
        ("stopped,", None),
        ("skipped,", None),
        ("failed", [1]),
        ("done", None),
    ]
    assert "why" in (tmp_path / "gpu.log").read_text()


def test_without_a_gpu_it_says_so(driver, monkeypatch):
    pytest.importorskip("triton", reason="Triton exists only for Linux")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu.py"])
    with pytest.raises(SystemExit, match="There is no GPU here"):
        driver.main()
