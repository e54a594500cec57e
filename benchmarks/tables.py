"""Write the tables of docs/results.md from benchmarks/results/. Each follows a comment with its name."""

import json
import re

from measuring import RESULTS, markdown

PAGE = RESULTS.parents[1] / "docs/results.md"


def section(mark: re.Match[str]) -> str:
    record = json.loads((RESULTS / f"{mark[1]}.json").read_text())
    tables = "".join(f"**{title}**\n\n{markdown(rows)}\n" for title, rows in record["tables"].items())
    origin = f"From `{record['command']}` at commit {record['commit']}, on {record['machine']['cpu']}."
    return f"<!-- {mark[1]} -->\n\n{tables}{origin}\n\n<!-- end -->"


def filled(page: str) -> str:
    return re.sub(r"<!-- (\w+) -->.*?<!-- end -->", section, page, flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text("utf-8")), "utf-8")
