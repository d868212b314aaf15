"""Defects and notes, and what `reshape` changed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from shapewise.render.notation import Notation
from shapewise.render.optimization import draw_verification
from shapewise.render.page import Column, Page
from shapewise.render.summary import draw_gaps, draw_interface, draw_title
from shapewise.render.text import wrapped
from shapewise.render.wording import note_in_words, worded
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
        notes = (note_in_words(lint.inner, each) for each in lint.notes)
        rows = [(partial(wrapped, f"{x.problem}: {x.cause}" if x.cause else x.problem), x.node) for x in notes]
        page.table([Column(), Column(style="dim", path=True)], rows)
    draw_gaps(page, lint.inner)
    if lint.passed and lint.gaps:
        page.heading("No defect found", "in the nodes that were understood", "bold yellow")
    elif lint.passed:
        page.heading("No defect found", "", "bold green")
    else:
        page.heading(
            counted(len(_by_problem(lint.defects)), "defect"), f"at {counted(len(lint.defects), 'node')}", "bold red"
        )


def draw_reshaping(page: Page, result: Optimization, reshaping: Reshaping, *, in_full: bool = False) -> None:
    page.heading(result.before.source.name, f"{counted(len(reshaping.repairs), 'constant')} rewritten")
    rows = [(each.node, each.op_type, partial(wrapped, each.change)) for each in reshaping.repairs]
    page.table([Column(path=True), Column(style="dim"), Column()], rows if in_full else rows[:_REPAIRS])
    if rows[_REPAIRS:] and not in_full:
        page.paragraph(f"and {len(rows) - _REPAIRS:,} more, which --all shows", "dim")
    if reshaping.settled:
        page.heading("Settled by you", "the file's metadata lists these too", "bold yellow")
        words = [
            (x.node, f"--{x.choice}", partial(wrapped, f"it {x.constant}: {x.outcome}")) for x in reshaping.settled
        ]
        page.table([Column(path=True), Column(style="dim"), Column()], words)
    notation = Notation(result.after, page.signs, in_full=in_full)
    draw_interface(page, result.after, notation, in_full=in_full)
    notation.draw_legend(page)
    if requirements := result.after.requirements:
        page.heading("Requirements")
        needs = [(partial(wrapped, worded(result.after, x)), x.node) for x in requirements]
        page.table([Column(), Column(style="dim", path=True)], needs)
    if reshaping.notes:
        page.heading("Notes", "", "bold yellow")
    for note in reshaping.notes:
        page.paragraph(f"{note[0].upper()}{note[1:]}.")
    if result.verification:
        draw_verification(page, result.verification)
