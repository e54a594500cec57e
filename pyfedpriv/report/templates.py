"""Filling in our pages. Every value is escaped, so users' names stay text."""

import base64
from typing import Any

import jinja2


def data_uri(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def render(name: str, **values: Any) -> bytes:
    loader = jinja2.PackageLoader(__package__, ".")
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return templates.get_template(name).render(**values).encode(errors="backslashreplace")
