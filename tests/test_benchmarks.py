"""Every benchmark's quick form runs, prints its table, and leaves the published results alone."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
NAMES = runpy.run_path(str(ROOT / "benchmarks/__main__.py"))["NAMES"]
ON_PUBLIC_DATA = ("cover", "covered_audits", "papers", "properties", "records", "recovery", "verdicts")
NEEDS = dict.fromkeys(ON_PUBLIC_DATA, "PYFEDPRIV_DATA") | dict.fromkeys(["mpc", "mpc_rounds"], "MP_SPDZ_HOME")
MEASURE_NOTHING = ("gpu", "tables")


def published():
    return {path.name: path.read_bytes() for path in RESULTS.iterdir()}


@pytest.mark.parametrize("name", [name for name in NAMES if name not in MEASURE_NOTHING])
def test_the_quick_form(name, tmp_path):
    if name in NEEDS and NEEDS[name] not in os.environ:
        pytest.skip(f"{NEEDS[name]} names no folder")
    if name == "commands" and sys.platform != "linux":
        pytest.skip("It reads Linux's /proc")
    data = [os.environ["PYFEDPRIV_DATA"]] if name in ON_PUBLIC_DATA else []
    before, command = published(), [sys.executable, ROOT / "benchmarks", name, *data, "--quick"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"^\| --- \|.*\n\|.*\d", done.stdout, re.MULTILINE)
    assert "failed" not in done.stdout
    assert published() == before


def test_the_results_page_is_that_of_the_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    tables = runpy.run_path(str(ROOT / "benchmarks/tables.py"))
    page = tables["PAGE"].read_text("utf-8")
    assert tables["filled"](page) == page, "Run make docs."
    for path in RESULTS.glob("*.json"):
        assert page.count(f"<!-- {path.stem} -->") == 1
        assert "dirty" not in json.loads(path.read_text())["commit"]
