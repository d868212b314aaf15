"""Cost by operator, module or node, in rows that add up to the total."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import count
from typing import NamedTuple

from shapewise.analysis import Analysis, NodeInfo
from shapewise.dims import Size, total
from shapewise.render.figures import FIGURES, formula_cell
from shapewise.render.page import Cell, Column, Page
from shapewise.render.trial import Trial
from shapewise.render.units import counted, share

_WIDE_ENOUGH_FOR_WEIGHTS = 100


class Row(NamedTuple):
    name: str
    nodes: Sequence[NodeInfo]
    figures: Mapping[str, Size]


def _sum(sizes: Iterable[Size]) -> Size:
    return total([size * times for size, times in Counter(sizes).items()])


def _row(name: str, nodes: Sequence[NodeInfo]) -> Row:
    return Row(name, nodes, {key: _sum(getattr(node, key) for node in nodes) for key in FIGURES})


def _grouped(nodes: Sequence[NodeInfo], name_of: Callable[[NodeInfo], str]) -> list[Row]:
    groups: dict[str, list[NodeInfo]] = {}
    for node in nodes:
        groups.setdefault(name_of(node), []).append(node)
    return [_row(name, members) for name, members in groups.items()]


class Breakdown:
    """Rows by "op", "module" or "node", the largest in the figure `sort` first."""

    def __init__(self, analysis: Analysis, by: str, sort: str = "flops", depth: int | None = None) -> None:
        self.by, self.sort, self.depth, self.trial = by, sort, depth, Trial(analysis)
        nodes = analysis.nodes if by == "node" else analysis._innermost_nodes
        self.total = Row("Total", nodes, {key: getattr(analysis, key) for key in FIGURES})
        if by == "op":
            rows = _grouped(nodes, lambda node: node.op_type)
        elif by == "module":
            self.depth = depth or self._telling_depth()
            rows = self._modules(self.depth)
        else:
            rows = [_row(node.name, [node]) for node in nodes]
        unread = {key: size - _sum(row.figures[key] for row in rows) for key, size in self.total.figures.items()}
        if any(size != 0 for size in unread.values()):
            rows.append(Row("(weights that no node reads)", [], unread))
        self.unranked = rows

    @cached_property
    def rows(self) -> list[Row]:
        return sorted(self.unranked, key=lambda row: (-self.weight(row), -self.trial(row.figures["traffic"])))

    def weight(self, row: Row) -> int:
        return self.trial(row.figures[self.sort])

    def _modules(self, depth: int) -> list[Row]:
        return _grouped(self.total.nodes, lambda node: ".".join(node.module.split(".")[:depth]))

    def _telling_depth(self) -> int:
        """The least depth at which no module that could be opened holds over half of the total."""

        def can_tell_more(row: Row) -> bool:
            return 2 * self.weight(row) > self.weight(self.total) and any(n.module != row.name for n in row.nodes)

        return next(depth for depth in count(1) if not any(map(can_tell_more, self._modules(depth))))

    def remark(self) -> str:
        sizes = self.trial.remark(row.figures[self.sort] for row in self.rows)
        return f"by {FIGURES[self.sort].title} {sizes}".rstrip()

    def first(self, top: int | None) -> list[Row]:
        """The first rows, and one for all the others."""
        if top is None or len(self.rows) <= top:
            return self.rows
        rest = self.rows[top:]
        figures = {key: _sum(row.figures[key] for row in rest) for key in FIGURES}
        others = Row(f"({counted(len(rest), 'other')})", [node for row in rest for node in row.nodes], figures)
        return [*self.rows[:top], others]

    def draw(self, page: Page, rows: Sequence[Row]) -> None:
        """Numbers for the figures that have them. Of those that are formulas there is room for one, `sort`."""
        numeric = [key for key, figure in FIGURES.items() if all(figure.number(row.figures[key]) for row in rows)]
        if self.sort not in numeric:
            numeric = []
        elif page.width < _WIDE_ENOUGH_FOR_WEIGHTS:
            dropped = ("weight_bytes", "parameters") if self.by == "node" else ("weight_bytes",)
            numeric = [key for key in numeric if key not in dropped or key == self.sort]
        columns = [
            Column({"op": "Operator"}.get(self.by, self.by.title()), path=True),
            Column("Operator") if self.by == "node" else Column("Nodes", number=True),
            Column("Share", number=True),
            *(Column(FIGURES[key].title, number=True) for key in numeric),
            Column(FIGURES[self.sort].title, "cyan"),
        ]
        page.table(columns, [self._cells(row, numeric) for row in rows], has_total=rows[-1] is self.total)

    def _cells(self, row: Row, numeric: Sequence[str]) -> list[Cell]:
        is_one_node = len(row.nodes) == 1 and row.name == row.nodes[0].name
        return [
            row.name or "(no module)",
            f"{len(row.nodes):,}" if self.by != "node" else row.nodes[0].op_type if is_one_node else "",
            share(self.weight(row), self.weight(self.total)),
            *("-" if row.figures[key] == 0 else FIGURES[key].number(row.figures[key]) for key in numeric),
            "" if numeric else formula_cell(row.figures[self.sort], self.trial),
        ]
