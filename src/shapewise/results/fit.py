"""Whether a model fits in an amount of memory, and up to what size."""

from __future__ import annotations

from typing import Any

from shapewise.analysis import SizedModel
from shapewise.analysis.fitting import require_settled
from shapewise.errors import ShapeError
from shapewise.results.documents import document, totals_of, what_ifs_of

_AMPLE = 2**70


class Fit:
    """`largest` is the size of `solve`. It is None where nothing fits, where there is no limit, or without a symbol."""

    def __init__(self, model: SizedModel, memory: int, solve: str | None) -> None:
        self.inner = self.at_largest = model
        self.solve = model.symbols[0] if solve is None and len(model.symbols) == 1 else solve
        self.memory = memory
        self.largest: int | None = None
        if self.solve is None:
            needed = model.weight_bytes + model.peak_memory
            require_settled(needed, "without --solve, the answer")
            self.fits = needed <= memory
            return
        try:
            self.largest, self.fits = model.largest(self.solve, memory), True
        except ShapeError:
            self.fits = False
        if self.largest is not None:
            self.at_largest = model.at({self.solve: self.largest})

    def __repr__(self) -> str:
        return f"<Fit in {self.memory:,} bytes: fits={self.fits}, solve={self.solve!r}, largest={self.largest}>"

    @property
    def limited_by(self) -> list[str]:
        """The requirements on the symbol, where they and not the memory keep larger sizes out."""
        if self.solve is None or self.largest is None:
            return []
        conditions = [str(each) for each in self.inner.requirements if self.solve in each.condition]
        return conditions if conditions and self.inner.largest(self.solve, _AMPLE) == self.largest else []

    def to_dict(self) -> dict[str, Any]:
        answer = {key: getattr(self, key) for key in ("memory", "solve", "fits", "largest")}
        return document({**totals_of(self.at_largest), **what_ifs_of(self.inner), **answer})
