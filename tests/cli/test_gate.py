from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from pyfedpriv.attacks.unmixing.unmixer import Fitted, Unmixed
from pyfedpriv.audit.verdicts import cleared, judge
from pyfedpriv.chips.sem.conditions import Conditions
from pyfedpriv.shadow.estimates import Calibrated, Estimate


@pytest.fixture
def attack(cli, priors_folder):
    """Client 0 holds metal."""
    clients = [f"--client={priors_folder / name}" for name in ("metal", "diffusion")]
    cli("simulate", *clients, "--width=4", "--depth=2", "--rounds=3", "--keep=2", "--out=run")
    return "attack", "--priors", priors_folder, "--run=run", "--method=unmix", "--batches=3"


def test_the_gate_trips_after_the_report_is_written(cli, attack):
    cli.fails(*attack, "--fail-if-present", "metl", saying="Choose from: diffusion, metal")
    assert not Path("audit").exists()
    assert "tripped. Present: metal." in cli(*attack, "--fail-if-present", "--out=any", code=3).stdout
    assert Path("any/report.html").exists()
    assert "proves no safety" in cli(*attack, "--fail-if-present", "diffusion").stdout
    cli(*attack, "--fail-if-present=diffusion", "--fail-if-present=metal", "--force", code=3)


def reverse(round):
    """Give client 0's update of that round the wrong sign. BatchNorm's counters would tell, so they are left out."""
    before, path = load_file(f"run/round-{round:04}/before.safetensors"), f"run/round-{round:04}/client-0.safetensors"
    after = {name: value for name, value in load_file(path).items() if name.endswith(("weight", "bias"))}
    save_file({name: 2 * before[name] - value for name, value in after.items()}, path)


def test_the_gate_passes_only_if_the_audit_could_read_every_update(cli, attack):
    watching = *attack, "--replays=0", "--force", "--fail-if-present=diffusion"
    cli(*watching, "--round=all")
    reverse(2)
    assert "could not tell" in cli(*watching, "--round=all", code=4).stdout
    cli(*watching, "--round=2", "--fail-if-present", code=4)


@pytest.mark.parametrize(
    ("replays", "threshold", "deviation", "sees"),
    [(0, 0.7, 0.1, True), (0, 1.4, 0.5, False), (36, 1.5, 0.1, True), (36, 1.5, 0.5, False)],
)
def test_under_cover_the_gate_passes_only_if_a_class_could_have_stood_out(replays, threshold, deviation, sees):
    estimate = Estimate(0.5, 0, 1, threshold, 0, 1, np.zeros(9), np.full(9, 0.08), deviation)
    calibrated = Calibrated([estimate] * 2, 0, {"weights": 1}, {"weights": 1}, listed=True)
    unmixed = Unmixed(["a", "b"], calibrated, Fitted(Conditions(), False), 1, 0.1, 0.1, "cover", replays=replays)
    assert cleared(unmixed, judge(unmixed)) == ({"a", "b"} if sees else set())
    estimates = [replace(estimate, share=0.9 * threshold), estimate]
    leaning = replace(unmixed, calibrated=replace(calibrated, estimates=estimates))
    assert not replays or (not cleared(leaning, judge(leaning)) and "leans to a" in judge(leaning).summary)
    wrong_sign = replace(unmixed, uphill=True)
    assert not cleared(wrong_sign, judge(wrong_sign))
