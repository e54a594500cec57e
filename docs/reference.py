"""Write docs/reference/ from the commands' help and the docstrings. `make docs` runs it, and a test compares."""

import ast
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import click

import pyfedpriv
from pyfedpriv.cli import main

ROOT = Path(__file__).parents[1]
# Each page's title, and the modules whose docstrings it holds.
PAGES = {
    "inputs": ("What is read", "chips/layout data/images models/checkpoints models core/limits.py"),
    "outputs": ("What is written", "core/output"),
    "attacks": (
        "The attacks in detail",
        "audit attacks/unmixing attacks/inversion attacks/recovery attacks/records chips/sem",
    ),
    "defences": ("The defences in detail", "defences defences/cover studies/defending"),
    "training": ("Training and deployment", "federated deployment flower"),
    "sweeps": ("Sweeps", "sweep"),
    "engine": ("The engine", "engine ../kernels"),
}
METHODS = {"Defence", "Method", "Observer", "Participant", "Records", "Recovery", "Result", "Update"}


def module_text(name: str) -> str:
    """Its docstring, under its first sentence as a heading."""
    path = ROOT / "pyfedpriv" / name
    text = ast.get_docstring(ast.parse((path if path.is_file() else path / "__init__.py").read_text("utf-8"))) or ""
    title, *rest = re.split(r"\.\s", text + " ", maxsplit=1)
    return f"## {' '.join(title.split())}\n\n" + re.sub(r"^## ", "### ", "".join(rest).strip(), flags=re.MULTILINE)


def commands(command: click.Command, parent: click.Context | None, name: str) -> Iterator[str]:
    context = click.Context(command, parent, name, terminal_width=110, **main.context_settings)
    yield f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```"
    for inner, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, context, inner)


def described(name: str, value: object) -> str:
    parameters = inspect.signature(value).parameters if inspect.isfunction(value) else None
    call = "" if parameters is None else f"({', '.join(part for part in parameters if part != 'self')})"
    return f"```text\n{name}{call}\n\n{inspect.getdoc(value) or ''}".rstrip() + "\n```"


def api() -> Iterator[str]:
    for name in sorted(pyfedpriv.__all__, key=str.lower):
        value = getattr(pyfedpriv, name)
        if getattr(value, "__module__", "").startswith("pyfedpriv"):
            yield f"## {name}\n\n{described(name, value)}"
        for member, attribute in vars(value).items() if name in METHODS else ():
            if not member.startswith("_") and isinstance(attribute, property | type(api)) and attribute.__doc__:
                yield described(f"{name}.{member}", attribute)


def pages() -> dict[str, str]:
    parts = {name: [f"# {title}", *map(module_text, modules.split())] for name, (title, modules) in PAGES.items()}
    parts["commands"] = [
        "# Commands",
        module_text("cli").partition("\n\n")[2].partition("\n\n")[2],
        *commands(main, None, "pyfedpriv"),
    ]
    parts["api"] = ["# The Python API", *api()]
    return {f"{name}.md": "\n\n".join(texts) + "\n" for name, texts in parts.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        (ROOT / "docs/reference" / name).write_text(text, "utf-8")
