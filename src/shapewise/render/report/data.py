"""What the page knows about a model. A variant is one derivation: the general one, or one with some symbols at 0."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from shapewise.analysis import NodeInfo, SizedModel
from shapewise.analysis.requirements import merged
from shapewise.cost.placeholders import known_part
from shapewise.dims import Size
from shapewise.dims.expr.core import bounds
from shapewise.errors import ShapewiseError
from shapewise.graph.dtypes import name_of
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.render.figures import FIGURES, PEAK
from shapewise.render.interface import tensor_rows
from shapewise.render.report.tables import Formulas, Table
from shapewise.render.report.variants import zero_sets
from shapewise.render.text import safe
from shapewise.results.breakdown import Breakdown
from shapewise.units import in_bytes

_TOTALS = {**FIGURES, "peak_memory": PEAK}


def page_data(analysis: SizedModel, start: Mapping[str, int]) -> dict[str, Any]:
    writer = _Writer()
    variants = [{"zeros": (), **writer.variant(analysis)}]
    for zeros in zero_sets(analysis, start):
        try:
            variants.append({"zeros": zeros, **writer.variant(analysis.at(dict.fromkeys(zeros, 0)))})
        except ShapewiseError as error:
            variants.append({"zeros": zeros, "refusal": safe(str(error))})
    held = [
        {"name": safe(name), "text": safe(str(size)), "size": writer.formulas.size(size)}
        for name, size in analysis.sizes.items()
    ]
    return {
        "figures": [{"key": key, "title": f.title, "bytes": f.unit is in_bytes} for key, f in _TOTALS.items()],
        "symbols": [{"name": name, "label": safe(name)} for name in analysis.symbols],
        "start": [(name, str(size)) for name, size in start.items()],
        "held": held,
        "nodes": [(safe(node.name), safe(node.op_type), safe(node.module)) for node in analysis.nodes_without_memory],
        "variants": variants,
        "formulas": writer.formulas.entries,
        "texts": writer.texts,
        "shapes": writer.shapes.entries,
        "rows": writer.rows.entries,
        "parts": writer.parts.entries,
    }


class _Writer:
    """Variants share these tables, since most of their entries are alike."""

    def __init__(self) -> None:
        self.formulas, self.shapes, self.rows, self.parts = Formulas(), Table(), Table(), Table()
        self.texts: dict[int, str] = {}
        self._shown = cache(self._with_text)

    def variant(self, analysis: SizedModel) -> dict[str, Any]:
        shape = cache(lambda fact: self._shape(analysis.sized_fact(fact)))

        def row(node: NodeInfo, live: int) -> int:
            outputs = tuple(shape(analysis.walked(name)) for name in node.outputs if name)
            figures = (self._shown(getattr(node, key)) for key in FIGURES)
            return self.rows.add(outputs, *figures, live)

        return {
            "totals": [self._shown(getattr(analysis, key)) for key in _TOTALS],
            "rows": list(map(row, analysis.nodes_without_memory, self._live(analysis))),
            "parts": list(self._parts(analysis)),
            "requirements": list(self._requirements(analysis)),
            "unknowns": list(self._unknowns(analysis)),
            "provisional": analysis.trace.findings.provisional and bool(analysis.symbols),
        }

    def _live(self, analysis: SizedModel) -> Iterator[int]:
        place, figure = 0, cache(analysis.figure)
        for nbytes, is_change in analysis.derivation.profile.by_node_briefly():
            own = self.formulas.figure(figure(nbytes))
            yield (place := self.formulas.add("sum", ("1", place), ("1", own)) if is_change else own)

    def _with_text(self, figure: Size) -> int:
        place = self.formulas.figure(figure)
        self.texts[place] = safe(str(known_part(figure)))
        return place

    def _shape(self, fact: Fact) -> int:
        if isinstance(fact, Tensor) and fact.dims:
            return self.shapes.add(safe(repr(fact)), name_of(fact.dtype), tuple(map(self.formulas.size, fact.dims)))
        return self.shapes.add(safe(repr(fact)))

    def _parts(self, analysis: SizedModel) -> Iterator[int]:
        """Nodes of one module, operator and cost, with their count. The parts add up to the totals."""
        for row in Breakdown(analysis, "op").unranked:
            alike = Counter((node.module, tuple(getattr(node, key) for key in FIGURES)) for node in row.nodes)
            for (module, figures), count in alike.items():
                yield self._part(module, row.name, count, [figure * count for figure in figures])
            if not row.nodes:
                yield self._part("", row.name, 0, list(row.figures.values()))

    def _part(self, module: str, operator: str, count: int, figures: Sequence[Size]) -> int:
        return self.parts.add(safe(module), safe(operator), count, *map(self.formulas.figure, figures))

    def _requirements(self, analysis: SizedModel) -> Iterator[dict[str, Any]]:
        for condition, constraint in merged(analysis.narrowing.constraints, analysis.pending):
            yield {
                "text": safe(str(condition)),
                "node": safe(constraint.node.name),
                "branch": constraint.branch and safe(constraint.branch),
                "relations": [(each.sign, self.formulas.size(each.gap)) for each in condition.relations],
            }

    def _unknowns(self, analysis: SizedModel) -> Iterator[dict[str, Any]]:
        free = analysis.free
        for unknown in analysis.unknowns:
            yield {
                "name": unknown.name,
                "label": safe(unknown.name),
                "node": safe(unknown.node),
                "low": str(int(bounds(free[unknown.name])[0])),
                "bound": None if unknown.bound is None else self.formulas.size(unknown.bound),
                "text": safe(str(unknown)),
            }


def page_facts(analysis: SizedModel) -> dict[str, Any]:
    """What the template writes, since no slider changes it."""

    def tensors(names: Sequence[str]) -> list[tuple[str, str]]:
        return [(safe(label), safe(fact)) for label, fact in tensor_rows(analysis, names)]

    findings = {"Gaps": analysis.gaps, "Assumptions": analysis.assumptions, "Conflicts": analysis.conflicts}
    return {
        "model": safe(analysis.source.name),
        "node_count": len(analysis.trace.steps),
        "interface": {"Inputs": tensors(analysis.inputs), "Outputs": tensors(analysis.outputs)},
        "findings": {title: [safe(str(each)) for each in found] for title, found in findings.items() if found},
    }
