import numpy as np
import pytest
from scipy.special import ndtri

from pyfedpriv.core.auc import auc_of, bounded
from pyfedpriv.defences import parse_defence
from pyfedpriv.report.defences import answer
from pyfedpriv.settings import Simulation
from pyfedpriv.studies.defending.advice import advise
from pyfedpriv.studies.defending.applying import lines_to_apply
from pyfedpriv.studies.defending.budget import affordable, allowances
from pyfedpriv.studies.defending.lines import five_lines
from pyfedpriv.studies.defending.questions import leaks
from pyfedpriv.studies.defending.scores import Scores


def point(defence, dice, *aucs, trials=80, sent=100, diverged=None):
    attacks = {f"attack {i}": bounded(auc, trials, trials)._asdict() for i, auc in enumerate(aucs)}
    return {
        "defence": defence,
        "dice": dice,
        "trivial_dice": 0.5,
        "attacks": attacks,
        "bytes": sent,
        "diverged": diverged,
    }


def verdicts(result):
    return {row["defence"]: row["verdict"] for row in result["defences"]}


@pytest.mark.parametrize("true", [0.5, 0.65, 0.95])
def test_each_bound_misses_about_one_time_in_twenty(true):
    generator = np.random.default_rng(0)
    members, others = generator.normal(size=(2, 600, 30))
    aucs = (members[:, :, None] + 2**0.5 * ndtri(true) > others[:, None]).mean((1, 2))
    _, low, high = np.array([bounded(auc, 30, 30) for auc in aucs]).T
    assert (low > true).mean() < 0.075
    assert 0.02 < (high < true).mean() < 0.075


def test_a_perfect_score_on_few_trials_is_not_certain_either_way_round():
    members = np.arange(8) < 4
    assert auc_of(members, members) == pytest.approx(auc_of(members, ~members))
    assert auc_of(members, members).low < 0.8


def test_the_cheapest_that_held_is_recommended_and_never_a_ruin():
    result = advise(
        [
            point("none", 0.9, 1.0),
            point("adapted attack wins", 0.9, 0.5, 0.9),
            point("too few trials", 0.9, 0.5, trials=10),
            point("ruin", 0.8, 0.5, sent=1),
            point("diverged", None, diverged="in round 2"),
            point("dear", 0.86, 0.5, sent=2),
            point("good", 0.885, 0.5),
            point("as good and smaller", 0.88, 0.52, sent=50),
        ],
        0.05,
    )
    assert list(verdicts(result).values()) == ["leaks", "leaks", "inconclusive", "held", "inconclusive", *["held"] * 3]
    assert result["recommended"] == "as good and smaller"


def test_a_larger_federation_is_suggested_where_it_hid_who_holds_a_class():
    sizes = [{"clients": n, "attacks": {"which": bounded(auc, 80, 80)._asdict()}} for n, auc in ((2, 1), (20, 0.5))]
    result = advise([point("none", 0.9, 1.0), point("secure", 0.9, 1.0) | {"by_clients": sizes}], 0.05)
    assert result["recommended"] is None
    assert "more clients: at 20" in result["action"]


@pytest.mark.parametrize(
    ("control", "other", "verdict", "saying"),
    [
        ((0.9, 0.5), (0.9, 0.5), "inconclusive", "did not succeed even without a defence"),
        ((0.9, 1.0), (0.6, 0.5), "held", "No defence hid the class without ruining the model"),
        ((0.9, 1.0), (0.9, 0.7), "leaks", "No defence hid the class."),
        ((0.4, 1.0), (0.4, 0.5), "held", "has not learnt"),
    ],
)
def test_when_nothing_can_be_recommended(control, other, verdict, saying):
    result = advise([point("none", *control), point("other", *other)], 0.05)
    assert (verdicts(result)["other"], result["recommended"]) == (verdict, None)
    assert saying in result["summary"]


def test_a_model_barely_better_than_marking_every_pixel_has_learnt_nothing_and_cannot_be_ruined():
    points = [point("none", 0.374, 1.0), point("a", 0.370, 0.5), point("b", 0.372, 0.5), point("c", 0.369, 0.5)]
    result = advise([each | {"trivial_dice": 0.370} for each in points], 0.05)
    assert "learnt nothing yet" in result["summary"] and "0.374" in result["action"]
    assert result["recommended"] is None and not any(row["ruins_model"] for row in result["defences"])


def test_each_defence_gets_its_due_on_its_own_question():
    def auc(value):
        return bounded(value, 200, 200)._asdict()

    secure = {"attacks": {"plain": auc(1), "which": auc(0.5)}, "images": auc(0.9)}
    secure["by_clients"] = [{"clients": 20, "attacks": secure["attacks"]}]
    points = [point("none", 0.9, 1.0) | {"images": auc(0.95)}, point("dpsgd", 0.88, 1.0) | {"images": auc(0.52)}]
    result = advise([*points, point("secure", 0.9) | secure], 0.05)
    assert result["recommended"] is None
    assert [own["recommended"] for own in result["questions"].values()] == [None, "secure", "dpsgd"]
    assert "no proof of safety" in answer(result["questions"]["image"])


def test_the_naive_cover_and_one_that_leaks_over_many_rounds_are_not_recommended():
    watched = {"many_rounds": bounded(0.9, 20, 20)._asdict()}
    points = [point("cover:keep=pairs", 0.9, 0.5), point("cover:keep=layouts", 0.9, 0.5) | watched]
    result = advise([point("none", 0.9, 1.0), *points, point("cover:keep=imaging", 0.88, 0.5)], 0.05)
    assert (verdicts(result)["cover:keep=layouts"], result["recommended"]) == ("leaks", "cover:keep=imaging")
    assert "the size of the set" in result["action"]


@pytest.mark.parametrize(
    ("covered", "saying"), [(0.7, "gains only on the images of all the labs"), (0.9, "gains nothing")]
)
def test_federating_is_weighed_against_training_alone(covered, saying):
    alone = {"plain": {"own": 0.92, "all": 0.7}, "cover": {"own": 0.89, "all": covered}}
    points = [
        point("none", 0.9, 1.0) | {"alone": alone},
        point("cover:keep=imaging", 0.89, 0.5) | {"dice_of_all": 0.89},
    ]
    assert f"Joining under cover:keep=imaging {saying}" in advise(points, 0.05)["worth_federating"]


def by_label(defence, auc, wires, vias, **more):
    return point(defence, 0.9, auc) | {"dice_by_label": {"1": wires, "2": vias}} | more


def test_the_worst_label_decides_and_the_five_lines_name_it():
    control = by_label("none", 1.0, 0.95, 0.877)
    result = advise([control, by_label("topk:keep=0.01", 0.5, 0.95, 0.733)], 0.05)
    assert result["defences"][1]["ruins_model"] and result["recommended"] is None
    assert len(five_lines(result)) == 5
    lines = five_lines(advise([control, by_label("topk:keep=0.01", 0.5, 0.95, 0.85)], 0.05))
    assert "topk:keep=0.01" in lines[1] and "label 2, from 0.877 to 0.850" in lines[3]


def test_cover_and_its_control_are_both_judged_after_their_private_rounds():
    control = by_label("none", 1.0, 0.95, 0.8, at_home={"dice": 0.95, "dice_by_label": {"1": 0.95, "2": 0.9}})
    for vias, ruins in ((0.89, False), (0.8, True)):
        home = {"dice": 0.94, "dice_by_label": {"1": 0.95, "2": vias}}
        rows = advise([control, by_label("cover:keep=imaging", 0.5, 0.7, 0.3, at_home=home)], 0.05)["defences"]
        assert rows[1]["ruins_model"] == ruins


def test_the_budget_goes_mostly_to_cover_and_drops_what_does_not_fit():
    defences = list(map(parse_defence, ["none", "cover", "secure", "topk"]))
    seconds = allowances(defences, 10, 2)
    assert max(seconds) == seconds[1] <= 600 and sum(seconds) <= 2 * 600
    assert [len(affordable(defences, least, 10, 2)) for least in (1, 160, 1000)] == [4, 3, 2]


def test_the_best_of_many_guesses_on_few_trials_rarely_passes_for_a_leak():
    generator, alarms = np.random.default_rng(0), 0
    for _ in range(100):
        scores = Scores()
        for (attack, label, trial), score in np.ndenumerate(generator.normal(size=(3, 3, 24))):
            scores.add(str(attack), str(label), trial % 3 == label, score)
        alarms += leaks({"attacks": {name: auc._asdict() for name, (auc, _) in scores.best().items()}})
    assert alarms <= 7


def test_the_five_lines_say_what_time_did_not_allow():
    control, cut_short = point("none", 0.9, 1.0), {"cut_short": True}
    unsettled = advise([control, point("cover:keep=imaging", 0.9, 0.6, trials=12) | cut_short], 0.05)
    assert "Time ran out on cover:keep=imaging" in five_lines(unsettled)[1]
    unwatched = advise([control, point("cover:keep=imaging", 0.9, 0.5) | cut_short], 0.05)
    assert "many rounds was not tried" in five_lines(unwatched)[2]


def test_the_advised_cover_has_the_size_that_was_tried():
    assert "--count 70" in lines_to_apply("cover:keep=imaging", "priors", ["lab"], Simulation(images=70))[-1]
