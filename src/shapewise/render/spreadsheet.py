"""Cost as CSV, in which no cell is a spreadsheet's formula."""

from __future__ import annotations

import csv
import io
import unicodedata

from shapewise.dims import Size
from shapewise.render.figures import FIGURES
from shapewise.render.text import safe
from shapewise.results.breakdown import Breakdown

_STARTS_A_FORMULA = ("=", "+", "-", "@")


def cost_csv(breakdown: Breakdown, top: int | None) -> str:
    """There is no row for the total, so a column's sum is the total."""
    details = ("op_type", "module") if breakdown.by == "node" else ()
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(["name", *details, "count", *FIGURES])
    for row in breakdown.first(top):
        about = (getattr(row.nodes[0], key) if len(row.nodes) == 1 else "" for key in details)
        writer.writerow(map(_cell, (row.name, *about, len(row.nodes), *(row.figures[key] for key in FIGURES))))
    return text.getvalue()


def _cell(value: Size | str) -> int | str:
    if isinstance(value, int):
        return value
    text = safe(str(value))  # a tab or a carriage return becomes its escape
    # Some spreadsheets trim spaces, and read a full-width sign as the plain one.
    return f"'{text}" if unicodedata.normalize("NFKC", text).lstrip().startswith(_STARTS_A_FORMULA) else text
