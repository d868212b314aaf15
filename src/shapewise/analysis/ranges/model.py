"""RangedModel: a SizedModel whose figures and shapes are the worst cases over ranges of sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, cached_property, partial
from operator import attrgetter

from onnx import GraphProto

from shapewise.analysis.annotate import annotate
from shapewise.analysis.derivation import WhatIf
from shapewise.analysis.model import SizedModel
from shapewise.analysis.ranges.greatest import greatest, greatest_replayed, in_proportion, worst_of
from shapewise.analysis.ranges.largest import largest_throughout
from shapewise.analysis.ranges.pieces import Cover, Piece
from shapewise.analysis.records import NodeInfo, Worst
from shapewise.analysis.replayed import Replayed
from shapewise.analysis.sizes import read_ranges, spelt
from shapewise.cost.placeholders import known_part
from shapewise.dims import Condition, Size
from shapewise.dims.solver.boxes import Box, Point, holds_throughout, length_of, top_of
from shapewise.errors import UsageError
from shapewise.graph.records import Node
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.opkit.trace import Constraint
from shapewise.units import read_bytes

_OF_A_NODE = ("macs", "flops", "traffic", "parameters", "weight_bytes", "peak_memory")


def over(model: SizedModel, ranges: Box) -> SizedModel:
    """Raises ShapeError where the model cannot run at some size in the ranges."""
    single = {name: sizes[0] for name, sizes in ranges.items() if length_of(sizes) == 1}
    model, ranges = model.at(single) if single else model, {x: ranges[x] for x in ranges if x not in single}
    return RangedModel(model, ranges) if ranges else model


def _worst_case(key: str) -> property:
    return property(lambda model: model.worst(attrgetter(key)).value)


def _worst_of(cases: list[Worst]) -> Worst:
    return worst_of(sorted(cases, key=lambda case: tuple(case.sizes.values())))


class RangedModel(SizedModel):
    """What it does not override, such as `sizes` and `figure`, is for the top of the ranges."""

    macs, flops, traffic, peak_memory = map(_worst_case, ("macs", "flops", "traffic", "peak_memory"))
    parameters, weight_bytes = map(_worst_case, ("parameters", "weight_bytes"))
    load_macs, load_flops, load_bytes = map(_worst_case, ("load_macs", "load_flops", "load_bytes"))

    def __init__(self, unranged: SizedModel, ranges: Box) -> None:
        self._unranged, self._cover = unranged, Cover(unranged, ranges)
        top = self._cover.at(top_of(ranges))
        super().__init__(top.narrowing, top.traced_region)
        self.ranges, self.is_proved = ranges, self._cover.is_proved
        self.doubtful_pool = self._cover.doubtful_pool
        self._worst: dict[object, Worst] = {}
        if self._cover.may_fail_later:  # the search for a worst case tries more sizes, so let it fail here
            for key in ("flops", "traffic", "peak_memory"):
                self.worst(attrgetter(key))

    @property
    def doubt_at_zero(self) -> tuple[Point, Node] | None:
        """Sizes of 0 and a node that may refuse them, where all else is proved."""
        return self._cover.doubt_at_zero

    @property
    def unranged(self) -> SizedModel:
        return self._unranged

    def worst(self, figure: Callable[[SizedModel], Size]) -> Worst:
        if not isinstance(figure, Replayed):
            return self._worst_by_formula(figure)
        if figure not in self._worst:
            self._worst[figure] = self._in_one_session(figure, self._worst_alone(figure))
        return self._worst[figure]

    def _worst_by_formula(self, figure: Callable[[SizedModel], Size]) -> Worst:
        pieces = self._cover.pieces
        formulas = tuple(figure(piece.model) for piece in pieces)  # many nodes and axes share them
        if formulas not in self._worst:
            value_at = self._at_point(figure)
            self._worst[formulas] = _worst_of([self._greatest(*each, value_at) for each in zip(formulas, pieces)])
        return self._worst[formulas]

    def _worst_alone(self, figure: Replayed[SizedModel]) -> Worst:
        """Of the sizes, each in a process of its own."""
        value_at, guide_at = self._at_point(figure), self._at_point(figure.guide)
        if not isinstance(value_at(top_of(self.ranges)), int):  # while other sizes are free, it is a formula too
            return self._worst_by_formula(figure)
        cases = []
        for piece in self._cover.pieces:
            highest = self._greatest(figure.guide(piece.model), piece, guide_at)
            cases.append(greatest_replayed(highest, piece.box, guide_at, value_at, self._cover.walks))
        return _worst_of(cases)

    def _in_one_session(self, figure: Replayed[SizedModel], alone: Worst) -> Worst:
        at_worst = self._cover.at(alone.sizes)
        value = figure.throughout(self)(at_worst)
        return alone._replace(value=value if alone.is_exact else in_proportion(value, alone.value, figure(at_worst)))

    def _at_point(self, figure: Callable[[SizedModel], Size]) -> Callable[[Point], Size]:
        remembered = cache(figure)
        return lambda point: remembered(self._cover.at(point))

    def _greatest(self, formula: Size, piece: Piece, value_at: Callable[[Point], Size]) -> Worst:
        at_top = value_at(top := top_of(piece.box))
        if known_part(at_top) != at_top and self._cover.at(top).derivation.profile.is_cut_short(at_top):
            return Worst(at_top, top)  # it is one moment of many beside a placeholder, which no search could settle
        return greatest(formula, piece.box, value_at, self._cover.walks, self._cover.has_tried(piece.box))

    def at_worst(self, figure: Callable[[SizedModel], Size]) -> SizedModel:
        return self._cover.at(self.worst(figure).sizes)

    # Tensors and nodes

    def shape(self, tensor: str) -> tuple[Size, ...] | None:
        """Each axis at its longest. None also where the rank changes within the ranges."""
        dims = super().shape(tensor)
        for model, _ in self._cover.pieces:
            own = model.walked(tensor).dims if tensor in model.trace.facts else None
            if dims is None or own is None or len(own) != len(dims):
                return None

        def length(model: SizedModel, axis: int) -> Size:
            return (model.shape(tensor) or ())[axis]

        def longest(axis: int) -> Size:
            """One placeholder for all that have no bound would make them look equal."""
            size = self.worst(partial(length, axis=axis)).value
            return size if known_part(size) == size else length(self._unranged, axis)

        return tuple(map(longest, range(len(dims or ()))))

    def fact(self, tensor: str) -> Fact:
        fact = super().fact(tensor)
        return Tensor(fact.dtype, self.shape(tensor)) if isinstance(fact, Tensor) else self._unranged.fact(tensor)

    @cached_property
    def nodes(self) -> tuple[NodeInfo, ...]:
        if any(model.traced_region is not self.traced_region for model, _ in self._cover.pieces):
            raise UsageError(f"the module's nodes are not the same throughout {spelt(self.ranges)}: give one size")

        def worst(at: int, key: str) -> Size:
            return self.worst(lambda model: attrgetter(key)(model.nodes[at])).value

        nodes = self._cover.at(top_of(self.ranges)).nodes
        return tuple(replace(node, **{key: worst(at, key) for key in _OF_A_NODE}) for at, node in enumerate(nodes))  # type: ignore[arg-type]

    def annotate_in_place(self, graph: GraphProto) -> None:
        """Only the main graph gets shapes."""
        facts = {name: self.fact(name) for name in self.trace.facts}
        annotate(graph, replace(self.trace, facts=facts, steps=[]), self.program.inputs, lambda fact: fact)

    @cached_property
    def needs(self) -> list[tuple[Condition, Constraint]]:
        """Those that the ranges leave open. They must hold at each size in them."""
        if self.traced_region is not self._unranged.traced_region:
            return self._cover.at(top_of(self.ranges)).needs
        return [
            (condition, need)
            for condition, need in self._unranged.needs
            if (need.branch or not self.ranges.keys() >= set(condition.symbols))
            and not holds_throughout(condition.relations, self.ranges)
        ]

    def largest(
        self, symbol: str, memory: int | str, count: Callable[[SizedModel], Size], at_most: int | None = None
    ) -> int | None:
        if isinstance(symbol, str) and self._unranged.nameable.own_name(symbol) in self.ranges:
            raise UsageError(f"{symbol} has been given a range: leave it free to find its largest")
        return largest_throughout(self, symbol, read_bytes(memory), count)

    # Narrowing

    def at(self, sizes: Mapping[str, object]) -> SizedModel:
        """A symbol that has a range may be given a size or a range within it."""
        names = self._unranged.nameable
        ranges, others = read_ranges(sizes, names)
        others = {names.own_name(name): size for name, size in others.items()}
        model = self._unranged.at(others) if others else self._unranged
        for name, allowed in self.ranges.items():
            given = [*ranges[name][:2], ranges[name][-1]] if name in ranges else [model.sizes.get(name, allowed[0])]
            if not all(isinstance(size, int) and size in allowed for size in given):
                raise UsageError(f"{name} must stay within its range, {spelt({name: allowed})}")
        return over(model, {name: each for name, each in {**self.ranges, **ranges}.items() if name not in others})

    def within(self, sizes: Mapping[str, int]) -> SizedModel:
        return self._cover.at(top_of(self.ranges)).within(sizes)

    def with_inputs(self, inputs: Mapping[str, object]) -> SizedModel:
        return self._unranged.narrowed(self.ranges, inputs)

    def with_roles(self, roles: Mapping[str, str]) -> SizedModel:
        return over(self._unranged.with_roles(roles), self.ranges)

    def supposing(self, what_if: WhatIf) -> SizedModel:
        return over(self._unranged.supposing(what_if), self.ranges)
