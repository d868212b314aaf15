"""The template, the styles, the scripts and the data, joined into one file."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Mapping
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from shapewise.analysis import SizedModel
from shapewise.render.report.data import page_data, page_facts
from shapewise.units import counted

# They share one scope, and `main` starts the page.
_SCRIPTS = "dom units formulas point sliders status totals breakdown chart memory scaling nodes main"


def report_page(analysis: SizedModel, start: Mapping[str, int]) -> str:
    """`start` has a size for every symbol and unknown that is free in the analysis."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["counted"] = counted
    style, script = _asset("report.css"), "\n".join(_asset(f"{name}.js") for name in _SCRIPTS.split())
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    template = environment.from_string(_asset("report.html.jinja"))
    return template.render(
        policy=policy, style=style, script=script, data=page_data(analysis, start), **page_facts(analysis)
    )


def _asset(name: str) -> str:
    return (files("shapewise.render.report") / "assets" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    """How a Content-Security-Policy names the one inline script or style that may run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
