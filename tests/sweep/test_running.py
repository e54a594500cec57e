import csv
import os
import random
import signal
import time
from pathlib import Path

import pytest

IDEAS = """
import os, torch
def fine(task, update, masks):  # Its loader's worker must be forked, as it is outside a sweep.
    (loaded,) = torch.utils.data.DataLoader([masks], num_workers=1, collate_fn=lambda batch: batch[0])
    return loaded
def raises(task, update, masks):
    raise KeyError("idea")
def crashes(task, update, masks):
    os._exit(3)
"""


def rows(out, name="results.csv"):
    return list(csv.DictReader(Path(out, name).read_text().splitlines()))


def test_a_killed_sweep_resumes_to_the_same_results(cli, sweeps):
    sweeps.write("[grid]\nclient = ['metal', 'diffusion']\nlambda_dummy = [5]\n")
    done = cli("sweep", "sweep.toml", "--out", "whole", "--workers", 2)
    assert "+-" in done.stdout
    assert (len(rows("whole")), len(rows("whole", "summary.csv")), len(list(Path("whole/shared").iterdir()))) == (
        4,
        2,
        2,
    )
    assert Path("whole/auc.png").exists()

    moment = random.Random(0)
    with sweeps.start("--out", "broken", "--workers", "1") as process:
        sweeps.until(lambda: len(sweeps.finished("broken")) >= 3 or process.poll() is not None)
        time.sleep(moment.random() / 4)
        os.kill(process.pid, signal.SIGKILL)
        process.communicate(timeout=60)  # The worker shares this pipe, so it has ended too.
    before = sweeps.finished("broken")
    assert 3 <= len(before) < 6
    cli("sweep", "sweep.toml", "--out", "broken", "--workers", 1)
    assert before.items() <= sweeps.finished("broken").items()
    assert rows("broken") == rows("whole")

    sweeps.write("[grid]\nlambda_dummy = [5]\n")
    before = sweeps.finished("broken")
    cli("sweep", "sweep.toml", "--out", "broken")
    assert (len(rows("broken")), sweeps.finished("broken")) == (2, before)


def test_it_goes_on_past_failures_and_crashes(cli, sweeps):
    Path("ideas.py").write_text(IDEAS)
    sweeps.write("[grid]\nattack = ['ideas.py:raises', 'ideas.py:crashes', 'ideas.py:fine']\n")
    Path("sweep.toml").write_text(Path("sweep.toml").read_text().replace("[0, 1]", "[0]"))
    cli.fails("sweep", "sweep.toml", "--out", "out", "--workers", 1, saying="2 of 3 points failed", code=1)
    raised, crashed, fine = rows("out")
    assert "KeyError" in raised["error"]
    assert "worker died" in crashed["error"]
    assert (fine["error"], float(fine["member_dice"]) > 0.7) == ("", True)


@pytest.mark.parametrize(
    ("text", "figure", "file"),
    [
        (
            "job = 'train'\n[settings]\nsize = 8\nclients = 2\nrounds = 1\n[grid]\nalpha = [1, 2]",
            "accuracy",
            "curves.png",
        ),
        ("job = 'labels'\n[settings]\nsize = 8\nclients = 5\nsamples = 8", "ppflex_direct", "direct.png"),
        (
            "[settings]\npriors = 'scll'\nrun = 'run'\nbatches = 3\nreplays = 0\niterations = 1\n"
            "[grid]\ncontrol = [false, 'noise']",
            "auc",
            "auc.png",
        ),
    ],
    ids=["train", "labels", "run"],
)
def test_other_jobs(cli, sweeps, text, figure, file):
    cli("simulate", "--client", "scll/metal", "--rounds", 1, "--depth", 2, "--out", "run")
    Path("sweep.toml").write_text(text)
    cli("sweep", "sweep.toml", "--out", "out", "--workers", 1)
    assert all(0 <= float(row[figure]) <= 1 for row in rows("out"))
    assert Path("out", file).exists()


def test_someone_elses_folder_is_left_alone(cli, sweeps):
    sweeps.write()
    cli.fails("sweep", "sweep.toml", "--out", "scll", saying="not a sweep's")
