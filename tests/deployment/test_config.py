"""What a deployment refuses before it opens any connection."""

import stat
from pathlib import Path

import cv2
import numpy as np
import pytest

from pyfedpriv.deployment.config import read_deployment
from pyfedpriv.deployment.training import read_images

LINES = {
    "coordinator": '"127.0.0.1:7000"',
    "servers": '["127.0.0.1:7001", "127.0.0.1:7002", "[::1]:7003"]',
    "clients": '["zoë", "ada", "ben"]',
    "classes": '["stop", "007", 3]',
}


def config(**changes):
    lines = [f"{key} = {value}\n" for key, value in (LINES | changes).items() if value]
    Path("fleet.toml").write_text("".join(lines), "utf-8")
    return Path("fleet.toml")


def test_a_file_from_windows_reads_the_same(cli):
    clean = read_deployment(config())
    Path("fleet.toml").write_text(config().read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert read_deployment(Path("fleet.toml")) == clean
    assert (clean.clients, clean.classes, clean.servers[2]) == (
        ("ada", "ben", "zoë"),
        ("stop", "7", "3"),
        ("::1", 7003),
    )
    assert read_deployment(config(classes=3)).classes == ("0", "1", "2")


@pytest.mark.parametrize(
    ("changes", "saying"),
    [
        ({"round": 3}, "Did you mean rounds?"),
        ({"loss": '"dice"'}, "loss describes a segmenter"),
        ({"classes": None, "labels": 99}, "labels is the highest label"),
        ({"train": '"own.py:train"', "rate": 1}, "which train replaces"),
        ({"defence": '"blur"'}, "no defence 'blur'"),
        ({"defence": '"noise+never_loaded.py:Signs"'}, "only built-in defences, not never_loaded.py:Signs"),
        ({"classes": 10**12}, "classes must list 2 to 10,000"),
        ({"servers": '["a:1", "b:1"]'}, "three addresses"),
        ({"coordinator": '"https://hub"'}, "HOST:PORT"),
        ({"coordinator": '"127.0.0.1:7001"'}, "taken twice"),
        ({"clients": '["a", "b", "../c"]'}, "a client is called '../c'"),
        ({"clients": '["a", "b", "A"]'}, "the name a is taken twice"),
        ({"clients": '["a", "b", "server1"]'}, "the name server1 is taken twice"),
        ({"clients": '["a", "b"]'}, "no mean of fewer than 3"),
        ({"min_clients": 1}, "at least 2"),
        ({"protocol": '"spdz2k"', "inputs": '"shares"'}, "cannot take shares"),
        ({"algorithm": '"fedlex"'}, "algorithm must be ppflex"),
        ({"first_weights": '"abc"'}, "64 hexadecimal digits"),
        ({"epsilon": 3}, "epsilon is a budget for dpsgd"),
        ({"model": 3}, "a path in quotes"),
    ],
)
def test_a_bad_file_is_refused(cli, changes, saying):
    cli.fails("mpc", "certificates", config(**changes), saying=saying)
    assert not Path("certificates").exists()


def test_keys_are_private_and_never_replaced_unasked(cli):
    cli("mpc", "certificates", config(), "zoë")
    key = Path("certificates/zoë.key")
    first = key.read_bytes()
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    cli.fails("mpc", "certificates", "fleet.toml", saying="zoë.key exists")
    cli.fails("mpc", "certificates", "fleet.toml", "eve", saying="eve is not in this deployment")
    assert (key.read_bytes(), len(list(key.parent.iterdir()))) == (first, 2)
    cli("mpc", "certificates", "fleet.toml", "zoë", "--force")
    assert key.read_bytes() != first


def test_a_client_names_what_it_lacks(cli):
    client = "mpc", "client", config(), "ada", "--data", "data"
    cli.fails(*client, saying="server0.pem cannot be read")
    cli("mpc", "certificates", "fleet.toml")
    cli.fails("mpc", "client", "fleet.toml", "eve", "--data", "data", saying="eve is not on the roster")
    cli.fails("mpc", "client", config(classes=None), "ada", "--data", "data", saying="does not give classes")
    Path("data/00007").mkdir(parents=True)
    cv2.imwrite("data/00007/a.png", np.zeros((9, 9), np.uint8))
    split = read_images(read_deployment(config()), Path("data"))
    assert (split.images.shape, split.labels.tolist()) == ((1, 32, 32, 3), [1])
    Path("data/00007").rename("data/yield")
    cli.fails(*client, saying="has the class yield, which the list of classes lacks")
    Path("certificates/ben.key").replace("certificates/ada.key")
    cli.fails(*client, saying="is not the key of")
