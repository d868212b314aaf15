"""The one screen that describes a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial

from shapewise.analysis import SizedModel
from shapewise.analysis.branches import Branch, branches_of
from shapewise.analysis.samples import TrialSizes
from shapewise.analysis.sizes import spelt
from shapewise.cost.placeholders import known_part
from shapewise.dims import Size, Substitution
from shapewise.render.breakdown import draw_groups, ranking
from shapewise.render.figures import FIGURES, PEAK, formula_cell
from shapewise.render.interface import tensor_rows
from shapewise.render.page import Cell, Column, Page
from shapewise.render.text import wrapped
from shapewise.results.breakdown import Breakdown
from shapewise.results.lint import Finding
from shapewise.units import counted, in_bytes

_OPERATORS = 5
_FINDINGS = 3


def draw_title(page: Page, analysis: SizedModel) -> None:
    facts = [counted(len(analysis.trace.steps), "node")]
    if sizes := analysis.sizes:
        facts.append(f"at {spelt(sizes)}")
    if analysis.symbols:
        facts.append("free: " + ", ".join(analysis.symbols))
    page.heading(analysis.source.name, "; ".join(facts))


def draw_interface(page: Page, analysis: SizedModel) -> None:
    for title, names in (("Inputs", analysis.inputs), ("Outputs", analysis.outputs)):
        if names:
            page.heading(title)
            rows = [(label, fact and partial(wrapped, fact)) for label, fact in tensor_rows(analysis, names)]
            page.table([Column(path=True), Column(style="cyan")], rows)


def draw_defects(page: Page, defects: Sequence[Finding]) -> None:
    first = {each.problem: each.node for each in reversed(defects)}
    items = [(problem, first[problem]) for problem in dict.fromkeys(each.problem for each in defects)]
    _draw_list(page, "Defects", items, "bold red", "shapewise lint has their causes and remedies")


def draw_summary(page: Page, analysis: SizedModel, general: SizedModel, defects: Sequence[Finding] = ()) -> None:
    """`general` is the same model with every symbol free: its formulas stand beside the numbers."""
    draw_title(page, analysis)
    draw_defects(page, defects)
    draw_interface(page, analysis)
    _draw_totals(page, analysis, general)
    for branch in branches_of(analysis):
        _draw_branch(page, branch)
    operators = Breakdown(analysis, "op")
    if costly := [row for row in operators.groups[:_OPERATORS] if operators.weight(row)]:
        page.heading("Costliest operators", ranking(operators))
        draw_groups(page, operators, costly)
    _draw_findings(page, analysis)


def _draw_totals(page: Page, analysis: SizedModel, general: SizedModel) -> None:
    trial, general_trial = TrialSizes(analysis), TrialSizes(general)
    figures = {**FIGURES, "peak_memory": PEAK}
    sizes = {key: getattr(analysis, key) for key in figures}
    all_numbers = all(figures[key].number(size) for key, size in sizes.items())
    rows: list[Sequence[Cell]] = []
    for key, size in sizes.items():
        figure, behind = figures[key], getattr(general, key)
        number = figure.number(size)
        if not all_numbers:  # formulas need the room of both columns
            rows.append((figure.title, "", number or formula_cell(size, trial, lines=2)))
        elif isinstance(known_part(behind), int) or not _explains(behind, size, analysis):
            exact = f"{size:,}{' bytes' * (figure.unit is in_bytes)}" if isinstance(size, int) and size > 999 else ""
            rows.append((figure.title, number, exact))
        else:
            rows.append((figure.title, number, formula_cell(behind, general_trial, lines=2)))
        at_load = getattr(analysis, figure.at_load) if figure.at_load else 0
        if 1000 * trial(at_load) > trial(size):  # a smaller share is left to --json
            about = "more, made from them once" if key == "weight_bytes" else "of these, done once"
            number = figure.number(at_load)
            detail = f"{number} {about}" if number else formula_cell(at_load, trial)
            rows.append(("  at load", *((number, about) if all_numbers and number else ("", detail))))
    page.heading("Totals")
    page.table([Column(), Column(style="bold", number=True), Column(style="cyan")], rows)


def draw_branch_title(page: Page, branch: Branch) -> None:
    page.heading(f"The {branch.name} branch alone", f"--value {branch.option}")
    if branch.model is None:
        page.paragraph("It cannot run at these sizes.", "yellow")


def _draw_branch(page: Page, branch: Branch) -> None:
    draw_branch_title(page, branch)
    if (model := branch.model) is not None:
        trial, rows = TrialSizes(model), list[Sequence[Cell]]()
        for figure, size in ((FIGURES["flops"], model.flops), (PEAK, model.peak_memory)):
            rows.append((figure.title, figure.number(size) or formula_cell(size, trial)))
        rows += [
            ("" if at else "Needs", partial(wrapped, str(x))) for at, x in enumerate(model.requirements[:_FINDINGS])
        ]
        page.table([Column(), Column(style="cyan")], rows)


def _explains(formula: Size, size: Size, analysis: SizedModel) -> bool:
    """A given value can pick a branch or settle a rank, and then the general formula is not the number's."""
    try:
        return known_part(Substitution(analysis.sizes)(formula)) == known_part(size)
    except ZeroDivisionError:
        return False


def _draw_findings(page: Page, analysis: SizedModel) -> None:
    _draw_list(page, "Requirements", [(str(each), each.node) for each in analysis.requirements])
    _draw_list(page, "Unknown sizes", [(str(each), each.node) for each in analysis.unknowns])
    draw_gaps(page, analysis)
    _draw_list(page, "Assumptions", [(each, "") for each in analysis.assumptions])
    _draw_list(page, "Conflicts", [(str(each), "") for each in analysis.conflicts], "bold yellow")


def draw_gaps(page: Page, analysis: SizedModel) -> None:
    """One line for each operator and reason."""
    kinds = Counter((gap.op_type, gap.reason) for gap in analysis.gaps)
    first = {(gap.op_type, gap.reason): gap.node for gap in reversed(analysis.gaps)}
    items = [(": ".join(kind), first[kind] if n == 1 else counted(n, "node")) for kind, n in kinds.items()]
    _draw_list(page, "Gaps", items, "bold yellow", f"{counted(kinds.total(), 'node')} not understood")


def _draw_list(page: Page, title: str, items: Sequence[tuple[str, str]], style: str = "bold", remark: str = "") -> None:
    """The first few findings, each beside the node that it comes from."""
    if not items:
        return
    hidden = len(items) - _FINDINGS
    page.heading(title, remark or (f"{len(items):,}" if hidden > 0 else ""), style)
    rows = [(partial(wrapped, text), node) for text, node in items[:_FINDINGS]]
    page.table([Column(), Column(style="dim", path=True)], rows)
    if hidden > 0:
        page.paragraph(f"and {hidden:,} more, in --json", "dim")
