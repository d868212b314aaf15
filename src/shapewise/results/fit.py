"""Whether a model fits in an amount of memory, and up to what size."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from shapewise.analysis import Requirement, SizedModel
from shapewise.analysis.derivation import WhatIf
from shapewise.analysis.fitting import require_settled
from shapewise.analysis.followers import followers
from shapewise.dims import Size, Substitution, gt, simplify, symbols_of
from shapewise.dims.solver.regions import is_empty
from shapewise.errors import ShapeError, UsageError
from shapewise.memory.budget import Budget
from shapewise.results.documents import document, totals_of, what_ifs_of
from shapewise.results.footprint import Footprint, footprint_of

_AMPLE = 2**70


class Fit:
    """`largest` is the size of `solve`. It is None where nothing fits, where there is no limit, or without a symbol.

    With a `runtime`, the answer goes by the upper end of its estimate. A free size that goes with others, as a
    decoder's total length does, follows them.
    """

    def __init__(
        self,
        model: SizedModel,
        budget: Budget,
        solve: str | None,
        runtime: str | None,
        least_in_pieces: Callable[[SizedModel, Budget], int | None],
    ) -> None:
        self.budget, self.memory, self._runtime, self._least_with_tiling = (
            budget,
            budget.memory,
            runtime,
            least_in_pieces,
        )
        if len(model.symbols) > 1 and symbols_of(self.needed_by(model)) - {solve}:
            following = {name: size for name, size in followers(model).items() if name != solve}
            model = model.at(following) if following else model
        self.inner = self.at_largest = model
        self.solve = model.symbols[0] if solve is None and len(model.symbols) == 1 else solve
        self.largest: int | None = None
        if self.solve is None:
            require_settled(needed := self.needed_by(model), "without --solve, the answer")
            self.fits = needed <= budget.usable and not model.is_past_stated_limit
            return
        try:
            self.largest, self.fits = model.largest(self.solve, budget.usable, self.needed_by), True
        except ShapeError:
            self.fits = False
        if self.largest is not None:
            self.at_largest = model.at({self.solve: self.largest})

    def needed_by(self, model: SizedModel) -> Size:
        """The bytes that count against the budget."""
        if self._runtime is None:
            return model.peak_memory + (model.weight_bytes if self.budget.weights else 0)
        footprint = footprint_of(model, self._runtime)
        return (
            footprint.at_most if self.budget.weights else footprint.session - model.weight_bytes + footprint.rise_high
        )

    @property
    def runtime(self) -> Footprint | None:
        return None if self._runtime is None else footprint_of(self.at_largest, self._runtime)

    @cached_property
    def in_pieces(self) -> int | None:
        """Where it does not fit: the bytes that `optimize` with this budget gets to, or the least that it can reach.

        It is for a size of 1 where a symbol is solved for, and None where that was not tried.
        """
        if self.fits or self._runtime or self.inner.derivation.what_if != WhatIf() or not self.inner.source.is_onnx:
            return None
        with suppress(ShapeError, UsageError):
            return self._least_with_tiling(self.inner.at({self.solve: 1}) if self.solve else self.inner, self.budget)
        return None

    def __repr__(self) -> str:
        return f"<Fit in {self.memory:,} bytes: fits={self.fits}, solve={self.solve!r}, largest={self.largest}>"

    @property
    def limited_by(self) -> list[str]:
        """The requirements on the symbol, where they and not the memory keep larger sizes out."""
        return list(map(str, self.limits))

    @property
    def limits(self) -> list[Requirement]:
        """`limited_by` as objects. A limit that a checkpoint states has no node."""
        if self.solve is None or self.largest is None:
            return []
        one_more = Substitution({self.solve: self.largest + 1})
        for condition, _ in simplify(self.inner.stated_limits):
            if condition.map(one_more).decide() is False:
                return [Requirement(condition, "")]
        conditions = [each for each in self.inner.requirements if self.solve in each.symbols]
        if self.inner.traced_region:  # a search with ample memory could trace a loop over the size without end
            larger = (gt(self.inner.free[self.solve], self.largest),)
            needs = [each for each, need in self.inner.needs if not need.branch and self.solve in each.symbols]
            is_inside = self.at_largest.traced_region is self.inner.traced_region
            return conditions if is_inside and is_empty([larger, *(each.relations for each in needs)]) else []
        return conditions if conditions and self.inner.largest(self.solve, _AMPLE) == self.largest else []

    def to_dict(self) -> dict[str, Any]:
        answer = {key: getattr(self, key) for key in ("solve", "fits", "largest", "runtime", "in_pieces")}
        answer |= {**self.budget.to_dict(), "needed": self.needed_by(self.at_largest)}
        return document({**totals_of(self.at_largest), **what_ifs_of(self.inner), **answer})
