"""Files that appear whole or not at all, so that a run can be stopped and taken up again."""

import json
import os
from pathlib import Path


def write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_bytes(content)
    partial.replace(path)


def write_json(path: Path, content: object) -> None:
    write(path, (json.dumps(content, indent=1) + "\n").encode())
