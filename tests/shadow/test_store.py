"""Shadow rounds are trained once, and again only when something that they depend on has changed."""

import dataclasses
import stat

import pytest

import pyfedpriv
from pyfedpriv.attacks.replay import replayer
from pyfedpriv.shadow import store
from pyfedpriv.shadow.rounds import Simulator

ROUNDS = 36


@pytest.fixture
def trained_rounds(monkeypatch):
    numbers, call = [], Simulator.__call__
    monkeypatch.setattr(Simulator, "__call__", lambda *given: numbers.append(given[-1]) or call(*given))
    return numbers


@pytest.mark.parametrize("most_kept", [0, 1e9], ids=["features", "whole updates"])
def test_a_later_audit_of_the_checkpoint_reuses_them(world, trained_rounds, empty_cache, monkeypatch, most_kept):
    monkeypatch.setattr(replayer, "MOST_KEPT_BYTES", most_kept)
    first = world.observer().attack(world.updates["night"])
    assert trained_rounds == list(range(ROUNDS))
    again = world.observer()
    assert again.attack(world.updates["day"]).verdicts["day"] == "present"
    assert again.attack(world.updates["night"]).shares == first.shares
    assert trained_rounds[ROUNDS:] == [0]
    assert stat.S_IMODE((empty_cache / "shadow-rounds").stat().st_mode) == 0o700


def test_an_interrupted_audit_resumes_and_a_damaged_round_is_trained_again(world, trained_rounds, empty_cache):
    def interrupt(stage, done, total):
        if stage.startswith("Training") and done == 20:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        world.observer().attack(world.updates["night"], progress=interrupt)
    (damaged,) = empty_cache.glob("shadow-rounds/*/7.safetensors")
    damaged.write_bytes(damaged.read_bytes()[:-9])
    resumed = world.observer().attack(world.updates["night"])
    assert trained_rounds[20:] == [0, 7, *range(20, ROUNDS)]
    assert resumed.verdicts["night"] == "present"


def test_whatever_changes_a_round_changes_the_key(world, example, trained_rounds):
    settings, update = {"repeats": 1}, world.updates["night"]

    def train(model, images, labels):
        for _ in range(settings["repeats"]):  # No digest of its code would see this.
            example.train(model, images, labels)

    def count(observer, update=update):
        trained_rounds.clear()
        observer.attack(update)
        return len(trained_rounds)

    def observer(**changes):
        return world.observer(train=train, replays=8, **changes)

    assert (count(observer()), count(observer())) == (24, 1)
    fewer = world.priors | {"day": world.priors["day"][:-1]}
    moved = dataclasses.replace(update, before={name: 1.001 * value for name, value in update.before.items()})
    assert [count(observer(**change)) for change in ({"seed": 1}, {"priors": fewer}, {"client_size": 20})] == [24] * 3
    assert count(observer(), moved) == 24
    settings["repeats"] = 2
    assert count(observer()) == 24


def test_an_audit_needs_no_cache(world, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PYFEDPRIV_CACHE", str(tmp_path / "file"))
    assert world.observer().attack(world.updates["day"]).verdicts["day"] == "present"


def test_the_oldest_sets_make_room(world, empty_cache, monkeypatch):
    monkeypatch.setattr(store, "_MOST_BYTES", 1.5 * sum(value.nbytes for value in world.updates["day"].sent.values()))
    for key in "abc":
        store.Store(key).write(1, world.updates["day"].sent)
    assert [store.Store(key).read(1) is not None for key in "ca"] == [True, False]
    assert (
        pyfedpriv.Update(world.updates["day"].before, store.Store("c").read(1)).change.keys()
        == world.updates["day"].sent.keys()
    )
