"""From the audits of `verdicts.py` to counts with intervals."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations
from statistics import fmean
from typing import Any

from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from pyfedpriv.cli.printing.display import table

Record = dict[str, Any]
_CONTROLS = ("noise", "unrelated", "unrelated, adam", "unlisted")


def counted(outcomes: Iterable[bool]) -> str:
    """With Wilson's 95% interval."""
    values = list(outcomes)
    low, high = binomtest(sum(values), len(values)).proportion_ci(method="wilson")
    return f"{sum(values)}/{len(values)} ({100 * low:.0f}-{100 * high:.0f}%)"


def _called(record: Record, verdict: str) -> set[str]:
    return {name for name, found in record["classes"].items() if found["verdict"] == verdict}


def _row(records: list[Record]) -> dict[str, Any]:
    pairs = [(record, record["truth"]["shares"]) for record in records]
    own = [(record["classes"][name], share) for record, held in pairs for name, share in held.items()]
    others = [found for record, held in pairs for name, found in record["classes"].items() if name not in held]
    return {
        "federations": len({record["federation"] for record in records}),
        "top class": counted(
            max(r["classes"], key=lambda name: r["classes"][name]["share"]) == max(held, key=held.get)
            for r, held in pairs
        ),
        "held present": counted(_called(record, "present") >= held.keys() for record, held in pairs),
        "others absent": counted(found["verdict"] == "absent" for found in others),
        "wrongly present": counted(bool(_called(record, "present") - held.keys()) for record, held in pairs),
        "wrongly absent": counted(bool(_called(record, "absent") & held.keys()) for record, held in pairs),
        "share error": round(fmean(abs(found["share"] - share) for found, share in own), 3),
        "interval covers": counted(found["interval"][0] <= share <= found["interval"][1] for found, share in own),
    }


def _across(scores: list[tuple[dict[str, float], str]], first: str, second: str) -> float:
    """The AUC across the updates that hold one of two classes, ranked by the difference of those classes' scores."""
    kept = [(held == first, found[first] - found[second]) for found, held in scores if held in (first, second)]
    return round(float(roc_auc_score(*zip(*kept, strict=True))), 4)


def _node_pairs(records: list[Record]) -> dict[str, Any]:
    scores = [({n: c["share"] for n, c in r["classes"].items()}, *r["truth"]["shares"]) for r in records]
    pairs = [
        pair for pair in combinations(sorted({held for _, held in scores}), 2) if len({n.split()[1] for n in pair}) == 1
    ]
    return {
        " / ".join(pair): {"updates": sum(held in pair for _, held in scores), "auc across": _across(scores, *pair)}
        for pair in pairs
    }


def _nodes(records: list[Record]) -> dict[str, Any]:
    return {
        method: {
            "updates": len(records),
            "auc across": _across([(r["scores"][method], *r["truth"]["shares"]) for r in records], *pair),
            "auc within": round(fmean(r["within"][method] for r in records), 4) if method != "unmix" else None,
        }
        for method, pair in (records[0]["scores"].items() if records else ())
    }


def _cells(records: list[Record]) -> dict[str, Any]:
    groups = defaultdict(list)
    for record in records:
        for rounds, metrics in record["rounds"].items():
            for label in ("all", record["class"]):
                groups[label, int(rounds)].append(metrics)
    return {
        f"{label}, {rounds} rounds": {"clients": len(own)}
        | {key: round(fmean(m[key] for m in own), 3) for key in own[0]}
        for (label, rounds), own in sorted(groups.items())
    }


def summarise(records: list[Record]) -> dict[str, dict[str, dict[str, Any]]]:
    rows = defaultdict(list)
    for record in records:
        rows[record["row"]].append(record)
    nodes, cells = rows.pop("nodes", []), rows.pop("single cells", [])
    controls = {row: rows.pop(row) for row in _CONTROLS if row in rows}
    groups = defaultdict(list)
    for row, own in rows.items():
        for record in own:
            library = max(record["truth"]["shares"], key=record["truth"]["shares"].get).split()[0]
            for name in ("all", library, f"{row}, {record['norm']}"):
                groups[name].append(record)
    return {
        "rows": {row: _row(own) for row, own in sorted(rows.items())},
        "groups": {name: _row(own) for name, own in sorted(groups.items())},
        "controls": {
            row: {"any present": counted(bool(_called(record, "present")) for record in own)}
            for row, own in controls.items()
        },
        "node pairs": _node_pairs(rows["sgd"] + rows["momentum"]),
        "nodes": _nodes(nodes),
        "single cells": _cells(cells),
    }


def print_tables(summary: dict[str, dict[str, dict[str, Any]]]) -> None:
    for title, rows in summary.items():
        if rows:
            table([title, *next(iter(rows.values()))], [[name, *row.values()] for name, row in rows.items()])
