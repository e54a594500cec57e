"""What a sweep's tables say of real updates, of rates, and of points that other code made."""

import csv
import json
import pickle
import shutil
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from pyfedpriv import read_priors
from pyfedpriv.core.release import release
from pyfedpriv.sweep import executors, store
from pyfedpriv.sweep.driver import plan_sweep, run_sweep
from pyfedpriv.sweep.tables import Group, summary_rows
from pyfedpriv.sweep.worker import carry_out

HEAD = "[settings]\npriors = 'tiles'\nmethod = 'unmix'\nbatches = 3\nreplays = 0\nmodel = 'model.py:segmenter'\n"
FILES = "before = 'flower/round-0003/before.safetensors'\nafter = 'flower/round-0003/client-1.safetensors'\n"


@pytest.fixture(autouse=True)
def stored(cli, tmp_path, monkeypatch):
    """What 0.1.0 stored, and points that run in this process."""

    def submit(order, shared, inputs):
        future = Future()
        future.set_result(carry_out("cpu", torch.get_num_threads(), order, shared, *(each.content for each in inputs)))
        return future

    shutil.copytree(Path(__file__).parents[1] / "promises" / "format-1", tmp_path, dirs_exist_ok=True)
    executor = SimpleNamespace(has_room=lambda: True, submit=submit, close=lambda: None)
    monkeypatch.setattr(executors, "Local", lambda *_: executor)


def rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_without_the_truth_there_are_verdicts_and_shares(cli, monkeypatch):
    Path("own.toml").write_text(f"{HEAD}[[cases]]\nrun = 'flower'\nclient = 1\n[[cases]]\nname = 'files'\n{FILES}")
    done = cli("sweep", "own.toml", "--out=out")
    recorded, files = rows("out/results.csv")
    for name, found in json.loads(Path("out/points", files["point"], "result.json").read_text())["classes"].items():
        for row in (recorded, files):
            assert (row[f"verdict:{name}"], float(row[f"share:{name}"])) == (found["verdict"], found["share"])
        assert f"{found['verdict']} 1 of 1" in done.stdout and f"{found['share']:.3f}" in done.stdout
    assert "auc" not in done.stdout and "Warning" not in done.stderr
    assert [path.name for path in Path("out").glob("*.png")] == ["share.png"]

    monkeypatch.setattr(store, "release", lambda: "9.0+later")
    assert (
        f"2 of 2 points reuse work of an older or other release ({release()})"
        in cli("sweep", "own.toml", "--out=out").stderr
    )


@pytest.mark.parametrize(
    ("tail", "saying"),
    [
        ("before = 'a'", "Give either run, or all of model, before and after"),
        (FILES + "run = 'flower'", "Give either run"),
        (FILES + "client = 1", "hold one update"),
        ("pool = 2", "pool reads a run folder"),
        ("run = 'flower'\npool = 0", "pool must be a whole number from 1"),
        ("run = 'flower'\nparticipant = 0", "no secure mean"),
    ],
)
def test_the_keys_of_an_update_are_refused_as_the_flags_are(cli, tail, saying):
    Path("own.toml").write_text(HEAD + tail)
    cli.fails("sweep", "own.toml", "--out=out", saying=saying)


def test_every_flag_that_picks_an_update_is_a_key(cli):
    clients = "--client=tiles/metal", "--client=tiles/diffusion"
    cli(
        "simulate",
        *clients,
        "--model=model.py:segmenter",
        "--rounds=2",
        "--keep=2",
        "--defence=secure+noise",
        "--out=two",
    )
    cases = ["run = 'two'\npool = 2\nparticipant = 0", "run = 'two'", "run = 'flower'\ndefence = 'topk'"]
    cases += [FILES + "defence = 'topk'", FILES.replace("after", "gradient"), FILES.replace("after", "difference")]
    Path("own.toml").write_text(HEAD + "".join(f"[[cases]]\n{case}\n" for case in cases))
    points = plan_sweep(Path("own.toml")).points
    seen = [(point.plan.inputs.get("run") or point.plan.inputs["before"]).content for point in points]
    assert len({point.key for point in points}) == 6
    assert [(each.update.clients, len(each.earlier)) for each in seen[:2]] == [((1,), 1), ((0, 1), 0)]
    assert [each.update.defence for each in seen[2:4]] == ["topk:keep=0.01"] * 2


def test_old_points_are_reused_with_a_warning_and_get_every_column(cli):
    tables = {name: rows(f"sweep/{name}")[0] for name in ("results.csv", "summary.csv")}
    Path("sweep/auc.png").write_text("mine")
    done = cli("sweep", "sweep.toml", "--out=sweep")
    assert "1 of 1 points reuse work" in done.stderr
    assert "undecided 1 of 1" in done.stdout and "0.690 (0.27 to 1.00)" in done.stdout
    assert all(row.items() <= rows(f"sweep/{name}")[0].items() for name, row in tables.items())

    Path("sweep.toml").write_text(Path("sweep.toml").read_text() + "[[cases]]\n[[cases]]\nreplays = 0\nepochs = 1")
    done = cli("sweep", "sweep.toml", "--out=sweep")
    assert "1 of 2 points reuse work" in done.stderr and "0 of 1" in done.stdout
    old, new = rows("sweep/results.csv")
    assert (old["verdict:metal"], old["release"], new["release"]) == ("undecided", "0.1.0", release())
    assert new["verdict:metal"] in ("present", "undecided")

    Path("sweep.toml").write_text(HEAD + FILES)
    cli("sweep", "sweep.toml", "--out=sweep")
    assert sorted(path.name for path in Path("sweep").glob("*.png")) == ["auc.png", "share.png"]


def test_a_new_point_on_an_old_federation_counts_as_old():
    folder = store.Store(Path("sweep"))
    folder.add("new", {"result.json": b'{"format": 1}'}, "a2757caccaa77b57929b")
    assert "(0.1.0)" in folder.warnings(["new"])[0]


def test_rates_and_verdicts_are_counted():
    members = [{"right": right, "verdict:a": word} for right, word in ((1, "present"), (0, "absent"))]
    (row,) = summary_rows([Group.of({}, members, ["right"])])
    assert (row["right"], row["right_margin"], row["right_count"]) == (0.5, None, "1 of 2")
    assert row["verdict:a_count"] == "present 1 of 2, absent 1 of 2"


def test_a_defend_job_has_the_verdicts_and_bounds_of_defend(cli):
    Path("defend/result.json").rename("advice.json")
    settings = "priors = 'tiles'\nwidth = 2\ndepth = 1\nrounds = 1\ntrials = 8\npool = 1"
    Path("own.toml").write_text(f"job = 'defend'\n[settings]\n{settings}\n[grid]\ndefence = [false, 'topk:keep=.5']")
    point = Path("defend/points", json.loads(Path("advice.json").read_text())["points"][1], "result.json")
    attacks = {"plain": {"auc": 0.5, "low": 0.4, "high": 0.6}}
    point.write_text(json.dumps(json.loads(point.read_text()) | {"attacks": attacks}))
    assert "0.500 (0.40 to 0.60)" in cli("sweep", "own.toml", "--out=defend").stdout
    assert [row["verdict"] for row in rows("defend/results.csv")] == ["leaks", "held"]

    Path("own.toml").write_text(Path("own.toml").read_text().replace("false, ", ""))
    cli("sweep", "own.toml", "--out=defend")
    assert [row["verdict"] for row in rows("defend/results.csv")] == ["inconclusive"]


def test_a_records_job_scores_as_the_command_does(cli):
    Path("members.txt").write_text("metal")
    write_pairs("asked")
    head = "job = 'records'\n[settings]\ncandidates = 'asked'\nmembers = 'members.txt'\nclient_size = 6\n"
    cases = "[[cases]]\nrun = 'run'\nclient = 1\n[[cases]]\nmodel = 'model.py:segmenter'\n" + FILES
    Path("own.toml").write_text(head + cases)
    done = cli("sweep", "own.toml", "--out=out")
    asking = "--candidates=asked", "--members=members.txt", "--client-size=6"
    cli("records", *asking, "--run=run", "--client=1", "--out=direct")
    expected, (of_run, of_files) = json.loads(Path("direct/result.json").read_text()), rows("out/results.csv")
    assert json.loads(Path("out/points", of_run["point"], "result.json").read_text())["records"] == expected["records"]
    auc, (low, high) = expected["metrics"]["auc"], expected["metrics"]["intervals"]["auc"]
    assert [float(of_run[name]) for name in ("auc", "auc_low", "auc_high")] == [auc, low, high]
    assert f"{auc:.3f} ({low:.2f} to {high:.2f})" in done.stdout and of_files["updates"] == "1"

    Path("members.txt").write_text("diffusion")
    assert plan_sweep(Path("own.toml")).points[0].key != of_run["point"]
    Path("own.toml").write_text(head)
    cli.fails("sweep", "own.toml", "--out=out", saying="Give either run, or model")


def write_pairs(folder):
    for name, masks in read_priors("tiles").items():
        for part, pictures in (("images", masks.pixels * 60 + 75), ("masks", masks.pixels * 255)):
            Path(folder, name, part).mkdir(parents=True)
            for stem, picture in zip(masks.names, pictures, strict=True):
                Image.fromarray(picture.astype("uint8")).save(Path(folder, name, part, f"{name}-{stem}.png"))


def test_a_user_s_defence_and_method_travel_and_their_contents_are_in_the_keys(cli):
    Path("ideas").mkdir()
    for name in ("own_defence.py", "own_attack.py"):
        shutil.copy(Path(__file__).parents[2] / "examples" / name, "ideas")
    settings = "priors = '../tiles'\nmodel = '../model.py:segmenter'\nrounds = 1\nepochs = 1\nreplays = 8\nbatches = 3"
    cases = "[[cases]]\ndefence = 'own_defence.py:Signs'\nmethod = 'unmix'\n[[cases]]\nmethod = 'own_attack.py:Nearest'"
    Path("ideas/own.toml").write_text(f"[settings]\n{settings}\n{cases}")

    def keys():
        return [(point.key, point.shared_key) for point in plan_sweep(Path("ideas/own.toml")).points]

    first = keys()
    for name, changed in (("own_attack.py", [[0, 0], [1, 0]]), ("own_defence.py", [[1, 1], [1, 0]])):
        Path("ideas", name).write_text(Path("ideas", name).read_text() + "# Edited.\n")
        assert (np.array(keys()) != first).tolist() == changed

    sweep = plan_sweep(Path("ideas/own.toml"))
    shutil.rmtree("ideas")
    Path("out").mkdir()
    folder = store.Store(Path("out"))
    assert run_sweep(pickle.loads(pickle.dumps(sweep)), folder, executors.Local) == {}
    defended, attacked = (folder.result(point.key) for point in sweep.points)
    assert defended["unmixing"]["defence"] == "own_defence.py:Signs" and defended["unmixing"]["replays"] >= 16
    assert attacked["method"] == "own_attack.py:Nearest"
