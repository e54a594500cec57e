import html
import json
import re
import shutil
from pathlib import Path

import pytest

from pyfedpriv.audit.observer import Observer
from pyfedpriv.audit.whole_run import Place, drowned, pooled, rates

NAME = "<i>metal & co"
WHOLE = ("attack", "--priors=scll", "--run=run", "--batches=3", "--replays=0", "--client=all", "--round=all")


@pytest.fixture
def run(cli, priors_folder):
    shutil.copytree(priors_folder, "scll")
    Path("scll/metal").rename(Path("scll", NAME))
    small = ("--width=4", "--depth=2", "--rounds=3", "--keep=2")
    cli("simulate", f"--client=scll/{NAME}", "--client=scll/diffusion", *small, "--out=run")


def test_an_interrupted_run_resumes_to_one_page(cli, run, monkeypatch):
    cli.fails(*WHOLE, "--method=inversion", saying="not calibrated")
    cli.fails(*WHOLE, "--client=2", saying="no client 2")
    cli.fails(*WHOLE, "--round=1", saying="no round 1")
    cli.fails(*WHOLE[:2], "--round=all", saying="Give --run")
    attack, seen = Observer.attack, []

    def interrupted(self, update, *rest, **named):
        seen.append((update.round, *update.clients))
        if len(seen) == 3:
            raise KeyboardInterrupt
        return attack(self, update, *rest, **named)

    monkeypatch.setattr(Observer, "attack", interrupted)
    cli(*WHOLE, "--fail-if-present", code=1)
    assert not list(Path("audit").glob("[!.]*"))
    assert "Each of the 2 clients gives away" in cli(*WHOLE, "--fail-if-present", code=3).stdout
    assert seen == [(2, 0), (2, 1), (3, 0), (3, 0), (3, 1)]

    found, page = json.loads(Path("audit/result.json").read_text()), Path("audit/report.html").read_text()
    assert [row["present"] for row in found["clients"]] == [[NAME], ["diffusion"]]
    assert found["clients"][1]["pooled"]["classes"]["diffusion"]["verdict"] == "present"
    assert "<i>" not in page and NAME in html.unescape(page)
    links = [Path("audit", link) for link in re.findall(r'href="([^"]*)', page)]
    own = [json.loads(link.with_name("result.json").read_text())["settings"]["false_alarms"] for link in links]
    assert own == [0.05 / 8] * 4 and all(link.exists() for link in links)

    cli(*WHOLE[:-2], "--method=unmix", "--force")
    assert sorted(path.name for path in Path("audit").iterdir()) == ["report.html", "result.json"]


def audit(share, verdict="undecided", objection=None, nearest=None, defence=None):
    entry = {"share": share, "present_above": 0.5, "deviation": 0.1, "lowest_threshold": 0.15, "verdict": verdict}
    return {
        "classes": {"a": entry, "b": entry | {"share": 0.0, "verdict": "absent"}},
        "nearest": nearest,
        "unmixing": {"objection": objection, "defence": defence},
        "settings": {"false_alarms": 0.001},
    }


def test_pooling_finds_what_no_round_does_and_trusts_no_more_than_they_do():
    def verdicts(*audits):
        return [entry["verdict"] for entry in pooled(list(audits), 0.01).values()]

    assert verdicts(audit(0.45), audit(0.47)) == ["present", "absent"]
    assert verdicts(audit(0.40), audit(0.42))[0] == "undecided"
    assert verdicts(audit(0.1), audit(1, objection="a bad fit"))[0] == "undecided"
    assert verdicts(audit(0.7, nearest="a"), audit(0.45))[0] == "undecided"


def test_the_false_alarms_add_up_and_noisy_rounds_are_unmixed_together():
    places = [Place(1, (0,)), Place(2, (0,)), Place(1, (1,)), Place(2, (1,)), Place(2, (2,))]
    each, together = rates(places, 0.05)
    assert 5 * each + 2 * together == pytest.approx(0.05)
    verdicts = ["undecided", "undecided", "present", "undecided", "undecided"]
    audits = {at: audit(0.2, own, defence="noise:sigma=1") for at, own in zip(places, verdicts, strict=True)}
    assert drowned(audits) == [Place(2, (0,), 2)]
