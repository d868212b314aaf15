"""What `shapewise check` found."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from shapewise.analysis.sizes import spelt
from shapewise.render.memory import draw_footprint
from shapewise.render.page import Column, Page
from shapewise.render.summary import draw_defects, draw_gaps, draw_title
from shapewise.render.text import wrapped
from shapewise.results.check import Check
from shapewise.results.lint import Finding
from shapewise.runtime.check import CheckedRun
from shapewise.units import counted

_DIFFERENCES = 5
_INPUTS_FAULT = "It refused an index that was made up, which says nothing about the formulas: give inputs with --value."
_EITHERS_FAULT = "A requirement is missing, or the made-up inputs do not suit the model: see --value."
_REASON_LENGTH = 240  # onnxruntime ends its message with what matters


def _where(run: CheckedRun) -> str:
    return ", ".join(filter(None, (run.branch, spelt(run.sizes))))


def _outcome(run: CheckedRun) -> str:
    if run.refusal is not None:
        return "onnxruntime refuses"
    counts = {"agree": run.agreed, "differ": len(run.differences), "have no shape to compare": len(run.unchecked)}
    return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count or what == "agree")


def draw_check(page: Page, check: Check, defects: Sequence[Finding] = ()) -> None:
    analysis, runs = check.inner, check.runs
    draw_title(page, analysis)
    page.heading("Tensors against onnxruntime")
    page.table([Column(), Column(style="cyan")], [(partial(wrapped, _where(run)), _outcome(run)) for run in runs])
    for run in runs:
        if run.refusal is not None:
            page.heading("Refused", f"at {_where(run)}", "bold red")
            page.paragraph(run.refusal[-_REASON_LENGTH:])
            page.paragraph(_INPUTS_FAULT if run.is_inputs_fault else _EITHERS_FAULT, "dim")
        elif run.differences:
            page.heading("Differences", f"at {_where(run)}", "bold red")
            columns = [Column("Tensor", path=True), Column("Formula", "cyan"), Column("Gives"), Column("onnxruntime")]
            page.table(columns, [(d.tensor, d.formula, d.derived, d.actual) for d in run.differences[:_DIFFERENCES]])
    if check.estimated and check.measured:
        draw_footprint(page, analysis, check.estimated, check.measured)
    draw_gaps(page, analysis)
    draw_defects(page, defects)
    if check.passed:
        left, compared = max(len(run.unchecked) + run.in_bodies for run in runs), max(run.agreed for run in runs)
        rest = f"; {compared:,} tensors were compared, and {left:,} could not be" if left else ""
        page.heading("Passed", f"no formula is wrong in {counted(len(runs), 'run')}{rest}", "bold green")
    elif all(run.passed or run.is_inputs_fault for run in runs):
        page.heading("Not checked", "the made-up inputs do not suit the model", "bold yellow")
    else:
        page.heading("Failed", "do not rely on the formulas for this model", "bold red")
