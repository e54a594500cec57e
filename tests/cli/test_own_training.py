import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from pyfedpriv import make_task, read_update
from pyfedpriv.chips.masks import write_masks
from pyfedpriv.chips.synthetic import synthetic_priors
from pyfedpriv.models import build_segmenter
from pyfedpriv.models.recipe_check import check_recipe
from pyfedpriv.settings import Network
from pyfedpriv.studies.defending.ladder import ladder
from pyfedpriv.sweep.driver import plan_sweep
from pyfedpriv.sweep.worker import SHARED, Order, carry_out, version

EXAMPLE = Path(__file__).parents[2] / "examples/own_model.py"
RECIPES = """
import numpy as np, torch
from rates import RATE
def train(model, images, labels):
    print("a round")
    first, *others = model.parameters()  # The first stays, as it never does in the built-in training.
    optimiser = torch.optim.SGD(others, RATE)
    for batch in np.array_split(np.random.permutation(len(images)), 2):
        optimiser.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(model(images[batch]), labels[batch]).backward()
        optimiser.step()
def seeded(*given):
    np.random.seed(0)
    train(*given)
def idle(model, images, labels):
    pass
"""
SMALL = {"width": 4, "depth": 1, "rounds": 2, "images": 12}
FLAGS = [*(f"--{name}={value}" for name, value in SMALL.items()), "--train=lab/recipes.py:train"]
FIRST = next(build_segmenter(Network(width=4, depth=1)).named_parameters())[0]
COMMANDS = {
    "simulate": ("simulate", "--client=scll/metal", "--client=scll/diffusion", *FLAGS),
    "attack": ("attack", "--priors=scll", *FLAGS),
    "defend": ("defend", "--priors=scll", *FLAGS),
}
QUICK = {"method": "inversion", "iterations": 1, "per_class": 2, "engine": "reference", "lambda_dummy": 0}
INVERTING = [f"--{name.replace('_', '-')}={value}" for name, value in QUICK.items()]


@pytest.fixture(autouse=True)
def lab(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name, masks in synthetic_priors(32, 16).items():
        write_masks(masks, Path("scll", name))
    Path("lab").mkdir()
    Path("lab/recipes.py").write_text(RECIPES)
    Path("lab/rates.py").write_text("RATE = 0.3")
    yield
    sys.modules.pop("rates", None)


def read(path):
    return json.loads(Path(path).read_text())


def write_pairs(folder, grey=150):
    masks = np.random.default_rng(0).random((2, 40, 70)) < 0.5
    for part, pictures in (("images", masks * np.uint8(grey) + np.uint8(20)), ("masks", masks)):
        Path(folder, part).mkdir(parents=True, exist_ok=True)
        for index, picture in enumerate(pictures):
            Image.fromarray(picture).save(Path(folder, part, f"{index}.png"))


def test_simulated_clients_train_with_it_and_a_run_folder_never_runs_it(cli):
    done = cli(*COMMANDS["simulate"], "--out=run")
    assert "a round" in done.stderr and "a round" not in done.stdout
    before, sent = (load_file(f"run/round-0002/{name}.safetensors") for name in ("before", "client-0"))
    assert [name for name in before if before[name].equal(sent[name])] == [FIRST]
    cli(*COMMANDS["simulate"], "--out=again")
    assert Path("run/final.safetensors").read_bytes() == Path("again/final.safetensors").read_bytes()
    cli(*COMMANDS["simulate"], "--defence=topk:keep=0.01", "--rounds=1", "--out=sparse")
    before, sent = (load_file(f"sparse/round-0001/{name}.safetensors") for name in ("before", "client-0"))
    assert 0 < torch.cat([(before[n] != sent[n]).ravel() for n in before if "weight" in n]).float().mean() < 0.1
    assert "Remove the seeding" in cli(*COMMANDS["simulate"], "--train=lab/recipes.py:seeded", "--out=alike").stderr

    assert read("run/manifest.json")["interface"]["train"] == "lab/recipes.py:train"
    Path("lab/recipes.py").write_text("raise KeyError")
    cli("attack", "--priors=scll", "--run=run", *INVERTING)
    assert read("audit/result.json")["settings"]["train"] is None
    cli.fails(
        "attack", "--priors=scll", "--run=run", "--train=lab/recipes.py:train", "--force", saying="failed to load"
    )


def test_the_paper_s_experiment_tells_the_observer_the_client_s_size(cli):
    for flags, size in [((), 12), (("--images=50",), 16), (("--client-size=7",), 7)]:
        assert "a round" in cli(*COMMANDS["attack"], *INVERTING, *flags, "--force").stderr
        assert read("audit/result.json")["settings"]["client_size"] == size
    assert "a round" not in cli(*COMMANDS["attack"], "--imaging-from=nowhere", "--force", code=2).stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_what_it_replaces_and_a_bad_recipe_are_refused(cli, name):
    for flag in ("--epochs=2", "--rate=1", "--optimiser=sgd", "--batch-size=4", "--momentum=0", "--algorithm=fedsgd"):
        cli.fails(*COMMANDS[name], flag, "--out=out", saying=f"{flag.split('=')[0]} sets the built-in training")
    cli.fails(*COMMANDS[name], "--train=lab/recipes.py:idle", "--out=out", saying="recipes.py:idle changes no")
    assert not Path("out").exists()
    pytest.importorskip("opacus", reason="needs the opacus extra")
    cli.fails(*COMMANDS[name], "--defence=dpsgd:sigma=1", "--out=out", saying="and so does --train")


def test_the_ladder_leaves_dpsgd_out():
    chosen, (note,) = ladder([], build_segmenter(Network(width=1, depth=1, norm="group")), lambda: 2.0, recipe=True)
    assert "secure" in chosen and "dpsgd" not in "".join(chosen) and "--train" in note


def test_defend_trains_with_it_on_its_workers(cli):
    flags = "--train=lab/recipes.py:seeded", "--defence=none", "--trials=8", "--workers=1", "--out=out"
    assert "Remove the seeding" in cli(*COMMANDS["defend"], *flags).stderr
    assert "Remove the seeding" in Path("out/report.html").read_text()
    (point,) = map(read, Path("out").glob("points/*/result.json"))
    assert (point["settings"]["train"], point["trials"]) == ("lab/recipes.py:seeded", 8)


def planned(job="attack", **values):
    values = {"priors": "../scll", "train": "recipes.py:train", **values}
    lines = [f"{name} = {json.dumps(value)}" for name, value in values.items()]
    Path("lab/sweep.toml").write_text("\n".join([f"job = '{job}'", "[settings]", *lines]))
    return plan_sweep(Path("lab/sweep.toml")).points[0]


def test_a_sweep_carries_the_recipe_and_the_pairs_and_files_points_by_their_content():
    write_pairs("lab/real")
    values = SMALL | QUICK | {"imaging_from": "real"}
    first = planned(**values)
    shutil.move("lab/real", "lab/moved")
    values["imaging_from"] = "moved"
    assert planned(**values).key == first.key
    write_pairs("lab/moved", grey=100)
    second = planned(**values)
    assert (second.key != first.key, second.shared_key) == (True, first.shared_key)
    Path("lab/rates.py").write_text("RATE = 0.25")
    point = planned(**values)
    assert point.shared_key != first.shared_key

    picture = Path("lab/moved/images/1.png").read_bytes()
    shutil.rmtree("lab")
    del sys.modules["rates"]
    with point.plan.inputs["imaging_from"].content.unpacked() as folder:
        assert Path(folder, "images/1.png").read_bytes() == picture

    def work(shared):
        order = Order("attack", point.plan.values, tuple(point.plan.inputs), not shared, version("pyfedpriv"))
        contents = (each.content for each in point.plan.inputs.values())
        outcome = carry_out("cpu", torch.get_num_threads(), order, shared, *contents)
        assert outcome.error is None
        return outcome.files

    Path("shared").write_bytes(shared := work(None)[SHARED])
    assert load_file("shared")[f"before/{FIRST}"].equal(load_file("shared")[f"0/{FIRST}"])
    settings = json.loads(work(shared)["result.json"])["settings"]
    assert [settings[name] for name in ("train", "imaging_from", "client_size")] == ["recipes.py:train", "moved", 12]


@pytest.mark.parametrize("job", ["attack", "defend", "run"])
def test_a_sweep_checks_the_recipe_as_it_plans(cli, job):
    if job == "run":
        cli(*COMMANDS["simulate"], "--out=run")
    values = {"run": "../run"} if job == "run" else SMALL | {"job": job}
    assert "Remove the seeding" in planned(**values, train="recipes.py:seeded").plan.notes[0]
    with pytest.raises(ValueError, match="changes no parameter"):
        planned(**values, train="recipes.py:idle")
    with pytest.raises(ValueError, match="Leave it out"):
        planned(**values, epochs=2)
    if job != "run":
        assert planned(**values, train=False, epochs=2).plan.notes == []


@pytest.mark.parametrize(
    ("arguments", "recipe", "images", "steps"),
    [(["real"], "train", 4, 100), (["scll/metal", "--size=8", "--sgd"], "short_sgd", 100, 10)],
)
def test_the_example_trains_on_pairs_or_masks(monkeypatch, capsys, priors, arguments, recipe, images, steps):
    write_pairs("real")
    monkeypatch.setattr(sys, "argv", ["own_model.py", *arguments, "out"])
    with torch.random.fork_rng():
        model = runpy.run_path(str(EXAMPLE), run_name="__main__")["build"]()
    assert f"Trained on {images} images" in capsys.readouterr().out
    update = read_update(model, "out/before.pt", "out/after.pt")
    assert update.sent["1.num_batches_tracked"] - update.before["1.num_batches_tracked"] == steps
    task = make_task(model, priors, train=f"{EXAMPLE}:{recipe}", input_mean=0.5, input_std=0.5)
    assert check_recipe(task, scoring=True) == []
