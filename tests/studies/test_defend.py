import html
import json
import shutil
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import pyfedpriv
from pyfedpriv import InputError, Observer, Unmixing
from pyfedpriv.attacks.unmixing.bank import Bank
from pyfedpriv.attacks.unmixing.constants import RIDGE
from pyfedpriv.attacks.unmixing.mixture import units
from pyfedpriv.attacks.unmixing.regression import Regression, _amount
from pyfedpriv.chips.holdings import Holding
from pyfedpriv.chips.masks import write_masks
from pyfedpriv.chips.synthetic import synthetic_priors
from pyfedpriv.data.candidates import Masks, Pairs
from pyfedpriv.federated.runs import Run
from pyfedpriv.federated.simulation import split_classes
from pyfedpriv.models import build_segmenter
from pyfedpriv.settings import Network, Simulation
from pyfedpriv.studies.defending.ladder import ladder
from pyfedpriv.studies.defending.roles import assign_roles
from pyfedpriv.studies.defending.trials import Trials
from pyfedpriv.studies.layers import as_noise, train_clients
from pyfedpriv.sweep import executors
from pyfedpriv.sweep.jobs import defend as defend_job
from pyfedpriv.sweep.worker import carry_out

SMALL = {"width": 4, "depth": 1, "rounds": 2, "epochs": 1, "images": 20}
FLAGS = [word for name, value in SMALL.items() for word in (f"--{name}", value)]


@pytest.fixture(scope="module")
def cells():
    return synthetic_priors(48, 16)


@pytest.fixture
def folders(cli, cells):
    for name, masks in cells.items():
        write_masks(masks, Path("cells", name))
    return "--client", "cells/diffusion", "--client", "cells/metal"


def result(folder):
    return json.loads(Path(folder, "result.json").read_text())


def test_a_defence_s_noise_joins_the_covariance_of_generalised_least_squares():
    torch.manual_seed(0)
    rows, added, change = torch.randn(3, 6, 40) + torch.randn(3, 1, 40), torch.rand(40), torch.randn(40)
    means, spread, classes = rows.mean(1), (rows - rows.mean(1, keepdim=True)).flatten(0, 1), np.arange(18) // 6
    rows, amount = rows.flatten(0, 1), _amount(means, change, added)
    between = spread.T @ spread + RIDGE * torch.diag(units(rows, classes) ** 2)
    precision = torch.linalg.inv(between / (18 * 3.5) + torch.diag(added / amount**2))  # A client has 3.5 batches.
    expected = change / amount @ precision @ means.T @ torch.linalg.inv(means @ precision @ means.T)
    regression = Regression(rows, Bank(None, classes, 0 * classes, images=10), rows[:0], noise=(change, added))
    np.testing.assert_allclose(regression.fit(change)[0], expected, atol=1e-3)
    filters = precision @ means.T @ torch.linalg.inv(means @ precision @ means.T)
    scatter = regression.mixture.scatter(added / amount**2 / regression._units**2)
    np.testing.assert_allclose(scatter, filters.T @ torch.diag(added / amount**2) @ filters, rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize("defence", ["local-bn+topk:keep=0.05+quantise:bits=4", "noise:sigma=0.002"])
def test_the_adapted_observer_names_the_class_and_not_noise(cells, defence, device):
    task, updates = train_clients(cells, Simulation().updated(SMALL | {"defence": defence, "rate": 0.1}), device=device)
    observer = Observer(task, split_classes(cells, 0)[1], Unmixing(batches=3), device=device)
    for name, update in zip(cells, updates, strict=True):
        assert {key for key, verdict in observer.attack(update).verdicts.items() if verdict == "present"} == {name}
    assert "present" not in observer.attack(as_noise(updates[0], 0)).verdicts.values()


def test_a_secure_run_shows_only_the_mean_but_each_of_two_clients_learns_the_other_s_class(cli, folders):
    cli("simulate", *folders, *FLAGS, "--out", "plain")
    cli("simulate", *folders, *FLAGS, "--defence", "secure", "--out", "secure")
    plain, secure = Run(Path("plain")), Run(Path("secure"))
    mean = secure.update(model := secure.model())
    assert (mean.clients, mean.defence) == ((0, 1), "secure")
    torch.testing.assert_close(mean.sent, load_file("plain/final.safetensors"))
    torch.testing.assert_close(secure.less_own(mean, 0).sent, plain.update(model, 1).sent)
    attack = "attack", "--priors", "cells", "--method", "unmix", "--batches", 3, "--force", "--run"
    for own, other in enumerate(["metal", "diffusion"]):
        cli(*attack, "secure", "--participant", own)
        assert [name for name, c in result("audit")["classes"].items() if c["verdict"] == "present"] == [other]
    cli.fails(*attack, "plain", "--participant", 0, saying="no secure mean")


def test_pooled_rounds_narrow_the_threshold(cli, folders):
    cli("simulate", *folders, *FLAGS, "--rounds", 4, "--out", "start")
    defence = "--defence", "local-bn", "--defence", "noise:sigma=0.002", "--weights", "start/final.safetensors"
    cli("simulate", *folders, *FLAGS, *defence, "--rounds", 4, "--keep", 4, "--out", "run")
    torch.testing.assert_close(load_file("run/round-0001/before.safetensors"), load_file("start/final.safetensors"))
    attack = "attack", "--priors", "cells", "--method", "unmix", "--batches", 3, "--run", "run", "--client", 1
    cli(*attack, "--out", "one")
    cli(*attack, "--pool", 4, "--out", "four")
    one, four = (result(name)["classes"]["metal"]["present_above"] for name in ("one", "four"))
    assert four < 0.8 * one
    assert "pooling 4 rounds" in Path("four/report.html").read_text()


def test_no_prior_is_a_client_s_mask_and_held_out_images_are_not_trained_on(cells):
    for holdings in ([], [Holding("lab", cells["metal"][:10], source="lab"), Holding("diffusion", cells["diffusion"])]):
        roles = assign_roles(holdings, cells, None, 0)
        parts = [*roles.priors.values(), *(each.examples for each in (*roles.training, *roles.held_out))]
        marks = [mark for part in parts for mark in set(part.fingerprints())]
        assert len(marks) == len(set(marks))
        assert {each.label for each in roles.training} == set(cells)
    with pytest.raises(InputError, match="nothing to tell apart"):
        assign_roles([Holding("metal", cells["metal"])] * 2, cells, None, 0)
    mixed = Masks(("a", "b"), np.stack([own.pixels[0] for own in cells.values()]))
    with pytest.raises(InputError, match="lab matches 2"):
        assign_roles([Holding("lab", mixed, source="lab")], cells, None, 0)


@pytest.mark.parametrize("name", ["metal", "diffusion"])
def test_one_lab_under_any_name_gets_its_class_and_company_with_its_imaging(cells, name):
    masks = synthetic_priors(12, 16, seed=9)[name]
    images = (0.8 - 0.3 * masks.pixels + np.random.default_rng(0).normal(0, 0.03, masks.pixels.shape)).astype("f")
    roles = assign_roles([Holding("lab", Pairs(masks.names, masks.pixels, images), source="lab")], cells, None, 0)
    own, other = roles.training
    assert (roles.given, own.label, {own.label, other.label}) == (1, name, set(cells))
    assert f"lab' is taken to hold {name}" in roles.notes[0]
    drawn = other.examples
    assert drawn.photographs[~drawn.pixels].mean() - drawn.photographs[drawn.pixels].mean() > 0.1
    assert not set(drawn.fingerprints()) & set(roles.priors[other.label].fingerprints())


def test_the_ladder_fits_the_model():
    batch, group = (build_segmenter(Network(width=1, depth=1, norm=norm)) for norm in ("batch", "group"))
    chosen, notes = ladder([], batch, lambda: 2.0)
    assert chosen[0] == "none" and {
        "cover:keep=imaging",
        "secure",
        "local-bn+noise:sigma=0.2,clip=2",
    } < set(chosen)
    assert "Use GroupNorm" in notes[0] or "needs Opacus" in notes[0]
    assert not any("local-bn" in text for text in ladder([], group, lambda: 2.0)[0])
    assert ladder(["topk", "none", "topk:keep=0.10"], batch, pytest.fail)[0] == [
        "none",
        *(f"topk:keep={k}" for k in (0.1, 0.01, 0.001)),
    ]


class InProcess:
    """An executor that saves starting workers. It is interrupted at one point."""

    def __init__(self, interrupt_at):
        self.ran, self._interrupt_at, self._busy = [], interrupt_at, False

    def has_room(self):
        self._busy = not self._busy
        return self._busy

    def submit(self, order, shared, inputs):
        self.ran.append(order.values["defence"])
        if len(self.ran) == self._interrupt_at:
            self._busy = False
            raise KeyboardInterrupt
        future = Future()
        future.set_result(carry_out("cpu", torch.get_num_threads(), order, shared, *(each.content for each in inputs)))
        return future

    def close(self):
        self._busy = False


def test_defend_resumes_and_writes_its_page(cli, folders, monkeypatch):
    shutil.move("cells/metal", "cells/<b>metal")
    executor = InProcess(interrupt_at=2)
    monkeypatch.setattr(executors, "Local", lambda *_: executor)
    tried = ["secure", "local-bn+noise:sigma=0.01", "noise:sigma=1000000"]
    command = "defend", "--priors", "cells", *FLAGS, "--rate", 0.3, "--trials", 12, "--pool", 30, "--out", "out"
    command += tuple(word for text in tried for word in ("--defence", text))
    cli(*command, code=1)
    assert not Path("out/result.json").exists()
    done = cli(*command)
    assert executor.ran == [None, "secure", *tried]
    control, secure, noise, ruin = result("out")["defences"]
    assert (control["verdict"], secure["verdict"], ruin["ruins_model"]) == ("leaks", "leaks", True)
    assert secure["dice"] == pytest.approx(control["dice"], abs=0.01)
    pair, *_, fifty = (row["attacks"] for row in secure["by_clients"])
    assert pair["which"]["auc"] == 1 and fifty["which"]["low"] < 0.6
    assert noise["attacks"]["pooled"]["auc"] == 1
    assert result("out")["recommended"] is None
    page = Path("out/report.html").read_text()
    assert "&lt;b&gt;metal" in page and "<b>metal" not in page and " safe " not in page + done.stdout
    cli.fails(*command, "--defence", "topk:keep=0.5", saying="holds the result for other settings")


TINY = """
from torch import nn
def build():
    return nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.ReLU(), nn.Conv2d(3, 1, 3, padding=1))
"""


@pytest.fixture
def defend(cli, folders, monkeypatch):
    Path("model.py").write_text(TINY)
    monkeypatch.setattr(executors, "Local", lambda *_: InProcess(interrupt_at=None))
    return "defend", "--priors=cells", "--model=model.py:build", "--images=10", "--epochs=1", "--pool=1", "--out=out"


def test_a_real_trial_ends_as_held_and_one_entry_of_a_tiny_model_gets_a_verdict(cli, defend):
    cli(*defend, "--rounds=2", "--trials=400", "--defence=noise:sigma=0.05,clip=1e-5", "--defence=topk:keep=0.0005")
    control, noise, sparse = result("out")["defences"]
    assert (control["verdict"], noise["verdict"], noise["trials"]) == ("leaks", "held", 400)
    assert (sparse["bytes"], sparse["verdict"]) == (8, "leaks")


def test_scores_that_are_not_numbers_are_a_failure(cli, defend, monkeypatch):
    monkeypatch.setattr(Trials, "_likelihoods", lambda *_: np.full(2, np.nan))
    saying = "Under topk:keep=0.5: The adapted attack gave a score that is not finite"
    cli.fails(*defend, "--rounds=1", "--trials=8", "--defence=topk:keep=0.5", saying=saying, code=1)
    assert not Path("out/result.json").exists()


@pytest.mark.parametrize(("wrong", "warned"), [(1, False), (7, True)])
def test_the_page_and_the_terminal_count_wrong_classes(cli, tmp_path, wrong, warned):
    shutil.copytree(Path(__file__).parents[1] / "promises" / "format-1", tmp_path, dirs_exist_ok=True)
    point = Path("defend/points", result("defend")["points"][1])
    counts = {"verdicts": {"audits": 27, "right": 0, "wrong": wrong}}
    (point / "result.json").write_text(json.dumps(result(point) | counts))
    flags = "--priors=tiles --defence=topk:keep=0.5 --width=2 --depth=1 --rounds=1 --trials=8 --pool=1 --out=defend"
    for text in (cli("defend", *flags.split()).output, Path("defend/report.html").read_text()):
        assert f"{wrong} of 27" in text
        assert ("(and the right one in 0). That is above 5%" in text) == warned


class Scaled(pyfedpriv.Defence):
    def __init__(self, factor):
        self._factor = factor

    def transform_update(self, change, generator):
        return {name: self._factor * value for name, value in change.items()}


def test_python_resumes_and_knows_objects_by_what_they_do(cli, cells, monkeypatch):
    """The observer's shadow rounds run the defence, so it is not fooled by an update of the opposite sign."""
    tried, try_defence = [], defend_job.try_defence

    def interrupted_once(roles, settings, *others):
        tried.append(settings.simulation.training.defence)
        if len(tried) == 2:
            raise KeyboardInterrupt
        return try_defence(roles, settings, *others)

    def defend(defences, **options):
        settings = {"rounds": 1, "epochs": 1, "images": 8, "trials": 8, "pool": 1}
        return pyfedpriv.defend(cells, defences=defences, task=task, out="out", **settings, **options)

    monkeypatch.setattr(defend_job, "try_defence", interrupted_once)
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(1, 3, 3, padding=1), torch.nn.ReLU(), torch.nn.Conv2d(3, 1, 3, padding=1)
    task = pyfedpriv.make_task(torch.nn.Sequential(*layers), cells)
    with pytest.raises(KeyboardInterrupt):
        defend(Scaled(-1))
    first = defend(Scaled(-1))
    assert defend([Scaled(-1)]) == first == result("out")
    assert tried == [None, "object:Scaled", "object:Scaled"]
    assert first["defences"][1]["attacks"]["replayed"]["auc"] == 1
    with pytest.raises(InputError, match="holds the result for other settings"):
        defend(Scaled(2))
    with pytest.raises(InputError, match="Two defences go by the name object:Scaled"):
        defend([Scaled(1), Scaled(2)])


def test_a_stored_result_never_loads_the_defence_that_it_names(cli, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "promises" / "format-1", tmp_path, dirs_exist_ok=True)
    Path("named.py").write_text("open('ran', 'w').close()")
    Path("defend/result.json").write_text(json.dumps(result("defend")).replace("topk:keep=0.5", "named.py:Defence"))
    flags = "--priors=tiles --width=2 --depth=1 --rounds=1 --trials=8 --pool=1 --out=defend"
    cli.fails("defend", *flags.split(), saying="holds the result for other settings")
    assert not Path("ran").exists()


def test_a_metric_of_the_user_s_decides_and_a_spent_budget_ends_the_trials(cli, defend):
    Path("mine.py").write_text("def score(model, images, labels):\n    return {'size': float(len(images))}\n")
    done = cli(*defend, "--rounds=2", "--trials=4000", "--defence=secure", "--metric=mine.py:score", "--minutes=0.001")
    control, secure = result("out")["defences"]
    assert control["metric"] == secure["metric"] and list(control["metric"]) == ["size"]
    assert secure["trials"] < 50 and "Trying secure beside no defence" in done.output
    assert any("Redrawing the images" in note for note in result("out")["not_tried"])
    assert all(html.escape(line) in Path("out/report.html").read_text() for line in result("out")["lines"][:1])
    noise = *defend, "--rounds=2", "--trials=72", "--defence=noise:sigma=0.05,clip=1e-5", "--force"
    for minutes, trials in ((0.001, 24), (5, 72)):
        cli(*noise, f"--minutes={minutes}")
        assert result("out")["defences"][1]["trials"] == trials
    cli.fails(*defend, "--metric=score", saying="FILE.py:FUNCTION")
