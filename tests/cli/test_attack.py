import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from pyfedpriv.core.output.folders import locked
from pyfedpriv.settings import PRESETS, Experiment

SMALL = ("--width", 4, "--depth", 2, "--rounds", 2)
QUICK = ("--method", "inversion", "--no-tune", "--iterations", 2, "--per-class", 4)
EXAMPLE = Path(__file__).parents[2] / "examples" / "two_tones.py"
MODEL = "from pyfedpriv.models.segmenters import UNet\ndef build():\n    return UNet(4, 2)\n"
BEFORE, AFTER = "run/round-0002/before.safetensors", "run/round-0002/client-0.safetensors"
OWN = ("--model", "model.py:build", "--before", BEFORE, "--after", AFTER)


def result(folder="audit"):
    return json.loads(Path(folder, "result.json").read_text())


@pytest.fixture
def attack(cli, priors_folder):
    """Leaves scll/, run/ and model.py in the working folder, and gives the start of an attack's arguments."""
    shutil.copytree(priors_folder, "scll")
    cli("simulate", "--client", "scll/metal", "--client", "scll/diffusion", *SMALL, "--out", "run")
    Path("model.py").write_text(MODEL)
    return "attack", "--priors", "scll", *QUICK


def test_a_simulated_attack_keeps_the_contract(cli, priors_folder):
    done = cli("attack", "--priors", priors_folder, "--client", 1, *SMALL, *QUICK)
    found = result()
    assert "Simulated" in done.stdout
    assert "Engine of the inversion: five-pass" in done.stdout
    assert "Inverting: 2/2" in done.stderr
    assert (found["format"], found["method"], found["held"]) == (1, "inversion", ["metal"])
    assert set(found["metrics"]) == {"accuracy", "precision", "recall", "auc"}
    for name, entry in found["classes"].items():
        scores = [prior["score"] for prior in found["priors"] if prior["class"] == name]
        assert entry["score"] == pytest.approx(sum(scores) / 4)
        assert entry["share"] is None
        assert entry["verdict"] in ("present", "undecided")
    written = sorted(path.name for path in Path("audit").iterdir())
    assert written == ["private", "report.html", "result.json", "scores.png"]


def test_the_truth_and_the_route_change_only_the_metrics(cli, attack):
    cli(*attack, "--run", "run")
    Path("run/truth.json").unlink()
    cli(*attack, "--run", "run", "--out", "blind")
    cli(*attack, *OWN, "--out", "own")
    assert result()["held"] == ["metal"]
    for other in (result("blind"), result("own")):
        assert other["metrics"] is None
        assert (other["classes"], other["priors"]) == (result()["classes"], result()["priors"])
    assert "metal" not in Path("run/manifest.json").read_text()


def test_a_run_of_the_users_model_needs_it_again(cli, attack):
    cli("simulate", "--client", "scll/metal", "--model", "model.py:build", "--rounds", 3, "--keep", 2, "--out", "own")
    cli.fails(*attack, "--run", "own", saying="--model")
    cli(*attack, "--run", "own", "--model", "model.py:build", "--round", 2)
    assert result()["update"]["round"] == 2


def test_the_preset_is_the_papers(cli, attack):
    paper = Experiment().updated(PRESETS["paper"]).flat()
    wanted = {"size": 256, "rounds": 200, "iterations": 4000, "step_size": 0.01, "start": "random", "jitter": 0}
    wanted |= {"statistics": "running"}
    assert paper | wanted | {"centre": 0, "layer_power": 0, "alpha": 0.5, "lambda_tv": 0.001} == paper
    cli(*attack, "--run", "run", "--preset", "paper")
    assert (result()["settings"]["start"], result()["iterations"]) == ("random", 2)


def test_ideas_of_ones_own(cli, attack):
    cli(*attack, "--run", "run")
    cli(*attack, "--run", "run", "--term", f"{EXAMPLE}:term", "--term-weight", -1e4, "--out", "term")
    cli(*attack, "--run", "run", "--attack", f"{EXAMPLE}:attack", "--out", "whole")
    assert result("term")["engine"].startswith("five-pass")
    assert result("whole")["engine"].endswith(":attack")
    assert result("term")["priors"] != result()["priors"] != result("whole")["priors"]


def test_names_stay_text(cli, attack):
    Path("scll/metal").rename(name := "scll/[red]$\\nope$ 金属")
    assert Path(name).name in cli(*attack, "--run", "run").stdout


def changed(path, change):
    state = load_file(path)
    change(state)
    Path(path).unlink()
    save_file(state, path)


FAULTS = {
    "scll/empty holds no masks": lambda: Path("scll/empty").mkdir(),
    "bad.png cannot be read": lambda: Path("scll/metal/bad.png").write_text("no"),
    "big.png is 9x9 pixels": lambda: Image.new("L", (9, 9), 255).save("scll/metal/big.png"),
    "is blank": lambda: Image.new("L", (24, 24)).save("scll/metal/blank.png"),
    "1 class folder": lambda: shutil.rmtree("scll/metal"),
    "it lacks head.bias": lambda: changed(BEFORE, lambda state: state.pop("head.bias")),
    "head.bias is (3,), not (1,)": lambda: changed(AFTER, lambda state: state.update({"head.bias": torch.ones(3)})),
    "NaN or infinity in head.bias": lambda: changed(AFTER, lambda state: state["head.bias"].fill_(torch.nan)),
    "The update is zero": lambda: shutil.copy(BEFORE, AFTER),
    "not a whole safetensors file": lambda: Path(AFTER).write_bytes(Path(AFTER).read_bytes()[:-9]),
}


@pytest.mark.parametrize("saying", FAULTS)
def test_bad_files_get_one_message_and_spoil_nothing(cli, attack, saying):
    Path("audit").mkdir()
    Path("audit/result.json").write_text(earlier := '{"format": 1, "method": "auto"}')
    FAULTS[saying]()
    for source in (("--run", "run"), OWN):
        cli.fails(*attack, *source, "--force", saying=saying)
    assert [path.read_text() for path in Path("audit").iterdir()] == [earlier]


def test_bad_flags(cli, attack):
    Path("bad.py").write_text("def scalar(*a):\n    return a[0].sum()\ndef raises(*a):\n    return 1 / 0\n")
    for flags, saying in [
        (("--run", "run", "--client", 2), "no client 2"),
        (("--client", 2), "no client 2"),
        (("--run", "run", "--round", 1), "It keeps: 2"),
        (("--run", "scll"), "no manifest.json"),
        (("--run", "run", "--size", 32), "--size 24"),
        (("--run", "run", "--rounds", 3), "--rounds describes a simulation"),
        (("--before", BEFORE), "all of --model, --before and --after"),
        (("--alpha", 2), "alpha must be at most 1"),
        (("--lambda-tv", "nan"), "lambda_tv must be a finite number"),
        (("--device", "tpu"), "no device 'tpu'"),
        (("--depth", 6), "The model cannot take"),
        (("--term", "bad.py:missing"), "no function called missing"),
        (("--run", "run", "--term", "bad.py:scalar"), "one loss for each image"),
        (("--run", "run", "--attack", "bad.py:raises"), "ZeroDivisionError"),
    ]:
        cli.fails(*attack, *flags, saying=saying)
        assert not Path("audit").exists()


def test_an_output_folder_in_use(cli, attack):
    with locked(Path("audit")):
        cli.fails(*attack, "--run", "run", saying="in use")
    cli(*attack, "--run", "run")
    cli.fails(*attack, "--run", "run", "--seed", 1, saying="--force")
    assert result()["settings"]["seed"] == 0
    cli(*attack, "--run", "run", "--seed", 1, "--force")
    assert result()["settings"]["seed"] == 1


def test_a_run_from_a_later_release(cli, attack):
    Path("run/manifest.json").write_text('{"format": 99}')
    cli.fails(*attack, "--run", "run", saying="Upgrade")


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from pyfedpriv.cli import main; main(['attack', '--help'], standalone_mode=False)", ["torch", "numpy"]),
        ("from pyfedpriv import *; import pyfedpriv.studies.layers, pyfedpriv.report.attack", ["gdstk", "ray"]),
    ],
)
def test_light_imports(code, absent):
    check = f"{code}; import sys; assert not set({absent}) & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], capture_output=True).returncode == 0


def test_the_demo_names_the_layer(cli):
    assert "The update points to metal" in cli("demo").stdout
    assert Path("demo/private/reconstructions.png").exists()


def test_a_run_remembers_the_loss_but_never_runs_one(cli, attack):
    Path("model.py").write_text(MODEL + "def loss(logits, masks):\n    return (logits - masks).abs().mean()\n")
    own = ("--loss", "model.py:loss")
    cli("simulate", "--client=scll/metal", "--client=scll/diffusion", *SMALL, *own, "--input-std=2", "--out=own")
    cli.fails(*attack, "--run=own", saying="Name it again with --loss")
    cli(*attack, "--run=own", *own)
    assert [result()["settings"][name] for name in ("loss", "input_std")] == ["model.py:loss", "2"]

    head = "[settings]\npriors = 'scll'\nloss = 'model.py:loss'\nmethod = 'inversion'\niterations = 2\nper_class = 4\n"
    Path("sweep.toml").write_text(head + "tune = false\nrun = 'own'\n")
    cli("sweep", "sweep.toml", "--out=swept")
    swept = result(next(Path("swept/points").iterdir()))
    assert swept["settings"]["loss"] == "model.py:loss"
    assert [p["score"] for p in swept["priors"]] == pytest.approx([p["score"] for p in result()["priors"]], abs=0.02)


def test_a_participant_s_checkpoints_give_the_audit_of_the_other_client(cli, attack):
    mine = "run/round-0002/client-1.safetensors"
    other, own = load_file(AFTER), load_file(mine)
    save_file({name: (0.75 * other[name] + 0.25 * own[name]).to(own[name].dtype) for name in own}, "mean.safetensors")
    cli(*attack, *OWN, "--out=direct")
    from_the_mean = *attack, *OWN, "--after=mean.safetensors", f"--participant={mine}"
    cli.fails(*from_the_mean, saying="with --participant-share")
    cli(*from_the_mean, "--participant-share=0.25")
    for name, entry in result()["classes"].items():
        assert entry["resemblance"] == pytest.approx(result("direct")["classes"][name]["resemblance"], abs=1e-3)
