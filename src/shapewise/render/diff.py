"""The comparison of two models as a page."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

from shapewise.analysis.samples import SampleSizes
from shapewise.analysis.sizes import spelt
from shapewise.cost.placeholders import known_part
from shapewise.dims import Size, Substitution
from shapewise.dims.expr.atoms import has_extremes
from shapewise.dims.solver.conditions import all_of
from shapewise.errors import ShapeError
from shapewise.render.figures import COMPARED, PEAK, Figure
from shapewise.render.notation import Notation
from shapewise.render.page import UNLIMITED, Cell, Column, Page
from shapewise.render.text import wrapped
from shapewise.render.training.memory import PART_TITLES
from shapewise.render.training.settings import step_in_words
from shapewise.results.diff.changes import Change, Total, added
from shapewise.results.diff.pairing import STAGES, Pair
from shapewise.results.diff.result import Diff
from shapewise.results.training.memory import step_memory
from shapewise.units import counted

_ROWS = 12
_OF_TOTALS = [Column(), *(Column(title, number=True) for title in ("Before", "After", "Change", ""))]
_OUTCOMES = {True: ("Passed", "bold green"), False: ("Failed", "bold red"), None: ("Not decided", "bold yellow")}


def draw_diff(page: Page, diff: Diff, *, every_row: bool) -> None:
    _DiffPage(diff, every_row).draw(page)


class _DiffPage:
    def __init__(self, diff: Diff, every_row: bool) -> None:
        self.pair, self.verdicts, self.every_row = diff.inner, diff.limits, every_row
        self.changes, self.formulas, self.numbers = diff.changes, diff.formulas, diff.numbers
        self.diff = diff

    def draw(self, page: Page) -> None:
        pair = self.pair
        facts = [f"at {given}"] if (given := pair.given()) else []
        facts += [f"free: {', '.join(pair.symbols)}"] if pair.symbols else []
        is_one_name = pair.before.title == pair.after.title  # as two exports have
        titles = (side.general.source.title if is_one_name else side.title for side in pair)
        page.heading(" -> ".join(titles), "; ".join(facts))
        is_training = any(side.sized.source.step for side in pair)
        for stage, side in zip(STAGES, pair):
            if is_training:
                what = step_in_words(side.sized) if side.sized.source.step else "Inference."
                page.paragraph(f"{stage}: {what}")
            if side.region:
                page.paragraph(f"{stage}: the formulas hold where {all_of(side.region)}.", "yellow")
        self._draw_renamed(page)
        self._draw_changes(page)
        self._draw_totals(page)
        if all(side.sized.source.step for side in pair):
            self._draw_parts(page)
        if gaps := [(stage, side.sized.gaps) for stage, side in zip(STAGES, pair) if side.sized.gaps]:
            page.heading("Gaps", "nodes that were not understood", "bold yellow")
            for stage, found in gaps:
                kinds = ", ".join(dict.fromkeys(gap.op_type for gap in found))
                page.paragraph(f"{stage}: {counted(len(found), 'node')} ({kinds})")
        if self.diff.breaks:
            self._draw_breaks(page)
        if self.verdicts:
            self._draw_verdicts(page)

    def _section(self, page: Page, title: str, columns: Sequence[Column], rows: Sequence[Sequence[Cell]]) -> None:
        page.heading(title, "" if rows else "no change")
        shown = rows if self.every_row or len(rows) <= _ROWS + 1 else rows[:_ROWS]
        if shown:
            page.table(columns, shown)
        if len(shown) < len(rows):
            page.paragraph(f"--all shows all {len(rows):,} rows", "dim")

    def _draw_renamed(self, page: Page) -> None:
        in_both = set(self.pair.before.names.values()) & set(self.pair.after.names.values())
        rows = [
            (stage, f"{own} is {name}", "on the same input axes" if name in in_both else "its name is taken")
            for stage, names in self.pair.renamed.items()
            for own, name in names.items()
        ]
        if rows:
            self._section(page, "Matched symbols", [Column(style="dim"), Column(), Column(style="dim")], rows)

    def _draw_changes(self, page: Page) -> None:
        changes = self.changes
        rows: list[Sequence[Cell]] = [
            *(_row("opset", each.name or "ai.onnx", each) for each in changes.opsets),
            *((kind, "", "in another order") for kind in changes.reordered),
            *(_row("input", each.name, each) for each in changes.inputs),
            *(_row("output", each.name, each) for each in changes.outputs),
        ]
        self._section(page, "Interface", [Column(style="dim"), Column(path=True), Column(style="cyan")], rows)
        rows = [(kind, partial(wrapped, text)) for kind, texts in changes.requirements.items() for text in texts]
        self._section(page, "Requirements", [Column(style="dim"), Column()], rows)
        rows = [(each.name, f"{each.before:,}", f"{each.after:,}", f"{added(each):+,}") for each in changes.operators]
        numbers = [Column(title, number=True) for title in ("Before", "After", "Change")]
        self._section(page, "Operators", [Column("Operator"), *numbers], rows)

    def _draw_totals(self, page: Page) -> None:
        sizes = _sample_sizes(self.pair)
        put, rows = Substitution(sizes), list[Sequence[Cell]]()
        for key, each in self.numbers.items():
            figure, total = (
                COMPARED[key],
                Total(put(each.before), put(each.after), None if each.change is None else put(each.change)),
            )
            if _is_settled(total):
                rows.append(_row_of_total(figure.title, figure, total))
        page.heading("Totals", self._remark(sizes))
        page.table(_OF_TOTALS, rows)
        near = {**self.pair.after.sizes, **self.pair.before.sizes, **sizes}
        notation, rows = Notation(self.pair.before.general, page.signs, in_full=self.every_row, near=near), []
        for key, general in self.formulas.items():
            total = general if _is_settled(self.numbers[key]) else self.numbers[key]
            if not _is_settled(total):
                rows += _formula_rows(COMPARED[key], total, notation)
        if rows:
            page.heading("Formulas")
            page.table([Column(), Column(style="dim"), Column(style="cyan")], rows)
            notation.draw_legend(page)

    def _draw_parts(self, page: Page) -> None:
        sizes = _sample_sizes(self.pair)
        models = [side.at(sizes).sized for side in self.pair]
        before, after = (
            {PART_TITLES[part]: SampleSizes(model)(size) for part, size in memory.parts.items()}
            for model in models
            if (memory := step_memory(model))
        )
        for parts in (before, after):
            parts["Tensors"] = sum(parts.values())
        rows = [
            _row_of_total(title, PEAK, Total(old, after[title], after[title] - old)) for title, old in before.items()
        ]
        page.heading("Memory at the peak", self._remark(sizes))
        page.table(_OF_TOTALS, rows, has_total=True)

    def _remark(self, sizes: Mapping[str, int]) -> str:
        made_up = (SampleSizes(x.sized).made_up([x.sized.flops, x.sized.peak_memory]) for x in self.pair)
        named = {name: sizes[name] for name in chain(self.pair.symbols, *made_up) if name in sizes}
        return f"at sample sizes {spelt(named)}" if named else ""

    def _draw_breaks(self, page: Page) -> None:
        rows = [
            (each.kind, each.name, partial(wrapped, each.what + ("" if each.is_proved else " (this may be no change)")))
            for each in self.diff.breaks
        ]
        title = "Breaks callers" if any(each.is_proved for each in self.diff.breaks) else "May break callers"
        self._section(page, title, [Column(style="dim"), Column(path=True), Column(style="yellow")], rows)

    def _draw_verdicts(self, page: Page) -> None:
        title, style = _OUTCOMES[self.diff.passed]
        page.heading(title, style=style)
        rows = []
        if self.diff.guards_interface and self.diff.breaks:
            verb = "breaks" if any(each.is_proved for each in self.diff.breaks) else "may break"
            rows.append(("Interface", "", f"{verb} callers: --ignore-interface allows that"))
        for verdict in self.verdicts:
            total, limit = self.numbers[verdict.figure], f"{verdict.limit:g}%"
            if verdict.passed is None:
                said = f"may be above {limit}: " + ("it depends on the sizes" if verdict.needs else "not all is known")
            else:
                always = "" if isinstance(known_part(total.before + total.after), int) else " at every size"
                said = f"{'within' if verdict.passed else 'above'} {limit}{always}"
            rows.append((COMPARED[verdict.figure].title, total.growth(), said))
        page.table([Column(), Column(number=True), Column()], rows)


def _sample_sizes(pair: Pair) -> dict[str, int]:
    """By their shared names. There are none where each model refuses those of the other."""
    for first in pair:
        preferred = {first.names.get(own, own): size for own, size in SampleSizes(first.sized).sizes.items()}
        with suppress(ShapeError):
            sizes: dict[str, int] = {}
            for side in pair:
                given = {
                    own: preferred[shared]
                    for own in side.sized.symbols
                    if (shared := side.names.get(own, own)) in preferred
                }
                sizes = {side.names.get(x, x): n for x, n in SampleSizes(side.sized, given).sizes.items()} | sizes
            return sizes
    return {}


def _row_of_total(title: str, figure: Figure, total: Total) -> Sequence[Cell]:
    change = total.change
    amount = f"{'+' * (change > 0)}{figure.unit(change)}" if isinstance(change, int) and change else ""
    return title, *map(figure.number, (total.before, total.after)), amount, total.growth()


def _is_settled(total: Total) -> bool:
    return all(isinstance(known_part(size), int) for size in (total.before, total.after))


def _formula_rows(figure: Figure, total: Total, notation: Notation) -> list[Sequence[Cell]]:
    def cell(size: Size) -> Cell:
        return figure.number(size) or partial(wrapped, notation.text(size), most=UNLIMITED)

    if total.before == total.after:
        return [(figure.title, "both", cell(total.before))]
    # A difference of two maxes is no clearer than the two lines above it.
    change = [] if total.change is None or has_extremes(total.change) else [("", "change", cell(total.change))]
    return [(figure.title, "before", cell(total.before)), ("", "after", cell(total.after)), *change]


def _row(kind: str, name: str, change: Change[Any]) -> Sequence[Cell]:
    if change.before is None or change.after is None:
        text = f"added: {change.after}" if change.before is None else f"removed: {change.before}"
    else:
        text = f"{change.before} -> {change.after}"
    return kind, name, partial(wrapped, text)
