"""Running parties. MP-SPDZ listens on every interface and admits anyone, so they get a network of their own."""

import json
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from ...core.errors import InputError
from ...settings import Secure
from . import warden
from .program import Program
from .workspace import Workspace, find_installation

# The namespace of processes takes the parties along, however the warden ends.
_UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
_FIXED_WAIT = "for 60 s. timeout cannot raise that: rebuild MP-SPDZ with a higher CONNECTION_TIMEOUT"
_CAUSES = {
    r"refused: (.*)": r"refused: \1",
    r"hash mismatch|MacCheck Failure": "found that a share was changed",
    r"program differs": "runs another program than its peers: use the same configuration and MP-SPDZ on every server",
    r"insecure benchmarking functionality for ([^(.\n]*\w)": r"needs something that its build calls insecure: \1",
    r"Address already in use": "found its port in use",
    r"handshake with (\w+) failed": r"could not shake hands with \1: a certificate is wrong",
    r"timed out while waiting for client": f"waited in vain for a client {_FIXED_WAIT}",
    r"Timed out waiting for peer|cannot connect from": f"waited in vain for another party {_FIXED_WAIT}",
    r"ended with status -(\d+)": r"was killed by signal \1",
    r"End of file|Connection reset|Broken pipe|stream truncated|encountered a problem": (
        "lost its connection to a client or another party"
    ),
    r"(.*\S)\s+ended with status": r"failed: \1",
}


def check_host(settings: Secure) -> Path:
    """MP-SPDZ's folder, if parties can run here with these settings."""
    home = find_installation(settings.protocol)
    try:
        if settings.isolate:
            subprocess.run([*_UNSHARE, "true"], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        said = error.stderr.strip() if isinstance(error, subprocess.CalledProcessError) else "there is no unshare"
        raise InputError(
            f"The parties cannot get a private network here ({said}). That needs Linux with user namespaces. "
            "In a container or behind a firewall, give --no-isolate."
        ) from error
    return home


class Parties:
    """The processes of some or all of the three parties, which end together."""

    def __init__(self, workspace: Workspace, program: Program, numbers: Iterable[int], isolate: bool) -> None:
        workspace.forget_secrets()
        self.logs = {number: workspace.folder / f"party-{number}.log" for number in numbers}
        commands = {str(log): workspace.command(program, number) for number, log in self.logs.items()}
        for log in self.logs.values():
            log.write_bytes(b"")
        script = [sys.executable, "-I", "-S", warden.__file__, json.dumps({"commands": commands, "isolated": isolate})]
        self._asking = threading.Lock()
        self._line, theirs = socket.socketpair()
        with theirs:  # In a session of its own, so that Ctrl-C reaches only us.
            self._warden = subprocess.Popen(
                (_UNSHARE if isolate else []) + script,
                stdin=theirs.fileno(),
                cwd=workspace.folder,
                start_new_session=True,
            )

    def new_socket(self) -> socket.socket:
        """A new socket in the parties' private network."""
        try:
            with self._asking:
                self._line.send(b"s")
                return socket.socket(fileno=socket.recv_fds(self._line, 1, 1)[1][0])
        except (OSError, IndexError):
            raise ConnectionError("the parties have stopped") from None

    def connect(self, port: int, timeout: float) -> socket.socket:
        """Connect to a party's port. One that has just started takes a moment to listen."""
        end = time.monotonic() + timeout
        while (fresh := self.new_socket()).connect_ex(("127.0.0.1", port)):
            fresh.close()
            if time.monotonic() > end:
                raise ConnectionError(f"the parties did not start within {timeout:g} s")
            time.sleep(0.02)
        return fresh

    def stop(self) -> None:
        self._line.close()
        self._warden.wait()

    def cause(self) -> str | None:
        """Why they failed. No reason ever reaches a client, and one failure brings on others, so the logs decide."""
        texts = {number: log.read_text(errors="replace") for number, log in self.logs.items()}
        for pattern, wording in _CAUSES.items():
            for number, text in texts.items():
                if match := re.search(pattern, text):
                    return f"party {number} {match.expand(wording)}"
        return None
