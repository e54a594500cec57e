"""`records`, on clients that are trained here by plain torch."""

import html
import json
import unicodedata
from pathlib import Path
from runpy import run_path

import cv2
import numpy as np
import pytest
import torch
from torch import nn

import pyfedpriv
from pyfedpriv.attacks.records.gradients import gradients_at
from pyfedpriv.attacks.records.regression import Weighed
from pyfedpriv.attacks.records.views import replayed
from pyfedpriv.audit.examples import Examples, members_of
from pyfedpriv.audit.metrics import record_metrics
from pyfedpriv.audit.records import Records, _doubts
from pyfedpriv.core.progress import silent
from pyfedpriv.models.tasks import build_task
from pyfedpriv.report.records import records_files
from pyfedpriv.settings import Interface

OWN = """
import torch
from torch import nn
def segmenter():
    return nn.Sequential(nn.Conv2d(1, 12, 3, 1, 1), nn.GroupNorm(2, 12), nn.ReLU(), nn.Conv2d(12, 12, 3, 1, 1),
                         nn.ReLU(), nn.Conv2d(12, 1, 1))
def classifier():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4))
def train(model, images, labels):
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    loss = nn.functional.cross_entropy if labels.ndim == 1 else nn.functional.binary_cross_entropy_with_logits
    for batch in torch.randperm(len(images)).split(4):
        optimiser.zero_grad()
        loss(model(images[batch]), labels[batch]).backward()
        optimiser.step()
"""
GROUPS = ("<b>die & 'a", "second")
ROUND = ("--before=0.pt", "--after=1.pt")


def result(folder="records"):
    return json.loads(Path(folder, "result.json").read_text())


def client(kind):
    """Writes 24 candidates in two groups, and two rounds of a client that holds the first group."""
    Path("own.py").write_text(OWN)
    torch.manual_seed(0)
    own, pixels = run_path("own.py"), torch.randint(256, (24, 3 if kind == "classifier" else 1, 8, 8))
    labels = torch.arange(24) % 3 if kind == "classifier" else torch.rand(24, 1, 8, 8).round()
    for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        group = GROUPS[index // 12]
        files = {f"{group}/images": image, f"{group}/masks": 255 * label} if label.ndim else {f"{label}/{group}": image}
        for place, values in files.items():
            Path("asked", place).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(f"asked/{place}/{index:02}.png", values.flip(0).permute(1, 2, 0).byte().numpy())
    Path("members.txt").write_text("".join(f"{index:02}.png\r\n" for index in range(12)), "utf-8-sig")
    model = own[kind]()
    for number in range(3):
        torch.save(model.state_dict(), f"{number}.pt")
        own["train"](model, pixels[:12] / 255, labels[:12])
    return "records", "--candidates=asked", f"--model=own.py:{kind}", "--client-size=12"


@pytest.mark.parametrize(("kind", "flags"), [("segmenter", ()), ("classifier", ("--train=own.py:train",))])
def test_the_held_images_and_their_group_come_first(cli, kind, flags):
    done = cli(*client(kind), *ROUND, "--before=1.pt", "--after=2.pt", "--members=members.txt", *flags)
    found, page = result(), Path("records/report.html").read_text()
    assert (found["format"], len(found["updates"]), found["metrics"]["auc"]) == (1, 2, 1)
    assert {each["name"]: each["member"] for each in found["records"]} == {f"{i:02}": i < 12 for i in range(24)}
    assert found["groups"][0]["name"] == GROUPS[0] and found["groups"][0]["share"] > 0.8
    assert "finds 100% of the client's images" in done.stdout
    assert "<b>die" not in page and GROUPS[0] in html.unescape(page)
    private = Path("records/private/report.html").read_text()
    assert (page.count("<img"), private.count("<img")) == (2, 2 + 24)  # The two plots, and the candidates.


def test_python_gives_the_same_scores_and_the_truth_changes_none(cli):
    cli(*client("segmenter"), *ROUND, "--members=members.txt")
    model = run_path("own.py")["segmenter"]()
    candidates, state = pyfedpriv.read_candidates("asked", model), torch.get_rng_state()
    task, update = pyfedpriv.make_task(model, candidates), pyfedpriv.read_update(model, "0.pt", "1.pt")
    found = pyfedpriv.records(task, update, candidates, client_size=12)
    assert found.scores.tolist() == [each["score"] for each in result()["records"]]
    assert found.metrics is None and torch.get_rng_state().equal(state)
    pyfedpriv.write_report(found, "records", force=True)
    assert "no verdict" in Path("records/report.html").read_text()
    swapped = pyfedpriv.records(task, pyfedpriv.read_update(model, "1.pt", "0.pt"), candidates, client_size=12)
    assert "swapped" in swapped.warnings[0] and not found.warnings


def test_bad_requests_are_refused_and_write_nothing(cli):
    records = client("classifier")
    Path("nobody.txt").write_text("99\n")
    for flags, saying in [
        ((), "Give either --run"),
        ((*ROUND, "--before=1.pt"), "one --after for each --before"),
        ((*ROUND, "--members=nobody.txt"), "names none of the candidates"),
        ((*ROUND, "--members=missing.txt"), "cannot be read"),
        ((*ROUND, "--size=16"), "The model cannot take"),
        ((*ROUND, "--loss=dice"), "cross-entropy"),
    ]:
        cli.fails(*records, *flags, saying=saying)
    Path("asked/2").rename("asked/stop")
    cli.fails(*records, *ROUND, saying="unclear which class stop is")
    assert not Path("records").exists()


def test_members_are_named_by_stem_path_image_or_group():
    names, folders = ["a", "a", "b.1", "c#0", "c#1", "d"], [("x",), ("y",), ("x",), ("y",), ("y",), ("z",)]
    examples = Examples(names, folders, [own[0] for own in folders], None, np.zeros(6))
    for line, expected in {"y\\images\\a.png": [1], "b.1": [2], "b.1.tif": [2], "c": [3, 4], "x": [0, 2]}.items():
        assert np.flatnonzero(members_of(examples, [line, ""], "list")).tolist() == expected
    with pytest.raises(pyfedpriv.InputError, match="several folders"):
        members_of(examples, ["a"], "list")


@pytest.mark.parametrize(("on_disk", "listed"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_accents_match_in_either_form_and_unmatched_names_are_refused(on_disk, listed):
    names = [unicodedata.normalize(on_disk, name) for name in ("é", "ü#0", "b", "c", "öl", "ñ")]
    examples = Examples(names[:4], [(names[4],)] * 3 + [(names[5],)], [names[4]] * 3 + names[5:], None, np.zeros(4))
    lines = [unicodedata.normalize(listed, line) for line in ("öl/images/é.png", "ü", "ñ")]
    assert members_of(examples, lines, "list").tolist() == [True, True, False, True]
    with pytest.raises(pyfedpriv.InputError, match=r"2 name.* no candidate has: e, b\.2\."):
        members_of(examples, [*lines, "e", "b.2"], "list")


def test_all_pieces_are_candidates_under_their_place_in_the_grid(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(3, 256, 256), dtype=np.uint8)
    for part, pictures in {"images": images, "masks": np.uint8(255) * (images > 127)}.items():
        (tmp_path / part).mkdir()
        for number, picture in enumerate(pictures):
            cv2.imwrite(str(tmp_path / part / f"{number}.png"), picture)
    candidates = pyfedpriv.read_candidates(tmp_path, nn.Conv2d(1, 1, 1), 8)
    assert candidates.names == [f"{image}#{place}" for image in range(3) for place in range(1024)]
    assert np.array_equal(np.rint(255 * candidates.images[100, 0]), images[0, 24:32, 32:40])


@pytest.mark.parametrize(
    ("amounts", "shares", "swapped"),
    [
        ([3, 3, 1, 1, -1, 0, 0, 0], [0.75, 0.25, 0, 0], False),
        ([5, -2.29, 1, -1.26, 2, -2.77, 2, -3.7], [None] * 4, False),  # Similar groups, played off against each other.
        ([3, -2, 1, -1, 2, -2, 0, 0], [None] * 4, False),  # Noise, of which one group happens to keep a little.
        ([-3, -3, 0.2, -0.1, 0.1, 0, 0, 0], [None] * 4, True),
    ],
)
def test_shares_lie_between_0_and_1_or_cannot_be_told(amounts, shares, swapped):
    groups = list("aabbccdd")
    examples = Examples(list("01234567"), [(group,) for group in groups], groups, None, np.zeros((8, 4, 4)))
    rounds = [Weighed(np.arange(8.0), np.array(amounts) / np.abs(amounts).sum(), 0.5, True)]
    records = Records(examples, rounds, [], {"train": None}, [])
    assert list(records.groups.values()) == pytest.approx(shares)
    assert (b"cannot tell" in records_files(records)["report.html"]) == (None in shares)
    assert bool(_doubts(rounds, [])) == swapped


def test_the_rates_count_whole_false_positives_and_ties_against_the_attack():
    scores = np.array([*range(200), 197, 197.5, 198.5, 500])
    found = record_metrics(scores, np.arange(204) >= 200)
    assert (found["tpr_at_1_percent"], found["tpr_at_0.1_percent"]) == (0.75, 0.25)
    assert found["intervals"]["fpr_at_0.1_percent"] == pytest.approx([0, 1 - 0.05 ** (1 / 200)])


@pytest.mark.parametrize(("outputs", "top"), [(1, 1), (2, 2), (3, 2)])
def test_a_replay_finds_the_augmented_images_with_their_masks(outputs, top):
    def train(model, images, labels):
        model.weight.requires_grad_(False)
        for turns in range(8):
            task.loss(model(2 * images.rot90(turns, (2, 3))), labels.rot90(turns, (2, 3))).backward()

    torch.manual_seed(0)
    task = build_task(nn.Conv2d(1, outputs, 1), (6, 6), top, Interface(), recipe=train)
    images, masks = torch.rand(2, 1, 6, 6), torch.randint(top + 1, (2, 1, 6, 6))
    views = replayed(task, [(images, masks)], 3, 0, silent)
    assert len(views) == 4
    for turns, (inputs, labels) in enumerate(views):
        torch.testing.assert_close(inputs.float(), 2 * images.rot90(turns, (2, 3)), atol=2e-3, rtol=0)
        assert labels.long().equal(masks.rot90(turns, (2, 3)))


def test_the_gradients_are_those_of_autograd():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 70, 3), nn.ReLU(), nn.Flatten(), nn.Linear(280, 3))
    task, before = pyfedpriv.Task(model, (3, 4, 4), nn.functional.cross_entropy), model.state_dict()
    update = pyfedpriv.Update(before, {name: value + 1 for name, value in before.items()})
    images, labels = torch.rand(5, 3, 4, 4), torch.arange(5) % 3
    found = gradients_at(task, update, [(images, labels)], [{}, {}], 2, torch.device("cpu"))
    task.loss(model(images[3:4]), labels[3:4]).backward()
    assert len(found.means) == 2
    for name, rows in found.means.items():
        torch.testing.assert_close(rows[3], found.sample(model.get_parameter(name).grad).flatten())
