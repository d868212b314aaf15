"""Following lengths that were fixed through the graph, and rewriting the constants that stood for them.

Each tensor has a fact at the old sizes and one at the new. Comparing the two, or a node's requirement, proves that a
constant stands for a length, or that it does not. Any other constant is a doubt, which the user settles.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from shapewise.analysis import SizedModel
from shapewise.analysis.flow import Flow
from shapewise.dims import Condition, Dim, Ratio, Relation, Size, Substitution, symbols_of
from shapewise.dims.solver.conditions import names_in
from shapewise.errors import ShapeError
from shapewise.graph.records import Node
from shapewise.infer.one_node import OneNode
from shapewise.infer.program import Program
from shapewise.infer.provenance import Place, Provenance
from shapewise.infer.walk import Shared
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.opkit.trace import Clause, Step
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.engine.size_builder import SizeBuilder
from shapewise.rewrite.reshaping.doubts import Choices, Doubts
from shapewise.rewrite.reshaping.factors import Factor, Factors
from shapewise.rewrite.reshaping.grids.folding import Folder
from shapewise.rewrite.reshaping.keep_only import raise_keep_only_doubts
from shapewise.rewrite.reshaping.layouts import Layout, Layouts, plain, whole
from shapewise.rewrite.reshaping.numbers import Numbers
from shapewise.rewrite.reshaping.opaque import HOLD_SIZES, decided_branches, refuse_sizes
from shapewise.rewrite.reshaping.operands import loose_axes
from shapewise.rewrite.reshaping.pins import pins
from shapewise.rewrite.reshaping.probes import Probes
from shapewise.rewrite.reshaping.readings import OldSizes, Reading
from shapewise.rewrite.reshaping.repairs import Change, Stuck
from shapewise.rewrite.reshaping.request import Freed, new_sizes
from shapewise.rewrite.reshaping.stated import INDEXING, STATED, Stated, is_data, rest_of_split
from shapewise.rewrite.reshaping.stretching import Stretcher
from shapewise.rewrite.reshaping.targets import follow_target
from shapewise.rewrite.reshaping.visit import Grids, Visit, varying_axes
from shapewise.rewrite.reshaping.windows import Windows

# These give as many rows as the data says, in a shape that no size changes.
_COUNTED_BY_THE_DATA = ("NonZero", "NonMaxSuppression")
_VARIADIC = ("Sum", "Mean", "Max", "Min", "Concat")


class Part(NamedTuple):
    """For a walk that only asks what would happen. It visits `asking`, and the nodes whose inputs change."""

    editor: Editor  # shared by many walks, and never finished
    program: Program
    inputs: Mapping[str, Fact]  # those that have the new symbols
    asking: Collection[Node]


def followed(
    model: SizedModel, flow: Flow, freed: Mapping[str, Freed], choices: Choices, part: Part | None = None
) -> Follower:
    """Walk the old model's `flow`. It takes a second walk after a probe, a misjudged scale or a grid."""
    editor, probes = part.editor if part else editor_freeing(model, freed), Probes()
    program = part.program if part else Program(editor.draft())
    first = Follower(flow, editor, program, freed, choices, probes, Grids(Substitution(new_sizes(freed))), part)
    widths = {each: (first.facts[each.inputs[0]].dims or (None,))[-1] for each in first.numbers.trusted}
    distrusted = {each for each, width in widths.items() if not isinstance(width, int)}
    if not probes.olds and not distrusted and not first.grids.strides:  # strides and anchors may come before their grid
        return first
    grids, editor = Grids(first.grids.at_the_end, first.grids.strides), editor if part else editor_freeing(model, freed)
    return Follower(flow, editor, program, freed, choices, probes, grids, part, distrusted)


def editor_freeing(model: SizedModel, freed: Mapping[str, Freed]) -> Editor:
    """An editor whose inputs have the new symbols. Its facts are still those at the old sizes."""
    editor = Editor(model, model.trace)
    editor.forget_shapes()
    for name, each in freed.items():
        for input_name, axis in each.axes:
            editor.resize(input_name, axis, name)
    return editor


class Follower:
    """One walk over the graph, which infers each node at the new sizes and rewrites its constants."""

    def __init__(
        self,
        flow: Flow,
        editor: Editor,
        program: Program,
        freed: Collection[str],
        choices: Choices,
        probes: Probes,
        grids: Grids,
        part: Part | None,
        distrusted: Collection[Node] | None = None,
    ) -> None:
        """`program` is the old graph under its new inputs, which have the `freed` symbols.

        `distrusted` is for the second walk: products that look like attention's, but run along a length.
        """
        self.flow, self.freed, self._probes, self._is_probing = flow, set(freed), probes, distrusted is None
        self.facts: dict[str, Fact] = {**flow.facts, **(part or program).inputs}
        self.editor, self._builder = editor, SizeBuilder(editor, None)
        self.changes: list[Change] = []
        self.stuck: list[Stuck] = []
        self.doubts = Doubts(choices)
        self.branches: list[Node] = []  # the Ifs whose branch is known at the old sizes only
        self.asking: set[Node] = set()  # those with a constant that a probe or a doubt asks about
        self.stretcher = Stretcher(program, Folder(flow, program.source, editor.opset))
        self.grids, self._layouts = grids, Layouts(flow, self.facts)
        self._factors, self._windows = Factors(), Windows(flow)
        self.numbers = Numbers(flow, program.source, distrusted or ())
        self._shared, self._provenance = Shared(program, program.symbols), Provenance(flow.trace)
        self._sizes = OldSizes()
        self._changed: set[str] = set()
        self._probed: dict[str, None] = {}  # the tensors whose facts have a probe
        self._note(flow.trace.graph.inputs, is_input=True)
        for node in flow.nodes:
            if part and node not in part.asking and self._changed.isdisjoint(node.reads):
                continue
            editor.go_to(node)
            self._layouts.reached = flow.position[node]
            try:
                self._follow(node)
            except Stuck as stuck:  # the node keeps its old output facts, so the walk can find other stuck nodes
                self.stuck.append(stuck)
        for name in flow.trace.graph.outputs:
            self.numbers.settle_output(name, self._sizes, self.doubts)
        self.asking.update(each.node for each in self.doubts.entries)
        self.asking.update(each.node for each in self.changes if each.constant is None)

    @property
    def olds(self) -> dict[Size, int]:
        return self._sizes.olds

    @property
    def reached(self) -> list[Node]:
        """The nodes that read a tensor whose sizes change."""
        return [node for node in self.flow.nodes if not self._changed.isdisjoint(node.reads)]

    def _note(self, names: Collection[str], *, is_input: bool = False) -> None:
        for name in filter(None, names):
            old, new = self.flow.facts[name], self.facts[name]
            if new.key() != old.key():
                self._changed.add(name)
                if any(self._probes.are_in(symbols_of(size)) for size in sizes_in(new)):
                    self._probed[name] = None
                self._sizes.learn(list(map(Factor, old.dims or (), new.dims or ())), is_input=is_input)
            if is_input or varying_axes(old, new, self.freed):
                self._builder.learn(self.editor.value(name), new.dims or ())

    def _size(self, size: Size) -> ir.Value:
        """The size as a scalar. A walk that has opened a probe is thrown away, so there any scalar will do."""
        return self._builder.scalar(1 if self._is_probing and self._probes.olds else size)

    def _follow(self, node: Node) -> None:
        shared = self.flow, self.editor, self._size, self.doubts, self.changes, self._sizes, self.freed
        visit = Visit(node, *shared, self.numbers.stored.array, self._layouts, self.grids, self.facts)
        facts = dict(visit.facts)
        if node.signature.bodies or any(fact.dims is None for fact in facts.values()):
            self._pass_over(visit)
            return
        if any(body.is_call for body in self.flow.steps[node].bodies):
            visit.follows("calls a function, whose constants are not followed", "they stay so")
        if not self.flow.fixed.issuperset(node.outputs):  # constants are checked where data meets them
            follow_target(visit, self._factors)
            self._settle_sizes(visit)
        is_same = visit.facts == facts and self._changed.isdisjoint(node.reads)
        outputs = self.flow.steps[node].outputs if is_same else self._outputs(visit)
        facts = dict(visit.facts)
        self.numbers.settle(visit)
        raise_keep_only_doubts(visit)
        outputs = outputs if visit.facts == facts else self._outputs(visit)
        if sizes := self._windows.settle(visit):
            outputs = [_resized(each, sizes) for each in outputs]
        else:
            self._rewrite(visit)
        self.facts.update({name: fact for name, fact in zip(node.outputs, outputs) if name})
        self._note(node.outputs)

    def _outputs(self, visit: Visit) -> Sequence[Fact]:
        """Infer the node's outputs, after solving probes and stretching operands to meet its requirements."""
        outputs, clauses = self._apply(visit.node, visit.facts)
        while self._is_probing and (change := self._probes.solve(clauses, self._sizes)):
            changed, self._probed = list(self._probed), {}
            self.facts.update({name: self.facts[name].map(change) for name in changed})
            self._note(changed)
            self._factors.substitute(change)
            self._layouts.forget()
            self._sizes.forget(change.sizes)
            visit.facts = {at: fact.map(change) for at, fact in visit.facts.items()}
            outputs, clauses = self._apply(visit.node, visit.facts)
        if pinning := self._pinning(clauses):
            self._stretch_operands(visit, pinning)
            outputs, clauses = self._apply(visit.node, visit.facts)
        if pinning := self._pinning(clauses):
            is_size = visit.node.op_type in HOLD_SIZES
            raise Stuck(visit.node, f"needs {Condition(pinning[0])}", is_limit=not is_size)
        return outputs

    def _pinning(self, clauses: Sequence[Clause]) -> list[Clause]:
        return [each for each in clauses if not self._probes.are_in(names_in(each)) and pins(each, self.freed)]

    def _apply(self, node: Node, inputs: Mapping[int, Fact]) -> tuple[Sequence[Fact], list[Clause]]:
        if node.signature.qualified_name in _COUNTED_BY_THE_DATA:
            return self.flow.steps[node].outputs, []
        try:
            one = OneNode(self._shared, node.proto, self._decide)
            applied = one.apply([inputs.get(at) for at in range(len(node.inputs))])
        except ShapeError as error:
            raise Stuck(node, error.reason, is_limit=True) from None
        if applied is None:
            raise Stuck(node, "has sizes whose formulas would be too long")
        return applied.step.outputs, applied.clauses

    def _decide(self, relation: Relation) -> bool | None:
        """A size that was fixed was not 0. Knowing that keeps the cases for empty tensors out of the formulas."""
        if relation.sign == "<=" and relation.left == 1 and relation.right in self._sizes.nonempty:
            return True
        return self.flow.trace.decide(relation)

    # Where shapes cannot be followed

    def _pass_over(self, visit: Visit) -> None:
        """Skip a node that has bodies or inputs of unknown rank. It gets stuck if it holds constant sizes."""
        node, step = visit.node, self.flow.steps[visit.node]
        if not self._changed.isdisjoint(node.reads) and not self._follow_branch(node, step):
            self.branches += decided_branches(node, step)
            self.facts.update({name: Tensor(self.facts[name].dtype, None) for name in node.outputs if name})
            self._changed.update(node.outputs)
            refuse_sizes(visit)
        (self.numbers.settle_bodies if node.signature.bodies else self.numbers.settle)(visit)
        self._rewrite(visit)

    def _rewrite(self, visit: Visit) -> None:
        if rewritten := visit.rewritten:
            self.editor.rewire(visit.node, rewritten)
            self.stretcher.edited[visit.node] = rewritten

    def _follow_branch(self, node: Node, step: Step) -> bool:
        """Follow an If that takes one branch at every size, if that only squeezes, unsqueezes or copies."""
        if node.op_type != "If" or not isinstance(getattr(self.facts[node.inputs[0]], "item", None), int):
            return False
        graph = step.bodies[0].trace.graph
        facts = {**step.bodies[0].trace.facts, **{name: self.facts[name] for name in node.reads}}
        if any(each.op_type not in ("Constant", "Identity", "Squeeze", "Unsqueeze") for each in graph.nodes):
            return False
        for each in graph.nodes:
            outputs, _ = self._apply(each, {at: facts[name] for at, name in enumerate(each.inputs) if name})
            facts.update(zip(each.outputs, outputs))
        self.facts.update({name: facts[inner] for name, inner in zip(node.outputs, graph.outputs) if name})
        self._note(node.outputs)
        return True

    # Sizes that a probe or the user settles

    def _settle_sizes(self, visit: Visit) -> None:
        node, rule = visit.node, STATED.get(visit.node.signature.qualified_name)
        for stated in list(rule(visit)) if rule else ():
            self._settle_stated(visit, stated)
        if (rest := rest_of_split(visit)) is not None:
            visit.restate(1, *rest)
        wanted: dict[int, dict[int, Size]] = {}
        for at, axis, old in loose_axes(visit, self._probes.olds):
            cells = self._layouts.all_of(old)
            if len(cells) == 1 and self.stretcher.is_grid(visit, at, {axis: cells[0]}):  # anchors that indices pick
                wanted.setdefault(at, {})[axis] = whole(cells[0]).new
                continue
            constant = f"has the stored {visit.old_fact(at)!r}, whose axis {axis} is {old}"
            readings = self._sizes.of_count(old, (visit.rank(at), axis))
            ask = partial(self.doubts.pick, node, constant, old, readings)
            if (size := self._settled((node, (at, "axis", axis)), old, ask)) != old:
                wanted.setdefault(at, {})[axis] = size
        for at, sizes in wanted.items():
            self._stretch(visit, at, sizes)

    def _settle_stated(self, visit: Visit, stated: Stated) -> None:
        node, (at, element, noun, axis, likeliest) = visit.node, stated
        if not visit.is_fixed(at) and self._is_measured(Place(node.inputs[at], element, True)):
            return
        old, rank = visit.values(at)[element], len(self.flow.shape(node.outputs[0]) or ())
        own = visit.varying().get(-1 if axis is None else axis - (rank - visit.rank()) * (node.op_type == "Expand"))
        readings = [*likeliest, *self._sizes.of_count(old, (rank, axis), own.new if own else None)]
        constant = f"has the {noun} {old}" + (f" on axis {axis}" if axis is not None else "")
        ask = partial(self.doubts.pick, node, constant, old, readings, (at, element))
        if (size := self._settled((node, (at, element)), old, ask)) != old:
            visit.restate(at, element, size)

    def _is_measured(self, place: Place) -> bool:
        """Whether the number comes from a Shape or Size of the data, and so follows the new sizes by itself."""
        nodes = (each.node for each in self._provenance.causes([place]) if each.node)
        return any(each.op_type in ("Shape", "Size") and each.inputs[0] not in self.flow.fixed for each in nodes)

    def _settled(self, site: tuple[Node, Hashable], old: int, ask: Callable[[], Reading | None]) -> Size:
        """The constant's value at the new sizes: a probe in the first walk, then what was proved or chosen."""
        self.asking.add(site[0])
        sign = -1 if old < 0 else 1
        if self._is_probing and old:
            probe = self._probes.open(site, abs(old))
            self.freed.update(symbols_of(probe))
            return sign * probe
        if (size := self._probes.shown(site)) is None:
            reading = ask()
            size = sign * (reading.size if reading else old)
        self._probes.take(site, size)
        return sign * size

    # Operands that were made for the old sizes

    def _stretch(self, visit: Visit, at: int, sizes: Mapping[int, Size]) -> None:
        fact = _resized(visit.facts[at], sizes)
        if at in visit.rewritten:  # it has been stretched along other axes already
            sizes = {axis: each.new for axis, each in visit.varying(at).items()} | dict(sizes)
        is_probed = any(self._probes.are_in(symbols_of(size)) for size in fact.shape)
        if is_probed:
            visit.inputs[at] = visit.node.inputs[at]
        else:
            layouts = {axis: _layout_met(visit, at, axis, size) for axis, size in sizes.items()}
            visit.places = visit.dims() if at == 1 and visit.node.op_type in INDEXING else ()
            visit.inputs[at] = self.stretcher.stretched(visit, at, layouts)
        visit.facts[at] = fact

    def _stretch_operands(self, visit: Visit, pinning: list[Clause]) -> None:
        """Stretch each operand whose fixed axis is combined with an axis that now varies."""
        facts = dict(visit.facts)
        factors = dict.fromkeys(each for at in facts for each in visit.varying(at).values())
        if visit.node.op_type == "Expand":
            targets = map(Factor, visit.old_fact(1).values or (), visit.values(1))
            factors |= dict.fromkeys(each for each in targets if each.varies and None not in each)
        wanted: dict[int, dict[int, Size]] = {}
        useless: set[Hashable] = set()  # what did not help one operand of a Sum will not help another like it
        for at, axis, factor in _fixed_axes(visit, factors):
            trial = facts[at].key() if visit.node.op_type in _VARIADIC else at, axis, factor
            if axis not in wanted.get(at, ()) and trial not in useless:
                useless.add(trial)
                tried = facts | {at: _resized(facts[at], {axis: factor.new})}
                with suppress(Stuck):
                    clauses = self._apply(visit.node, tried)[1]
                    if len(left := self._pinning(clauses)) < len(pinning) and not any(map(self._is_tie, clauses)):
                        facts, pinning = tried, left
                        wanted.setdefault(at, {})[axis] = factor.new
                        useless.clear()
        for at, sizes in wanted.items():
            self._stretch(visit, at, sizes)

    def _is_tie(self, clause: Clause) -> bool:
        """Whether it only equates two freed symbols, as when the height meets an axis that stood for the width."""
        return len(names_in(clause) & self.freed) > 1 and not pins(clause, self.freed)


def _layout_met(visit: Visit, at: int, axis: int, new: Size) -> Layout:
    """The layout that an operand's axis must take: that of the axis that it is combined with."""
    node, size = visit.node, Factor((visit.old_fact(at).dims or ())[axis], new)
    for link in (each for each in visit.flow.node_map(node).links if each.inputs.get(at) == axis):
        for other, own in link.inputs.items():
            if whole(layout := visit.layouts.of(node.inputs[other], own)) == size and layout != plain(*size):
                return layout
    return visit.layouts.of_size(size)


def _resized(fact: Fact, sizes: Mapping[int, Size]) -> Tensor:
    return Tensor(fact.dtype, [sizes.get(axis, size) for axis, size in enumerate(fact.dims or ())])


def sizes_in(fact: Fact) -> Iterator[Size]:
    """Its dimensions, and the formulas among its values."""
    values = (value.numerator if isinstance(value, Ratio) else value for value in fact.values or ())
    span = getattr(fact, "span", None) or ()
    return (each for each in (*(fact.dims or ()), *values, *span) if isinstance(each, Dim))


def _fixed_axes(visit: Visit, factors: Collection[Factor]) -> Iterator[tuple[int, int, Factor]]:
    for at in (each for each in visit.inputs if is_data(visit.node.op_type, each)):
        for axis, size in enumerate(visit.dims(at)):
            yield from ((at, axis, each) for each in factors if size == each.old)
