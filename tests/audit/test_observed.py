import json
import shutil
from pathlib import Path

import pytest
import torch

from pyfedpriv.audit.observed import attack_observed, from_run
from pyfedpriv.chips.masks import read_priors, write_masks
from pyfedpriv.chips.synthetic import synthetic_priors
from pyfedpriv.settings import Attack, Interface
from pyfedpriv.sweep.driver import plan_sweep
from pyfedpriv.sweep.jobs import JOBS

ON_RUN = "[settings]\npriors = 'cells'\nrun = 'run'\nclient = 1\nmethod = 'unmix'\nsize = 16\n"


@pytest.fixture
def run(cli):
    for name, masks in synthetic_priors(16, 24).items():
        write_masks(masks, Path("cells", name))
    clients = "--client", "cells/diffusion", "--client", "cells/metal"
    cli("simulate", *clients, "--size=16", "--width=4", "--depth=1", "--rounds=1", "--loss=bce+dice", "--out=run")


def test_the_command_line_a_sweep_and_python_agree(cli, run):
    cli("attack", "--priors=cells", "--run=run", "--client=1", "--method=unmix", "--size=16", "--device=cpu")
    typed = json.loads(Path("audit/result.json").read_text())
    assert (typed["held"], typed["settings"]["loss"]) == (["metal"], "bce+dice")

    Path("sweep.toml").write_text(ON_RUN)
    plan = plan_sweep(Path("sweep.toml")).points[0].plan
    files = JOBS["attack"].run(plan.values, {k: v.content for k, v in plan.inputs.items()}, None, torch.device("cpu"))

    priors = {name: masks.resized(16) for name, masks in read_priors("cells").items()}
    observed = from_run(Path("run"), None, priors, Interface(), [1])
    (called,) = attack_observed(observed, None, priors, Attack(method="unmix"))
    for result in (json.loads(files["result.json"]), called.to_dict()):
        assert all(result[key] == typed[key] for key in ("classes", "held", "update"))


@pytest.mark.parametrize(
    ("text", "saying"),
    [
        (ON_RUN + "rounds = 3", "rounds describes a simulation"),
        ("[settings]\nmodel = 'm.py:f'\nwidth = 2", "width shapes the built-in model, which model replaces"),
        ("job = 'defend'\n[settings]\nmodel = 'm.py:f'\ndepth = 2", "depth shapes the built-in model"),
    ],
)
def test_a_sweep_refuses_settings_that_would_do_nothing(cli, text, saying):
    Path("sweep.toml").write_text(text)
    cli.fails("sweep", "sweep.toml", "--out=out", saying=saying)


@pytest.mark.parametrize("job", ["attack", "defend"])
def test_a_sweep_cuts_real_pairs_to_each_size(cli, job):
    for name, masks in synthetic_priors(48, 32).items():
        write_masks(masks, Path("real", name, "masks"))
        shutil.copytree(Path("real", name, "masks"), Path("real", name, "images"))
    Path("sweep.toml").write_text(f"job = '{job}'\n[settings]\npriors = 'real'\ndepth = 1\n[grid]\nsize = [16, 32]")
    priors = [point.plan.inputs["priors"].content for point in plan_sweep(Path("sweep.toml")).points]
    assert [each["metal"].shape for each in priors] == [(16, 16), (32, 32)]
