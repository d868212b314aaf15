"""What each tensor is for: it holds a shape, it holds axes, or it is data.

This reads the protobuf as it stands, so a subgraph on its own, unknown operators and any node order will do.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache

from onnx import GraphProto, NodeProto, defs

from shapewise.graph.build import standard
from shapewise.graph.metadata import subgraphs

_SHAPE, _AXES = 1, 2  # bits
_NAMES = ("weight", "shape", "axes", "ambiguous")

_SIZES = "shape sizes size repeats split pads starts ends steps output_shape image_shape block_shape depth dft_length"
_BY_FORMAL_NAME = {**dict.fromkeys(_SIZES.split(), _SHAPE), "axes": _AXES, "axis": _AXES}
# Operands whose formal name says nothing, or whose schema is not onnx's.
_BY_POSITION = {
    ("", "ConstantOfShape"): {0: _SHAPE},
    ("", "TopK"): {1: _SHAPE},
    ("com.microsoft", "CropAndResize"): {3: _SHAPE},
    ("com.microsoft", "ExpandDims"): {1: _AXES},
    ("com.microsoft", "Pad"): {1: _SHAPE},
}
_MEASURING = frozenset({"Shape", "Size"})
# These summarise data. Where their result is used as a shape, their input is still tagged as data.
_SUMMARISING = _MEASURING | {"ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "SequenceLength", "TopK", "Unique"}
_SUMMARISING |= {"ReduceL1", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "ReduceSumSquare"}
_CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})


@dataclass(eq=False, slots=True)
class _Value:
    role: int = 0  # what it is made as, or used as
    inherited: int = 0
    sources: list[_Value] = field(default_factory=list)  # values that its role propagates back to
    heirs: list[_Value] = field(default_factory=list)  # values that take its tag if they have no role

    @property
    def bits(self) -> int:
        return self.role or self.inherited


class Tags:
    """The tags in one graph, and in `bodies` those in its subgraphs, by node index and attribute name."""

    def __init__(self, graph: GraphProto, outer: ChainMap[str, _Value], every: list[_Value]) -> None:
        self.bodies: dict[tuple[int, str], Tags] = {}
        self._every = every
        names = [value.name for value in graph.input] + [tensor.name for tensor in graph.initializer]
        names += [tensor.values.name for tensor in graph.sparse_initializer]
        names += [name for node in graph.node for name in node.output]
        self._own = {name: _Value() for name in names if name}
        self._scope = outer.new_child(self._own)
        every += self._own.values()
        self._outputs = [self._connect(index, node) for index, node in enumerate(graph.node)]

    def of_value(self, name: str) -> str:
        return _NAMES[self._value(name).bits]

    def of_node(self, index: int) -> str:
        bits = 0
        for output in self._outputs[index]:
            bits |= output.bits
        return _NAMES[bits]

    def _value(self, name: str) -> _Value:
        if not name:
            return _Value()
        value = self._own.get(name) or self._scope.get(name)
        if value is None:  # from an enclosing graph that we were not given
            value = self._scope.maps[-1][name] = _Value()
            self._every.append(value)
        return value

    def _connect(self, index: int, node: NodeProto) -> list[_Value]:
        inputs, outputs = [self._value(name) for name in node.input], [self._value(name) for name in node.output]
        domain = standard(node.domain)
        op_type = "" if domain else node.op_type
        for name, graph in subgraphs(node.attribute):
            body = self.bodies[index, name] = Tags(graph, self._scope, self._every)
            if op_type in _CONTROL_FLOW:
                taken, given = ([body._value(value.name) for value in side] for side in (graph.input, graph.output))
                # What a node and its body do not share (a condition, old Scan's lengths) comes first.
                _join(zip(reversed(inputs), reversed(taken)))
                _join(zip(reversed(given), reversed(outputs)))
                if op_type == "Loop":
                    _join(zip(given[1:], taken[2:]))
        if op_type in _CONTROL_FLOW:
            return outputs
        roles = _roles(domain, node.op_type)
        for at, role in roles.items():
            if at < len(inputs):
                inputs[at].role |= role
        sources = [value for at, value in enumerate(inputs) if at not in roles]
        for output in outputs:
            if op_type in _MEASURING:
                output.role |= _SHAPE
            if op_type not in _SUMMARISING:
                output.sources += sources[:1] if op_type == "CastLike" else sources
        # ConstantOfShape, Range and their kin make data out of sizes.
        if inputs and 0 not in roles and op_type != "Range":
            inputs[0].heirs += outputs
        return outputs


def find_tags(graph: GraphProto) -> Tags:
    values: list[_Value] = []
    tags = Tags(graph, ChainMap(), values)
    pending = [value for value in values if value.role]
    while pending:
        value = pending.pop()
        for source in value.sources:
            if value.role & ~source.role:
                source.role |= value.role
                pending.append(source)
    pending = [value for value in values if value.role]
    while pending:
        value = pending.pop()
        for heir in value.heirs:
            if not heir.role and value.bits & ~heir.inherited:
                heir.inherited |= value.bits
                pending.append(heir)
    return tags


def _join(pairs: Iterable[tuple[_Value, _Value]]) -> None:
    """The second of each pair is the first under another name."""
    for source, alias in pairs:
        alias.sources.append(source)
        source.heirs.append(alias)


@cache
def _roles(domain: str | bytes, op_type: str | bytes) -> Mapping[int, int]:
    """The operands that serve as a shape or as axes. Opsets add such operands at the end, so the newest will do."""
    if isinstance(domain, bytes) or isinstance(op_type, bytes):  # not valid UTF-8, so no operator that we know
        return {}
    formal = defs.get_schema(op_type, domain).inputs if defs.has(op_type, domain) else []
    named = {at: _BY_FORMAL_NAME[each.name] for at, each in enumerate(formal) if each.name in _BY_FORMAL_NAME}
    return named | _BY_POSITION.get((domain, op_type), {})
