"""The figures of an analysis, as numbers with units or as formulas that fit."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from shapewise.cost.placeholders import known_part
from shapewise.dims import Size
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
