"""Fixtures that give a test MP-SPDZ, or a stand-in for it."""

import os
import tempfile

import pytest
import standin
from roles import parties_under, until

from pyfedpriv import InputError
from pyfedpriv.mpc.spdz.parties import check_host
from pyfedpriv.settings import Secure
from pyfedpriv.settings.protocols import PROTOCOLS


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Where parties run. No process may be left there."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    until(lambda: not parties_under(folder), 20)


@pytest.fixture(params=["stand-in", "real"])
def installation(request, tmp_path_factory, monkeypatch, scratch):
    if request.param == "stand-in":
        home = standin.install(tmp_path_factory.mktemp("home"), [protocol.binary for protocol in PROTOCOLS.values()])
        monkeypatch.setenv("MP_SPDZ_HOME", str(home))
    elif not os.environ.get("MP_SPDZ_HOME"):
        pytest.skip("needs MP-SPDZ: set MP_SPDZ_HOME")
    try:
        check_host(Secure())
    except InputError as error:
        pytest.skip(str(error))
    return request.param
