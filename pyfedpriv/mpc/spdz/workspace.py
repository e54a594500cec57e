"""The user's MP-SPDZ, and a folder of our own in which its compiler and parties run."""

import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..._core import subject_hash
from ...core.errors import ComputationError, InputError
from ...settings.protocols import PROTOCOLS
from ..certificates import Credentials
from .program import SOURCE, Program

GUIDE = "https://mp-spdz.readthedocs.io/en/latest/readme.html"
_COMPILE_SECONDS = 300


def find_installation(protocol: str) -> Path:
    if not os.environ.get("MP_SPDZ_HOME"):
        raise InputError(f"MP_SPDZ_HOME is not set. Install MP-SPDZ ({GUIDE}), and set it to that folder.")
    home = Path(os.environ["MP_SPDZ_HOME"]).expanduser().absolute()
    if not (home / "compile.py").is_file():
        raise InputError(f"MP_SPDZ_HOME is {home}, which has no compile.py. Set it to MP-SPDZ's own folder.")
    if not os.access(binary := home / PROTOCOLS[protocol].binary, os.X_OK):
        raise InputError(f"{protocol} needs the program {binary}. Build it ({GUIDE}), or choose another protocol.")
    return home


def free_ports(count: int) -> range:
    """A run of ports that nothing holds just now, below those that the system hands out."""
    for base in random.SystemRandom().sample(range(20_000, 32_000), 50):
        with ExitStack() as stack:
            try:
                for port in range(base, base + count):
                    stack.enter_context(socket.socket()).bind(("", port))
            except OSError:
                continue
        return range(base, base + count)
    raise ComputationError(f"Found no {count} free ports in a row between 20000 and 32000.")


class Workspace:
    def __init__(self, home: Path, folder: Path) -> None:
        self.home, self.folder, self.keys = home, folder, folder / "Player-Data"
        ports = free_ports(6)
        self.peer_ports, self.client_ports = ports[:3], ports[3:]
        self._compiled: dict[Program, str] = {}
        for part in ("Player-Data", "Persistence", "Programs/Source", "Programs/Public-Input"):
            (folder / part).mkdir(parents=True)
        shutil.copy(SOURCE, folder / "Programs/Source")
        (folder / "hosts").write_text("".join(f"127.0.0.1:{port}\n" for port in self.peer_ports))

    def trust(self, certificate: Path) -> None:
        (self.keys / f"{subject_hash(str(certificate)):08x}.0").symlink_to(certificate.absolute())

    def credentials(self, name: str) -> Credentials:
        """A key and certificate, made on first use, that the parties trust. P0 is party 0, and C1 is client 1."""
        made = Credentials(self.keys, name)
        if not made.certificate.exists():
            made.create(name)
            self.trust(made.certificate)
        return made

    def forget_secrets(self) -> None:
        """Remove what earlier parties stored. SPDZ2k would reuse its MAC key, which an abort may have given away."""
        for path in (*self.keys.iterdir(), *(self.folder / "Persistence").iterdir()):
            if path.is_dir():
                shutil.rmtree(path)
            elif path.suffix not in (".pem", ".key", ".0"):
                path.unlink()

    def command(self, program: Program, party: int) -> list[str]:
        protocol = PROTOCOLS[program.protocol]
        flags = ["-v", "-o", "no_memory_output", "-OF", "."]  # Without -OF, only party 0 prints why it refused.
        # The additive protocols neither know their number nor encrypt unless told.
        flags += [] if protocol.replicated else ["-N", "3", "-e"]
        return [str(self.home / protocol.binary), "-p", str(party), "-ip", "hosts", *flags, self.compile(program)]

    def compile(self, program: Program) -> str:
        """The name by which parties know the compiled program."""
        if program not in self._compiled:
            words = [SOURCE.stem, *map(str, program.arguments().values())]
            command = [sys.executable, "-B", str(self.home / "compile.py"), "-R", "64", *words]
            try:
                done = subprocess.run(
                    command, cwd=self.folder, capture_output=True, text=True, timeout=_COMPILE_SECONDS
                )
            except subprocess.TimeoutExpired as error:
                raise ComputationError(
                    f"MP-SPDZ in {self.home} did not compile our program within {_COMPILE_SECONDS:g} s. It needs a few "
                    "seconds: check that this host is not overloaded, and that its compile.py runs."
                ) from error
            if done.returncode:
                said = (done.stderr.strip() or "no message").splitlines()[-1]
                raise ComputationError(f"MP-SPDZ in {self.home} did not compile our program ({said}). Update it.")
            self._compiled[program] = name = "-".join(words)
            (self.folder / "Programs/Public-Input" / name).write_text(f"{self.client_ports[0]}\n")
        return self._compiled[program]


@contextmanager
def temporary_workspace(home: Path) -> Iterator[Workspace]:
    with tempfile.TemporaryDirectory(prefix="pyfedpriv-") as folder:
        yield Workspace(home, Path(folder))
