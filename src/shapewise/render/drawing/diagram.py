"""A model as boxes, arrows and groups. Its names appear only in labels, never as identifiers."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Literal, NamedTuple, TypeAlias

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto

from shapewise.graph.metadata import NODE_TAG, as_text, read_entry, subgraphs
from shapewise.render import protos
from shapewise.render.listing import Layers
from shapewise.render.text import clip, safe

Kind: TypeAlias = Literal["node", "port", "weight", "undefined"]

_MOST_LETTERS, _MOST_LINES = 120, 24


class Box(NamedTuple):
    key: str
    kind: Kind
    lines: list[str]
    marked: bool


class Arrow(NamedTuple):
    source: str
    target: str
    lines: list[str]
    marked: bool = False
    dashed: bool = False  # from a subgraph's output to the node that runs it


@dataclass
class Group:
    key: str
    title: str
    boxes: list[Box] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)


class _Tensor(NamedTuple):
    box: str | None  # None for a weight, which is a line in the box of each node that reads it
    type: str


_Scope: TypeAlias = ChainMap[str, _Tensor]


class Diagram:
    def __init__(self, model: ModelProto, shown: Layers) -> None:
        self._shown, self._numbers = shown, count()
        self.arrows: list[Arrow] = []
        self.root = Group("model", "")
        self._graph(self.root, model.graph, ChainMap())
        for function in model.functions:
            self._function(function)

    def _group(self, parent: Group, title: str) -> Group:
        parent.groups.append(Group(f"g{next(self._numbers)}", "".join(_lines([title]))))
        return parent.groups[-1]

    def _box(self, group: Group, kind: Kind, lines: Iterable[str], marked: bool = False) -> str:
        group.boxes.append(Box(f"n{next(self._numbers)}", kind, _lines(lines), marked))
        return group.boxes[-1].key

    def _is_marked(self, name: str) -> bool:
        return as_text(name) in self._shown.highlight

    def _graph(self, group: Group, graph: GraphProto, outer: _Scope) -> list[str]:
        scope = outer.new_child({name: _Tensor(None, stored.text) for name, stored in protos.initializers(graph)})
        types = {name: declared.text for name, declared in protos.declared_types(graph).items()}
        types |= {value.name: protos.declared_type(value.type).text for value in graph.input}
        inputs = [value.name for value in graph.input if value.name not in scope.maps[0]]
        return self._body(group, inputs, graph.node, [value.name for value in graph.output], types, scope)

    def _function(self, function: FunctionProto) -> None:
        title = protos.operator_title(function.domain, function.name, function.overload)
        self._body(
            self._group(self.root, f"function {title}"), function.input, function.node, function.output, {}, ChainMap()
        )

    def _body(
        self,
        group: Group,
        inputs: Iterable[str],
        nodes: Iterable[NodeProto],
        outputs: Iterable[str],
        types: Mapping[str, str],
        scope: _Scope,
    ) -> list[str]:
        """The boxes of its outputs."""
        for name in inputs:
            scope[name] = _Tensor(self._box(group, "port", [name], self._is_marked(name)), types.get(name, ""))
        # Every box comes before any arrow, since a file may list its nodes in any order.
        boxes = [(node, self._node(group, node, scope)) for node in nodes]
        scope.update({name: _Tensor(box, types.get(name, "")) for node, box in boxes for name in node.output if name})
        for node, box in boxes:
            for name in filter(None, node.input):
                if name not in scope or scope[name].box:
                    self._connect(group, name, box, scope)
            for title, body in subgraphs(node.attribute):
                ends = self._graph(self._group(group, title), body, scope)
                self.arrows += [Arrow(end, box, [], dashed=True) for end in ends]
        ports = [(name, self._box(group, "port", [name], self._is_marked(name))) for name in outputs]
        for name, port in ports:
            self._connect(group, name, port, scope)
        return [port for _, port in ports]

    def _node(self, group: Group, node: NodeProto, scope: _Scope) -> str:
        tag = read_entry(node, NODE_TAG) if self._shown.tags else ""
        title = protos.operator_title(node.domain, node.op_type, node.overload) + (tag and f" [{tag}]")
        weights = [name for name in node.input if name in scope and scope[name].box is None]
        lines = [title, node.name, *(f"{as_text(name)}: {scope[name].type}" for name in weights)]
        if self._shown.attributes:
            lines += [f"{name}={text}" for name, text in protos.plain_attributes(node.attribute).items()]
        return self._box(group, "node", lines, any(map(self._is_marked, (*weights, *node.output))))

    def _connect(self, group: Group, name: str, target: str, scope: _Scope) -> None:
        if name not in scope:
            scope[name] = _Tensor(self._box(group, "undefined", [name, "(not defined)"]), "")
        source, its_type = scope[name]
        marked = self._is_marked(name)
        label = _lines([name if marked else "", its_type])
        self.arrows.append(Arrow(source or self._box(group, "weight", [name]), target, label, marked))


def _lines(texts: Iterable[str]) -> list[str]:
    lines = [clip(safe(as_text(text)), _MOST_LETTERS, keep_end=True) for text in texts if text]
    return lines if len(lines) <= _MOST_LINES else [*lines[: _MOST_LINES - 1], "..."]
