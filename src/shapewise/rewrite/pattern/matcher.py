"""Finds each way in which a pattern fits the graph, by backtracking, and remembers how near it came."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import onnx_ir as ir

from shapewise.errors import UndecidedError
from shapewise.graph.dtypes import BFLOAT16, FLOAT16, STRING
from shapewise.opkit.tensor import Undetermined
from shapewise.rewrite.engine.edit import Edit, Mismatch, qualified_name
from shapewise.rewrite.pattern import terms
from shapewise.rewrite.pattern.schemas import default_of

COMMUTATIVE = frozenset(["Add", "Mul", "And", "Or", "Xor", "Equal"])
EITHER_ORDER = COMMUTATIVE | {"Max", "Min", "Sum"}

_Captures: TypeAlias = Mapping[object, Any]  # by name; the node behind an Output stands under its Call
Filter: TypeAlias = Callable[[terms.Pattern | None, ir.Value | None], bool]  # a quick test that rules most ways out


def _always(term: terms.Pattern | None, value: ir.Value | None) -> bool:
    return True


class Match(NamedTuple):
    captures: _Captures
    nodes: tuple[ir.Node, ...] = ()  # the last one of the pattern comes first
    shared: tuple[ir.Node, ...] = ()  # those that may stay
    operands: tuple[ir.Value, ...] = ()  # what its variables stand for
    roots: tuple[ir.Value, ...] = ()

    def arguments(self, names: Sequence[str], node: ir.Node | None) -> dict[str, Any]:
        """None for what this alternative did not capture."""
        always = {"node": node, "nodes": self.nodes}
        return {name: always[name] if name in always else self.captures.get(name) for name in names}

    def capturing(self, key: object, value: object) -> Match:
        return Match({**self.captures, key: value}, *self[1:])


class Matcher:
    def __init__(self, edit: Edit, may_match: Filter = _always, ignoring: Container[ir.Node] = ()) -> None:
        """`ignoring` are nodes that do not count as consumers: those that are only proposed."""
        self._may_match = may_match
        self._edit, self._graphs, self._ignored = edit, (edit.graph, None), ignoring
        self.nearest: tuple[int, str, tuple[object, ...]] = -1, "", ()  # nodes matched, a reason, and its arguments

    @property
    def reason(self) -> str:
        """Why the nearest miss was one."""
        _, text, arguments = self.nearest
        return text.format(*map(_spelt, arguments))

    def miss(self, match: Match, text: str, *arguments: object, is_whole: bool = False) -> None:
        """Keep the reason, if it is the nearest so far. With `is_whole`, only a condition failed, which wins a tie."""
        if len(match.nodes) + is_whole > self.nearest[0]:
            self.nearest = len(match.nodes), text, arguments

    def matches(self, roots: Sequence[terms.Pattern], node: ir.Node) -> Iterator[Match]:
        """Those whose first root ends at this node, and whose inner values nothing else reads."""
        return filter(self._is_closed, self.loose_matches(roots, node))

    def loose_matches(self, roots: Sequence[terms.Pattern], node: ir.Node) -> Iterator[Match]:
        for value in node.outputs:
            for match in self._value(roots[0], value, Match({}, roots=(value,))):
                yield from self._further_roots(roots[1:], match)

    def _further_roots(self, roots: Sequence[terms.Pattern], match: Match) -> Iterator[Match]:
        """Each root is looked for downstream of the nodes matched so far."""
        if not roots:
            yield match
            return
        values = {*match.operands, *(value for node in match.nodes for value in node.outputs)}
        for _ in range(roots[0].depth):
            values |= {output for value in values for node in value.consumers() for output in node.outputs}
        for value in sorted(values.difference(match.roots), key=lambda value: value.name or ""):
            for longer in self._value(roots[0], value, match._replace(roots=(*match.roots, value))):
                yield from self._further_roots(roots[1:], longer)

    def _is_closed(self, match: Match) -> bool:
        last = {value.producer() for value in match.roots}
        for node in match.nodes:
            if node in match.shared or (node in last and len(match.roots) == 1):
                continue
            for value in (value for value in node.outputs if value not in match.roots):
                is_read_outside = any(not (each in match.nodes or each in self._ignored) for each in value.consumers())
                if is_read_outside or value.is_graph_output() or value in match.operands:
                    self.miss(match, "{} is needed outside the pattern too", value, is_whole=True)
                    return False
        if len(match.roots) > 1 and _any_depends_on(match.operands, match.roots):
            self.miss(match, "one of its inputs is made from one of its results", is_whole=True)
            return False
        return True

    def _value(self, term: terms.Pattern, value: ir.Value, match: Match) -> Iterator[Match]:
        if isinstance(term, terms.Call):
            return self._call(term, 0, value, match)
        if isinstance(term, terms.Variable):
            found = self._variable(term, value, match)
            return iter(() if found is None else (found,))
        if isinstance(term, terms.Number):
            return iter((match,) if self._is_number(term.value, value, match) else ())
        if isinstance(term, terms.Either):
            return self._either(term, value, match)
        if isinstance(term, terms.Output):
            return self._output(term, value, match)
        if isinstance(term, terms.Captured):
            found = self._bound(term.name, value.producer() if term.is_node else value, match)
            return iter(()) if found is None else self._value(term.term, value, found)
        if isinstance(term, terms.Guarded):
            return (each for each in self._value(term.term, value, match) if self._passes(term, value, each))
        return self._value(term.parts[0], value, match)

    def _either(self, term: terms.Either, value: ir.Value, match: Match) -> Iterator[Match]:
        if self._can_end(term, value, match):
            for option in term.options:
                if self._may_match(option, value):
                    yield from self._value(option, value, match)

    def _can_end(self, term: terms.Pattern, value: ir.Value, match: Match) -> bool:
        wanted, node = term.last_operators, value.producer()
        if wanted is None or (node is not None and qualified_name(node) in wanted and node.graph in self._graphs):
            return True
        self.miss(match, "{} comes from {}, not from {}", value, node or "outside the nodes", wanted)
        return False

    def _output(self, term: terms.Output, value: ir.Value, match: Match) -> Iterator[Match]:
        if term.term not in match.captures:
            yield from self._call(term.term, term.index, value, match.capturing(term.term, value.producer()))
        elif match.captures[term.term] is value.producer() and value.index() == term.index:
            yield match
        else:
            self.miss(match, "{} is not output {} of the same {}", value, term.index, term.term.op_types)

    def _call(self, term: terms.Call, index: int, value: ir.Value, match: Match) -> Iterator[Match]:
        node = value.producer()
        if not self._can_end(term, value, match) or node is None:
            return
        if value.index() != index:
            self.miss(match, "{} is output {} of its {}, not output {}", value, value.index(), node, index)
            return
        shared = (*match.shared, node) if term.is_shared else match.shared
        found: Match | None = Match(match.captures, (*match.nodes, node), shared, match.operands, match.roots)
        for name, wanted in term.attributes.items():
            found = found and self._attribute(node, name, wanted, found)
        if found is None:
            return
        inputs = node.inputs
        if len(inputs) > len(term.inputs) and not term.is_open_ended and any(inputs[len(term.inputs) :]):
            self.miss(found, "the {} that makes {} has more than {} inputs", node, value, len(term.inputs))
            return
        may_swap = len(inputs) == 2 and node.op_type in EITHER_ORDER and term.inputs and inputs[0] is not inputs[1]
        for order in (inputs, inputs[::-1]) if may_swap else (inputs,):
            if all(map(self._may_match, term.inputs, order)):
                yield from self._inputs(term, node, order, 0, found)

    def _inputs(
        self, term: terms.Call, node: ir.Node, inputs: Sequence[ir.Value | None], at: int, match: Match
    ) -> Iterator[Match]:
        if at == len(term.inputs):
            yield match
            return
        wanted, value = term.inputs[at], inputs[at] if at < len(inputs) else None
        if wanted is not None and value is not None:
            if isinstance(wanted, terms.Number) and self._adds_axes(value, inputs):
                self.miss(match, "{} adds axes to the result of {}", value, node)
                return
            for longer in self._value(wanted, value, match):
                yield from self._inputs(term, node, inputs, at + 1, longer)
        elif value is None and (wanted is None or isinstance(wanted, terms.OptionalInput)):
            yield from self._inputs(term, node, inputs, at + 1, match)
        else:
            self.miss(match, "the {} that makes {} {} input {}", node, node.outputs[0], "has" if value else "lacks", at)

    def _adds_axes(self, number: ir.Value, inputs: Sequence[ir.Value | None]) -> bool:
        if not self._edit.is_constant(number) or not (rank := self._edit.fact(number).rank):
            return False
        others = [len(self._edit.fact(each).dims or ()) for each in inputs if each is not number]
        return rank > max(others, default=rank)

    def _is_number(self, wanted: float, value: ir.Value, match: Match) -> bool:
        fact = self._edit.fact(value)
        if self._edit.is_constant(value) and fact.size == 1 and fact.dtype != STRING:
            array = self._edit.constant(value)
            found = math.nan if array is None else float(array.item())
            tolerance = 0 if float(wanted).is_integer() else {FLOAT16: 1e-3, BFLOAT16: 1e-2}.get(fact.dtype, 1e-5)
            if math.isclose(found, wanted, rel_tol=tolerance):
                return True
            self.miss(match, "{} is {}, not {}", value, found, wanted, is_whole=True)
        else:
            self.miss(match, "{} is not the constant {}", value, wanted)
        return False

    def _bound(self, name: str, found: object, match: Match) -> Match | None:
        if name not in match.captures:
            return match.capturing(name, found)
        if match.captures[name] == found:
            return match
        self.miss(match, "{} would be both {} and {}", name, match.captures[name], found)
        return None

    def _variable(self, term: terms.Variable, value: ir.Value, match: Match) -> Match | None:
        if term.is_constant and not self._edit.is_constant(value):
            self.miss(match, "{} is not a constant", value)
            return None
        found = self._bound(term.name, value, match)
        if found is not None and term.shape is not None:
            found = self._shaped(term.shape, value, found)
        return found and found._replace(operands=(*found.operands, value))

    def _shaped(self, wanted: Sequence[terms.Axis], value: ir.Value, match: Match) -> Match | None:
        fact, axes = self._edit.fact(value), list(wanted)
        sizes = list(fact.dims or ())
        if ... in axes and len(sizes) >= len(axes) - 1:
            at = axes.index(...)
            del sizes[at : at + len(sizes) - len(axes) + 1], axes[at]
        if fact.dims is None or len(sizes) != len(axes) or ... in axes:
            self.miss(match, "{} is {}, which has another rank than {}", value, fact, list(wanted))
            return None
        for axis, size in zip(axes, sizes):
            known: Any = match.captures.get(axis, size) if isinstance(axis, str) else axis
            if not self._edit.same([known], [size]):
                self.miss(match, "{} is {}, whose {} is not proved to be {}", value, fact, size, known)
                return None
            match = match.capturing(axis, known) if isinstance(axis, str) else match
        return match

    def _attribute(self, node: ir.Node, name: str, wanted: object, match: Match) -> Match | None:
        given = node.attributes.get(name)
        found = default_of(qualified_name(node), name, self._edit.opset) if given is None else given.value
        found, wanted = (tuple(each) if isinstance(each, list) else each for each in (found, wanted))
        if isinstance(wanted, terms.Variable):
            return self._bound(wanted.name, found, match)
        is_close = isinstance(found, float) and isinstance(wanted, float) and math.isclose(found, wanted, rel_tol=1e-5)
        if is_close or found == wanted:
            return match
        self.miss(match, "the {} that makes {} has {}={}, not {}", node, node.outputs[0], name, found, wanted)
        return None

    def _passes(self, term: terms.Guarded, value: ir.Value, match: Match) -> bool:
        try:
            if term.test(self._edit, **match.arguments(term.parameters, value.producer())):
                return True
            reason = term.reason
        except (Mismatch, Undetermined, UndecidedError) as error:
            reason = str(error)
        self.miss(match, "{}", reason, is_whole=True)
        return False


def _any_depends_on(values: Sequence[ir.Value], sources: Sequence[ir.Value]) -> bool:
    pending, seen = list(sources), set(sources)
    while pending:
        made = {output for node in pending.pop().consumers() for output in node.outputs} - seen
        seen |= made
        pending += made
    return not seen.isdisjoint(values)


def _spelt(part: object) -> str:
    if isinstance(part, ir.Value):
        return repr(part.name)
    if isinstance(part, ir.Node):
        return qualified_name(part)
    if isinstance(part, tuple) and part and isinstance(part[0], str):
        return " or ".join(part)
    return f"{part:.7g}" if isinstance(part, float) else str(part).replace("Ellipsis", "...")
