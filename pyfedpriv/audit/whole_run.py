"""A whole run: the audits of many updates set side by side, and each client's evidence pooled over its rounds.

It works on the contents of each audit's `result.json`, so an interrupted run needs nothing else to resume.
"""

import datetime
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from ..defences import parse_defence
from .result import FORMAT

Audit = dict[str, Any]


class Place(NamedTuple):
    """An update in a run. With `pool` above 1, it is read together with the rounds before it."""

    round: int
    clients: tuple[int, ...]
    pool: int = 1

    @property
    def sender(self) -> str:
        return "mean" if self.clients[1:] else f"client-{self.clients[0]}"

    @property
    def folder(self) -> str:
        return f"{'pooled' if self.pool > 1 else f'round-{self.round:04}'}/{self.sender}"


def _by_sender(places: Iterable[Place]) -> dict[str, list[Place]]:
    rows = defaultdict(list)
    for place in sorted((place for place in places if place.pool == 1), key=lambda place: place.clients):
        rows[place.sender].append(place)
    return {sender: sorted(sent) for sender, sent in rows.items()}


def rates(places: Iterable[Place], false_alarms: float) -> tuple[float, float]:
    """The false alarms allowed to each update, and to each client's pooled rounds. All add up to `false_alarms`."""
    rounds = list(map(len, _by_sender(places).values()))
    pooled = sum(count > 1 for count in rounds)
    return false_alarms / (2 if pooled else 1) / sum(rounds), false_alarms / 2 / max(pooled, 1)


def _present(audit: Audit) -> list[str]:
    return [name for name, entry in audit["classes"].items() if entry["verdict"] == "present"]


def drowned(audits: dict[Place, Audit]) -> list[Place]:
    """The clients whose noise hid every single round. It averages out if their rounds are unmixed together."""
    groups = []
    for sent in _by_sender(audits).values():
        defences = [parse_defence(audits[place]["unmixing"]["defence"]) for place in sent]
        noisy = all(defence.random and defence.changes_entries for defence in defences) and len(sent) > 1
        if noisy and len({place.clients for place in sent}) == 1 and not any(_present(audits[place]) for place in sent):
            groups.append(sent[-1]._replace(pool=len(sent)))
    return groups


def pooled(audits: list[Audit], rate: float) -> dict[str, dict[str, Any]]:
    """Each class's mean share of a client's rounds, against its mean threshold at that `rate` of false alarms.

    The rounds share the client's images and the priors, and so their errors. The mean is therefore taken to be no more
    precise than one round. It still gains, as chance evens out and there is one test in place of many.
    """
    trusted = [audit for audit in audits if not audit["unmixing"]["objection"]]
    names, margins = list(audits[0]["classes"]), {}
    nearer = ndtri(1 - audits[0]["settings"]["false_alarms"] / len(names)) - ndtri(1 - rate / len(names))
    unlisted = sum(bool(audit["nearest"]) for audit in trusted) > sum(bool(_present(audit)) for audit in trusted)
    for name in names:
        entries = [audit["classes"][name] for audit in trusted or audits]
        share = float(np.mean([entry["share"] for entry in entries]))
        above = float(
            np.mean([max(e["lowest_threshold"], e["present_above"] - nearer * e["deviation"]) for e in entries])
        )
        absent = all(audit["classes"][name]["verdict"] == "absent" for audit in audits)
        verdict = "present" if trusted and share > above and not unlisted else "absent" if absent else "undecided"
        margins[name] = {"share": share, "present_above": above, "verdict": verdict}
    return margins


def _brief(audit: Audit) -> dict[str, dict[str, Any]]:
    return {name: {k: e[k] for k in ("share", "present_above", "verdict")} for name, e in audit["classes"].items()}


def _margin(classes: dict[str, dict[str, Any]]) -> float:
    """By how much the clearest class that is present passes its threshold. 0 if none is."""
    return max((e["share"] - e["present_above"] for e in classes.values() if e["verdict"] == "present"), default=0.0)


def _row(sender: str, places: list[Place], audits: dict[Place, Audit], rate: float) -> dict[str, Any]:
    rounds: list[dict[str, Any]] = [
        {"round": place.round, "folder": place.folder, "classes": _brief(audit), "margin": _margin(audit["classes"])}
        for place, audit in zip(places, map(audits.__getitem__, places), strict=True)
    ]
    together, of_sender = places[-1]._replace(pool=len(places)), [audits[place] for place in places]
    both: dict[str, Any] | None = None
    if together in audits:
        both = {"folder": together.folder, "classes": _brief(audits[together])}
    elif len(places) > 1:
        both = {"folder": None, "classes": pooled(of_sender, rate)}
    present = {name for entry in [*rounds, *filter(None, [both])] for name in _present(entry)}
    return {
        "name": sender,
        "clients": sorted({client for place in places for client in place.clients}),
        "present": sorted(present),
        "held": of_sender[-1]["held"],
        "rounds": rounds,
        "pooled": both,
    }


def _summary(rows: list[dict[str, Any]]) -> str:
    if not (leaking := [row for row in rows if row["present"]]):
        return "No class was called present in any update. That is no sign of safety."
    worst = max(leaking, key=lambda row: np.mean([entry["margin"] for entry in row["rounds"]]))
    clearest = max(worst["rounds"], key=lambda entry: entry["margin"])
    who = "The clients' mean" if worst["name"] == "mean" else f"Client {worst['clients'][0]}"
    when = f"most clearly in round {clearest['round']}" if clearest["margin"] else "once its rounds are pooled"
    return f"{who} leaks{' most' * (len(leaking) > 1)}: {' and '.join(worst['present'])}, {when}."


def whole_run(audits: dict[Place, Audit], false_alarms: float) -> dict[str, Any]:
    """The run's own `result.json`. A class is present if it is so anywhere, and absent or cleared if everywhere."""
    (rate_per_audit, rate), first = rates(audits, false_alarms), next(iter(audits.values()))
    rows = [_row(sender, sent, audits, rate) for sender, sent in _by_sender(audits).items()]

    def overall(name: str) -> dict[str, Any]:
        entries = [audit["classes"][name] for audit in audits.values()]
        present, absent = any(name in row["present"] for row in rows), all(e["verdict"] == "absent" for e in entries)
        verdict = "present" if present else "absent" if absent else "undecided"
        cleared = not present and all(entry["cleared"] for entry in entries)
        return {
            "score": None,
            "share": max(entry["share"] for entry in entries),
            "verdict": verdict,
            "cleared": cleared,
        }

    return {
        "format": FORMAT,
        "method": first["method"],
        "summary": _summary(rows),
        "warnings": list(dict.fromkeys(text for audit in audits.values() for text in audit["warnings"])),
        "classes": {name: overall(name) for name in first["classes"]},
        "priors": [],
        "metrics": None,
        "clients": rows,
        "audits": [place.folder for place in audits],
        "false_alarms": {"page": false_alarms, "update": rate_per_audit, "pooled": rate},
        "date": datetime.date.today().isoformat(),
        "settings": first["settings"] | {"false_alarms": false_alarms},
    }
