"""What a release stored opens whole in every later one. The samples lack their pictures and pages.

format-1/ is what 0.1.0 wrote. format-1-since-0.2.0/ has the kinds of files that 0.2.0 added or extended. Never write
those again: a new format gets a folder beside them.
"""

import csv
import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pyfedpriv import read_priors
from pyfedpriv.core.output.written import commands_in
from pyfedpriv.core.seeds import digest
from pyfedpriv.defences import parse_defence
from pyfedpriv.deployment.clients.budget import Budget, BudgetSpentError
from pyfedpriv.deployment.config import read_deployment
from pyfedpriv.deployment.coordination.openings import Openings
from pyfedpriv.deployment.servers.ledger import Ledger
from pyfedpriv.deployment.statements import RefusedError, Start, Statement
from pyfedpriv.federated.loop import Federation
from pyfedpriv.federated.runs import Run
from pyfedpriv.settings import Training
from pyfedpriv.sweep import executors

ATTACK = "attack --priors=tiles --batches=3 --iterations=1 --per-class=2 --engine=reference --device=cpu"
DEFEND = "defend --priors=tiles --defence=topk:keep=0.5 --width=2 --depth=1 --rounds=1 --trials=8 --pool=1 --device=cpu"
FLEET = "--data=data.npz --model=model.py:classifier --device=cpu"
TRAIN = f"train {FLEET} --algorithm=fedlex --clients=3 --per-round=3 --rounds=3"
LABELS = f"labels {FLEET} --clients=10 --classes-per-client=1"


@pytest.fixture(autouse=True)
def stored(cli, tmp_path):
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path, dirs_exist_ok=True)
    shutil.copytree(Path(__file__).with_name("format-1-since-0.2.0"), tmp_path / "0.2.0")


def result(folder):
    return json.loads(Path(folder, "result.json").read_text())


def keys(value, prefix=""):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, prefix)}
    if not isinstance(value, dict):
        return set()
    return {key for name, item in value.items() for key in (prefix + name, *keys(item, f"{prefix}{name}."))}


def test_tiles():
    for masks in read_priors("tiles").values():
        assert (len(masks), masks.shape, masks.cells.span, masks.cells.nanometres) == (6, (16, 16), 64, 1600)
        assert [picture.shape for picture in masks.cells.pictures] == [(32, 16)] * 16
        assert masks.cells.names[:2] == ("CELL000", "CELL001")


def test_a_run_and_its_audit(cli):
    cli(*ATTACK.split(), "--run=run", "--out=again")
    assert (result("again")["held"], result("again")["update"]) == (["diffusion"], result("audit")["update"])
    assert result("again")["settings"]["loss"] == "bce+dice"
    assert keys(result("audit")) <= keys(result("again"))


def test_a_secure_run():
    run = Run(Path("secure"))
    other = run.less_own(run.update(run.model()), 0)
    assert other.clients == (1,)
    torch.testing.assert_close(other.sent, load_file("secure/own/round-0001-client-1.safetensors"))


def test_a_run_from_flower(cli):
    cli(*ATTACK.split(), "--run=flower", "--model=model.py:segmenter", "--client=1", "--out=again")
    assert result("again")["update"] == {"round": 3, "clients": [1], "simulated": False}


def test_sweeps_and_defend_run_nothing_again(cli, monkeypatch):
    monkeypatch.setattr(executors, "Local", None)
    table, advice = Path("sweep/results.csv").read_text(), result("defend")
    cli("sweep", "sweep.toml", "--out=sweep")
    cli(*DEFEND.split(), "--out=defend")
    (before,), (after,) = (csv.DictReader(text.splitlines()) for text in (table, Path("sweep/results.csv").read_text()))
    assert before.items() <= after.items()
    assert result("defend")["defences"] == advice["defences"]
    assert keys(advice) <= keys(result("defend"))


def test_defend_keeps_the_defences_of_a_stored_result_where_none_are_named(cli, monkeypatch):
    monkeypatch.setattr(executors, "Local", None)
    stored = result("defend")["defences"]
    cli(*DEFEND.replace("--defence=topk:keep=0.5", "").split(), "--out=defend")
    assert result("defend")["defences"] == stored


def test_a_training_goes_on_where_it_stopped(cli, monkeypatch):
    step, rounds = Federation.step, []
    monkeypatch.setattr(Federation, "step", lambda self: rounds.append(self.round) or step(self))
    cli(*TRAIN.split(), "--out=unfinished")
    assert rounds == [2]
    found, expected = (load_file(f"{folder}/model.safetensors") for folder in ("unfinished", "train"))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert keys(result("train")) <= keys(result("unfinished"))


def test_labels(cli):
    cli(*LABELS.split(), "--out=again")
    assert keys(result("labels")) <= keys(result("again"))


def test_a_deployment_and_what_it_opened():
    assert read_deployment(Path("fleet.toml")).clients == ("ada", "ben", "cy", "dee")
    assert list(Openings(Path("openings.json")).allowed("1f", ["ada", "ben", "cy", "dee"])) == ["ada", "ben", "cy"]


@pytest.mark.parametrize("folder", ["cover", "0.2.0/cover"])
def test_a_cover_is_still_a_client_s_data(cli, folder):
    cli("simulate", f"--client={folder}", "--width=2", "--depth=1", "--rounds=1", "--device=cpu", "--out=trained")
    assert tuple(Run(Path("trained")).mask_shape) == (16, 16)
    promised = keys(result("0.2.0/cover"))
    cli("cover", "--client=pairs", "--priors=tiles", "--count=8", f"--out={folder}", "--force")
    assert promised <= keys(result(folder))


@pytest.mark.parametrize(
    ("folder", "arguments"),
    [
        ("records", "records --candidates=pairs"),
        ("0.2.0/records", "records --candidates=pairs"),
        ("0.2.0/recover", "recover --count=2 --iterations=2"),
        ("0.2.0/whole", f"{ATTACK} --client=all"),
    ],
)
def test_a_result_is_known_and_keeps_its_keys(cli, folder, arguments):
    assert commands_in(Path(folder)) == {arguments.split()[0]}
    cli(*arguments.split(), "--run=run", "--device=cpu", "--out=again")
    assert keys(result(folder)) <= keys(result("again"))


def test_an_assessment_runs_nothing_again(cli, monkeypatch):
    monkeypatch.setattr(executors, "Local", None)
    stored = result("0.2.0/defend")
    cli(*DEFEND.split(), "--out=0.2.0/defend")
    assert result("0.2.0/defend")["defences"] == stored["defences"]
    assert keys(stored) <= keys(result("0.2.0/defend"))


def statements(clients):
    start = Start(digest("training"), 1, digest("weights"), digest())
    return {name: Statement(start, 1, 5, 5 * len(clients), "1", "0", digest(name)) for name in clients}


def budget(ledgers):
    deployment = dataclasses.replace(read_deployment(Path("fleet.toml")), ledgers=Path(ledgers))
    return Budget(deployment, "ada", *parse_defence("dpsgd:sigma=2").steps, 40, Training())


def test_a_server_s_ledger_still_refuses_a_second_mean():
    ledger = Ledger(Path("0.2.0/ledgers/server0"), 3)
    assert list(ledger.receipts(statements("abcd")["a"].start)) == [digest("mean")]
    with pytest.raises(RefusedError):
        ledger.approve(statements("abc"))


def test_a_client_s_budget_is_still_spent():
    budget("unspent").charge_update(1, digest("another update"))
    with pytest.raises(BudgetSpentError):
        budget("0.2.0/ledgers").charge_update(1, digest("another update"))
