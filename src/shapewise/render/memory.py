"""The peak, what is live there, and the arena."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from shapewise.analysis import Analysis
from shapewise.cost.placeholders import placeholder
from shapewise.dims import Size, total
from shapewise.graph.dtypes import name_of
from shapewise.memory.lifetimes import Buffer
from shapewise.memory.plan import Plan
from shapewise.render.documents import common_document
from shapewise.render.figures import PEAK, formula_cell
from shapewise.render.page import Cell, Column, Page
from shapewise.render.summary import draw_gaps, draw_title
from shapewise.render.trial import Trial
from shapewise.render.units import counted, in_bytes, share

_ROWS = 8


class Live(NamedTuple):
    """One buffer at the peak, under the name of the tensor that was written into it."""

    name: str
    role: str
    shape: str
    nbytes: Size


def bytes_cell(nbytes: Size, trial: Trial, lines: int = 2) -> Cell:
    return PEAK.number(nbytes) or formula_cell(nbytes, trial, lines)


def what_if_document(analysis: Analysis) -> dict[str, Any]:
    what_if = analysis._derivation.what_if
    return {"dtype": what_if.float_type and name_of(what_if.float_type), "shared": dict(what_if.shared)}


def what_if_notes(analysis: Analysis) -> list[str]:
    dtype, shared = what_if_document(analysis).values()
    notes = [f"floats sized as {dtype}"] if dtype else []
    notes += [f"{counted(len(shared), 'output')} sharing an input's buffer"] if shared else []
    return notes


def draw_what_ifs(page: Page, analysis: Analysis) -> None:
    if notes := what_if_notes(analysis):
        page.paragraph(f"with {' and '.join(notes)}", "dim")


class MemoryView:
    def __init__(self, analysis: Analysis, plan: Plan | None) -> None:
        self.analysis, self.plan, self.trial = analysis, plan, Trial(analysis)
        profile, nodes = analysis._derivation.profile, analysis._trace.graph.nodes
        self.position = profile.position(lambda size: self.trial(analysis._figure(size)))
        self.node = nodes[self.position] if nodes else None
        self.live = [self._live(buffer) for buffer in profile.live_at(self.position)]
        if (inside := analysis._figure(profile.inside.get(self.position, 0))) != 0 and self.node:
            self.live.append(Live(self.node.name, "inside its body", "", inside))
        self.live.sort(key=lambda row: -self.trial(row.nbytes))
        buffer_of = profile.lifetimes.buffer_of
        inputs = {buffer_of[name] for name in analysis.inputs}
        self.input_bytes = self._sum(inputs)
        self.output_bytes = self._sum({buffer_of[name] for name in analysis.outputs if name in buffer_of} - inputs)

    def _nbytes(self, buffer: Buffer) -> Size:
        if buffer.nbytes is None:
            return placeholder("bytes", str(buffer.start))
        return self.analysis._figure(buffer.nbytes)

    def _sum(self, buffers: Iterable[Buffer]) -> Size:
        return total(map(self._nbytes, buffers))

    def _live(self, buffer: Buffer) -> Live:
        is_output = buffer.last == self.analysis._derivation.lifetimes.end
        role = "input" if buffer.pinned else "output" if is_output else ""
        return Live(buffer.names[0], role, repr(self.analysis._fact(buffer.names[0])), self._nbytes(buffer))

    def document(self) -> dict[str, Any]:
        return {
            **common_document(self.analysis),
            **what_if_document(self.analysis),
            "input_bytes": self.input_bytes,
            "output_bytes": self.output_bytes,
            "peak_node": self.node and self.node.name,
            "live": [{"name": row.name, "role": row.role or "intermediate", "nbytes": row.nbytes} for row in self.live],
            "gaps": self.analysis.gaps,
            **({"plan": self.plan.to_dict()} if self.plan else {}),
        }

    def draw(self, page: Page, *, every_row: bool) -> None:
        analysis = self.analysis
        draw_title(page, analysis)
        draw_what_ifs(page, analysis)
        figures = [
            ("Peak", analysis.peak_memory),
            ("  inputs", self.input_bytes),
            ("  outputs", self.output_bytes),
            ("Weights", analysis.weight_bytes),
            *([("  at load", analysis.load_bytes)] if analysis.load_bytes != 0 else []),
        ]
        if has_total := isinstance(both := analysis.weight_bytes + analysis.peak_memory, int):
            figures.append(("Weights + peak", both))
        page.heading("Memory", "inputs are live throughout, and outputs from their node on")
        rows = [(title, bytes_cell(nbytes, self.trial, lines=3)) for title, nbytes in figures]
        page.table([Column(), Column(style="cyan")], rows, has_total=has_total)
        self._draw_live(page, every_row)
        if self.plan:
            _draw_plan(page, self.plan, every_row)
        draw_gaps(page, analysis)

    def _draw_live(self, page: Page, every_row: bool) -> None:
        if self.node is None:
            return
        where = f"{self.node.name} ({self.node.op_type}), node {self.position + 1:,}"
        page.heading("Live at the peak", f"{where} {self.trial.remark([self.analysis.peak_memory])}".strip())
        shown = self.live if every_row or len(self.live) <= _ROWS + 1 else self.live[:_ROWS]
        if rest := self.live[len(shown) :]:
            shown = [*shown, Live(f"({len(rest):,} others)", "", "", total(row.nbytes for row in rest))]
        whole = sum(self.trial(row.nbytes) for row in self.live)
        numbers = all(isinstance(row.nbytes, int) for row in shown)
        columns = [Column("Tensor", path=True), Column(style="dim"), Column("Shape", "cyan")]
        columns += [Column("Share", number=True), Column("Bytes", number=numbers)]
        page.table(
            columns,
            [(*row[:3], share(self.trial(row.nbytes), whole), bytes_cell(row.nbytes, self.trial, 1)) for row in shown],
        )


def _draw_plan(page: Page, plan: Plan, every_row: bool) -> None:
    about = f"{plan.gap:.1%} above the peak, with offsets aligned to {plan.alignment}"
    page.heading(f"Arena of {in_bytes(plan.size)}", f"{plan.size:,} bytes, {about}")
    largest = set(sorted(plan.offsets, key=lambda name: -plan.nbytes[name])[: None if every_row else _ROWS])
    rows = [(name, f"{offset:,}", f"{plan.nbytes[name]:,}") for name, offset in plan.offsets.items() if name in largest]
    page.table([Column("Tensor", path=True), Column("Offset", number=True), Column("Bytes", number=True)], rows)
    if len(rows) < len(plan.offsets):
        page.paragraph(f"--all or --json lists all {len(plan.offsets):,} tensors", "dim")
