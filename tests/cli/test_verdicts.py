import html
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from pyfedpriv.chips.masks import write_masks

ATTACK = ("attack", "--priors", "scll", "--run", "run", "--batches", 3)
NAME = "<script>alert(1)<|script> & 'a $x$"


def result(folder="audit"):
    return json.loads(Path(folder, "result.json").read_text())


@pytest.fixture
def run(cli, priors, priors_folder):
    """Client 0 holds every second metal prior."""
    shutil.copytree(priors_folder, "scll")
    write_masks(priors["metal"][::2], Path("lab"))
    small = ("--width", 4, "--depth", 2, "--rounds", 3, "--keep", 2)
    cli("simulate", "--client", "lab", "--client", "scll/diffusion", *small, "--out", "run")


def test_auto_gives_verdicts_and_a_page_that_no_name_or_truth_changes(cli, run):
    assert "can show the layer, but never the node" in cli(*ATTACK, "--iterations", 2, "--per-class", 2).stdout
    first, page = result(), Path("audit/report.html").read_text()
    assert (first["method"], first["held"], len(first["priors"])) == ("auto", ["metal"], 4)
    assert [entry["verdict"] for entry in first["classes"].values()] == ["absent", "present"]
    assert "<h1>This update gives away what it was trained on: metal," in page and first["summary"] in page
    assert "These are not the client's images" in Path("audit/private/report.html").read_text()
    assert {source[:5] for source in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:"}

    Path("run/truth.json").unlink()
    Path("scll/metal").rename(Path("scll", NAME))
    command = shlex.split(html.unescape(re.search("<pre>(.*?)</pre>", page)[1]))
    cli(*command[1:], "--method", "unmix", "--out", "audit", "--force")
    not_inverted = dict.fromkeys(["score", "resemblance", "trivial_scores"])
    for name, old in ((NAME, "metal"), ("diffusion", "diffusion")):
        assert result()["classes"][name] == first["classes"][old] | not_inverted
    assert (result()["metrics"], result()["priors"]) == (None, [])
    assert sorted(path.name for path in Path("audit").iterdir()) == ["report.html", "result.json"]
    page = Path("audit/report.html").read_text()
    assert "<script" not in page
    assert NAME in html.unescape(page)


def test_single_cells_over_two_rounds(cli, run):
    # On the fixture's narrow model, the AUC varies by 0.15 with the seed and with rounding.
    wider = ("--width", 16, "--depth", 2, "--rounds", 10, "--epochs", 1, "--rate", 0.03, "--keep", 2)
    cli("simulate", "--client", "lab", "--client", "scll/diffusion", *wider, "--out", "run", "--force")
    cli(*ATTACK, "--method", "unmix", "--single-cells", "metal", "--pool", 2)
    cells = result()["single_cells"]
    assert (cells["rounds"], len(cells["cells"])) == (2, 16)
    assert cells["cell_metrics"]["cell_auc"] > 0.8
    assert cells["cells"][0]["name"] in Path("audit/report.html").read_text()


def test_several_clients_get_a_folder_each(cli, run):
    cli(
        *ATTACK, "--method", "inversion", "--iterations", 1, "--per-class", 2, "--no-tune", "--client", 0, "--client", 1
    )
    assert [result(f"audit/client-{client}")["held"] for client in (0, 1)] == [["metal"], ["diffusion"]]


def test_bad_requests_are_refused_before_any_work(cli, run):
    for flags, saying in [
        (("--single-cells", "poly"), "Choose from: diffusion, metal"),
        (("--single-cells", "metal", "--pool", 3), "keeps 2 of client 0's rounds"),
        (("--single-cells", "metal", "--method", "inversion"), "comes from unmixing"),
        (("--pool", 2), "--single-cells"),
        (("--client", 0, "--client", 2), "no client 2"),
        (("--false-alarms", 0), "false_alarms must be at least"),
    ]:
        cli.fails(*ATTACK, *flags, saying=saying)
    Path("scll/metal/CELL000.png").unlink()
    cli.fails(*ATTACK[:3], saying="metal has 15 distinct priors, and needs 16")
    assert not Path("audit").exists()
