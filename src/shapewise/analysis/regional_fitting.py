"""The largest size at which a module fits, where each region of sizes has its own formula for the memory."""

from __future__ import annotations

from collections.abc import Callable
from itertools import cycle
from typing import TYPE_CHECKING, NamedTuple

from shapewise.analysis.fitting import largest_size, require_settled
from shapewise.analysis.requirements import clause_at
from shapewise.dims import Size, Substitution, eq, ge, le, symbols_of, total
from shapewise.dims.solver.regions import contains, is_empty, negated, outside, points_near
from shapewise.errors import ShapeError, UndecidedError
from shapewise.opkit.trace import Clause

if TYPE_CHECKING:
    from shapewise.analysis.model import SizedModel
    from shapewise.analysis.regions import Region

_MOST_REGIONS, _MOST_NARROW_REGIONS = 48, 3  # visited one after the other
_FAILED_DOUBLINGS = 2  # in a row, after which no larger size is tried
_FEW_NODES, _MANY_NODES, _MOST_NODES = 16, 200, 2000  # that a loop over the size adds to a trace
_MISSES_BEFORE_A_TRACE = 4, 16, 64  # a trace is slower than a run, but may rule out many sizes
_NODES_RUN = 20_000  # in all, by the runs that look for a size at which the module does not raise
_NODES_CONFIRMED = 10_000  # in all, by the runs that show that no larger size fits
_NEAR = 64
_ENDLESS = 2**62


class _Seen(NamedTuple):
    memory: int
    nodes: int


class RegionalSearch:
    """Visits every region above the best size so far, and solves each one's formula, which is exact.

    Code that uses the size as a Python number, as `range(n)` does, has endlessly many regions. The search then doubles
    and bisects. A test of that number leaves no guard, so dry runs at larger sizes must confirm the result.
    """

    def __init__(
        self, model: SizedModel, region: Region, name: str, limit: int, count: Callable[[SizedModel], Size]
    ) -> None:
        self._model, self._tracer, self._name, self._limit, self._count = (
            model,
            region.traced.tracer,
            name,
            limit,
            count,
        )
        self._symbols, self._example = region.traced.example.keys(), region.traced.example[name]
        self._symbol, self._put = model.free[name], Substitution(model.sizes)
        self._best: int | None = 0  # None once there is no limit
        self._settled = 0  # up to here, no size above the best fits
        self._unvisited = list(model.stated_limits)
        self._branches: dict[Clause, bool] = {}  # each, and whether its other side has been visited
        self._may_run: list[Clause] = []
        self._runs_left = max(_NODES_RUN // max(len(model.trace.steps), 10), 100)
        self._seen: dict[int, _Seen] = {}
        self._traces_left = _MOST_REGIONS  # to confirm the result
        inputs = (model.derivation.widths.nbytes(model.fact(name)) for name in model.inputs)
        self._inputs = total(nbytes for nbytes in inputs if nbytes is not None)

    def largest(self) -> int | None:
        """None where there is no limit, and -1 where no size fits."""
        self._visit(max(self._example, 1))
        if not self._sweep():
            self._bisect()
            while self._cross_branches() and not self._sweep():
                self._bisect()
            self._confirm()
        may_be_empty = self._model.source.step is None  # nothing is learnt from no data
        return self._best if self._best != 0 or (may_be_empty and self._fits(0)) else -1

    def _next(self, *also: Clause) -> int | None:
        """The least size above the best that is in no region visited so far, if its inputs alone may fit."""
        if self._best is None:
            return None
        least = max(self._best, self._settled) + 1
        region = [*self._unvisited, *also, (ge(self._symbol, least),)]
        sizes = [each[self._name] for each in points_near(region, {self._name: least})]
        if not sizes and not also and not is_empty(region):
            raise self._undecided()
        return min(sizes) if sizes and self._may_fit(min(sizes)) else None

    def _sweep(self) -> bool:
        """Visit the regions above the best size, in order. Returns whether all of them have been visited."""
        narrow = 0
        for _ in range(_MOST_REGIONS):
            if (size := self._next()) is None:
                return True
            if self._is_long(self._best) or (narrow := narrow + self._visit(size)) == _MOST_NARROW_REGIONS:
                break
        return self._next() is None

    def _cross_branches(self) -> bool:
        """Visit the other side of each test in Python, and the next few regions. Whether that found a larger size."""
        before = self._best
        for clause in [each for each, is_done in self._branches.items() if not is_done][:_MOST_REGIONS]:
            self._branches[clause] = True
            if (size := self._next(*negated(clause))) and (size := self._running(range(size, 2 * size + 1))):
                self._visit(size)
        self._sweep()
        return self._best != before

    def _confirm(self) -> None:
        """Go through the sizes that are left, or through a sample where they are too many."""
        nodes_left = _NODES_CONFIRMED
        while (size := self._next()) and (size := self._running(range(size, _ENDLESS))):
            nodes = self._seen[min(self._seen, key=lambda each: abs(each - size))].nodes if self._seen else 1
            reach = min(self._runs_left - 1, nodes_left // max(nodes, 1))
            if not self._try(size) and (reach <= 0 or self._is_open(size + reach)):
                self._sample(size, min(reach, _NEAR))
                return
            self._settled, self._runs_left, nodes_left = size, self._runs_left - 1, nodes_left - nodes

    def _sample(self, start: int, near: int) -> None:
        """Try the next few sizes, to catch a short period, and some in each doubling, to catch a threshold.

        A test for one size most likely spells it out, so each integer of the module's is tried too.
        """
        far = (size for power in range(62) for size in (2**power, 2**power + 1, 3 * 2**power, start * 2**power))
        for size in sorted({*range(start, start + near), *far, *self._tracer.integers()}):
            if not self._may_fit(size) or self._is_too_long(min(self._seen), max(self._seen), size):
                break
            if self._best is not None and size > max(start, self._best) and self._is_open(size):
                self._try(size)

    def _try(self, size: int) -> bool:
        """Trace a size, and return True. Skip it if it does all the work of a size that is known to be too large."""
        too_large = [each for each, seen in self._seen.items() if seen.memory > self._limit]
        if any(self._tracer.does_as_much(self._point(size), self._point(each)) for each in too_large):
            return False
        self._traces_left -= 1
        if self._traces_left < 0:
            raise self._undecided()
        if self._improves(size):
            self._bisect()
        return True

    def _is_open(self, size: int) -> bool:
        """Whether nothing so far rules it out, and the module runs there."""
        is_left = self._may_fit(size) and contains(self._unvisited, {self._name: size})
        return is_left and self._tracer.runs(self._point(size))

    def _bisect(self) -> None:
        """Search between the best size and a larger one that does not fit."""
        low, high = 0, self._first_too_large()
        by_line = cycle([True, True, False])  # interpolation is mostly exact, and bisection bounds the steps
        while self._best is not None and (low := max(low, self._best)) + 1 < high:
            on_line = self._at_the_limit(self._best, high) if next(by_line) else None
            middle = (low + high) // 2 if on_line is None else min(max(on_line, low + 1), high - 1)
            found = self._running(range(middle, low, -1))
            low, high = (low, found) if found and not self._improves(found) else (middle, high)

    def _first_too_large(self) -> int:
        """A size that does not fit, nor do the next few that are tried, each twice as large."""
        too_large: list[int] = []
        size = earlier = self._best or 0
        while self._best is not None and len(too_large) < _FAILED_DOUBLINGS and self._may_fit(size):
            on_line = None if too_large else self._at_the_limit(earlier, size)
            rung = max(2 * size, self._best + 1, 2) if on_line is None else min(on_line + on_line // 8, 8 * size)
            if too_large and self._is_long(size):
                break
            rung = max(rung, size + 1 + size // 8)
            if not too_large and self._is_too_long(earlier, size, rung):
                raise self._undecided()
            found = self._running(range(rung, 2 * rung))
            earlier, size = size, found or rung
            if found:
                too_large = [] if self._improves(found) else [*too_large, found]
        return too_large[0] if too_large else size + 1

    def _improves(self, size: int) -> bool:
        self._visit(size)
        return self._best is None or self._best >= size

    def _at_the_limit(self, low: int, high: int) -> int | None:
        """The size at which the memory reaches the limit, by linear interpolation from two visited sizes."""
        if low not in self._seen or high not in self._seen:
            return None
        least, most = self._seen[low].memory, self._seen[high].memory
        return low + (self._limit - least) * (high - low) // (most - least) if most > least else None

    def _is_long(self, size: int | None) -> bool:
        """Whether a loop over the size makes tracing so slow that we do not trace merely to confirm."""
        return size in self._seen and self._seen[size].nodes > len(self._model.trace.steps) + _MANY_NODES

    def _is_too_long(self, low: int, high: int, size: int) -> bool:
        """Whether a trace at `size` would have too many nodes, extrapolating from two visited sizes."""
        if low not in self._seen or high not in self._seen or low == high:
            return False
        added = self._seen[high].nodes - self._seen[low].nodes
        return added > _FEW_NODES and added * (size - low) // (high - low) > _MOST_NODES

    def _visit(self, size: int) -> bool:
        """Find the best size in this size's region. Returns whether that region is narrow."""
        point = {self._name: size}
        try:
            sized = self._model.at(point)
        except ShapeError:
            return self._rule_out(size)
        assert sized.traced_region is not None
        traced = sized.traced_region.traced
        self._note(size, sized)
        for clause in traced.branches:
            self._branches.setdefault(clause_at(clause, self._put), False)
        moving = {self._name, *(name for name, each in self._model.sizes.items() if self._name in symbols_of(each))}
        if any(not traced.example[name] for name in moving & self._symbols):  # a formula for 0 says nothing of others
            model, region = sized, list[Clause]([(eq(self._symbol, size),)])
        else:
            model = self._model.in_region(sized.traced_region)
            region = [each for each in model.clauses if all(symbols_of(x.gap) <= {self._name} for x in each)]
        require_settled(needed := self._count(model), f"the largest {self._name}", but_for=self._name)
        above = [*region, *self._model.stated_limits, (ge(self._symbol, (self._best or 0) + 1),)]
        found = largest_size(self._name, needed, self._limit, above, lambda each: each > 0 and self._fits(each))
        self._best = None if found is None or self._best is None else max(self._best, found)
        if self._best:
            self._note(self._best, self._model.at({self._name: self._best}))
        self._unvisited.append(outside(region, point))
        return not moving.isdisjoint(traced.numbers)

    def _note(self, size: int, sized: SizedModel) -> None:
        require_settled(memory := self._count(sized), f"the largest {self._name}")
        self._seen[size] = _Seen(int(memory), len(sized.trace.steps))

    def _running(self, sizes: range) -> int | None:
        """The first of these at which the module runs."""
        misses = 0
        while sizes and (sizes.step < 0 or self._may_fit(sizes[0])):
            size, ends = sizes[0], sorted((sizes[0], sizes[-1]))
            if not contains(self._may_run, {self._name: size}):
                rest = [*self._may_run, (ge(self._symbol, ends[0]),), (le(self._symbol, ends[1]),)]
                if is_empty(rest):
                    break
                near = points_near(rest, {self._name: size})
                sizes = range(near[0][self._name], sizes.stop, sizes.step) if near else sizes[1:]
            elif self._tracer.runs(self._point(size)):
                return size
            elif (misses := misses + 1) in _MISSES_BEFORE_A_TRACE:
                self._rule_out(size)
            else:
                sizes = sizes[1:]
            if not self._runs_left:
                raise self._undecided()
            self._runs_left -= 1
        return None

    def _rule_out(self, size: int) -> bool:
        """Rule out the sizes that fail as this one does. Returns whether they are few."""
        region = [clause_at(each, self._put) for each in self._tracer.failing_region(self._point(size))]
        self._may_run.append(others := outside(region, {self._name: size}))
        self._unvisited.append(others)
        return not any(contains(region, {self._name: each}) for each in (2 * size, 2 * size + 1, 16 * size + 1))

    def _point(self, size: int) -> dict[str, int]:
        put, sizes = Substitution({self._name: size}), {**self._model.sizes, self._name: size}
        return {name: max(int(put(sizes[name])), 0) for name in self._symbols}

    def _fits(self, size: int) -> bool:
        return self._model.fits({self._name: size}, self._limit, self._count)

    def _may_fit(self, size: int) -> bool:
        return int(Substitution({self._name: size})(self._inputs)) <= self._limit

    def _undecided(self) -> UndecidedError:
        found = f"; {self._best:,} fits" if self._best else ""
        return UndecidedError(
            f"the search for the largest {self._name} gave up, since the module takes too many paths{found}: "
            "try sizes one at a time"
        )
