"""Runs MP-SPDZ's parties, and ends them when one fails or its owner goes away. A script, for parties.py.

Its standard input is a socket to the owner. For each byte there it answers with a new TCP socket. A socket belongs to
the network in which it was made, so the owner reaches the parties in their private one, and nobody else does.
"""

import contextlib
import fcntl
import json
import select
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

_GRACE = 0.5  # Seconds for the other parties to say what they saw.


def loopback_up() -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP


def serve(owner: socket.socket, parties: list[subprocess.Popen[bytes]]) -> None:
    while all(party.poll() is None for party in parties):
        if select.select([owner], [], [], 0.05)[0]:
            if not owner.recv(1):
                return
            with socket.socket() as fresh:
                socket.send_fds(owner, [b"s"], [fresh.fileno()])


def main(commands: dict[str, list[str]], isolated: bool) -> None:
    if isolated:
        loopback_up()
    parties = {}
    try:
        for log, command in commands.items():
            with Path(log).open("wb") as file:
                parties[log] = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        with contextlib.suppress(ConnectionError):
            serve(socket.socket(fileno=0), list(parties.values()))
        end = time.monotonic() + _GRACE
        while time.monotonic() < end and any(party.poll() is None for party in parties.values()):
            time.sleep(0.01)
        for log, party in parties.items():
            if status := party.poll():
                with Path(log).open("a") as text:
                    text.write(f"\nended with status {status}\n")
    finally:
        for party in parties.values():
            party.kill()
            party.wait()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
