"""Run a benchmark: python -m benchmarks NAME [--quick] [--help]. `tables` writes the results into the manual."""

import runpy
import sys
from pathlib import Path

FOLDER = Path(__file__).parent
SCRIPTS = sorted(FOLDER.glob("[!_]*.py"))
NAMES = ["gpu", "tables", *(path.stem for path in SCRIPTS if "@click.command" in path.read_text("utf-8"))]

if __name__ == "__main__":
    if sys.argv[1:2] not in ([name] for name in NAMES):
        sys.exit(f"{__doc__}\nNAME is one of: {', '.join(NAMES)}.")
    sys.path.insert(0, str(FOLDER))
    sys.argv = sys.argv[1:]
    runpy.run_path(str(FOLDER / f"{sys.argv[0]}.py"), run_name="__main__")
