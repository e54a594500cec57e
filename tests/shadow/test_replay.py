import copy
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from pair_folders import write_pairs
from torch import nn

import pyfedpriv
from pyfedpriv import InputError, Observer, Unmixing, Update, make_task
from pyfedpriv.audit.verdicts import _layer, judge
from pyfedpriv.chips.masks import write_masks
from pyfedpriv.chips.sem.microscope import Microscope
from pyfedpriv.chips.synthetic import synthetic_priors
from pyfedpriv.core.seeds import torch_stream
from pyfedpriv.core.update import snapshot
from pyfedpriv.data.candidates import Batch, Masks, Pairs
from pyfedpriv.data.population import mixtures
from pyfedpriv.data.traits import Layouts, set_traits
from pyfedpriv.shadow import rounds, runner
from pyfedpriv.shadow.constants import LONG, RIDGE, SHORT
from pyfedpriv.shadow.features import Effects, Whitening
from pyfedpriv.shadow.recipes import StandardRecipe, guess, usual_recipes
from pyfedpriv.shadow.regression import Regression
from pyfedpriv.shadow.solver import Contents, Ridge
from pyfedpriv.studies.layers import as_noise

CODE = """
import torch
from torch import nn
def build():
    block = lambda a, b: [nn.Conv2d(a, b, 3, padding=1), nn.GroupNorm(2, b), nn.ReLU()]
    return nn.Sequential(*block(1, 6), *block(6, 12), nn.Conv2d(12, 1, 3, padding=1))
def train(model, images, labels, steps=12):
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    for batch in torch.randint(len(images), (steps, 6)):
        optimiser.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(images[batch]), labels[batch]).backward()
        optimiser.step()
"""
exec(CODE, LAB := {})
SCOPE = Microscope(0.25, 0.3, 0.5, 0.15, 0.1, -0.05, 0.04, 0.02, 0.015, 0.05, 0.3, 0.05, 0.05, 0.0)
SETTINGS = Unmixing(replays=64, client_size=24)


@pytest.fixture(scope="module")
def cells():
    """The observer's, and other ones that clients hold."""
    return synthetic_priors(24, 16), synthetic_priors(24, 16, seed=1)


def trained_on(model, masks, images=None, **options):
    images = SCOPE(masks, np.random.default_rng(0)) if images is None else images
    before, model = snapshot(model), copy.deepcopy(model)
    with torch_stream(0, "client"):
        LAB["train"](model, *(torch.from_numpy(each)[:, None].float() for each in (images, masks)), **options)
    return Update(before, snapshot(model))


@pytest.fixture(scope="module")
def model(cells):
    with torch_stream(0, "model"):
        model = LAB["build"]()
    model.load_state_dict(trained_on(model, np.concatenate([own.pixels for own in cells[1].values()]), steps=80).sent)
    return model


@pytest.fixture(scope="module")
def observer(model, cells):
    return Observer(make_task(model, cells[0], train=LAB["train"]), cells[0], SETTINGS, device="cpu")


def holding(shares, folds):
    return Contents(shares, np.zeros((len(shares), 0)), folds)


def present(result):
    return [name for name, verdict in result.verdicts.items() if verdict == "present"]


def test_the_recipe_s_replays_name_each_class_and_serve_every_client(observer, model, cells, monkeypatch):
    for name, own in cells[1].items():
        found = observer.attack(trained_on(model, own.pixels)).to_dict()
        assert [key for key, entry in found["classes"].items() if entry["verdict"] == "present"] == [name]
        assert (found["unmixing"]["guessed_recipe"], list(found["unmixing"]["evidence"])) == (None, ["replays"])
        assert "pyfedpriv defend" in found["next_step"]
        monkeypatch.setattr(rounds.Simulator, "__call__", None)


def test_noise_and_a_swapped_update_are_undecided(observer, model, cells):
    update = trained_on(model, cells[1]["metal"].pixels)
    backwards = Update(update.before, {name: 2 * update.before[name] - value for name, value in update.sent.items()})
    for each, saying in ((as_noise(update, 0), "explain the update badly"), (backwards, "swapped")):
        result = observer.attack(each)
        assert set(result.verdicts.values()) == {"undecided"}
        assert saying in result.summary


def test_the_order_of_clients_changes_nothing(observer, model, cells):
    first, second = (trained_on(model, own.pixels) for own in cells[1].values())
    observer.attack(first)
    fresh = Observer(make_task(model, cells[0], train=LAB["train"]), cells[0], SETTINGS, device="cpu")
    assert observer.attack(second).shares == pytest.approx(fresh.attack(second).shares, abs=1e-3)


def test_without_the_recipe_pieces_of_designs_are_replayed_with_a_usual_one(model, cells):
    names = tuple(f"design{index % 4}#{index}" for index in range(24))
    pieces = {name: Masks(names, own.pixels) for name, own in cells[0].items()}
    sgd, masks = copy.deepcopy(model), cells[1]["diffusion"].pixels
    data = (torch.from_numpy(each)[:, None].float() for each in (SCOPE(masks, np.random.default_rng(0)), masks))
    with torch_stream(0, "client"):
        StandardRecipe("SGD", 9, 0.02).train(make_task(sgd, pieces), *data)
    result = pyfedpriv.attack(
        make_task(model, pieces), Update(snapshot(model), snapshot(sgd)), pieces, Unmixing(batches=3, client_size=24)
    )
    assert present(result) == ["diffusion"]
    assert "SGD" in result.to_dict()["unmixing"]["guessed_recipe"]


def photographed(masks, seed):
    """As by a microscope that the renderer cannot imitate: with a coarse grain and a steep response."""
    generator = np.random.default_rng(seed)
    grain = generator.normal(0, 0.1, (len(masks), 8, 8)).repeat(2, 1).repeat(2, 2)
    return (np.clip(0.35 + 0.45 * masks + grain, 0, 1) ** 2).astype(np.float32)


@pytest.mark.parametrize("replays", [0, 64])
@pytest.mark.parametrize("real", ["metal", "diffusion"])
def test_a_class_does_not_win_by_being_the_only_one_with_real_images(model, cells, real, replays):
    (other,) = cells[0].keys() - {real}
    names, masks = tuple(f"image{index % 4}#{index}" for index in range(24)), cells[0][real].pixels
    priors = cells[0] | {real: Pairs(names, masks, photographed(masks, 0))}
    task = make_task(model, priors, train=LAB["train"])
    observer = Observer(task, priors, dataclasses.replace(SETTINGS, replays=replays, batches=3), device="cpu")
    for held in (other, real):
        result = observer.attack(trained_on(model, cells[1][held].pixels, photographed(cells[1][held].pixels, 1)))
        assert set(present(result)) <= {held}
        assert max(result.shares, key=result.shares.get) == held
        assert f"Only some classes have real images ({real})" in result.to_dict()["warnings"][-1]


def test_an_update_that_borrows_from_several_classes_has_only_a_nearest_one(observer, model, cells):
    found = observer.attack(trained_on(model, cells[1]["metal"].pixels)).unmixed
    unlisted = dataclasses.replace(
        found, replays=0, distance=0, calibrated=dataclasses.replace(found.calibrated, listed=False)
    )
    verdicts = judge(unlisted)
    assert (set(verdicts.classes.values()), verdicts.nearest, verdicts.layer) == ({"undecided"}, "metal", None)
    assert "not a listed class. The update is closest to metal" in verdicts.summary


@pytest.mark.parametrize(
    ("shares", "layer"),
    [
        ({"a_Metal1": 0.5, "b metal1": 0.4, "a_poly": 0.1, "b poly": 0}, "metal1"),
        ({"metal1": 0.5, "metal2": 0.4, "poly": 0.1}, None),
        ({"a-metal": 0.5, "b-metal": 0.5}, None),
        ({"a-metal": 0.27, "b-metal": 0.27, "c-metal": 0.27, "poly": 0.19}, None),
    ],
)
def test_a_layer_is_named_only_where_it_beat_another(shares, layer):
    assert _layer(shares) == layer


def test_statistics_that_no_replay_moved_are_left_out():
    generator, shares = torch.Generator().manual_seed(0), np.eye(3)[np.arange(12) % 3]
    replays = Effects(torch.randn(12, 40, generator=generator), torch.zeros(12, 6))
    found = Regression(replays, holding(shares, np.arange(12) // 3), [(4, 10)], [2])
    moved, still = (found.solve(Effects(replays.weights[1], torch.full((6,), value))) for value in (1.0, 0.0))
    np.testing.assert_array_equal(moved.shares, still.shares)
    assert moved.shares.argmax() == 1


def test_whitening_takes_out_what_a_layer_s_rows_and_columns_share():
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.eye(side) + 0.3 for side in (4, 6))
    spread = (left @ torch.randn(2000, 4, 6, generator=generator) @ right).flatten(1)
    both = torch.cat([spread, torch.zeros(2000, 6)], 1)
    white = Whitening(both, [(4, 6), (2, 3)])(both)
    assert (spread.T.corrcoef() - torch.eye(24)).abs().max() > 0.5
    torch.testing.assert_close(white[:, :24].T.cov(), torch.eye(24), atol=0.15, rtol=0)
    assert not white[:, 24:].any()


def test_the_regression_is_ridge_with_a_constant():
    generator = np.random.default_rng(0)
    rows, shares, row = generator.normal(size=(9, 5)), generator.random((9, 3)), generator.normal(size=(1, 5))
    rows /= np.sqrt((rows**2).sum(1).mean())
    inputs = np.hstack([rows, np.ones((9, 1))])
    weights = np.linalg.solve(inputs.T @ inputs + RIDGE * np.eye(6), inputs.T @ shares)
    found = Ridge(torch.from_numpy(rows), holding(shares, np.arange(9) % 3))(torch.from_numpy(row))
    np.testing.assert_allclose(found.shares, np.hstack([row, [[1]]]) @ weights)


@pytest.mark.parametrize(("classes", "folds"), [(2, 2), (3, 3), (5, 4)])
def test_every_class_is_replayed_in_every_fold_and_in_mixtures(classes, folds):
    chosen = [plan for plan, _ in zip(mixtures(classes, folds), range(8 * (classes + 1)), strict=False)]
    pure = {(plan.shares.argmax(), plan.fold) for plan in chosen if plan.shares.max() == 1}
    assert pure == {(own, fold) for own in range(classes + 1) for fold in range(folds)}
    seconds = [np.sort(plan.shares)[-2] for plan in chosen if plan.shares.max() < 1]
    assert 0.1 <= min(seconds) < 0.25 and 0.4 < max(seconds) <= 0.5


def test_the_guess_takes_the_usual_recipe_unless_another_is_clearly_better():
    change, other = torch.eye(3)[:2]
    assert [usual.steps for usual in usual_recipes(True, 500) + usual_recipes(True, 9)] == [LONG, LONG, SHORT, SHORT]
    first, second, *_ = recipes = usual_recipes(False, None)

    def trials(best):
        return lambda recipe: (change + other * (best if recipe == second else 1)).expand(2, 3)

    assert guess(change, recipes, trials(0.8)) == first
    assert guess(change, recipes, trials(0)) == second
    assert guess(12 * change, recipes, trials(1)).rate == pytest.approx(10 * first.rate)
    assert guess(150 * change, recipes, trials(1)) is None
    assert guess(torch.eye(3)[2], recipes, trials(1)) is None


def test_workers_replay_what_this_process_does(model, cells, tmp_path, monkeypatch):
    (tmp_path / "lab.py").write_text(CODE)
    train = pyfedpriv.core.plugins.load_function(f"{tmp_path / 'lab.py'}:train")
    masks = cells[0]["metal"].pixels
    simulator = rounds.Simulator(make_task(model, cells[0], train=train), trained_on(model, masks), 0)
    orders = [(Batch(SCOPE(masks, np.random.default_rng(0)), masks), number) for number in range(4)]
    expected = [simulator(None, *order) for order in orders]
    monkeypatch.setattr(runner, "WORTH_WORKERS", 0)
    run, call, here = runner.Runner(simulator), rounds.Simulator.__call__, []
    run._workers = 2
    monkeypatch.setattr(rounds.Simulator, "__call__", lambda *given: here.append(1) or call(*given))
    found = list(run(None, orders, 4))
    assert (len(here), [steps for _, steps in found]) == (1, [12] * 4)
    torch.testing.assert_close([sent for sent, _ in found], [sent for sent, _ in expected], atol=2e-3, rtol=0)
    assert not found[0][0]["0.weight"].equal(found[1][0]["0.weight"])


def test_the_command_replays_a_recipe_under_a_fitted_microscope(cli, model, cells):
    for name, own in cells[0].items():
        write_masks(own, Path("scll", name))
    masks = np.concatenate([own.pixels[:6] for own in cells[0].values()])
    write_pairs("scope", SCOPE(masks, np.random.default_rng(3)), masks)
    Path("lab.py").write_text(CODE)
    update = trained_on(model, cells[1]["metal"].pixels)
    torch.save(update.before, "w0.pt")
    torch.save(update.sent, "<w1>.pt")
    command = [
        "attack",
        "--priors",
        "scll",
        "--model",
        "lab.py:build",
        "--before",
        "w0.pt",
        "--after",
        "<w1>.pt",
        "--method",
        "unmix",
        "--force",
    ]
    done = cli(*command, "--train", "lab.py:train", "--imaging-from", "scope", "--client-size", 24, "--replays", 48)
    result, page = json.loads(Path("audit/result.json").read_text()), Path("audit/report.html").read_text()
    assert result["classes"]["metal"]["verdict"] == "present"
    assert result["unmixing"]["imaging_explained"] > 0.7 and "What the layouts are like" in page
    truth = Layouts.from_traits(set_traits(cells[1]["metal"].pixels))
    assert [result["layouts"][name] for name in truth._fields] == pytest.approx(list(truth), rel=0.2)
    assert f"w0.pt to <w1>.pt. Audited on {result['date']}" in done.stdout
    assert (
        "w0.pt to &lt;w1&gt;.pt" in page
        and 'alt="Real"' not in page
        and Path("audit/private/report.html").read_text().count('alt="Rendered"') == 3
        and "<b>priors</b>" in page
    )

    torch.save(as_noise(update, 0).sent, "<w1>.pt")
    done = cli(*command, "--replays", 0, "--batches", 3)
    page = Path("audit/report.html").read_text()
    assert "could not tell" in page and "--train" in page and "<svg" not in page and "interval" not in done.stdout
    cli.fails(*command, "--imaging-from", "scll", saying="has no images/ and masks/")
    cli.fails(*command, "--replays", 3, saying="0, or at least 8")


def test_a_recipe_is_checked_before_any_replay(model, cells):
    with pytest.raises(InputError, match="changes no parameter"):
        Observer(make_task(model, cells[0], train=lambda model, images, labels: None), cells[0])


def test_a_model_too_large_for_a_guess_is_not_replayed_unasked(cells):
    wide = nn.Sequential(nn.Conv2d(1, 700, 3, padding=1), nn.Conv2d(700, 700, 3, padding=1), nn.Conv2d(700, 1, 1))
    update = Update(snapshot(wide), {"2.weight": wide[2].weight.detach() * 1.01})
    for replays, expected in ((None, 0), (8, 8)):
        observer = Observer(make_task(wide, cells[0]), cells[0], Unmixing(replays=replays), device="cpu")
        assert observer._replayer(update)._cycles(SHORT) == expected


def test_a_layer_that_tells_the_classes_apart_is_not_drowned_by_larger_ones_that_do_not():
    generator, shares = torch.Generator().manual_seed(0), np.eye(3)[np.arange(72) % 3]
    means = torch.randn(3, 16, generator=generator)
    telling = means[np.arange(72) % 3] + 0.3 * torch.randn(72, 16, generator=generator)
    sketches = torch.cat([telling, 100 * torch.randn(72, 4096, generator=generator)], 1)
    known = Effects(sketches[:60], sketches[:60, :0])
    regression = Regression(known, holding(shares[:60], np.arange(60) // 15), [(4, 4), (64, 64)], [4, 8])
    found = np.concatenate([regression.solve(Effects(row, row[:0])).shares for row in sketches[60:]])
    np.testing.assert_allclose(found, shares[60:], atol=0.25)


def test_pairs_of_a_class_that_the_client_does_not_hold_leave_no_trace_in_the_verdict(model, cells, tmp_path):
    task, shares = make_task(model, cells[0], train=LAB["train"]), {}
    for name, priors in cells[0].items():
        write_pairs(tmp_path / name, photographed(priors.pixels, 0), priors.pixels)
        observer = Observer(task, cells[0], dataclasses.replace(SETTINGS, imaging_from=tmp_path / name), device="cpu")
        (held,) = cells[0].keys() - {name}
        result = observer.attack(trained_on(model, cells[1][held].pixels, photographed(cells[1][held].pixels, 1)))
        assert present(result) == [held]
        shares[name] = result.shares[name]
    assert max(shares.values()) < 0.2


def test_layouts_that_are_not_listed_are_said_to_be_so_and_are_still_measured(observer, model):
    tracks = (np.arange(16) + np.arange(24)[:, None]) % 2 == 0
    masks = np.repeat(tracks[:, None], 16, 1)
    result = observer.attack(trained_on(model, masks))
    assert set(result.verdicts.values()) == {"undecided"} and not result.unmixed.calibrated.listed


def test_neither_of_two_classes_that_the_training_makes_twins_is_present(cells, model):
    def turning(model, images, labels):
        LAB["train"](model, *(torch.cat([side, side.transpose(2, 3)]) for side in (images, labels)))

    wires = cells[0]["metal"]
    priors = cells[0] | {"across": Masks(wires.names, np.ascontiguousarray(wires.pixels.transpose(0, 2, 1)))}
    observer = Observer(
        make_task(model, priors, train=turning), priors, dataclasses.replace(SETTINGS, replays=32), device="cpu"
    )

    def audit(name):
        masks = cells[1][name].pixels
        images = SCOPE(masks, np.random.default_rng(0))
        both = (np.concatenate([side, side.transpose(0, 2, 1)]) for side in (masks, images))
        return observer.attack(trained_on(model, *both))

    twin = audit("metal")
    assert twin.verdicts["metal"] == twin.verdicts["across"] == "undecided"
    assert all(words in twin.summary for words in ("metal", "across", "could not tell apart"))
    assert audit("diffusion").verdicts["diffusion"] == "present"
