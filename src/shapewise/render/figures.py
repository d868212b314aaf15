"""The figures of an analysis, as numbers with units or as formulas that fit."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from shapewise.cost.placeholders import known_part
from shapewise.dims import Size
from shapewise.dims.expr.core import from_terms, terms_of
from shapewise.dims.expr.printer import formula
from shapewise.render.page import Cell
from shapewise.render.text import ELLIPSIS, safe, width_of, wrapped
from shapewise.units import amount, in_bytes

AT_LEAST = "at least "


class Figure(NamedTuple):
    title: str
    unit: Callable[[int], str]
    at_load: str | None = None  # the attribute for the part that a runtime does once, at load

    def number(self, size: Size) -> str:
        """Empty where it is still a formula."""
        known = known_part(size)
        return self.label(size, known) if isinstance(known, int) else ""

    def label(self, size: Size, value: int) -> str:
        """`value` is the size's known part, as a number."""
        if known_part(size) == size:
            return self.unit(value)
        return AT_LEAST + self.unit(value) if value else "unknown"


# By their names on Analysis and NodeInfo.
FIGURES = {
    "macs": Figure("MACs", amount, "load_macs"),
    "flops": Figure("FLOPs", amount, "load_flops"),
    "traffic": Figure("Traffic", in_bytes),
    "parameters": Figure("Parameters", amount),
    "weight_bytes": Figure("Weights", in_bytes, "load_bytes"),
}
PEAK = Figure("Peak memory", in_bytes)  # apart, since it is no sum over the nodes
COMPARED = {"nodes": Figure("Nodes", "{:,}".format), **FIGURES, "peak_memory": PEAK}


def formula_cell(size: Size, weigh: Callable[[Size], int], lines: int = 1) -> Cell:
    """The formula in at most so many lines. Where it does not fit, its heaviest terms stand for it."""
    known = known_part(size)
    if known == size:
        return partial(_formula_lines, "", known, weigh, lines)
    return "unknown" if known == 0 else partial(_formula_lines, AT_LEAST, known, weigh, lines)


def _formula_lines(lead: str, size: Size, weigh: Callable[[Size], int], most: int, width: int) -> list[str]:
    if width_of(whole := lead + safe(str(size))) <= width:
        return [whole]
    terms = [from_terms({monomial: count}) for monomial, count in terms_of(size).items()]
    first, *others = (safe(formula(term)) for term in sorted(terms, key=lambda term: -abs(weigh(term))))
    pieces = [text if text.startswith("-") else f"+{text}" for text in others]
    lines = wrapped(lead + first, width, most)
    for at, piece in enumerate(pieces):
        mark = f"+{ELLIPSIS}" if at + 1 < len(pieces) else ""
        if width_of(lines[-1] + piece + mark) <= width:
            lines[-1] += piece
        elif len(lines) < most and width_of(piece + mark) <= width:
            lines.append(piece)
        else:
            cut = lines[-1] if lines[-1].endswith(ELLIPSIS) else f"{lines[-1]}+{ELLIPSIS}"
            return [*lines[:-1], *wrapped(cut, width, most - len(lines) + 1)]
    return lines
