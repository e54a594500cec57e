"""Which means a server opens, given those that it has opened, and what a client insists on in its own file."""

from pathlib import Path

import pytest
from torch import nn

from pyfedpriv import InputError
from pyfedpriv.core.seeds import digest
from pyfedpriv.deployment.clients.follower import Follower, MistrustError
from pyfedpriv.deployment.config import read_deployment
from pyfedpriv.deployment.position import Origin, Position, contents_digest
from pyfedpriv.deployment.servers.ledger import Ledger
from pyfedpriv.deployment.statements import Refusal, RefusedError, Start, Statement, as_words, from_words
from pyfedpriv.deployment.training import first_model


def statements(clients, training="first", round=1, weights="fixed"):
    """A client for each letter. A capital one brings another update."""
    start = Start(digest(training), round, digest(weights), digest())
    return {name.lower(): Statement(start, 1, 5, 5 * len(clients), "1", "0", digest(name)) for name in clients}


@pytest.mark.parametrize(
    ("second", "refusal"),
    [
        (statements("abcd"), None),
        (statements("ABCd"), None),
        (statements("abc", round=2, weights="next"), None),
        (statements("abc", round=0), None),
        (statements("efg", training="second"), None),
        (statements("ab", round=2, weights="next"), Refusal.TOO_FEW),
        (statements("abc"), Refusal.OTHER_CLIENTS),
        (statements("abcde"), Refusal.OTHER_CLIENTS),
        (statements("efg"), Refusal.OTHER_CLIENTS),
        (statements("ABC", weights="nearly the same"), Refusal.OTHER_CLIENTS),
        (statements("ABC", training="second"), Refusal.OTHER_CLIENTS),
        (statements("ABC", round=7), Refusal.OTHER_CLIENTS),
        (statements("abcD"), Refusal.OTHER_UPDATE),
        (statements("abCD", training="second"), Refusal.OTHER_UPDATE),
    ],
)
def test_a_second_mean(tmp_path, second, refusal):
    Ledger(tmp_path, 3).approve(statements("abcd"))
    if refusal is None:
        assert Ledger(tmp_path, 3).approve(second).exists()
        return
    with pytest.raises(RefusedError) as caught:
        Ledger(tmp_path, 3).approve(second)
    assert str(caught.value) == refusal.value


def test_a_statement_is_read_back_and_a_malformed_one_is_refused():
    fields = from_words(as_words(statement := statements("abc")["a"]))
    assert Statement.parse(fields) == statement
    for broken in (None, fields[1:], [["../x", *fields[0][1:]], *fields[1:]], [*fields[:4], "2", *fields[5:]]):
        with pytest.raises(ConnectionError, match="makes no sense"):
            Statement.parse(broken)


def test_a_ledger_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Set ledgers to a folder"):
        Ledger(tmp_path / "file" / "server0", 3)


OWN = """
import numpy as np, torch
def build():
    model = torch.nn.Linear(3, 3)
    model.bias.data = torch.from_numpy(np.random.rand(3)).float()
    return model
"""


def test_first_weights_follow_from_the_file_s_model_and_seed_or_from_its_digest(hosts):
    def follow(state, claimed_seed=5, own=None, **settings):
        hosts.configure(algorithm="fedavg", **settings)
        deployment = read_deployment(Path("fleet.toml"))
        position = Position(Origin(claimed_seed, 1, contents_digest(state, {}, {}), []), 1, state, {}, {})
        Follower(deployment, deployment.credentials("ada"), own or nn.Linear(3, 3)).follow(position, None)

    Path("own.py").write_text(OWN)
    hosts.configure(model="own.py:build")
    model = first_model(read_deployment(Path("fleet.toml")), 5)
    first, pin = model.state_dict(), contents_digest(model.state_dict(), {}, {})
    follow(first, model="own.py:build")
    follow(first, own=model)
    follow(first, first_weights=f" {pin.upper()}")
    for settings, saying in (
        ({}, f'first_weights = "{pin}"'),
        ({"model": "own.py:build", "claimed_seed": 6}, "do not follow from its seed"),
        ({"model": "own.py:build", "seed": 4}, "seed is 5, and this client's file gives 4"),
        ({"model": "own.py:build", "first_weights": "0" * 64}, "in this client's file is another"),
    ):
        with pytest.raises(MistrustError, match=saying):
            follow(first, **settings)
