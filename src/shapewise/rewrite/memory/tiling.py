"""Meeting a memory budget: which regions are tiled, and how large the tiles are."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from shapewise.analysis import SizedModel
from shapewise.analysis.fitting import require_settled
from shapewise.analysis.flow import Flow
from shapewise.analysis.lazy import opset_of
from shapewise.dims import Size, ceil_divide
from shapewise.dims.expr.atoms import Extreme
from shapewise.dims.expr.core import atoms_of
from shapewise.errors import BudgetError, LimitError, UsageError
from shapewise.infer.derive import certain_trace
from shapewise.memory.budget import Budget
from shapewise.opkit.tensor import Shape
from shapewise.progress import working_on
from shapewise.results.memory import MemoryUse
from shapewise.results.optimization import TiledRegion
from shapewise.results.unknown_names import named_as
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.engine.model_checks import DroppedChecks, Rejected
from shapewise.rewrite.engine.nonempty import emptying
from shapewise.rewrite.memory.regions import Finder, Region, scores_of
from shapewise.rewrite.memory.tiles import add_loop
from shapewise.rewrite.options import FIRST_OPSET
from shapewise.units import counted, in_bytes

_NONEMPTY_KEY = "shapewise.nonempty"  # in the model's metadata: the symbols that must be at least 1
_THRESHOLD_STEP = 1.25  # tensors that differ less in size are tiled together
_NEGLIGIBLE = 1024  # a tensor this many times smaller than the largest is never tiled
_TENSORS_NAMED = 3
_FEW_TILES, _LONG_TILE = 16, 32  # with more tiles and shorter ones, the Loop itself starts to cost time


@dataclass
class Tiling:
    """A model with some regions tiled. `longest` gives the most rows in a tile of each."""

    tiler: Tiler
    flow: Flow | None
    longest: Mapping[Region, int]

    @cached_property
    def written(self) -> tuple[SizedModel, dict[Region, str]]:
        """The tiled model, and each region's Loop. Raises DroppedChecks if tiles would accept invalid sizes."""
        before = self.tiler.general
        if self.flow is None or not self.longest:
            return before, {}
        editor = Editor(before, self.flow.trace)
        loops = {region: add_loop(editor, self.flow, region, longest) for region, longest in self.longest.items()}
        if self.flow.nonempty:
            editor.metadata[_NONEMPTY_KEY] = ",".join(sorted(self.flow.nonempty))
        return named_as(before, editor.finish()), loops

    @property
    def general(self) -> SizedModel:
        return self.written[0]

    @cached_property
    def sized(self) -> SizedModel:
        return self.general.at({name: size for name, size in self.tiler.sizes.items() if name in self.general.free})

    @cached_property
    def needed(self) -> int:
        require_settled(needed := self.weights + self.sized.peak_memory, "a memory budget")
        return int(needed)

    @property
    def weights(self) -> Size:
        return self.sized.weight_bytes if self.tiler.budget.weights else 0

    def count(self, region: Region) -> int:
        return int(ceil_divide(self.tiler.length(region), self.longest[region]))

    @property
    def has_low_loop_overhead(self) -> bool:
        return all(self.count(each) <= _FEW_TILES or rows >= _LONG_TILE for each, rows in self.longest.items())

    @property
    def report(self) -> tuple[TiledRegion, ...]:
        general = self.tiler.general
        return tuple(
            TiledRegion(each.outputs[0][0], _along(general, each), len(each.members), rows, self.count(each))
            for each, rows in self.longest.items()
        )


class Tiler:
    def __init__(self, general: SizedModel, sizes: Mapping[str, Size], budget: Budget) -> None:
        self.general, self.sizes, self.budget = general, sizes, budget
        self.whole = Tiling(self, None, {})

    def length(self, region: Region) -> int:
        return int(_along(self.whole.sized, region))

    @working_on("Tiling to meet the memory budget")
    def best(self) -> Tiling:
        """The tiling with the fewest regions that meets the budget. Raises BudgetError where there is none."""
        usable = self.budget.usable
        if self.whole.needed <= usable:
            return self.whole
        if self.whole.weights >= usable:
            raise _shortfall(self.whole, usable)
        if opset_of(self.general) < FIRST_OPSET:
            raise UsageError(f"tiling needs opset {FIRST_OPSET}: give --opset {FIRST_OPSET}, or a later one")
        found, least = [], self.whole  # `least` needs the least memory of all that were tried
        for flow in self._flows():
            for finest in self._finest_tilings(flow):
                least = min(least, finest, key=lambda tiling: tiling.needed)
                if finest.needed <= usable:
                    try:
                        found.append(tiling := self._coarsest(finest))
                    except Rejected:
                        found.append(tiling := finest)
                    if tiling.has_low_loop_overhead:
                        return tiling
        if not found:
            raise _shortfall(least, usable)
        return min(found, key=lambda tiling: sum(map(tiling.count, tiling.longest)))

    def _flows(self) -> Iterator[Flow]:
        """The traces to tile. Sizes that may be 0 can hide an axis in a long formula, so the second excludes 0."""
        program, shapes = self.general.program, list[Shape | None]()
        with suppress(LimitError):
            trace = certain_trace(program)
            shapes += {fact.dims for fact in trace.facts.values()}
        if shapes:
            yield Flow(trace)
        atoms = (atom for shape in shapes for size in shape or () for atom in atoms_of(size))
        if not shapes or Extreme in map(type, atoms):
            nonempty = {name for fact in self.general.trace.outputs for name in emptying(fact.dims or ())}
            yield from [Flow(certain_trace(program, nonempty), nonempty)] if nonempty else []

    def _finest_tilings(self, flow: Flow) -> Iterator[Tiling]:
        """Tilings with one row a tile: first of the largest tensors only, and then of smaller and smaller ones."""
        sized, tried = self.whole.sized, set[object]()
        names = [name for name in (*flow.trace.graph.inputs, *flow.producer) if name in sized.trace.facts]
        shapes = {name: sized.shape(name) or () for name in sized.trace.facts if name}
        sizes = {name: sized.fact(name).nbytes for name in names}
        sizes |= {
            scores_of(node): sized.sized_fact(step.scores).nbytes
            for node, step in zip(sized.trace.graph.nodes, sized.trace.steps)
            if step.scores is not None
        }
        nbytes = {name: size if isinstance(size, int) else 0 for name, size in sizes.items()}
        for threshold in _thresholds([size for name, size in nbytes.items() if name not in flow.fixed]):
            while regions := list(Finder(flow, shapes, nbytes, threshold).regions()):
                key = tuple((tuple(each.inputs), tuple(each.outputs)) for each in regions)
                if key in tried:
                    break
                tried.add(key)
                tiling = Tiling(self, flow, dict.fromkeys(regions, 1))
                try:
                    peak = tiling.sized.peak_memory
                except DroppedChecks as refusal:
                    flow.barred.update(node.index for node in refusal.nodes)
                except Rejected:
                    break
                else:
                    yield from [tiling] if isinstance(peak, int) else []
                    break

    def _coarsest(self, finest: Tiling) -> Tiling:
        """Make the tiles as long as the budget allows: a Loop's memory grows with the rows of a tile."""
        sized, loops = finest.sized, finest.written[1]
        profile, position = sized.derivation.profile, {node.name: at for at, node in enumerate(sized.trace.graph.nodes)}
        live, longest = profile.by_node(), {}
        # A Loop is gone where other regions make all its outputs again.
        for region in (each for each in finest.longest if loops[each] in position):
            at = position[loops[region]]
            for_a_row = max(int(sized.figure(profile.inside[at])), 1)
            room = self.budget.usable - int(finest.weights + sized.figure(live[at]))
            length = self.length(region)
            longest[region] = int(ceil_divide(length, ceil_divide(length, 1 + room // for_a_row)))  # even tiles
        needed = {region: rows for region, rows in longest.items() if rows < self.length(region)}
        if needed != longest and (fewer := replace(finest, longest=needed)).needed <= self.budget.usable:
            return fewer
        # Filling up the last tile takes some room too.
        while (tiling := replace(finest, longest=longest)).needed > self.budget.usable and max(longest.values()) > 1:
            longest = {region: max(1, rows * 7 // 8) for region, rows in longest.items()}
        return tiling


def _along(model: SizedModel, region: Region) -> Size:
    name, axis = region.axis
    return (model.shape(name) or ())[axis]


def _thresholds(sizes: Sequence[int]) -> Iterator[int]:
    largest = limit = max(sizes, default=0)
    for size in sorted(set(sizes), reverse=True):
        if size <= limit and size * _NEGLIGIBLE > largest:
            limit = int(size / _THRESHOLD_STEP)
            yield limit


def _shortfall(least: Tiling, usable: int) -> BudgetError:
    if least.weights >= usable:
        message = f"the weights alone take {in_bytes(int(least.weights))}, and the budget is {in_bytes(usable)}"
        return BudgetError(message, least=int(least.weights))
    use = MemoryUse(least.sized, None)
    named, others = use.live[:_TENSORS_NAMED], use.live[_TENSORS_NAMED:]
    parts = [f"the weights take {in_bytes(int(least.weights))}"] if least.weights else []
    parts += [f"{row.name!r} {in_bytes(use.sample(row.nbytes))}" for row in named]
    if others:
        parts.append(f"{counted(len(others), 'other')} {in_bytes(sum(use.sample(row.nbytes) for row in others))}")
    message = f"cannot fit in {in_bytes(usable)}: the least that can be reached is {in_bytes(least.needed)}"
    tensors = [row.name for row in use.live]
    return BudgetError(f"{message}, where {', '.join(parts)}", least=least.needed, tensors=tensors)
