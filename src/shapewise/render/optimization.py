"""What the optimiser did, and what that saves."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from shapewise.analysis.samples import SampleSizes
from shapewise.analysis.sizes import spelt
from shapewise.dims import Size, symbols_of
from shapewise.dims.expr.atoms import has_extremes
from shapewise.render.figures import COMPARED
from shapewise.render.notation import Notation
from shapewise.render.page import Cell, Column, Page
from shapewise.render.summary import draw_made_up
from shapewise.render.text import wrapped
from shapewise.results.diff.pairing import STAGES
from shapewise.results.optimization import SAVED, Miss, Optimization, RulesReport, Stages
from shapewise.results.pass_report import Section, grouped
from shapewise.rewrite.engine.registry import RewriteRule
from shapewise.runtime.verification import Verification
from shapewise.units import counted

_MISSES = 5
_STYLES = {"aside": "dim", "formula": "cyan"}


def draw_optimization(page: Page, result: Optimization, *, in_full: bool = False) -> None:
    page.heading(result.before.source.name, counted(sum(result.applied.values()), "rewrite"))
    if result.applied:
        page.heading("Applied")
        ranked = sorted(result.applied.items(), key=lambda each: (-each[1], each[0]))
        page.table([Column(), Column(number=True)], [(name, f"{count:,}") for name, count in ranked])
    draw_passes(page, result, in_full=in_full)


def draw_passes(page: Page, result: Optimization, *, in_full: bool) -> None:
    if result.skipped:
        page.heading("Skipped", "where they matched")
        page.table([Column(), Column()], [(name, partial(wrapped, why)) for name, why in result.skipped.items()])
    said: set[str] = set()  # two passes may need the same of the inputs
    for section in (each for report in result.reports for each in report.sections(result.after)):
        _draw(page, section._replace(notes=[note for note in section.notes if note not in said]))
        said.update(section.notes)
    rules = result.report(RulesReport) or RulesReport()
    if rules.corrected:
        page.heading("Corrected", "outputs whose declared shape was wrong", "bold yellow")
        rows = [(name, partial(wrapped, how)) for name, how in rules.corrected.items()]
        page.table([Column(path=True), Column()], rows)
    _draw_totals(page, result, in_full)
    if result.verification:
        draw_verification(page, result.verification)
    for name, misses in rules.misses.items():
        _draw_misses(page, name, result.applied.get(name, 0), misses)


def _draw(page: Page, section: Section) -> None:
    page.heading(section.title, section.remark, "bold yellow" if section.is_warning else "bold")
    kinds = [kind for _, kind in section.columns]
    columns = [
        Column(title, _STYLES.get(kind, ""), kind == "number", kind == "name") for title, kind in section.columns
    ]
    rows = [[partial(wrapped, x) if kind == "prose" else x for kind, x in zip(kinds, row)] for row in section.rows]
    page.table(columns, rows)
    for note in section.notes:
        page.paragraph(note, "dim")
    for warning in section.warnings:
        page.paragraph(warning, "yellow")


def _draw_totals(page: Page, result: Optimization, in_full: bool) -> None:
    """The totals as numbers, with each saving's formula where it is readable, which a difference of maxes is not."""
    sizes, formulas = result.sizes, result.stages(sized=False)
    sized = result.stages(sized=True) if sizes else formulas
    sample = SampleSizes(result.before.at(sizes) if sizes else result.before)
    sample_after = SampleSizes(result.after, {x: n for x, n in sample.sizes.items() if x in result.after.free})
    notation, rows = Notation(result.before, page.signs, in_full=in_full, near=sizes), list[Sequence[Cell]]()
    figures = [each for each in sized["before"].values() if each is not None]
    for key in SAVED:
        figure, (before, after), saved = COMPARED[key], _pair(sized, key), formulas["saved"][key]
        old, new = sample(before), (sample if symbols_of(after) <= result.before.free.keys() else sample_after)(after)
        gain = "unknown" if sized["saved"][key] is None else figure.unit(old - new) if old != new else "-"
        formula = "" if saved is None or has_extremes(saved) else notation.cell(saved)
        rows.append((figure.title, figure.label(before, old), figure.label(after, new), gain, formula))
    page.heading("Totals", "; ".join(filter(None, [f"at {spelt(sizes)}" if sizes else "", sample.remark(figures)])))
    numbers = (Column(title, number=True) for title in ("Before", "After", "Saved"))
    page.table([Column(), *numbers, Column(style="cyan")], rows)
    notation.draw_legend(page)
    draw_made_up(page, sample, figures)
    if in_full:
        cells = {(key, stage): notation.cell(x) for key in SAVED for stage, x in zip(STAGES, _pair(formulas, key))}
        rows = [(COMPARED[key].title, stage, cell) for (key, stage), cell in cells.items() if cell]
        if rows:
            page.heading("Formulas")
            page.table([Column(), Column(style="dim"), Column(style="cyan")], rows)


def _pair(stages: Stages, key: str) -> list[Size]:
    """Before and after."""
    return [size for stage in STAGES if (size := stages[stage][key]) is not None]


def _draw_misses(page: Page, rule: str, applied: int, misses: Sequence[Miss]) -> None:
    """Misses for one reason share a row."""
    page.heading(f"Nearest misses of {rule}", f"it applied {counted(applied, 'time')}")
    alike = list(grouped((miss.tensor, (miss.matched, miss.reason)) for miss in misses))[:_MISSES]
    rows = [(first, more, str(matched), partial(wrapped, reason)) for first, more, (matched, reason) in alike]
    if rows:
        page.table([Column("At", path=True), Column(style="dim"), Column("Matched", number=True), Column("Why")], rows)
    else:
        page.paragraph("No node is left at which it could start.")


def _closeness(error: float) -> str:
    return f"to within {error:.0e}" if error else "exactly"


def draw_verification(page: Page, verification: Verification, what: str = "the outputs") -> None:
    closeness = "to within the original's own noise" if verification.noise else _closeness(verification.error)
    title, style = ("Verified in part", "bold yellow") if verification.limits else ("Verified", "bold green")
    when = "before quantising, " if verification.is_of_float else ""
    page.heading(title, f"{when}{what} agree {closeness} in {counted(len(verification.runs), 'run')}", style)
    if verification.is_of_float:
        page.paragraph("The quantised model runs at the same sizes. Its error is given above.", "dim")
    if verification.noise:
        figures = f"They differ by {verification.error:.0e}, and rounding alone moves the original"
        page.paragraph(f"{figures} by {verification.noise:.0e}.", "dim")
    if (sharper := verification.unrounded_error) is not None:
        page.paragraph(f"With the activations of both kept in float, they agree {_closeness(sharper)}.", "dim")
    if (sharper := verification.pinned_error) is not None:
        page.paragraph(f"Between the nodes that magnify rounding, they agree {_closeness(sharper)}.", "dim")
    if verification.same_draws:
        page.paragraph("Both models got the same random draws.", "dim")
    for sizes in verification.runs:
        page.paragraph(spelt(sizes))
    for limit in verification.limits:
        page.paragraph(limit, "yellow")


def draw_rules(page: Page, rules: Sequence[RewriteRule]) -> None:
    def about(rule: RewriteRule) -> str:
        return (
            rule.about
            + " Cost decides." * rule.trades
            + " Rounds." * rule.rounds
            + (f" With --target {rule.target}." if rule.target else "" if rule.default else " Only when named.")
        )

    page.table([Column("Rule", "cyan"), Column("Does")], [(rule.name, partial(wrapped, about(rule))) for rule in rules])
