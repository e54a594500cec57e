"""The race, with entrants that only say how long they take."""

import pytest
import torch

from pyfedpriv import InputError
from pyfedpriv.engine.race import Choice, race, require_agreement
from pyfedpriv.engine.tracing import UnsupportedError

CUDA, CPU = torch.device("cuda"), torch.device("cpu")


class Track:
    """Each entrant is its seconds, or the error that building it raises."""

    def __init__(self):
        self.built, self.card = [], "first card"

    def __call__(self, rivals, fallbacks=(), device=CUDA, job="a job"):
        self.built.clear()
        entrants = (
            [(name, lambda name=name, way=way: self.build(name, way)) for name, way in own]
            for own in (rivals, fallbacks)
        )
        return race(*entrants, device, float, job, "reference")

    def build(self, name, way):
        self.built.append(name)
        if isinstance(way, Exception):
            raise way
        return way


@pytest.fixture
def track(monkeypatch):
    track = Track()
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: track.card)
    monkeypatch.setattr("gc.collect", lambda: 0)
    return track


def test_the_fastest_that_agrees_wins_and_the_others_are_explained(track):
    winner = track(
        [("ours", UnsupportedError("it is wrong")), ("slow", 3), ("quick", ValueError("x")), ("quick", 2), ("quick", 1)]
    )
    assert winner.way == 2
    assert winner.choice == Choice("quick", {"ours": "it is wrong", "slow": "it takes 1.5 times as long"})


def test_the_choice_is_remembered_for_that_card_and_those_shapes(track):
    rivals = [("ours", 2), ("theirs", 1)]
    track(rivals)
    assert (track(rivals).choice.engine, track.built) == ("theirs", ["theirs"])
    track(rivals, job="other shapes")
    assert "ours" in track.built
    track.card = "second card"
    assert track([("ours", 1), ("theirs", 2)]).choice.engine == "ours"


def test_a_remembered_winner_is_checked_again(track):
    track([("ours", 1), ("theirs", 2)])
    winner = track([("ours", UnsupportedError("it is wrong")), ("theirs", 2)])
    assert winner.choice == Choice("theirs", {"ours": "it is wrong"})


def test_fallbacks_are_taken_in_order_and_the_reference_is_last(track):
    rivals = [(name, UnsupportedError("no")) for name in ("ours", "theirs")]
    assert track(rivals, [("vmap", 9), ("later", 1)]).choice.engine == "vmap"
    assert (track(rivals).way, track(rivals).choice.engine) == (None, "reference")


def test_a_cpu_needs_no_clock(track):
    assert (track([("ours", 2), ("theirs", 1)], device=CPU).way, track.built) == (2, ["ours"])


def test_bad_input_is_no_reason_to_pass_an_engine_over(track):
    with pytest.raises(InputError):
        track([("ours", InputError("the user's")), ("theirs", 1)])


def test_agreement_is_judged_tensor_by_tensor():
    expected = {"large": torch.ones(900), "small": torch.full((3,), 0.1), "noise": torch.full((3,), 1e-9)}
    require_agreement(expected | {"noise": -expected["noise"]}, expected)
    for wrong in (torch.zeros(3), torch.full((3,), torch.nan)):
        with pytest.raises(UnsupportedError, match="for small"):
            require_agreement(expected | {"small": wrong}, expected)
