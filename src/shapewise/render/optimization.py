"""What the optimiser did, and what that saves."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from shapewise.analysis.samples import TrialSizes
from shapewise.analysis.sizes import spelt
from shapewise.dims import Size, symbols_of
from shapewise.dims.expr.ranges import has_extremes
from shapewise.render.figures import COMPARED
from shapewise.render.notation import Notation
from shapewise.render.page import Cell, Column, Page
from shapewise.render.summary import draw_made_up
from shapewise.render.text import wrapped
from shapewise.results.diff.pairing import STAGES
from shapewise.results.optimization import SAVED, Miss, Optimization, Splitting, Stages
from shapewise.rewrite.engine.registry import RewriteRule
from shapewise.runtime.verification import Verification
from shapewise.units import counted, in_bytes

_MISSES = 5


def draw_optimization(page: Page, result: Optimization, *, in_full: bool = False) -> None:
    page.heading(result.before.source.name, counted(sum(result.applied.values()), "rewrite"))
    if result.applied:
        page.heading("Applied")
        ranked = sorted(result.applied.items(), key=lambda each: (-each[1], each[0]))
        page.table([Column(), Column(number=True)], [(name, f"{count:,}") for name, count in ranked])
    if result.skipped:
        page.heading("Skipped", "where they matched")
        page.table([Column(), Column()], [(name, partial(wrapped, why)) for name, why in result.skipped.items()])
    _draw_attention(page, result)
    if result.last_token:
        shape = result.after.fact(result.last_token)
        page.heading("Last token", f"{result.last_token} is now {shape!r}, with the last position alone", "bold yellow")
        page.paragraph(f"Axis {result.token_axis} was cut. The batch and the sequence must not be empty.", "dim")
    if result.splitting:
        _draw_splitting(page, result.splitting)
    if result.corrected:
        page.heading("Corrected", "outputs whose declared shape was wrong", "bold yellow")
        page.table(
            [Column(path=True), Column()], [(name, partial(wrapped, how)) for name, how in result.corrected.items()]
        )
    _draw_totals(page, result, in_full)
    if result.verification:
        draw_verification(page, result.verification)
    for name, misses in result.misses.items():
        _draw_misses(page, name, result.applied.get(name, 0), misses)


def _draw_totals(page: Page, result: Optimization, in_full: bool) -> None:
    """Numbers, and the formula of each saving that has a plain one: one max less another says nothing."""
    sizes, formulas = result.sizes, result.stages(sized=False)
    sized = result.stages(sized=True) if sizes else formulas
    trial = TrialSizes(result.before.at(sizes) if sizes else result.before)
    trial_after = TrialSizes(result.after, {x: n for x, n in trial.sizes.items() if x in result.after.free})
    notation, rows = Notation(result.before, page.signs, in_full=in_full, near=sizes), list[Sequence[Cell]]()
    figures = [each for each in sized["before"].values() if each is not None]
    for key in SAVED:
        figure, (before, after), saved = COMPARED[key], _pair(sized, key), formulas["saved"][key]
        old, new = trial(before), (trial if symbols_of(after) <= result.before.free.keys() else trial_after)(after)
        gain = "unknown" if sized["saved"][key] is None else figure.unit(old - new) if old != new else "-"
        formula = "" if saved is None or has_extremes(saved) else notation.cell(saved)
        rows.append((figure.title, figure.label(before, old), figure.label(after, new), gain, formula))
    page.heading("Totals", "; ".join(filter(None, [f"at {spelt(sizes)}" if sizes else "", trial.remark(figures)])))
    numbers = (Column(title, number=True) for title in ("Before", "After", "Saved"))
    page.table([Column(), *numbers, Column(style="cyan")], rows)
    notation.draw_legend(page)
    draw_made_up(page, trial, figures)
    if in_full:
        cells = {(key, stage): notation.cell(x) for key in SAVED for stage, x in zip(STAGES, _pair(formulas, key))}
        rows = [(COMPARED[key].title, stage, cell) for (key, stage), cell in cells.items() if cell]
        if rows:
            page.heading("Formulas")
            page.table([Column(), Column(style="dim"), Column(style="cyan")], rows)


def _pair(stages: Stages, key: str) -> list[Size]:
    """Before and after."""
    return [size for stage in STAGES if (size := stages[stage][key]) is not None]


def _draw_attention(page: Page, result: Optimization) -> None:
    """Blocks that were left for one reason share a row."""
    fused, left = result.attention.fused, result.attention.left
    if not (fused or left):
        return
    page.heading("Attention", f"{fused:,} of {counted(fused + len(left), 'block')} fused")
    alike: dict[str, list[str]] = {}
    for block in left:
        alike.setdefault(block.reason, []).append(block.node)
    rows = [(nodes[0], _more(nodes), partial(wrapped, reason)) for reason, nodes in alike.items()]
    page.table([Column(path=True), Column(style="dim"), Column()], rows)
    if nonempty := result.attention.nonempty:
        page.paragraph(f"The result needs {' and '.join(nonempty)} to be at least 1.", "dim")
    if masks := result.attention.all_ones:
        page.paragraph(f"It fails unless {' and '.join(masks)} {'are' if masks[1:] else 'is'} all ones.", "yellow")
    elif result.options["no_padding"]:
        page.paragraph("No input is a padding mask of a fused block, so --no-padding changed nothing.", "dim")


def _draw_splitting(page: Page, splitting: Splitting) -> None:
    """Regions that are split alike share a row."""
    how = f"with {counted(len(splitting.regions), 'region')} in pieces" if splitting.regions else "with nothing split"
    what = "weights and peak take" if splitting.budget.weights else "the peak takes"
    page.heading(f"It fits in {in_bytes(splitting.budget.usable)}", f"{how}, {what} {in_bytes(splitting.needed)}")
    alike: dict[tuple[str, int, int], list[str]] = {}
    for region in splitting.regions:
        alike.setdefault((str(region.along), region.pieces, region.longest), []).append(region.tensor)
    rows = [(names[0], _more(names), along, f"{count:,}", f"{rows:,}") for (along, count, rows), names in alike.items()]
    numbers = [Column(title, number=True) for title in ("Pieces", "Of at most")]
    page.table([Column("Region of", path=True), Column(style="dim"), Column("Along", "cyan"), *numbers], rows)
    if splitting.nonempty:
        page.paragraph(f"The result needs {' and '.join(splitting.nonempty)} to be at least 1.", "dim")


def _more(places: Sequence[str]) -> str:
    return f"+{len(places) - 1:,}" if places[1:] else ""


def _draw_misses(page: Page, rule: str, applied: int, misses: Sequence[Miss]) -> None:
    """Misses for one reason share a row."""
    page.heading(f"Nearest misses of {rule}", f"it applied {counted(applied, 'time')}")
    alike: dict[tuple[int, str], list[str]] = {}
    for miss in misses:
        alike.setdefault((miss.matched, miss.reason), []).append(miss.tensor)
    rows = [
        (tensors[0], _more(tensors), str(matched), partial(wrapped, reason))
        for (matched, reason), tensors in list(alike.items())[:_MISSES]
    ]
    if rows:
        page.table([Column("At", path=True), Column(style="dim"), Column("Matched", number=True), Column("Why")], rows)
    else:
        page.paragraph("No node is left at which it could start.")


def draw_verification(page: Page, verification: Verification) -> None:
    closeness = f"to within {verification.error:.0e}" if verification.error else "exactly"
    title, style = ("Verified in part", "bold yellow") if verification.limits else ("Verified", "bold green")
    page.heading(title, f"the outputs agree {closeness} in {counted(len(verification.runs), 'run')}", style)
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
            + (f" With --target {rule.target}." if rule.target else " Only when named." * (not rule.default))
        )

    page.table([Column("Rule", "cyan"), Column("Does")], [(rule.name, partial(wrapped, about(rule))) for rule in rules])
