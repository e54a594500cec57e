"""--force removes exactly what the same command wrote earlier, and work that resumes says what older code made."""

import json
import shutil
from pathlib import Path

import pytest

import pyfedpriv
from pyfedpriv.core.output.folders import staged

STORED = Path(__file__).parents[1] / "promises" / "format-1"
ATTACK = "attack --priors=tiles --run=run --out=out --force --method=unmix --batches=3 --replays=0"
TRAIN = "train --data=data.npz --model=model.py:classifier --algorithm=fedlex --clients=3 --per-round=3 --rounds=3"


@pytest.fixture(autouse=True)
def stored(cli, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


def listed(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*")}


def mine(folder, *names):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text("mine")
    return set(names)


def test_attack(cli):
    one = {"report.html", "result.json"}
    own = mine("out", "scores.png")
    cli(*ATTACK.split())
    assert listed("out") == one | own

    cli(*ATTACK.split(), "--client=0", "--client=1")
    each = {f"client-{k}/{name}" for k in "01" for name in one}
    assert listed("out") == {"client-0", "client-1"} | each | own
    assert Path("out/scores.png").read_text() == "mine"

    own |= mine("out", "client-1/notes.txt")
    cli(*ATTACK.split())
    assert listed("out") == one | {"client-1"} | own


def test_a_result_json_that_is_not_ours_and_not_replaced_stays():
    own = mine("out", "result.json", "report.html")
    with staged(Path("out"), marker="result.json", force=True) as stage:
        new = mine(stage, "client-0/result.json")
    assert listed("out") == own | new | {"client-0"}


def test_simulate_over_a_secure_run_of_more_rounds(cli):
    simulate = "simulate", "--client=tiles/metal", "--width=2", "--depth=1", "--out=secure", "--force"
    cli(*simulate, "--client=tiles/diffusion", "--rounds=2", "--keep=2", "--defence=secure")
    own = mine("secure", "round-0002/notes.safetensors") | {"round-0002"}
    cli(*simulate, "--rounds=1")
    new = {"round-0001", *(f"{name}.safetensors" for name in ("final", "round-0001/before", "round-0001/client-0"))}
    assert listed("secure") == own | new | {"manifest.json", "truth.json"}


def test_a_manifest_cannot_name_a_file_outside_its_folder(tmp_path):
    manifest = json.loads(Path("run/manifest.json").read_text())
    manifest["updates"][0] |= {"before": "../train/model.safetensors", "sent": f"{tmp_path}/secure/final.safetensors"}
    Path("run/manifest.json").write_text(json.dumps(manifest))
    with staged(Path("run"), marker="manifest.json", force=True) as stage:
        mine(stage, "manifest.json")
    assert Path("train/model.safetensors").exists() and Path("secure/final.safetensors").exists()
    assert not Path("run/final.safetensors").exists()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


COMMANDS = {
    "attack": ATTACK,
    "demo": "demo",
    "records": "records --candidates=tiles --model=model.py:segmenter --before=a --after=b",
    "simulate": "simulate --client=tiles/metal",
    "cover": "cover --client=tiles/metal --priors=tiles",
    "train": TRAIN,
    "labels": "labels",
    "defend": "defend --priors=tiles",
    "cells": "cells a.gds --layer=masks=1/0",
    "mpc coordinator": "mpc coordinator fleet.toml",
}
MAY_REPLACE = {
    "audit": {"attack", "demo"},
    "secure": {"simulate"},
    "flower": set(),
    "train": {"train"},
    "unfinished": {"train"},
    "labels": {"labels"},
    "defend": {"defend"},
    "sweep": {"defend"},
    "cover": {"cover"},
    "cover/images": {"cover"},
}


@pytest.mark.parametrize("folder", MAY_REPLACE)
def test_no_command_replaces_the_work_of_another(cli, folder):
    mine("cover", "images/00000.png", "masks/00000.png")
    Path("cover/result.json").write_text('{"format": 1, "covered": 1}')
    before = contents(".")
    for name in COMMANDS.keys() - MAY_REPLACE[folder]:
        cli.fails(*COMMANDS[name].split(), f"--out={folder}", "--force", saying="the work of another command")
    assert contents(".") == before


@pytest.mark.parametrize(
    "command",
    [
        "records --candidates=tiles --model=model.py:classifier --before=a --after=train/model.safetensors --out=train",
        "simulate --client=tiles/metal --weights=run/final.safetensors --out=run",
        "simulate --client=tiles/metal --weights=run/final.safetensors:ema --out=link",
        "simulate --client=tiles/metal --weights=linked.safetensors --out=run",
        "aggregate a.safetensors b.safetensors c.safetensors --out=./b.safetensors",
        "attack --priors=tiles --out=tiles",
        "attack --priors=tiles --imaging-from=lab --out=lab",
    ],
)
def test_no_command_replaces_its_input(cli, command):
    mine(".", "b.safetensors", "lab/images/0.png")
    Path("link").symlink_to("run")
    Path("linked.safetensors").symlink_to("run/final.safetensors")
    before = contents(".")
    cli.fails(*command.split(), "--force", saying="is an input of this command")
    assert contents(".") == before


def test_no_command_replaces_a_file_of_the_user_s(cli):
    mine("out", "model.safetensors", "scores.png")
    before = contents(".")
    cli.fails(*TRAIN.split(), "--out=out", "--force", saying="model.safetensors is not part of an earlier result")
    with (
        pytest.raises(pyfedpriv.InputError, match="png is not part of an earlier result"),
        staged(Path("out"), marker="result.json", force=True) as stage,
    ):
        mine(stage, "scores.png")
    cli.fails("aggregate", "a", "b", "c", "--out=run/final.safetensors", "--force", saying="another command (simulate)")
    assert contents(".") == before


def test_python_keeps_the_same_rule():
    with pytest.raises(pyfedpriv.InputError, match=r"another command \(train\)"):
        pyfedpriv.defend("tiles", out="train", force=True)
    with (
        pytest.raises(pyfedpriv.InputError, match=r"another command \(train\)"),
        staged(Path("train"), marker="result.json", force=True) as stage,
    ):
        shutil.copy("audit/result.json", stage)
    assert listed("train") == {"result.json", "model.safetensors"}


def test_pictures_that_the_first_release_left_beside_the_report_go_with_it(cli):
    mine("audit", "reconstructions.png", "scores.png", "report.html")
    cli(*ATTACK.split(), "--out=audit")
    assert listed("audit") == {"report.html", "result.json"}


def test_a_refused_train_keeps_the_unfinished_one_which_resumes_with_a_warning(cli):
    cli.fails(*TRAIN.split(), "--out=unfinished", "--force", "--data=nowhere", saying="nowhere")
    assert "Rounds 1 to 2 were trained by pyfedpriv 0.1.0, and" in cli(*TRAIN.split(), "--out=unfinished").stderr
    assert "trained by pyfedpriv" in json.loads(Path("unfinished/result.json").read_text())["warnings"][0]
    shutil.copy(STORED / "unfinished/progress.safetensors", "unfinished")
    assert "Warning" not in cli(*TRAIN.split(), "--rounds=1", "--out=unfinished", "--force").stderr


def test_defend_says_that_it_reuses_older_points(cli):
    defend = "defend --priors=tiles --defence=topk:keep=0.5 --width=2 --depth=1 --rounds=1 --trials=8 --pool=1"
    done = cli(*defend.split(), "--out=defend")
    for text in (done.stderr, Path("defend/report.html").read_text()):
        assert "2 of 2 points reuse work of an older or other release (0.1.0)" in text
