"""A package imports only from those above it in LAYERS, which CONTRIBUTING.md explains."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import pyfedpriv

ROOT = Path(pyfedpriv.__file__).parent
LAYERS = [
    *("core", "settings", "engine", "data", "chips", "models", "defences", "mpc", "federated", "shadow", "attacks"),
    *("audit", "studies", "deployment", "flower", "report", "sweep", "cli"),
]
COMPILED = {"_core", "kernels"}


def imported(source, package):
    """The parts of pyfedpriv that a module of that package imports, inside functions and for type checks too."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    return {f"{name}.".split(".")[1] for name in names if name.split(".")[0] == "pyfedpriv"}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_package_imports_only_from_above(layer):
    allowed = {*LAYERS[: LAYERS.index(layer) + 1], *COMPILED}
    for path in (ROOT / layer).rglob("*.py"):
        package = ".".join(path.parent.relative_to(ROOT.parent).parts)
        assert imported(path.read_text("utf-8"), package) - allowed == set(), path


def test_every_way_of_importing_is_seen():
    source = "import pyfedpriv.cli\nfrom .. import sweep\nfrom pyfedpriv import attack\ndef f():\n from ..mpc import b"
    assert imported(source, "pyfedpriv.core") == {"cli", "sweep", "attack", "mpc"}


def test_the_top_holds_the_layers_and_the_public_names_alone():
    assert {path.name for path in ROOT.glob("*.py")} == {"__init__.py", "__main__.py"}
    assert {path.parent.name for path in ROOT.glob("*/*.py")} - COMPILED <= set(LAYERS)
