"""What the optimiser did, and what that saves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from shapewise.analysis import Analysis
from shapewise.analysis.sizes import spelt
from shapewise.cost.placeholders import known_part
from shapewise.dims import Size, symbols_of
from shapewise.render.diff.changes import COMPARED, figure_of
from shapewise.render.figures import formula_cell
from shapewise.render.page import Cell, Column, Page
from shapewise.render.text import wrapped
from shapewise.render.trial import Trial
from shapewise.render.units import counted
from shapewise.rewrite import Optimized, RewriteRule
from shapewise.runtime.verification import Verification

_Stages: TypeAlias = dict[str, dict[str, Size | None]]  # before, after and saved, each by figure

_FIGURES = {key: COMPARED[key] for key in ("nodes", "flops", "traffic", "peak_memory", "weight_bytes")}


def _figures(analysis: Analysis, sizes: Mapping[str, Size]) -> dict[str, Size]:
    sized = analysis.at({name: size for name, size in sizes.items() if name in analysis._free}) if sizes else analysis
    return {key: figure_of(sized, key) for key in _FIGURES}


def _stages(result: Optimized, sizes: Mapping[str, Size]) -> _Stages:
    """What is saved is None where the result has an unknown of its own, as every unknown cost is."""
    before, after = _figures(result.before, sizes), _figures(result.after, sizes)
    shared = set(result.before._free)
    known = {key for key in _FIGURES if known_part(before[key]) == before[key] and symbols_of(after[key]) <= shared}
    saved = {key: before[key] - after[key] if key in known else None for key in _FIGURES}
    return {"before": {**before}, "after": {**after}, "saved": saved}


def optimization_document(result: Optimized, sizes: Mapping[str, Size]) -> dict[str, Any]:
    return {
        "model": result.before._program.source.name,
        "symbols": result.before.symbols,
        "sizes": dict(sizes),
        "applied": result.applied,
        "skipped": result.skipped,
        "corrected": result.corrected,
        **_stages(result, {}),
        "at": _stages(result, sizes) if sizes else None,
        "gaps": result.before.gaps,
        "verification": result.verification,
    }


def draw_optimization(page: Page, result: Optimized, sizes: Mapping[str, Size]) -> None:
    formulas = _stages(result, {})
    numbers = _stages(result, sizes) if sizes else formulas
    page.heading(result.before._program.source.name, counted(sum(result.applied.values()), "rewrite"))
    if result.applied:
        page.heading("Applied")
        ranked = sorted(result.applied.items(), key=lambda each: (-each[1], each[0]))
        page.table([Column(), Column(number=True)], [(name, f"{count:,}") for name, count in ranked])
    if result.skipped:
        page.heading("Skipped", "where they matched")
        page.table([Column(), Column()], [(name, partial(wrapped, why)) for name, why in result.skipped.items()])
    if result.corrected:
        page.heading("Corrected", "outputs whose declared shape was wrong", "bold yellow")
        page.table(
            [Column(path=True), Column()], [(name, partial(wrapped, how)) for name, how in result.corrected.items()]
        )
    page.heading("Totals", f"numbers at {spelt(sizes)}" if sizes else "")
    trial, rows = Trial(result.before), list[Sequence[Cell]]()
    for key, figure in _FIGURES.items():
        stages = ["unchanged"] if formulas["saved"][key] == 0 else list(formulas)
        for at, stage in enumerate(stages):
            formula, number = (each.get(stage, each["before"])[key] for each in (formulas, numbers))
            cell = "" if formula is None or isinstance(formula, int) else formula_cell(formula, trial, 2)
            shown = "unknown" if number is None else figure.number(number)
            rows.append(("" if at else figure.title, stage, shown, cell))
    page.table([Column(), Column(style="dim"), Column(number=True), Column(style="cyan")], rows)
    if result.verification:
        _draw_verification(page, result.verification)


def _draw_verification(page: Page, verification: Verification) -> None:
    closeness = f"to within {verification.error:.0e}" if verification.error else "exactly"
    title, style = ("Verified in part", "bold yellow") if verification.limits else ("Verified", "bold green")
    page.heading(title, f"the outputs agree {closeness} in {counted(len(verification.runs), 'run')}", style)
    for sizes in verification.runs:
        page.paragraph(spelt(sizes))
    for limit in verification.limits:
        page.paragraph(limit, "yellow")


def rules_document(rules: Sequence[RewriteRule]) -> dict[str, Any]:
    keys = ("name", "about", "op_types", "trades", "default", "exact")
    return {"rules": [{key: getattr(rule, key) for key in keys} for rule in rules]}


def draw_rules(page: Page, rules: Sequence[RewriteRule]) -> None:
    def about(rule: RewriteRule) -> str:
        return (
            rule.about
            + " Cost decides." * rule.trades
            + " Rounds." * rule.rounds
            + " Only when named." * (not rule.default)
        )

    page.table([Column("Rule", "cyan"), Column("Does")], [(rule.name, partial(wrapped, about(rule))) for rule in rules])
