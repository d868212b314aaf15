"""Editor: an Edit of a whole model, for a pass. Its steps are checked together, when it finishes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray
from onnx import ModelProto, numpy_helper

from shapewise.analysis import SizedModel, model_of
from shapewise.dims import Size
from shapewise.graph.dtypes import BOOL, INT64
from shapewise.graph.metadata import write_entries
from shapewise.graph.records import Graph, Node
from shapewise.infer.program import Program
from shapewise.io.source import Source
from shapewise.opkit.tensor import Tensor
from shapewise.opkit.trace import Trace
from shapewise.rewrite.engine.edit import Edit, Operand, Proposal
from shapewise.rewrite.engine.interface import Interface
from shapewise.rewrite.engine.model_checks import check_model
from shapewise.rewrite.engine.preparation import finished, prepared
from shapewise.rewrite.engine.surgery import Replacements, commit, inherit, remove_unread
from shapewise.rewrite.engine.workspace import Scope, Workspace, bodies_of
from shapewise.rewrite.options import Options


class Editor(Edit):
    """Nodes are the analysis's records, and an operand may be a tensor's name. The model itself is never changed."""

    def __init__(self, model: SizedModel, trace: Trace | None = None) -> None:
        """`fact` answers from `trace`, and by default from a walk that assumes nothing."""
        self.memory = {}
        self.metadata: dict[str, str] = {}  # entries for the result's file
        self.spilled = model.source.spilled  # for a pass whose new weights are in a file
        self._model, self._trace, self._interface = model, trace, Interface()
        self._anchor: ir.Node | None = None
        self._replacements: Replacements = {}
        self._loose: list[ir.Value] = []  # these go at the end if nothing reads them: a later step may still do so
        self._copied: set[Node] = set()
        self._underived: set[ir.Node] = set()
        self._own_copies: dict[ir.Value, ir.Value] = {}

    # The graph is loaded on first use, since a pass may only resize inputs.

    @cached_property
    def _workspace(self) -> Workspace:  # type: ignore[override]
        program = Program(prepared(self._model))
        return Workspace(program, Options(), records=self._model.program.graph, trace=self._trace)

    @cached_property
    def _scope(self) -> Scope:  # type: ignore[override]
        return self._workspace.scopes[self.main_graph]

    @cached_property
    def _proposal(self) -> Proposal:  # type: ignore[override]
        return Proposal(self._workspace, self._scope)

    # Nodes

    def go_to(self, place: Node | Graph, stem: str = "") -> None:
        """New nodes go before this node, or at the end of this graph. Their names start with `stem`."""
        self._commit()
        self._anchor = self._node(place) if isinstance(place, Node) else None
        graph = self._workspace.loaded_graphs[place] if isinstance(place, Graph) else self._node(place).graph
        assert graph is not None  # no node leaves its graph before `finish`
        self._scope = self._proposal.scope = self._workspace.scopes[graph]
        self._proposal.begin(stem or (f"{place.name}/new" if isinstance(place, Node) else "new"), 0)

    def _node(self, record: Node) -> ir.Node:
        return self._workspace.loaded_nodes[record]

    def value(self, operand: ir.Value | ArrayLike) -> ir.Value:
        return self._scope.named[operand] if isinstance(operand, str) else super().value(operand)

    def fact(self, value: ir.Value | str | None) -> Tensor:
        """A new value's is derived only when it is asked for, since `finish` walks the whole result anyway."""
        value = self.value(value) if isinstance(value, str) else value
        if value and (node := value.producer()) and node in self._underived:
            self._underived.remove(node)
            for each in node.inputs:
                self.fact(each)
            self._workspace.derive(self._scope, node)
        return super().fact(value)

    def _propose(self, node: ir.Node) -> ir.Node:
        self._proposal.nodes[node] = None
        self._underived.add(node)
        return node

    def rewire(self, node: Node | ir.Node, inputs: Mapping[int, Operand], **attributes: Any) -> None:
        super().rewire(self._node(node) if isinstance(node, Node) else node, inputs, **attributes)

    def copy(self, record: Node, inputs: Mapping[int, Operand], without: str = "") -> Sequence[ir.Value]:
        """The outputs of a second node like this one, with some of its inputs replaced, and `without` an attribute."""
        self._copied.add(record)
        old = self._node(record)
        given = dict(enumerate(old.inputs)) | {at: self.value(x) for at, x in inputs.items() if x is not None}
        new = self._twin(old, [given.get(at) for at in range(max(given, default=-1) + 1)], record.outputs)
        new.attributes.pop(without, None)
        return new.outputs

    def add_like(self, record: Node, inputs: Sequence[Operand]) -> Sequence[ir.Value]:
        """As `copy`, with these inputs alone."""
        self._copied.add(record)
        return self._twin(self._node(record), self._operands(inputs), record.outputs).outputs

    def _twin(self, old: ir.Node, operands: Sequence[ir.Value | None], names: Sequence[str | None]) -> ir.Node:
        fresh = self._workspace.names.fresh
        outputs = [ir.Value(name=name and fresh(name)) for name in names]
        new = ir.Node(old.domain, old.op_type, operands, old.attributes.values(), outputs=outputs)
        new.name, new.overload = old.name and fresh(old.name), old.overload
        new.metadata_props.update(old.metadata_props)
        return self._propose(new)

    def loop(self, count: Operand, body: Callable[[ir.Value], Sequence[ir.Value]], like: Sequence[Tensor]) -> ir.Node:
        """A Loop of the nodes that `body` adds, given the iteration. It stacks results of `like`'s types and ranks."""
        iteration, go_on = Tensor(INT64, ()), Tensor(BOOL, ())
        graph = self.add_body(lambda at, on: [self.add("Identity", on), *body(at)], [iteration, go_on], [go_on, *like])
        return self.add_node("Loop", [count, None], {"body": graph}, len(like), name=f"{self._proposal.hint}/Loop")

    def scan(self, count: Operand, body: Callable[[ir.Value], Sequence[ir.Value]], like: Sequence[Tensor]) -> ir.Node:
        """As `loop`, for a count of at least 1. onnxruntime writes each result straight into a Scan's stack."""
        numbers = self.add("Range", 0, count, 1)
        graph = self.add_body(body, [Tensor(INT64, ())], like)
        for value in self._own_copies.values():
            if value.producer() is None:
                graph.register_initializer(value)
        self._own_copies = {}
        attributes = {"body": graph, "num_scan_inputs": 1}
        return self.add_node("Scan", [numbers], attributes, len(like), name=f"{self._proposal.hint}/Scan")

    def own_copy(self, weight: str) -> ir.Value:
        """For the body of a `scan`: a copy of a weight, or of the nodes that make it from weights.

        onnxruntime fuses a convolution, and gives it its fast layout, only where its weights are in the same graph.
        """
        return self._own_copy(self.value(weight))

    def _own_copy(self, old: ir.Value) -> ir.Value:
        if old in self._own_copies:
            return self._own_copies[old]
        node, fresh = old.producer(), self._workspace.names.fresh
        if (tensor := self._workspace.tensor_of(old)) is not None:
            tensor = ir.serde.deserialize_tensor(ir.serde.serialize_tensor(tensor))
            tensor.name = fresh(old.name or "weight")
            self._own_copies[old] = ir.Value(name=tensor.name, const_value=tensor)
        elif node is not None and not any(bodies_of(node)):
            operands = [each and self._own_copy(each) for each in node.inputs]
            twin = self._twin(node, operands, [each.name for each in node.outputs])
            self._own_copies.update(zip(node.outputs, twin.outputs))
        return self._own_copies.get(old, old)

    def move_graph_here(self, inputs: Mapping[str, ir.Value]) -> None:
        """For the body of a `loop`: all the old nodes, which read these values in place of those inputs."""
        self.graph.remove(nodes := list(self.graph))
        for name, new in inputs.items():
            for node, at in self.value(name).uses():
                if node not in self._proposal.nodes:
                    node.replace_input_with(at, new)
        self._proposal.nodes.update(dict.fromkeys(nodes))

    def replace(self, name: str, new: ir.Value) -> None:
        """For every reader but the nodes of this step. The new value takes the name."""
        self._replacements[self.value(name)] = new

    def replace_output(self, at: int, new: ir.Value) -> None:
        """A new value as an output of the current graph, under its name. Nodes go on reading the old one."""
        self._commit()
        old = self.graph.outputs[at]
        inherit(self._proposal, old, new)
        while old.is_graph_output():
            self.graph.outputs[self.graph.outputs.index(old)] = new
        self._loose.append(old)

    def _commit(self) -> None:
        if self._anchor is None and len(self.graph):
            self.place_after(self.graph[-1].outputs[0])
        named = {old.name or "": new for old, new in self._replacements.items() if new}
        self._loose += commit(self._proposal, self._anchor, self._replacements)
        self._scope.named.update(named)
        self._replacements = {}

    # What changes on purpose

    def resize(self, name: str, axis: int, size: Size | str) -> None:
        """Give an input's axis this size or name, or state that an axis of another tensor now has this size."""
        axis += len(self._model.shape(name) or ()) if axis < 0 else 0
        self._interface.sizes.setdefault(name, {})[axis] = size

    def forget_shapes(self) -> None:
        """Drop the shapes that the file declares for anything but its inputs, since they no longer hold."""
        self._interface.is_stale = True

    def fix_input(self, name: str, array: NDArray[Any]) -> None:
        """The input becomes a constant."""
        self.go_to(next(iter(self._model.program.graph.nodes), self._model.program.graph), name)
        self.graph.inputs.remove(self.value(name))
        self.replace(name, self.add("Constant", value=ir.serde.TensorProtoTensor(numpy_helper.from_array(array))))
        self._interface.removed.add(name)

    # The result

    def draft(self) -> Source:
        """The old nodes under the new sizes, for a pass that analyses those before it changes any node."""
        proto = ModelProto()
        proto.CopyFrom(self._model.source.proto)
        return self._written(proto)

    def finish(self, own_check: Callable[[SizedModel], None] | None = None) -> SizedModel:
        """Raises Rejected where a check is left open, and VerificationError where the pass is proved wrong.

        `own_check` sees the result first, for a refusal that the other checks would take for a mistake.
        """
        has_new_nodes = "_workspace" in vars(self)
        if has_new_nodes:
            self._commit()
            remove_unread(self._proposal, self._loose)
            self._workspace.sweep()
            self.main_graph.sort()
        source = self._written(finished(self._workspace, self._model, ())) if has_new_nodes else self.draft()
        result = model_of(source)
        if own_check:
            own_check(result)
        check_model(self._model, result, self._interface, self._copied if has_new_nodes else None)
        return result

    def _written(self, proto: ModelProto) -> Source:
        self._interface.write(proto.graph)
        write_entries(proto, self.metadata)
        return replace(self._model.source, proto=proto, spilled=self.spilled)
