"""The answer of `shapewise fit`."""

from __future__ import annotations

from shapewise.analysis.samples import TrialSizes
from shapewise.render.memory import bytes_cell, draw_what_ifs
from shapewise.render.page import Column, Page
from shapewise.render.summary import draw_title
from shapewise.results.fit import Fit
from shapewise.units import in_bytes


def draw_fit(page: Page, fit: Fit) -> None:
    sized, trial = fit.at_largest, TrialSizes(fit.at_largest)
    draw_title(page, fit.inner)
    draw_what_ifs(page, sized)
    reason = f"the model needs {' and '.join(conditions)}" if (conditions := fit.limited_by) else ""
    page.heading(_verdict(fit), reason, "bold green" if fit.fits else "bold red")
    rows = [("Weights", sized.weight_bytes), ("Peak", sized.peak_memory)]
    if has_total := isinstance(both := sized.weight_bytes + sized.peak_memory, int):
        rows.append(("Total", both))
    page.table([Column(), Column(style="cyan")], [(t, bytes_cell(n, trial)) for t, n in rows], has_total=has_total)
    if isinstance(made := sized.load_bytes, int) and 1000 * made > fit.memory:
        page.paragraph(f"Not counted: {in_bytes(made)} that a runtime makes from the weights at load.", "dim")


def _verdict(fit: Fit) -> str:
    limit = in_bytes(fit.memory)
    if fit.solve is None:
        return f"It fits in {limit}" if fit.fits else f"It does not fit in {limit}"
    if not fit.fits:
        return f"No {fit.solve} fits in {limit}"
    if fit.largest is None:
        return f"{fit.solve} has no limit in {limit}"
    return f"The largest {fit.solve} in {limit} is {fit.largest}"
