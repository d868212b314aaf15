"""Defects and notes, and what `reshape` changed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from shapewise.render.optimization import draw_verification
from shapewise.render.page import Column, Page
from shapewise.render.summary import draw_interface, draw_title
from shapewise.render.text import wrapped
from shapewise.results.lint import Finding, Lint
from shapewise.results.optimization import Optimization, Reshaping
from shapewise.units import counted

_HIDDEN = "onnxruntime's own optimisations may hide such a failure: the model then runs, and gives wrong values."
_REPAIRS = 8


def _by_problem(findings: Sequence[Finding]) -> dict[str, list[Finding]]:
    grouped: dict[str, list[Finding]] = {}
    for each in findings:
        grouped.setdefault(each.problem, []).append(each)
    return grouped


def draw_lint(page: Page, lint: Lint) -> None:
    draw_title(page, lint.inner)
    for problem, findings in _by_problem(lint.defects).items():
        page.heading("Defect", problem, "bold red")
        page.table([Column(path=True), Column()], [(each.node, partial(wrapped, each.cause)) for each in findings])
        page.paragraph(f"Remedy: {findings[0].remedy}.")
        if findings[0].kind == "pinned":
            page.paragraph(_HIDDEN, "dim")
    if lint.notes:
        page.heading("Notes", "these are no defects")
        rows = [(partial(wrapped, f"{x.problem}: {x.cause}" if x.cause else x.problem), x.node) for x in lint.notes]
        page.table([Column(), Column(style="dim", path=True)], rows)
    if lint.passed:
        page.heading("No defect found", "", "bold green")
    else:
        page.heading(
            counted(len(_by_problem(lint.defects)), "defect"), f"at {counted(len(lint.defects), 'node')}", "bold red"
        )


def draw_reshaping(page: Page, result: Optimization, reshaping: Reshaping) -> None:
    page.heading(result.before.source.name, f"{counted(len(reshaping.repairs), 'constant')} rewritten")
    rows = [(each.node, each.op_type, partial(wrapped, each.change)) for each in reshaping.repairs]
    page.table([Column(path=True), Column(style="dim"), Column()], rows[:_REPAIRS])
    if rows[_REPAIRS:]:
        page.paragraph(f"and {len(rows) - _REPAIRS:,} more, in --json", "dim")
    draw_interface(page, result.after)
    if requirements := result.after.requirements:
        page.heading("Requirements")
        page.table(
            [Column(), Column(style="dim", path=True)], [(partial(wrapped, str(x)), x.node) for x in requirements]
        )
    if reshaping.notes:
        page.heading("Notes", "", "bold yellow")
    for note in reshaping.notes:
        page.paragraph(f"{note[0].upper()}{note[1:]}.")
    if result.verification:
        draw_verification(page, result.verification)
