"""Following lengths that were fixed through the graph, and rewriting the constants that stood for them.

Each tensor has its old fact and a new one. A constant changes where the two, or a node's requirement, prove that it
stood for a length. One that only might is a reason to refuse.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from onnx import NodeProto, helper

from shapewise.dims import Size, exact_quotient, product, simplify, symbols_of
from shapewise.dims.solver.conditions import names_in
from shapewise.errors import ShapeError
from shapewise.graph.records import Node
from shapewise.infer.one_node import OneNode
from shapewise.infer.program import Program
from shapewise.infer.walk import Shared
from shapewise.opkit.axes import NodeAxes
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.opkit.trace import Clause
from shapewise.rewrite.engine.flow import Flow
from shapewise.rewrite.engine.names import Names, graphs_in
from shapewise.rewrite.engine.writer import Writer
from shapewise.rewrite.reshaping.factors import Factor, Factors
from shapewise.rewrite.reshaping.repairs import Change, Stuck
from shapewise.rewrite.reshaping.stretching import Stretcher

_END = 2**63 - 1
_HOLD_SIZES = ("Reshape", "Expand", "Slice", "Resize", "Tile", "Split")


def pins(clause: Clause, symbols: Collection[str]) -> bool:
    return any(pinning_parts(clause, symbols))


def pinning_parts(clause: Clause, symbols: Collection[str]) -> Iterator[Clause]:
    """Those that hold a formula in these symbols to one or two values. A multiple of 32 is no such thing."""
    if all(each.sign == "==" for each in clause) and not names_in(clause).isdisjoint(symbols):
        for condition, _ in simplify([clause]):
            sides = [(each.left, each.right) for each in condition.relations]
            varying = max((sum(not symbols_of(side).isdisjoint(symbols) for side in both) for both in sides), default=0)
            if varying == 1 and "%" not in str(condition) and all(each.sign == "==" for each in condition.relations):
                yield tuple(condition.relations)


class Follower:
    def __init__(self, flow: Flow, program: Program, freed: Collection[str]) -> None:
        """`flow` is the old model, and `program` the same with its new inputs, which have the `freed` symbols."""
        self.flow, self.freed, self._shared = flow, freed, Shared(program, program.symbols)
        self.facts: dict[str, Fact] = {**flow.trace.facts, **program.inputs}
        self.writer = Writer(Names.of(program.source.proto), flow.opset, "")
        self.changes: list[Change] = []
        self.stuck: list[Stuck] = []
        self.nodes: dict[Node, Sequence[NodeProto]] = {}
        self._factors, self._stretcher = (
            Factors(),
            Stretcher(flow, program.source, self.writer, self.changes, self._size),
        )
        self._homes: dict[Size, tuple[str, int]] = {}  # the first axis to have each size
        self._olds: dict[Size, Size] = {}
        self._changed: set[str] = set()
        self._note(flow.trace.graph.inputs)
        for node in flow.nodes:
            if not self._changed.isdisjoint(node.reads):
                self.writer.stem = node.name
                try:
                    self._follow(node)
                except Stuck as stuck:  # with its old outputs, the walk can go on to find the others
                    self.stuck.append(stuck)
                    self.writer.copy(node, {})
                self.nodes[node], self.writer.nodes = self.writer.nodes, []
        self.stuck += self._fixed_outputs()

    def _note(self, names: Sequence[str]) -> None:
        for name in filter(None, names):
            if self.facts[name].key() != self.flow.trace.facts[name].key():
                self._changed.add(name)
            for axis, factor in self._varying(name).items():
                self._homes.setdefault(factor.new, (name, axis))
                self._olds[factor.new] = factor.old

    def _varying(self, name: str) -> dict[int, Factor]:
        old, new = self.flow.trace.facts[name].dims, self.facts[name].dims
        both = enumerate(map(Factor, old or (), new or ()))
        return {axis: each for axis, each in both if not symbols_of(each.new).isdisjoint(self.freed)}

    def _size(self, size: Size) -> str:
        return self.writer.size(*self._homes[size])

    def _follow(self, node: Node) -> None:
        inputs = {at: (name, self.facts[name]) for at, name in enumerate(node.inputs) if name}
        if node.signature.bodies or any(fact.dims is None for _, fact in inputs.values()):
            self._pass_over(node)
            return
        repair = getattr(self, f"_repair_{node.signature.qualified_name.lower()}", None)
        inputs |= repair(node) if repair else {}
        self._refuse_doubts(node)
        outputs, pinning = self._apply(node, {at: fact for at, (_, fact) in inputs.items()})
        if pinning:
            inputs |= self._stretched_operands(node, inputs, pinning)
            outputs, pinning = self._apply(node, {at: fact for at, (_, fact) in inputs.items()})
        if pinning:
            is_size = node.op_type in _HOLD_SIZES
            raise Stuck(node, f"needs {' or '.join(map(str, pinning[0]))}", is_limit=not is_size)
        self.writer.copy(node, {at: name for at, (name, _) in inputs.items()})
        self.facts.update({name: fact for name, fact in zip(node.outputs, outputs) if name})
        self._note(node.outputs)
        self._changed.update(node.outputs if node.op_type == "ReduceSum" else ())  # it may be part of a mean

    def _apply(self, node: Node, inputs: Mapping[int, Fact]) -> tuple[Sequence[Fact], list[Clause]]:
        try:
            one = OneNode(self._shared, node.proto, self.flow.trace.decide)
            applied = one.apply([inputs.get(at) for at in range(len(node.inputs))])
        except ShapeError as error:
            raise Stuck(node, str(error).partition(") ")[2], is_limit=True) from None
        if applied is None:
            raise Stuck(node, "has sizes whose formulas would be too long")
        return applied.step.outputs, [clause for clause in applied.clauses if pins(clause, self.freed)]

    def _pass_over(self, node: Node) -> None:
        """Where shapes cannot be followed, no node may hold a size."""
        bodies = (graph for body in node.signature.bodies.values() for graph in graphs_in(body.proto))  # type: ignore[arg-type]
        holds_size = node.op_type in _HOLD_SIZES and self.flow.fixed.issuperset(node.inputs[1:])
        if holds_size or any(each.op_type in _HOLD_SIZES for graph in bodies for each in graph.node):
            raise Stuck(node, "holds sizes that cannot be followed, in a body or after a size that depends on the data")
        self.writer.copy(node, {})
        self.facts.update({name: Tensor(self.facts[name].dtype, None) for name in node.outputs if name})
        self._changed.update(node.outputs)

    # Constants that the old and the new shape of a node's input explain

    def _with_sizes(self, node: Node, at: int, sizes: Mapping[int, Sequence[Factor]]) -> dict[int, tuple[str, Fact]]:
        """Each of these elements of an input is scaled from the factors' old sizes to their new ones."""
        if not sizes:
            return {}
        name, fact, writer = node.inputs[at], self.facts[node.inputs[at]], self.writer
        values = list(fact.values or ())
        for element, factors in sizes.items():
            old, new = (product(each[side] for each in factors) for side in (0, 1))
            if (rest := exact_quotient(values[element], old)) is None or not (
                isinstance(old, int) or isinstance(rest, int)
            ):
                raise Stuck(node, f"has a size of {values[element]}, and how that follows from {old} is not clear")
            is_fixed = isinstance(rest, int)
            size = writer.constant(rest) if is_fixed else writer.add("Div", writer.add("Gather", name, element), old)
            for factor in factors:
                size = writer.add("Mul", size, self._size(factor.new))
            self.changes.append(Change(node, f"{values[element]} is now {rest * new}", (node.inputs[at], element)))
            name, values[element] = writer.with_element(name, len(values), element, size), rest * new
        return {at: (name, Tensor.vector(values))}

    def _repair_reshape(self, node: Node) -> dict[int, tuple[str, Fact]]:
        x, facts, entries = node.inputs[0], self.flow.trace.facts, self.facts[node.inputs[1]].values
        varying, new = self._varying(x), self.facts[x].dims or ()
        if not varying or entries is None or None in entries:
            return {}
        axes = self._factors.regrouped(facts[x].dims or (), new, facts[node.outputs[0]].dims or ())
        if axes is None:
            is_computed = node.inputs[1] in self._changed
            if is_computed or (-1 in entries and len(varying) == 1 and all(each.old != 1 for each in varying.values())):
                return {}
            raise Stuck(node, f"splits {self.facts[x]!r} into {list(entries)}, and which part should vary is not clear")
        sizes = {}
        for axis, (entry, factors) in enumerate(zip(entries, axes)):
            wanted = product(each.new for each in factors)
            if entry not in (-1, wanted) and not (entry == 0 and new[axis : axis + 1] == (wanted,)):
                if not symbols_of(entry).isdisjoint(self.freed):  # the graph computes it, and so knows better
                    return {}
                sizes[axis] = [each for each in factors if each.varies]
        return self._with_sizes(node, 1, sizes)

    def _repair_expand(self, node: Node) -> dict[int, tuple[str, Fact]]:
        entries = self.facts[node.inputs[1]].values or ()
        shift = len(entries) - len(self.facts[node.inputs[0]].dims or ())
        varying = {
            axis + shift: each
            for axis, each in self._varying(node.inputs[0]).items()
            if 0 <= axis + shift < len(entries)
        }
        return self._with_sizes(node, 1, {at: [each] for at, each in varying.items() if entries[at] == each.old != 1})

    def _repair_resize(self, node: Node) -> dict[int, tuple[str, Fact]]:
        """A size is that of an earlier tensor, as in a U-Net, or else a whole multiple of the input's."""
        entries = self.facts[node.inputs[3]].values if any(node.inputs[3:]) else None
        axes = NodeAxes(node, self.flow.steps[node], self.flow.opset).attribute("axes") or range(len(entries or ()))
        varying, sizes = self._varying(node.inputs[0]), {}
        for at, (axis, entry) in enumerate(zip(axes, entries or ())):
            if (own := varying.get(axis % len(self.facts[node.inputs[0]].dims or ()))) and isinstance(entry, int):
                alike = (
                    new for new, old in self._olds.items() if old == entry and symbols_of(new) == symbols_of(own.new)
                )
                earlier = None if entry == own.old else next(alike, None)
                sizes[at] = [own if earlier is None else Factor(entry, earlier)]
        return self._with_sizes(node, 3, sizes)

    def _repair_slice(self, node: Node) -> dict[int, tuple[str, Fact]]:
        """An end at the old length means the end. A bound inside could count from either end, or be a share."""
        axes = NodeAxes(node, self.flow.steps[node], self.flow.opset)
        starts, ends = (list(self.facts[name].values or ()) for name in node.inputs[1:3])
        listed = self.facts[node.inputs[3]].values if any(node.inputs[3:4]) else range(len(starts))
        varying, name = self._varying(node.inputs[0]), node.inputs[2]
        for at, axis in enumerate(listed or ()):
            if (own := varying.get(axis % axes.input(0).rank)) and at < min(len(starts), len(ends)):
                if isinstance(own.old, int) and ends[at] == own.old:
                    name, ends[at] = self.writer.with_element(name, len(ends), at, _like(axes.input(2))), _END
                    self.changes.append(
                        Change(node, f"its end of {own.old} is now the axis's end", (node.inputs[2], at))
                    )
                for bound in (starts[at], ends[at]):
                    _refuse_inner_place(node, bound, own)
            elif at < len(ends) and (end := ends[at]) is not None and not symbols_of(end).isdisjoint(self.freed):
                self._refuse_stale_axis(node, axis, at, end)
        return {} if name == node.inputs[2] else {2: (name, Tensor.vector(ends))}

    def _refuse_stale_axis(self, node: Node, axis: int, at: int, end: object) -> None:
        """A Slice clamps its end, which would hide a tensor that was made for the old length. A table may be cut."""
        x, old_ends = node.inputs[0], self.flow.trace.facts[node.inputs[2]].values
        size = (self.facts[x].dims or ())[axis]
        if old_ends and old_ends[at] == size and x not in self.flow.fixed:
            raise Stuck(node, f"cuts {x!r} to {end}, but that tensor keeps the size {size}")

    def _refuse_doubts(self, node: Node) -> None:
        varying, axes = self._varying(node.inputs[0]), NodeAxes(node, self.flow.steps[node], self.flow.opset)
        if node.op_type == "Gather" and varying and node.inputs[1] in self.flow.fixed:
            own = varying.get(axes.attribute("axis", 0) % axes.input(0).rank)
            indices = axes.input(1)
            if own:
                _refuse_inner_place(node, max(indices.ints or [indices.span[1] if indices.span else 2]), own)
        elif node.op_type.endswith("Pool"):
            for axis, size in enumerate(axes.attribute("kernel_shape", ()), 2):
                if axis in varying and size == varying[axis].old != 1 and axes.output()[axis] == 1:
                    raise Stuck(node, f"pools over all {size} places, and may have been meant to at any size")
        elif node.op_type in ("Div", "Mul") and (sums := self.flow.producer.get(node.inputs[0])):
            amount = axes.input(1).item if node.inputs[1] in self.flow.fixed else None
            if sums.op_type == "ReduceSum" and isinstance(amount, int | float) and amount:
                divisor = round(amount if node.op_type == "Div" else 1 / amount, 2)
                if any(each.old == divisor for each in self._varying(sums.inputs[0]).values()):
                    raise Stuck(node, f"divides a sum by {divisor:g}, which may stand for the old length")

    # Constants that a requirement explains

    def _stretched_operands(
        self, node: Node, inputs: Mapping[int, tuple[str, Fact]], pinning: list[Clause]
    ) -> dict[int, tuple[str, Fact]]:
        """Operands whose fixed axes meet ones that now vary."""
        facts = {at: fact for at, (_, fact) in inputs.items()}
        factors = dict.fromkeys(each for name in node.inputs if name for each in self._varying(name).values())
        wanted: dict[int, dict[int, Size]] = {}
        for at, axis, factor in self._fixed_axes(facts, factors):
            if axis not in wanted.get(at, ()):
                dims = list(facts[at].dims or ())
                dims[axis] = factor.new
                trial = facts | {at: Tensor(facts[at].dtype, dims)}
                try:
                    left = self._apply(node, trial)[1]
                except Stuck:
                    continue
                if len(left) < len(pinning) and self._adds_no_tie(node, trial):
                    facts, pinning = trial, left
                    wanted.setdefault(at, {})[axis] = factor.new
        return {at: (self._stretcher.stretched(node, inputs[at][0], sizes), facts[at]) for at, sizes in wanted.items()}

    def _adds_no_tie(self, node: Node, inputs: Mapping[int, Fact]) -> bool:
        """Height may meet an axis that stood for an equal width, which would only tie the two."""
        applied = OneNode(self._shared, node.proto, self.flow.trace.decide).apply(
            [inputs.get(at) for at in range(len(node.inputs))]
        )
        clauses = applied.clauses if applied else []
        return not any(
            len(names_in(clause).intersection(self.freed)) > 1 and not pins(clause, self.freed) for clause in clauses
        )

    @staticmethod
    def _fixed_axes(facts: Mapping[int, Fact], factors: Collection[Factor]) -> Iterator[tuple[int, int, Factor]]:
        for at, fact in facts.items():
            for axis, size in enumerate(fact.dims or ()):
                yield from ((at, axis, each) for each in factors if size == each.old)

    def _fixed_outputs(self) -> Iterator[Stuck]:
        """An output that is expanded to the old length meets nothing that would prove it a length."""
        olds = {old for old in self._olds.values() if old != 1}
        for name in self.flow.trace.graph.outputs:
            for axis, size in enumerate(self.facts[name].dims or ()):
                if size in olds and (node := self._stretcher.stating(name, axis)):
                    yield Stuck(node, f"gives output {name!r} a size of {size}, which may or may not be the old length")


def _refuse_inner_place(node: Node, place: object, axis: Factor) -> None:
    if isinstance(place, int) and isinstance(axis.old, int) and 1 < place < axis.old:
        raise Stuck(node, f"takes place {place} of {axis.old}, and where that lies at another length is not clear")


def _like(bounds: Tensor) -> object:
    return np.array(np.iinfo(dtype := helper.tensor_dtype_to_np_dtype(bounds.dtype)).max, dtype)
