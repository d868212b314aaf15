"""A model, or any part of one, as a listing with a line for each node."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from google.protobuf.message import Message
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    SparseTensorProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
)

from shapewise.errors import UsageError
from shapewise.graph.metadata import NODE_TAG, as_text, read_entry, read_released, read_reuses, subgraphs
from shapewise.render import protos
from shapewise.render.text import safe

Line: TypeAlias = list[tuple[str, str]]  # pieces of text, each with its style

_INDENT = ("  ", "")
_TAG_STYLES = {"shape": "blue", "axes": "magenta", "ambiguous": "red"}


@dataclass(frozen=True)
class Layers:
    """What to show of a proto. It works nothing out: shapes and metadata must be there already."""

    attributes: bool
    highlight: Collection[str]
    shapes: bool
    tags: bool
    reuse: bool
    release: bool

    def text(self, proto: Message, *, styled: bool = False) -> str:
        lines = self._lines(proto)
        if not styled:
            return "\n".join(safe("".join(text for text, _ in line)) for line in lines)
        from rich.style import Style

        return "\n".join("".join(Style.parse(style).render(safe(text)) for text, style in line) for line in lines)

    def _lines(self, proto: Message) -> Iterator[Line]:
        match proto:
            case ModelProto():
                yield from _opsets(proto.opset_import)
                yield from self._graph("graph", proto.graph)
                for function in proto.functions:
                    yield []
                    yield from self._function(function)
            case GraphProto():
                yield from self._graph("graph", proto)
            case FunctionProto():
                yield from self._function(proto)
            case NodeProto():
                yield from self._node([], proto, {})
            case ValueInfoProto():
                yield self._value(proto.name, protos.declared_type(proto.type))
            case TensorProto() | SparseTensorProto():
                yield self._value(protos.stored_name(proto), protos.stored_type(proto))
            case TypeProto():
                yield [(protos.declared_type(proto).text, "cyan")]
            case AttributeProto():
                yield from ([(text, "")] for text in _assignments([proto]))
                for name, graph in subgraphs([proto]):
                    yield from self._graph(name, graph)
            case _:
                raise UsageError(f"there is no listing for a {type(proto).__name__}")

    def _graph(self, title: str, graph: GraphProto) -> Iterator[Line]:
        yield [_label(title), (f"name={as_text(graph.name)!r}", "")]
        for value in graph.input:
            yield [_label("input"), *self._value(value.name, protos.declared_type(value.type))]
        for name, stored in protos.initializers(graph):
            yield [_label("init"), *self._value(name, stored)]
        yield from self._nodes(graph.node, protos.declared_types(graph) if self.shapes else {})
        for value in graph.output:
            yield [_label("output"), *self._value(value.name, protos.declared_type(value.type))]

    def _function(self, function: FunctionProto) -> Iterator[Line]:
        overload = f" overload={as_text(function.overload)!r}" if function.overload else ""
        yield [
            _label("function"),
            (f"name={as_text(function.name)!r} domain={as_text(function.domain)!r}{overload}", ""),
        ]
        yield from _opsets(function.opset_import)
        for text in (*map(as_text, function.attribute), *_assignments(function.attribute_proto)):
            yield [_label("attribute"), (text, "")]
        yield from ([_label("input"), self._name(name)] for name in function.input)
        yield from self._nodes(function.node, {})
        yield from ([_label("output"), self._name(name)] for name in function.output)

    def _nodes(self, nodes: Iterable[NodeProto], types: Mapping[str, protos.Type]) -> Iterator[Line]:
        for index, node in enumerate(nodes):
            yield from self._node([_label(str(index))], node, types)

    def _node(self, line: Line, node: NodeProto, types: Mapping[str, protos.Type]) -> Iterator[Line]:
        if self.tags and (tag := read_entry(node, NODE_TAG)):
            line += [(f"[{tag}]", _TAG_STYLES.get(tag, "dim")), (" ", "")]
        line += [(protos.operator_title(node.domain, node.op_type, node.overload), "bold"), ("(", "")]
        line += [*self._names(node.input, {}), (") -> " if node.output else ")", ""), *self._names(node.output, types)]
        if self.attributes and (assignments := _assignments(node.attribute)):
            line.append((f"  {', '.join(assignments)}", "dim"))
        if self.reuse and (reuses := read_reuses(node)):
            line.append((f"  inplace: {', '.join(f'out{out}=in{old}({kind})' for out, old, kind in reuses)}", "green"))
        if self.release and (released := read_released(node)):
            line += [("  release: ", "yellow"), *self._names(released, {})]
        yield line
        for name, graph in subgraphs(node.attribute):
            heading, *rest = self._graph(name, graph)
            yield [_INDENT, *heading]
            yield from ([_INDENT, _INDENT, *inner] for inner in rest)

    def _names(self, names: Sequence[str], types: Mapping[str, protos.Type]) -> Line:
        line: Line = []
        for name in names:
            line += [(", ", ""), self._name(name)]
            if name in types:
                line += [(": ", ""), (types[name].text, "cyan")]
        return line[1:]

    def _value(self, name: str, its_type: protos.Type) -> Line:
        return [(its_type.text, "cyan"), *([(" ", ""), self._name(name)] if name else [])]

    def _name(self, name: str) -> tuple[str, str]:
        text = as_text(name)
        return (f"**{text}**", "reverse") if text in self.highlight else (text or "''", "")


def _label(text: str) -> tuple[str, str]:
    return f"{as_text(text)}: ", "dim"


def _opsets(imports: Iterable[OperatorSetIdProto]) -> Iterator[Line]:
    return ([_label("opset"), (f"domain={as_text(each.domain)!r} version={each.version}", "")] for each in imports)


def _assignments(attributes: Iterable[AttributeProto]) -> list[str]:
    return [f"{name}={text}" for name, text in protos.plain_attributes(attributes).items()]
