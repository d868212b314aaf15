"""The answer of `shapewise fit`."""

from __future__ import annotations

from typing import Any

from shapewise.analysis import Analysis
from shapewise.analysis.fitting import require_settled
from shapewise.errors import ShapeError
from shapewise.render.documents import common_document
from shapewise.render.memory import bytes_cell, draw_what_ifs, what_if_document
from shapewise.render.page import Column, Page
from shapewise.render.summary import draw_title
from shapewise.render.trial import Trial
from shapewise.render.units import in_bytes

_AMPLE = 2**70


class Fit:
    def __init__(self, analysis: Analysis, symbol: str | None, limit: int) -> None:
        self.analysis = self.sized = analysis
        self.symbol = analysis.symbols[0] if symbol is None and len(analysis.symbols) == 1 else symbol
        self.limit = limit
        self.largest: int | None = None
        if self.symbol is None:
            needed = analysis.weight_bytes + analysis.peak_memory
            require_settled(needed, "without --solve, the answer")
            self.fits = needed <= limit
            return
        try:
            self.largest, self.fits = analysis.largest(self.symbol, limit), True
        except ShapeError:
            self.fits = False
        if self.largest is not None:
            self.sized = analysis.at({self.symbol: self.largest})

    def document(self) -> dict[str, Any]:
        answer = {"memory": self.limit, "solve": self.symbol, "fits": self.fits, "largest": self.largest}
        return {**common_document(self.sized), **what_if_document(self.sized), **answer}

    def draw(self, page: Page) -> None:
        sized, trial = self.sized, Trial(self.sized)
        draw_title(page, self.analysis)
        draw_what_ifs(page, sized)
        page.heading(self._verdict(), self._reason(), "bold green" if self.fits else "bold red")
        rows = [("Weights", sized.weight_bytes), ("Peak", sized.peak_memory)]
        if has_total := isinstance(both := sized.weight_bytes + sized.peak_memory, int):
            rows.append(("Total", both))
        page.table([Column(), Column(style="cyan")], [(t, bytes_cell(n, trial)) for t, n in rows], has_total=has_total)
        if isinstance(made := sized.load_bytes, int) and 1000 * made > self.limit:
            page.paragraph(f"Not counted: {in_bytes(made)} that a runtime makes from the weights at load.", "dim")

    def _verdict(self) -> str:
        limit = in_bytes(self.limit)
        if self.symbol is None:
            return f"It fits in {limit}" if self.fits else f"It does not fit in {limit}"
        if not self.fits:
            return f"No {self.symbol} fits in {limit}"
        if self.largest is None:
            return f"{self.symbol} has no limit in {limit}"
        return f"The largest {self.symbol} in {limit} is {self.largest}"

    def _reason(self) -> str:
        """Names the requirement, where that and not the memory keeps larger sizes out."""
        if self.symbol is None or self.largest is None:
            return ""
        binding = [str(each) for each in self.analysis.requirements if self.symbol in each.condition]
        if binding and self.analysis.largest(self.symbol, _AMPLE) == self.largest:
            return f"the model needs {' and '.join(binding)}"
        return ""
