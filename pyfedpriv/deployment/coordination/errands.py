"""Asking the lobby's clients for a round's results, each in a thread of its own, so that none waits for another."""

import threading
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ..messages import packed
from .course import Course
from .lobby import Lobby, Member
from .rounds import Answer, Order

_MOST_UPLOADS = 256  # At a time. Each takes a file descriptor and about 1 MB on every server.
_FAREWELLS = 5  # Tries, a second apart, for a client that cannot reach the servers to check the last mean.


class _Briefing:
    """Brings a client to the course's present position: the one before, unless it has that, and the mean between."""

    def __init__(self, course: Course, request: dict[str, str]) -> None:
        self._base = course.previous or course.position
        self._from, self._to = self._base.start(course.deployment), course.position.start(course.deployment)
        opened = {} if course.opened is None else {"opened": torch.from_numpy(course.opened.view(np.int64))}
        self._request, self._lock = packed(request, opened), threading.Lock()
        self._packed_base: tuple[dict[str, Any], bytes] | None = None

    def give(self, member: Member, wait: float) -> Answer:
        if member.holds != self._from:
            with self._lock:
                if self._packed_base is None:
                    self._packed_base = packed({"do": "hold"} | self._base.header(), self._base.tensors())
            member.messages.send(*self._packed_base)
        member.messages.send(*self._request)
        answer, _ = member.messages.receive(wait)
        if "refused" in answer:
            raise ConnectionError(f"it refuses to go on ({answer['refused']!r:.400})")
        if "failed" in answer:
            return Answer(failed=str(answer["failed"]))
        member.holds = self._to
        return Answer(str(answer.get("mark")), str(answer.get("moved")))


class Errand:
    """The request to train the course's present round."""

    def __init__(self, course: Course, lobby: Lobby, key: str) -> None:
        self._deployment, self._lobby, self._uploading = course.deployment, lobby, threading.Semaphore(_MOST_UPLOADS)
        self._briefing = _Briefing(course, {"do": "train", "id": key})
        self._members: dict[str, Member] = {}
        self._trained: dict[Member, Answer] = {}

    def present(self) -> dict[str, int]:
        self._members = {member.name: member for member in self._lobby.present()}
        return {name: member.samples for name, member in self._members.items()}

    def ask(self, names: Collection[str], order: Order | None) -> dict[str, Answer]:
        threads = ThreadPoolExecutor(len(names))
        try:
            answers = list(threads.map(lambda name: self._ask(self._members[name], order), names))
        finally:
            threads.shutdown(wait=False)  # After Ctrl-C, closing the lobby ends them.
        return {name: answer for name, answer in zip(names, answers, strict=True) if answer}

    def _ask(self, member: Member, order: Order | None) -> Answer | None:
        try:
            if member not in self._trained:
                if (answer := self._briefing.give(member, self._deployment.waiting.train_timeout)).failed:
                    return answer
                self._trained[member] = answer
            return self._trained[member]._replace(failed=self._upload(member, order) if order else None)
        except OSError as error:
            self._lobby.drop(member, error)
            return None

    def _upload(self, member: Member, order: Order) -> str | None:
        """Why it failed, if it did. A client may be slow, as long as it gives signs of life."""
        with self._uploading:
            member.messages.send({"do": "upload"} | order)
            end = time.monotonic() + self._deployment.waiting.train_timeout + self._deployment.secure.timeout
            while "going" in (answer := member.messages.receive(self._deployment.secure.timeout)[0]):
                if time.monotonic() > end:
                    raise TimeoutError
        return str(answer["failed"]) if "failed" in answer else None


def dismiss(course: Course, lobby: Lobby) -> None:
    """Tell the clients that the training is over. They check its last mean, so the servers must still be there."""
    briefing, members = _Briefing(course, {"do": "finish"}), lobby.present()

    def tell(member: Member) -> None:
        with suppress(OSError):
            for _ in range(_FAREWELLS):
                if not briefing.give(member, course.deployment.secure.timeout).failed:
                    return
                time.sleep(1)

    with ThreadPoolExecutor(_MOST_UPLOADS) as threads:
        list(threads.map(tell, members))
