"""What was exported, how it compares with torch, and what the optimiser then did."""

from __future__ import annotations

from shapewise.analysis.sizes import spelt
from shapewise.render.notation import Notation
from shapewise.render.optimization import draw_passes, draw_verification
from shapewise.render.page import Page
from shapewise.render.summary import draw_interface
from shapewise.results.export import ExportReport
from shapewise.results.optimization import Optimization
from shapewise.units import counted


def draw_export(page: Page, result: Optimization, *, in_full: bool = False) -> None:
    report = result.report(ExportReport)
    assert report is not None
    fixed = f", fixed at {spelt(report.fixed)}" if report.fixed else ""
    page.heading(result.before.source.name, report.architecture + fixed)
    for warning in report.warnings:
        page.paragraph(f"{warning}.", "yellow")
    notation = Notation(result.after, page.signs, in_full=in_full)
    draw_interface(page, result.after, notation, in_full=in_full)
    notation.draw_legend(page)
    if report.findings:
        page.heading("Limits")
        for finding in report.findings:
            page.paragraph(finding)
    if report.verification:
        draw_verification(page, report.verification, "torch and the export")
    page.heading("Optimised", counted(sum(result.applied.values()), "rewrite"))
    draw_passes(page, result, in_full=in_full)
