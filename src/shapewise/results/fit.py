"""Whether a model fits in an amount of memory, and up to what size."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from shapewise.analysis import Gap, Requirement, SizedModel
from shapewise.analysis.branches import at_larger_branches
from shapewise.analysis.derivation import WhatIf
from shapewise.analysis.fitting import require_settled
from shapewise.analysis.followers import unsized_followers
from shapewise.analysis.named_sizes import without_padding
from shapewise.analysis.replayed import samples_below
from shapewise.dims import Size, Substitution, at_least, gt, simplify, symbols_of
from shapewise.dims.expr.core import bounds
from shapewise.dims.solver.regions import is_empty
from shapewise.errors import ShapeError, UndecidedError, UsageError
from shapewise.memory.budget import IN_WORDS, ONNXRUNTIME, Budget
from shapewise.results.documents import document, totals_of, what_ifs_of
from shapewise.results.footprint import Footprint, footprint_of
from shapewise.results.lint import position_limits
from shapewise.results.many_sizes import ManySizes
from shapewise.results.needs import count_for, needed_by, overhead_advice, runtime_for
from shapewise.results.training.memory import StepMemory, step_memory

if TYPE_CHECKING:
    from shapewise.results.training.remedies import Advice, Remedy

_AMPLE = 2**70
_MOST_UNKNOWNS = 4  # that are given ranges


def largest_in(model: SizedModel, symbol: str, budget: Budget) -> int | None:
    """None where there is no limit. Raises ShapeError where nothing fits."""
    try:
        return model.largest(symbol, budget.usable, count_for(budget))
    except ShapeError as error:
        if advice := overhead_advice(model, budget):
            error.args = (f"{error}. {advice}",)
        raise


def _whatever_the_data(model: SizedModel, budget: Budget) -> SizedModel:
    """The model over every size that the data can give its unknowns, if it fits there. If not, the user must choose."""
    limits = {each.name: each.bound for each in model.unknowns if isinstance(each.bound, int)}
    free = symbols_of(needed_by(model, budget)) if limits else frozenset()
    if free and free <= limits.keys() and len(free) <= _MOST_UNKNOWNS:
        ranges = {name: range(int(bounds(model.free[name])[0]), limits[name] + 1) for name in sorted(free)}
        with suppress(ShapeError, UndecidedError):
            if at_least(budget.usable, needed_by(ranged := model.at(ranges), budget)):
                return ranged
    return model


class Fit:
    """`largest` is the size of `solve`. It is None where nothing fits, where there is no limit, or without a symbol.

    `needed` is the bytes that count, in the runtime `runtime_name`. A free size that goes with others, as a decoder's
    total length does, follows them.
    """

    def __init__(
        self,
        model: SizedModel,
        budget: Budget,
        solve: str | None,
        runtime: str | None,
        least_in_pieces: Callable[[SizedModel, Budget], int | None],
    ) -> None:
        self._asked = model
        budget, model = replace(budget, runtime=runtime_for(model, runtime)), without_padding(model, but_for=solve)
        self.budget, self.memory, self.runtime_name = budget, budget.memory, budget.runtime
        self._least_with_tiling = least_in_pieces
        if len(model.unranged.symbols) > 1 and symbols_of(needed_by(model, budget)) - {solve}:
            following = {name: size for name, size in unsized_followers(model).items() if name != solve}
            model = model.at(following) if following else model
        if solve is None and not model.symbols:
            model = _whatever_the_data(model, budget)
        self.inner = self.at_largest = model
        self.solve = model.symbols[0] if solve is None and len(model.symbols) == 1 else solve
        self.largest: int | None = None
        if self.solve is None:
            require_settled(self.needed, "without --solve, the answer")
            self.fits = self.needed <= budget.usable and not model.is_past_stated_limit
            return
        try:
            self.largest, self.fits = largest_in(model, self.solve, budget), True
        except ShapeError:
            self.fits = False
        if self.largest is not None:
            self.at_largest = model.at({self.solve: self.largest})

    def needed_by(self, model: SizedModel) -> Size:
        """The bytes that count against the budget."""
        return needed_by(model, self.budget)

    @cached_property
    def needed(self) -> Size:
        return self.needed_by(self.at_largest)

    @property
    def gaps(self) -> tuple[Gap, ...]:
        """The nodes that were not understood. What they need while they run is not counted."""
        return self.at_largest.gaps

    @property
    def assumptions(self) -> tuple[str, ...]:
        """What the answer rests on, such as the shapes that the file declares after a gap."""
        return self.at_largest.assumptions

    @property
    def runtime(self) -> Footprint | None:
        """The parts of what onnxruntime takes, where the verdict is for that."""
        if self.runtime_name != ONNXRUNTIME:
            return None
        worst = at_larger_branches(self.at_largest.at_worst(count_for(self.budget)))
        return footprint_of(worst, ONNXRUNTIME, ManySizes.of(self.at_largest))

    @cached_property
    def in_pieces(self) -> int | None:
        """Where it does not fit: the bytes that `optimize` with this budget gets to, or the least that it can reach.

        It is for a size of 1 where a symbol is solved for, and None where that was not tried.
        """
        if self.fits or self.inner.derivation.what_if != WhatIf() or not self.inner.source.is_onnx:
            return None
        with suppress(ShapeError, UsageError):
            return self._least_with_tiling(self.inner.at({self.solve: 1}) if self.solve else self.inner, self.budget)
        return None

    @cached_property
    def shown(self) -> SizedModel:
        """As `at_largest`, but where nothing fits it is at a size of 1, if the model runs there."""
        if self.solve and not self.fits:
            with suppress(ShapeError):
                return self.inner.at({self.solve: 1})
        return self.at_largest

    @cached_property
    def step(self) -> StepMemory | None:
        """For a step of training, the parts of what is needed: at the largest size, or at 1 where nothing fits."""
        return step_memory(self.shown.at_worst(count_for(self.budget))) if self.inner.source.step else None

    @property
    def remedies(self) -> list[Remedy]:
        """For a step of training: the changes under which it fits, or a larger size does. Each takes a trace."""
        return self._advice.remedies if self.inner.source.step else []

    @property
    def not_enough(self) -> list[Mapping[str, Any]]:
        """For a step that does not fit: the usual changes that are known to be too little, each on its own."""
        return self._advice.not_enough if self.inner.source.step else []

    @cached_property
    def _advice(self) -> Advice:
        from shapewise.results.training.remedies import advice_for  # other commands should not wait for it

        return advice_for(
            self, self._asked, lambda x: Fit(x, self.budget, self.solve, self.runtime_name, lambda *_: None)
        )

    def smaller_misfit(self) -> int | None:
        """A size below the largest that runs and does not fit, if one is found among a few samples."""
        if self.solve is None or not self.largest or self.inner.ranges or not self.inner.source.is_onnx:
            return None
        for size in samples_below(range(1, self.largest + 1), self.largest):
            with suppress(ShapeError):
                if at_least(self.budget.usable, self.needed_by(self.inner.at({self.solve: size}))) is False:
                    return size
        return None

    def __repr__(self) -> str:
        answer = f"fits={self.fits}, solve={self.solve!r}, largest={self.largest}"
        return f"<Fit in {self.memory:,} bytes, for {IN_WORDS[self.runtime_name]}: {answer}>"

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
        peak = attrgetter("peak_memory")
        if not conditions or self.inner.fits({self.solve: self.largest + 1}, _AMPLE, peak):
            return []
        with suppress(UndecidedError):  # the answer stands without its reason
            return conditions if self.inner.largest(self.solve, _AMPLE, peak) == self.largest else []
        return []

    def to_dict(self) -> dict[str, Any]:
        keys = ("solve", "fits", "largest", "needed", "runtime_name", "runtime", "in_pieces")
        answer = {key: getattr(self, key) for key in (*keys, "limited_by", "gaps", "assumptions")}
        answer |= {"smaller_misfit": self.smaller_misfit(), "position_limits": dict(position_limits(self.at_largest))}
        answer |= {key: getattr(self, key) for key in ("step", "remedies", "not_enough") if self.step}
        totals = totals_of(self.at_largest, needed=count_for(self.budget))
        return document({**totals, **what_ifs_of(self.inner), **answer, **self.budget.to_dict()})
