"""One pass over one graph, applying each node's rule to the facts about its inputs."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from onnx import FunctionProto, SparseTensorProto, TensorProto

from shapewise.dims import Condition, Dim, Relation, Size, Substitution, ge, parse, symbol, symbols_of
from shapewise.dims.solver.conditions import all_of, names_in
from shapewise.errors import LimitError, ModelError, ShapeError, ShapewiseError, UndecidedError, UsageError
from shapewise.graph.build import MAX_NESTING, build_function, opsets_of
from shapewise.graph.dtypes import UNDEFINED
from shapewise.graph.metadata import size_name
from shapewise.graph.records import Graph, Node, Signature
from shapewise.infer.fallback import Fallback, schema_function
from shapewise.infer.indices import StoredIndices
from shapewise.infer.inputs import INPUT, fresh_name
from shapewise.infer.knowledge import Knowledge
from shapewise.infer.origins import Origins
from shapewise.infer.program import Program
from shapewise.infer.provenance import shown
from shapewise.infer.stored import stored_tensor
from shapewise.opkit.containers import TensorSequence
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import Operator, find_operator
from shapewise.opkit.tensor import MAX_SIZE, Fact, Tensor, Undetermined
from shapewise.opkit.trace import Body, Clause, Constraint, Findings, Invented, Step, Trace

MAX_NESTED_NODES = 2_000_000
# What a rule raises on a node that breaks its operator's definition: a missing input, a list of the wrong length.
# The tests empty this, so that a mistake in a rule cannot pass for one in a model.
_MALFORMED: tuple[type[Exception], ...] = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError)
_ON_DECLARED = "the shapes that the file declares"
_NOTHING = Tensor(UNDEFINED, None)


@dataclass
class Shared:
    """What all the walks of one analysis have in common."""

    program: Program
    symbols: Mapping[str, Size]  # what each input symbol stands for
    interned: dict[Hashable, Fact] = field(default_factory=dict)
    functions: dict[Signature, Graph] = field(default_factory=dict)
    walked: dict[Hashable, tuple[Trace, bool]] = field(default_factory=dict)  # each body, and if it has a gap
    certain: bool = False  # a node that would need an assumption is a gap instead, and declared shapes are ignored
    nested_nodes: int = 0
    named: dict[str, Invented] = field(default_factory=dict)  # the unknowns that nodes name in their metadata
    _indices: dict[Graph, StoredIndices] = field(default_factory=dict)

    def indices_of(self, graph: Graph, opsets: Mapping[str, int]) -> StoredIndices:
        if graph is self.program.graph:
            return self.program.indices
        if graph not in self._indices:
            self._indices[graph] = StoredIndices(graph, opsets, self.program.source)
        return self._indices[graph]


def failure(node: Node, inputs: Sequence[Fact | None], cause: str, needs: Sequence[Condition] = ()) -> ShapeError:
    """The error for a node that cannot run on these inputs. `needs` are the conditions that `cause` states."""
    shapes = ", ".join(shown(fact) for fact in inputs if fact is not None)
    if node.signature is INPUT:
        subject, problem = f"input {node.name!r}", f"cannot be {shapes}"
    else:
        subject, problem = f"node {node.name!r} ({node.op_type})", f"cannot run on {shapes or 'its attributes'}"
    error = ShapeError(f"{subject} {problem}: {cause}", node=node.name, condition=all_of(needs) or None)
    error.reason, error.symptom, error.needs = f"{problem}: {cause}", f"{subject} {problem}", tuple(needs)
    return error


def unmet(constraint: Constraint, remark: str = "") -> ShapeError:
    condition = Condition(constraint.clause)
    return failure(constraint.node, constraint.inputs, f"it needs {condition}{remark}", [condition])


class Walk:
    def __init__(
        self,
        shared: Shared,
        graph: Graph,
        opsets: Mapping[str, int],
        parent: Walk | None = None,
        place: str = "",
        label: str = "",
    ) -> None:
        """`place` locates a body by its nodes' places in the file, and `label` by their labels."""
        self.shared, self.graph, self.opsets, self.place, self.label = shared, graph, opsets, place, label
        self.depth: int = parent.depth + 1 if parent else 0
        self.knowledge: Knowledge = parent.knowledge.copy() if parent else Knowledge()
        self.findings = Findings()
        self.facts: dict[str, Any] = {"": None}
        self.decide, self.simplest = self.knowledge.decide, self.knowledge.simplest
        self._origins = Origins(graph, self.facts, opsets)
        self.fallback = Fallback(graph, opsets, shared.symbols, self)
        self._unknowns: dict[Hashable, Dim] = {}
        self._names = set(shared.symbols)
        self.meanings: dict[str, Size] = dict(parent.meanings if parent else shared.symbols)
        self.formulas = shared.program.source.formulas
        self._put_meanings = Substitution(self.meanings)
        self._shareable = True
        self._doubted = False  # the current node depends on a declared shape, which may be stale

    def trace(self, inputs: Mapping[str, Fact]) -> Trace:
        facts, intern = self.facts, self._intern
        facts.update({name: intern(self.stored(proto)) for name, proto in self.graph.initializers.items()})
        facts.update({name: intern(fact) for name, fact in inputs.items()})
        indices = self.shared.indices_of(self.graph, self.opsets)
        index_sources = indices.sources

        def add_bounds(names: Iterable[str]) -> None:
            for name in filter(index_sources.__contains__, names):
                if (fact := indices.refined(name, facts, inputs)) is None:
                    self.findings.provisional = True
                    self.findings.open_indices.append(name)
                elif fact is not facts[name]:
                    facts[name] = intern(fact)

        add_bounds(self.graph.initializers)
        fact_of = facts.__getitem__
        seen: dict[tuple[Any, ...], Step] = {}
        steps = []
        for node in self.graph.nodes:
            key: tuple[Any, ...] = (node.signature, *map(fact_of, node.inputs))
            step = seen.get(key)
            if step is None:
                self._shareable = not node.signature.bodies
                step = self._step(node, key[1:])
                if self._shareable:
                    seen[key] = step
            steps.append(step)
            if len(node.outputs) == 1 and (name := node.outputs[0]) and name not in index_sources:
                facts[name] = step.outputs[0]
            else:
                facts.update(zip(node.outputs, step.outputs))
                facts[""] = None
                add_bounds(node.outputs)
        del facts[""]
        return Trace(self.graph, steps, facts, self.findings, self.decide, self.knowledge.clauses)

    def _intern(self, fact: Fact) -> Fact:
        return self.shared.interned.setdefault(fact.key(), fact)

    def _step(self, node: Node, inputs: Sequence[Fact | None]) -> Step:
        signature = node.signature
        opset = self.opsets.get(signature.domain, 1)
        function = self.shared.program.functions.get((signature.domain, signature.op_type, signature.overload))
        # A model's own function takes precedence over a rule, except for standard operators, whose meaning is fixed.
        operator = None if function and signature.domain else find_operator(signature.domain, signature.op_type, opset)
        step = Step(operator, inputs, wanted=signature.wanted)
        self._doubted = self.fallback.behind_declared.reaches(node)
        try:
            if operator:
                outputs = _apply(operator, Op(self, node, step, opset), signature)
            elif function:
                outputs = self._call(function, node, step)
            elif definition := schema_function(node, inputs, opset):
                outputs = self._call(definition, node, step)
            else:
                raise Undetermined(f"there is no rule for {signature.qualified_name}")
            if len(outputs) < len(node.outputs) and any(node.outputs[len(outputs) :]):
                raise Undetermined("it has more outputs than its rule knows")
        except (CannotRun, ShapeError) as reason:
            refusal = reason if isinstance(reason, ShapeError) else failure(node, inputs, str(reason))
            if not self._doubted:
                raise refusal from None
            outputs = self._give_up(node, step, f"by {_ON_DECLARED}, {refusal}")
        except (Undetermined, UndecidedError) as reason:
            outputs = self._give_up(node, step, str(reason))
        except ShapewiseError as error:
            if not (self.shared.certain and isinstance(error, LimitError)):
                raise
            outputs = self._give_up(node, step, str(error))  # sizes that may be 0 make for far longer formulas
        except _MALFORMED as error:
            outputs = self._give_up(node, step, f"it does not fit its operator's definition ({error})")
        step.outputs = [self._settle(node, inputs, at, fact) for at, fact in zip(range(len(node.outputs)), outputs)]
        return step

    def _give_up(self, node: Node, step: Step, reason: str) -> Sequence[Fact]:
        self._shareable = step.costed = False
        step.statements = None
        self.findings.provisional = self.findings.may_hide_faults = True
        # An unknown rank passes from node to node, and only the node that lost it is to blame.
        inherited = any(isinstance(fact, Tensor) and fact.dims is None for fact in step.inputs)
        if not (inherited and step.operator and self.findings.gaps):
            self.findings.gaps.append((node, reason))
        if step.operator is None and not self.shared.certain:
            self.fallback.behind_gap.mark(*node.outputs)
        return self.fallback.outputs(node, step.inputs)

    def _settle(self, node: Node, inputs: Sequence[Fact | None], at: int, fact: Fact | None) -> Fact:
        fact = fact or _NOTHING
        if fact.dims is None:
            self._shareable = False
            fact = fact if self.shared.certain else self.fallback.declared(node, at, fact)
        known = self.shared.interned.get(key := fact.key())
        if known is None:
            for size in fact.dims or ():
                if type(size) is int and not 0 <= size <= MAX_SIZE:
                    caveat = f", by {_ON_DECLARED}" if self._doubted else ""
                    raise failure(node, inputs, f"its output would be {fact!r:.200}{caveat}")
            known = self.shared.interned[key] = fact
        return known

    def _call(self, function: FunctionProto, node: Node, step: Step) -> Sequence[Fact]:
        graph = self.shared.functions.get(node.signature)
        if graph is None:
            graph = self.shared.functions[node.signature] = build_function(function, node.signature.attributes)
        inner = self._inner(node, graph, {**self.opsets, **opsets_of(function.opset_import)})
        given = {name: fact for name, fact in zip(graph.inputs, step.inputs) if fact is not None}
        inner.facts.update(dict.fromkeys(graph.inputs))
        trace = inner.trace(given)
        if inner.fallback.behind_gap:
            self.fallback.behind_gap.mark(*node.outputs)
        self.include(Body(trace, is_call=True), step, (), None)
        return trace.outputs

    def _inner(self, node: Node, graph: Graph, opsets: Mapping[str, int]) -> Walk:
        if self.depth >= MAX_NESTING:
            raise LimitError(f"functions and subgraphs nest more than {MAX_NESTING} deep, at node {node.name!r}")
        self.shared.nested_nodes += len(graph.nodes) + 20
        if self.shared.nested_nodes > MAX_NESTED_NODES:
            raise LimitError(f"functions and subgraphs expand to more than {MAX_NESTED_NODES:,} nodes")
        bodies = list(node.signature.bodies.values())
        which = "abcdefgh"[bodies.index(graph) % 8] if graph in bodies else ""
        place, label = f"{self.place}{node.index}{which}_", f"_{self.graph.label_of(node)}{which}{self.label}"
        return Walk(self.shared, graph, opsets, self, place, label)

    # What rules ask for, through Op

    def stored(self, proto: TensorProto | SparseTensorProto) -> Tensor:
        return stored_tensor(proto, self.shared.program.source)

    def require(self, constraint: Constraint) -> None:
        if constraint.clause in self.knowledge.clauses:
            return
        still_open = []
        for relation in constraint.clause:
            answer = self.decide(relation)
            if answer:
                return
            if answer is None:
                still_open.append(relation)
        if not still_open:
            raise unmet(constraint)
        constraint = constraint._replace(clause=tuple(still_open))
        if self._doubted and names_in(constraint.clause) <= self.shared.symbols.keys():
            # Report it without enforcing or learning it: a stale declared shape must not limit the inputs.
            self._shareable, constraint = False, constraint._replace(branch=_ON_DECLARED)
        else:
            self.knowledge.learn(constraint.clause)
        self.findings.constraints.append(constraint)

    def assume(self, assumption: str) -> None:
        if self.shared.certain:
            raise Undetermined(f"it would be an assumption that {assumption}")
        self.findings.assumptions.append(assumption)

    def broadcast(self, left: Size, right: Size, node: Node, step: Step) -> Size:
        if not isinstance(left, Dim) and not isinstance(right, Dim):
            raise CannotRun(f"{left} and {right} do not broadcast")
        size, clauses = self.knowledge.broadcast(left, right)
        for clause in clauses:
            self.require(Constraint(clause, node, step.inputs))
        if size is None:
            low = int(all(self.decide(ge(each, 1)) for each in (left, right)))
            return self._invent(("broadcast", frozenset((left, right))), node, "", low, None)
        return size

    def unknown(self, node: Node, tag: int, low: int, high: Size | None, same_as: Hashable = None) -> Dim:
        return self._invent(same_as or (self._origins.of_node(node), tag), node, f"_{tag}" if tag else "", low, high)

    def origin(self, node: Node, input_index: int, element: int | None) -> Hashable:
        name = node.inputs[input_index]
        return self._origins.of_count(name) if element is None else self._origins.of_element(name, element)

    def size_in(self, node: Node, input_index: int, element: int) -> Dim:
        name = node.inputs[input_index]
        suffix = "" if self.facts[name].size == 1 else f"_in{input_index}_{element}"
        if mask := self._origins.counted_mask(name, element):
            most = None if self.facts[mask].dims is None else self.facts[mask].size
            return self._invent(self._origins.of_count(mask), node, suffix, 0, most)
        return self._invent(("element", self._origins.of_element(name, element)), node, suffix, 0, None)

    def withdraw(self, unknowns: Collection[Size]) -> None:
        self.findings.unknowns = [found for found in self.findings.unknowns if found.symbol not in unknowns]

    def formula(self, text: str) -> Size:
        return parse(text, self.meanings)

    def define(self, name: str, size: Size) -> None:
        self.meanings[name] = size
        self._put_meanings = Substitution(self.meanings)  # the old one remembers results

    def resolved(self, size: Size) -> Size:
        if not isinstance(size, Dim):
            return size
        if undefined := symbols_of(size) - self.meanings.keys():
            raise Undetermined(f"no earlier node gives {min(undefined)} a size")
        try:
            return self._put_meanings(size)
        except ZeroDivisionError:
            raise UsageError(f"{size} divides by zero at these sizes") from None

    def uncosted(self, node: Node, step: Step, reason: str) -> None:
        self._shareable = step.costed = False
        self.findings.gaps.append((node, reason))

    def nodes_walked(self) -> int:
        return self.shared.nested_nodes

    def counter(self, node: Node, high: Size | None) -> Dim:
        return symbol(fresh_name(f"iteration_{self.place}{node.index}", self.shared.symbols), 0, high)

    def named_unknown(self, node: Node, name: str) -> Dim:
        """The unknown for a dimension that the file names, but which is no formula in the inputs."""
        return self._invent(("declared", name), node, f"_{name}", 0, None)

    def _invent(self, origin: Hashable, node: Node, suffix: str, low: int, high: Size | None) -> Dim:
        self._shareable = False
        self.findings.provisional = True
        if (name := size_name(node.proto)) and name not in self.shared.symbols:
            return self._named(name, node, high)
        if origin not in self._unknowns:
            # The name is the same in a walk at other sizes, and in whatever order the file lists its nodes.
            self._names.add(name := fresh_name(f"{self.graph.label_of(node)}{suffix}{self.label}", self._names))
            size = self._unknowns[origin] = symbol(self.shared.program.unknown_names.get(name, name), low, high)
            self._names.add(
                by_place := fresh_name(f"{node.op_type.lower()}_{self.place}{node.index}{suffix}", self._names)
            )
            self.findings.unknowns.append(Invented(size, node, high, by_place))
        return self._unknowns[origin]

    def _named(self, name: str, node: Node, high: Size | None) -> Dim:
        """As for the inputs' dimensions, sizes with one name are equal, and are at least 1."""
        found = self.shared.named.setdefault(name, Invented(symbol(name, 1, high), node, high, name))
        self._add_unknowns([found])
        return found.symbol

    def _add_unknowns(self, found: Sequence[Invented]) -> None:
        listed = [each for each in self.shared.named.values() if each in self.findings.unknowns]
        self.findings.unknowns += [each for each in found if each not in listed]

    def run(self, node: Node, graph: Graph, inputs: Sequence[Fact], assuming: Sequence[Relation]) -> Trace:
        if len(inputs) > len(graph.inputs) or set(graph.inputs[len(inputs) :]) - graph.initializers.keys():
            raise ModelError(f"node {node.name!r} gives {len(inputs)} inputs to a body that takes {len(graph.inputs)}")
        given = {**{name: self.facts[name] for name in graph.captures}, **dict(zip(graph.inputs, inputs))}
        # Each iteration of an outer loop walks the inner ones again, mostly with the same facts.
        key = (
            graph,
            self.place,
            *(fact and fact.key() for fact in given.values()),
            *assuming,
            frozenset(self.knowledge.clauses),
        )
        if key not in self.shared.walked:
            inner = self._inner(node, graph, self.opsets)
            for relation in assuming:
                inner.knowledge.learn((relation,))
            self.shared.walked[key] = inner.trace(given), bool(inner.fallback.behind_gap)
        trace, is_behind_gap = self.shared.walked[key]
        if is_behind_gap:
            self.fallback.behind_gap.mark(*node.outputs)
        return replace(trace, findings=replace(trace.findings))

    def include(self, body: Body, step: Step, unless: Clause, branch: str | None) -> None:
        step.bodies += (body._replace(branch=branch),)
        found = body.trace.findings
        for constraint in found.constraints:
            constraint = constraint._replace(clause=constraint.clause + unless, branch=constraint.branch or branch)
            if constraint.branch:
                self.findings.constraints.append(constraint)
            else:
                self.require(constraint)
        self._add_unknowns(found.unknowns)
        self.findings.approximations |= found.approximations
        self.findings.gaps += found.gaps
        self.findings.assumptions += found.assumptions
        self.findings.provisional |= found.provisional
        self.findings.may_hide_faults |= found.may_hide_faults or bool(found.open_indices)
        self._shareable &= not found.unknowns and not found.gaps


def _apply(operator: Operator, op: Op, signature: Signature) -> Sequence[Fact | None]:
    names = operator.input_names
    inputs = op.inputs if operator.variadic else op.inputs[: len(names)]
    if operator.takes_sequence and inputs and not isinstance(inputs[0], TensorSequence):
        raise Undetermined("its input is not known to be a sequence")
    named = {}
    for name in signature.attributes:
        if name in operator.attribute_names:
            named[name] = op.attribute(name)
        elif name in names[len(inputs) :]:
            named[name] = Tensor.literal(op.attribute(name))
    result = operator.rule(op, *inputs, **named)
    return (result,) if isinstance(result, Fact) else tuple(result)
