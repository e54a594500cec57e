"""The processes of a deployment, each running the real command. They are forked, so torch is imported only once."""

import ctypes
import os
import signal
import time
from pathlib import Path

from warm import CONTEXT


def parties_under(folder, number=None):
    """The processes that run in a temporary folder: parties and their wardens, or one party."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "cwd").readlink().is_relative_to(folder) and (
                number is None or f"\0-p\0{number}\0" in (process / "cmdline").read_text()
            ):
                found.append(int(process.name))
        except OSError:
            continue
    return found


def until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)


def _mid_upload(round, act):
    """Act once, when some of the client's input to that round has gone."""
    from pyfedpriv.deployment.clients.contributor import Contributor

    whole, pieces = Contributor.upload, iter(range(1, 1000))

    def upload(self, result, samples, order, going):
        return whole(self, result, samples, order, lambda: order["round"] == round and next(pieces) == 3 and act())

    Contributor.upload = upload


def _kill_party(number):
    (party,) = parties_under(os.environ["TMPDIR"], number)
    os.kill(party, signal.SIGKILL)


def _wait_for(log, text):
    until(lambda: text in Path(log).read_text(), 30)


def _die_after_opening(opening):
    from pyfedpriv.mpc.spdz.session import Controller

    whole, calls = Controller.open, iter(range(1, 1000))

    def open_sum(self, *arguments):
        total = whole(self, *arguments)
        if next(calls) == opening:
            os.kill(os.getpid(), signal.SIGKILL)
        return total

    Controller.open = open_sum


def _kill_party_before(opening, number):
    """Once. Openings that fail are not counted."""
    from pyfedpriv.mpc.spdz.session import Controller

    whole, opened, victims = Controller.open, [], [number]

    def open_sum(self, *arguments):
        if len(opened) + 1 == opening and victims:
            _kill_party(victims.pop())
        opened.append(whole(self, *arguments))
        return opened[-1]

    Controller.open = open_sum


FAULTS = {
    "upload": lambda how, round: _mid_upload(round, lambda: os.kill(os.getpid(), how)),
    "party in upload": lambda round, number: _mid_upload(round, lambda: _kill_party(number)),
    "slow": lambda round, log, text: _mid_upload(round, lambda: _wait_for(log, text)),
    "opened": _die_after_opening,
    "party": _kill_party_before,
}
CHUNK = 64  # Values in a frame and in a piece, so that a tiny model takes several.


def _play(arguments, log, environment, namespace, faults):
    import tempfile

    import torch

    from pyfedpriv.cli import main
    from pyfedpriv.deployment.clients import contributor
    from pyfedpriv.mpc.spdz import program

    program._CHUNK = contributor._PIECE = CHUNK
    os.environ.update(environment)
    tempfile.tempdir = None
    torch.set_num_threads(1)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if namespace:
        with Path("/run/netns", namespace).open() as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
    for name, *details in faults:
        FAULTS[name](*details)
    main(["mpc", *arguments])


class Role:
    def __init__(self, arguments, log, environment, namespace=None, faults=()):
        self._log = log
        log.write_text("")
        self.process = CONTEXT.Process(
            target=_play, args=(list(map(str, arguments)), log, environment, namespace, faults)
        )
        self.process.start()

    @property
    def said(self):
        return self._log.read_text()

    def says(self, text):
        until(lambda: text in self.said or not self.process.is_alive())
        assert text in self.said, self.said

    def ends(self, code=0, saying=""):
        self.process.join(120)
        assert self.process.exitcode == code, self.said
        assert saying in self.said
        assert "TRACEBACK" not in self.said.upper(), self.said
