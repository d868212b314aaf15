"""Cutting ranges into pieces that each have one set of formulas, and proving that every size in them runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from shapewise.analysis.model import SizedModel
from shapewise.analysis.ranges.faults import formulas_show_every_fault, settled_by_one_size
from shapewise.analysis.ranges.padding import pool_that_may_refuse_sizes
from shapewise.analysis.ranges.zeros import node_that_may_refuse_zeros
from shapewise.analysis.sizes import spelt
from shapewise.dims import Dim, Substitution, eq, symbol, symbols_of
from shapewise.dims.solver.boxes import (
    Box,
    Point,
    bottom_of,
    corners_of,
    count_of,
    counterexample,
    cut,
    halves,
    length_of,
    points_in,
    top_of,
)
from shapewise.dims.solver.conditions import Clause, names_in
from shapewise.dims.solver.regions import contains
from shapewise.errors import ShapeError, UndecidedError
from shapewise.graph.records import Node
from shapewise.opkit.trace import Trace

_NODES_WALKED, _FEWEST_WALKS, _MOST_WALKS = 20_000, 4, 64  # for one question about single sizes
_MOST_TRIALS = 1024  # of a piece in which only a walk tells some size
_MOST_PIECES = 48


class Piece(NamedTuple):
    model: SizedModel  # whose formulas hold throughout the box
    box: Box


class Cover:
    """The pieces of a box. Raises ShapeError where the model cannot run at some size in it.

    Formulas hold for sizes of at least 1, so each set of zeros is a piece. So is each region of a module, and each
    stretch in which an If on a size takes one branch.
    """

    def __init__(self, model: SizedModel, box: Box) -> None:
        self._model, self._box = model, box
        self._points: dict[tuple[int, ...], SizedModel] = {}
        nodes = sum(len(trace.steps) for trace in _traces_in(model.trace))
        self.walks = min(max(_NODES_WALKED // max(nodes, 1), _FEWEST_WALKS), _MOST_WALKS)
        self._trials = min(max(_NODES_WALKED // max(nodes, 1), _FEWEST_WALKS), _MOST_TRIALS)
        self._tried: list[Box] = []
        self.is_proved, self.may_fail_later = not model.gaps, False
        self.pieces: list[Piece] = []
        for part in self._apart_from_zeros(box):
            self._add(part)
        self.doubt_at_zero = self._first_doubt_at_zero() if self.is_proved else None
        self.doubtful_pool = pool_that_may_refuse_sizes(_traces_in(model.trace)) if self.is_proved else None
        self.is_proved &= self.doubt_at_zero is None and self.doubtful_pool is None

    def has_tried(self, box: Box) -> bool:
        """Whether every size in this piece has been walked."""
        return box in self._tried

    def _first_doubt_at_zero(self) -> tuple[Point, Node] | None:
        for _, box in self.pieces:
            if node := node_that_may_refuse_zeros(model := self.at(bottom_of(box))):
                return {name: 0 for name, size in model.sizes.items() if size == 0}, node
        return None

    def at(self, point: Point) -> SizedModel:
        key = tuple(point[name] for name in self._box)
        if key not in self._points:
            sizes = dict(zip(self._box, key))
            try:
                self._points[key] = self._model.at(sizes)
            except ShapeError as error:
                error.args = (f"not every size in {spelt(self._box)} runs. At {spelt(sizes)}, {error}",)
                error.sizes = sizes
                raise
        return self._points[key]

    def _apart_from_zeros(self, box: Box) -> list[Box]:
        """A module's sizes of 1 go apart too, since torch reasons as though there were none."""
        parts = [box]
        for least in (0, 1) if self._model.traced_region else (0,):
            for name in (each for each in box if each in self._model.symbols):
                whole = [each for each in parts if each[name][0] != least or length_of(each[name]) == 1]
                parts = [half for each in parts for half in ([each] if each in whole else cut(each, name, 1))]
        return parts

    def _add(self, box: Box) -> None:
        self.at(bottom_of(box))
        if count_of(box) == 1:
            self.pieces.append(Piece(self.at(top_of(box)), box))
        elif self._model.traced_region:
            self._add_regions(box)
        else:
            zeros = {name: 0 for name, sizes in box.items() if sizes[-1] == 0}
            model = self._model.at(zeros) if zeros else self._model
            self._check(Piece(model, box))
            for piece in self._by_branch(Piece(model, box)):
                if piece.model is not model:
                    self._check(piece)
                self._try_single_sizes(piece)
                self.pieces.append(piece)

    def _check(self, piece: Piece) -> None:
        """Raise at a size that breaks a requirement."""
        model, box = piece
        failing = []
        for clause in (each for each in model.clauses if not names_in(each).isdisjoint(box)):
            if names_in(clause) <= box.keys():
                try:
                    failing.append(counterexample(clause, box))
                except UndecidedError:
                    self.is_proved = False
            else:  # it stays a requirement on the free symbols, unless no size of theirs could meet it
                failing += [_lowered(each, clause, box) for each in corners_of(box) if not contains([clause], each)]
        for point in sorted(filter(None, failing), key=lambda each: tuple(each.values())):
            self.at(point)
            self.is_proved = False  # that size runs after all, so the formulas do not say everything
        self.at(top_of(box))

    def _try_single_sizes(self, piece: Piece) -> None:
        """A walk at one size may find a fault that formulas do not show, such as an index that is out of range."""
        model, box = piece
        if not model.trace.findings.provisional:
            return
        top = self.at(top_of(box))
        # Where no formula follows some size, the figures need each walk too.
        lacks_formulas = bool(settled_by_one_size(model, box, top))
        if not lacks_formulas and formulas_show_every_fault(model, box, top):
            return
        if count_of(box) <= (self._trials if lacks_formulas else self.walks):
            for point in points_in(box):
                self.at(point)
            self._tried.append(box)
            return
        self.at(bottom_of(box))
        if not formulas_show_every_fault(model, box, top):
            self.is_proved = False
            self.may_fail_later |= lacks_formulas
            if lacks_formulas:
                lowest = {name: sizes[: self.walks] for name, sizes in box.items()}
                for point in islice(points_in(lowest), self.walks):
                    self.at(point)

    def _by_branch(self, piece: Piece) -> Iterator[Piece]:
        """Where the branches take turns too often, the rest keeps the formulas that count the costlier one."""
        pending, walks = [piece], min(self.walks, _MOST_PIECES)
        while pending:
            model, box = piece = pending.pop()
            if count_of(box) == 1:
                yield Piece(self.at(top_of(box)), box)
                continue
            flags = [flag for flag in _conditions_in(model) if symbols_of(flag) <= box.keys()]
            if not flags or not walks:
                yield piece
                continue
            at_top, walks = Substitution(top_of(box)), walks - 1
            box, others = _top_part(box, [(eq(flag, at_top(flag)),) for flag in flags])
            pending += [Piece(model, each) for each in others]
            narrowed = self._walked_within(model, box)
            if set(flags).isdisjoint(_conditions_in(narrowed)):
                pending.append(Piece(narrowed, box))  # a branch may hold another If
            else:
                yield Piece(narrowed, box)

    def _walked_within(self, model: SizedModel, box: Box) -> SizedModel:
        """A new walk, in which the symbols know their bounds."""
        self.at(top_of(box))
        ends = {name: (sizes[0], sizes[-1]) for name, sizes in box.items() if name in self._model.symbols}
        bounded = {name: low if low == high else symbol(name, low, high) for name, (low, high) in ends.items()}
        with suppress(ShapeError):
            return SizedModel(self._model.narrowing.further(bounded, {}, {}))
        return model

    def _add_regions(self, box: Box) -> None:
        pending = [box]
        while pending:
            if len(self.pieces) >= _MOST_PIECES:
                raise UndecidedError(f"the module takes too many paths in {spelt(self._box)}: give a shorter range")
            box = pending.pop()
            model = top = self.at(top_of(box))
            varying = [name for name, sizes in box.items() if length_of(sizes) > 1]
            if varying and top.traced_region:
                model = self._model.in_region(top.traced_region)
                if not model.free.keys() >= set(varying):  # this trace has them as numbers
                    pending += halves(box, varying)
                    continue
                box, others = _top_part(box, [each for each in model.clauses if names_in(each) <= box.keys()])
                pending += others
                # A border that also depends on a free symbol may be crossed anywhere.
                self.is_proved &= not any(
                    not names.isdisjoint(box) and not names <= box.keys()
                    for names in (set(border.symbols) for border, _ in model.borders)
                )
            self.pieces.append(Piece(model, box))


def _lowered(point: Point, clause: Clause, box: Box) -> Point:
    """From a point at which a clause is false, down each axis to where it starts to be."""
    for name, sizes in box.items():
        low, high = -1, sizes.index(point[name])
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if contains([clause], point | {name: sizes[middle]}) else (low, middle)
        point = point | {name: sizes[high]}
    return point


def _top_part(box: Box, clauses: list[Clause]) -> tuple[Box, list[Box]]:
    """A box from the top down in which these clauses hold as they do at the top, and the rest."""
    others: list[Box] = []
    for clause in (each for each in clauses if contains([each], top_of(box))):
        while point := counterexample(clause, box, from_top=True):
            name = next(name for name, size in point.items() if size != box[name][-1])
            lower, box = cut(box, name, box[name].index(point[name]) + 1)
            others.append(lower)
    return box, others


def _traces_in(trace: Trace) -> Iterator[Trace]:
    yield trace
    for body in (body for step in trace.steps for body in step.bodies):
        yield from _traces_in(body.trace)


def _conditions_in(model: SizedModel) -> list[Dim]:
    """Of each If that may take either branch, where that is a formula."""
    steps = (pair for trace in _traces_in(model.trace) for pair in zip(trace.graph.nodes, trace.steps))
    facts = (step.inputs[0] for node, step in steps if node.op_type == "If" and len(step.bodies) == 2)
    flags = (model.sized(value) for fact in facts if fact for value in fact.values or () if isinstance(value, Dim))
    return [flag for flag in flags if isinstance(flag, Dim)]
