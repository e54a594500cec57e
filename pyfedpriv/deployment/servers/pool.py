"""Where a server adds clients' shares as they arrive.

Adding shares takes no message between the servers, and MP-SPDZ's parties read from one client at a time. So each server
keeps its own sum, into which all clients upload side by side, and its party is given that sum to open. However many
clients there are, a server holds one sum, and one frame for each upload under way.
"""

import threading

import numpy as np

from ..._core import Input, Intake
from ...mpc.spdz.program import Program
from ..statements import Statement, from_words, word_count


class Pool:
    """One server's sum. The coordinator begins each with a ticket, which the clients of that round must show."""

    def __init__(self, program: Program) -> None:
        self._program, self._lock = program, threading.Lock()
        self._width = program.chunk * (1 + (program.method == Input.replicated))
        self._ticket: int | None = None
        self._total = np.zeros((0, self._width), np.uint64)
        # For each client that has begun: its statement, once all of its input is in.
        self._uploads: dict[str, Statement | None] = {}

    def begin(self, ticket: int | None, chunks: int) -> tuple[np.ndarray, dict[str, Statement | None]]:
        """Begin a sum, and return the one before with the state of its uploads."""
        with self._lock:
            earlier = self._total, dict(self._uploads)
            self._ticket, self._total, self._uploads = ticket, np.zeros((chunks, self._width), np.uint64), {}
        return earlier

    def take(self, name: str, intake: Intake) -> None:
        """Add one client's upload. Each runs in a thread of its own."""
        statement = Statement.parse(from_words(intake.receive(word_count(intake.receive(1)))))
        intake.send_domain()
        intake.send(list(self._program.greeting().values()))
        ticket, chunks = intake.receive(2)
        with self._lock:
            uploads, total = self._uploads, self._total
            if (ticket, chunks) != (self._ticket, len(total)):
                raise ConnectionError("it brought the input of another round")
            if name in uploads:
                raise ConnectionError("a client cannot count twice")
            uploads[name] = None
        intake.add(total)
        uploads[name] = statement
        intake.send([ticket])

    def close(self, clients: int) -> tuple[np.ndarray, dict[str, Statement]]:
        """End the sum, which must hold that many whole uploads and nothing else. Returns it, with their statements."""
        total, uploads = self.begin(None, 0)
        whole = {name: statement for name, statement in uploads.items() if statement}
        if not len(uploads) == len(whole) == clients:
            raise ConnectionError(
                f"it asks for a mean of {clients} clients, but {len(uploads)} began to upload and {len(whole)} finished"
            )
        return total, whole
