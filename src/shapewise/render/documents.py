"""Results as JSON. Keys are the names of attributes, and a size is an integer or its formula."""

from __future__ import annotations

import json
from dataclasses import fields, is_dataclass
from typing import Any

from shapewise.analysis import Analysis
from shapewise.dims import Dim
from shapewise.graph.dtypes import name_of
from shapewise.render.breakdown import Breakdown, Row
from shapewise.render.figures import FIGURES

_TOTALS = (*FIGURES, *(figure.at_load for figure in FIGURES.values() if figure.at_load), "peak_memory")
_FINDINGS = ("requirements", "unknowns", "gaps", "assumptions", "conflicts")


def to_json(document: dict[str, Any]) -> str:
    """ASCII alone, so that it is safe on any terminal."""
    return json.dumps(document, indent=2, default=_plain)


def _plain(value: object) -> str | dict[str, Any]:
    return str(value) if isinstance(value, Dim) else _record(value)


def _record(value: object) -> dict[str, Any]:
    if not is_dataclass(value):
        raise TypeError(f"{type(value).__name__} has no JSON form")
    return {field.name: getattr(value, field.name) for field in fields(value)}


def common_document(analysis: Analysis) -> dict[str, Any]:
    return {
        "model": analysis._program.source.name,
        "symbols": analysis.symbols,
        "sizes": dict(analysis._given.sizes),
        **{key: getattr(analysis, key) for key in _TOTALS},
    }


def summary_document(analysis: Analysis) -> dict[str, Any]:
    def tensors(names: tuple[str, ...]) -> list[dict[str, Any]]:
        return [{"name": n, "dtype": name_of(analysis.dtype(n)), "shape": analysis.shape(n)} for n in names]

    return {
        **common_document(analysis),
        "inputs": tensors(analysis.inputs),
        "outputs": tensors(analysis.outputs),
        **{key: getattr(analysis, key) for key in _FINDINGS},
    }


def cost_document(analysis: Analysis, breakdown: Breakdown, top: int | None) -> dict[str, Any]:
    def entry(row: Row) -> dict[str, Any]:
        node = _record(row.nodes[0]) if breakdown.by == "node" and len(row.nodes) == 1 else {}
        return {**node, "name": row.name, "count": len(row.nodes), **row.figures}

    return {
        **common_document(analysis),
        "gaps": analysis.gaps,
        "by": breakdown.by,
        "depth": breakdown.depth,
        "rows": [entry(row) for row in breakdown.first(top)],
    }
