"""Running an ONNX model a stage at a time, to see every tensor.

onnxruntime holds each tensor that it is asked for until the run ends. So the nodes are cut into stages, each a model
of its own that is fed what the earlier ones computed. The branch that an If takes is run like the nodes around it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, checker, helper, inliner

from shapewise.cost.modules import module_of
from shapewise.errors import ModelError
from shapewise.graph.build import build_body, build_graph
from shapewise.graph.recording import Origin, Recording, Store
from shapewise.graph.records import Graph, Node
from shapewise.io.source import Source
from shapewise.runtime.session import RunRefused, open_session
from shapewise.runtime.stand_ins import graphs_in

_STAGE_BYTES = 1 << 28
_UNKNOWN_BYTES = 1 << 21  # what is counted for a tensor of unknown size
_LEAST_BYTES = 1 << 16  # and for a small one, which limits the nodes in a stage
_FIRST_IR_WITH_PLAIN_WEIGHTS = 4  # before it, each had to be an input too


class Stages:
    """`nbytes` has the size of each tensor, where that is known."""

    def __init__(
        self, proto: ModelProto, source: Source, feeds: Mapping[str, Any], nbytes: Mapping[str, int], store: Store
    ) -> None:
        if proto.functions:
            with suppress(RuntimeError, checker.ValidationError):  # a call is then one node
                proto = inliner.inline_local_functions(proto)
        self.proto, self.source, self.feeds, self.nbytes, self.store = proto, source, feeds, nbytes, store
        self.graph = build_graph(proto.graph)

    def record(self) -> Recording:
        return _Run(self, None, {}).finish()

    def replay(self, earlier: Recording, name: str, value: Any) -> Recording:
        """The run with another value for one tensor. Only what depends on it is computed again."""
        return _Run(self, earlier, {name: value}).finish()


class _Run:
    def __init__(self, model: Stages, earlier: Recording | None, replaced: Mapping[str, Any]) -> None:
        graph = model.graph
        self._model, self._earlier, self._replaced = model, earlier.tensors if earlier else {}, replaced
        self._weights = dict(graph.initializers)
        self._declared = {each.name: each for each in model.proto.graph.input}
        self._names = _defined_in(graph)
        self._makers: dict[str, Node] = {}
        self._changed: set[str] = set()  # since the earlier run
        self._waiting: list[tuple[Node, Origin]] = []
        self._waiting_bytes = 0
        self._recording = Recording(model.store, self._weight, outputs={name: name for name in graph.outputs})
        self._recording.replaced = {*replaced, *(earlier.replaced if earlier else ())}
        for name, value in model.feeds.items():
            if name in self._earlier:
                self._recording.tensors[name] = self._earlier[name]
            else:
                self._recording.add(name, None, value)

    def finish(self) -> Recording:
        self._visit(self._model.graph.live_nodes())
        self._flush()
        tensors = self._recording.tensors
        self._recording.tensors = {
            name: tensors[name] for name in (*self._model.feeds, *self._makers) if name in tensors
        }
        return self._recording

    def _weight(self, name: str) -> Any:
        stored = self._weights.get(name)
        return self._model.source.array(stored) if isinstance(stored, TensorProto) else None

    def _value(self, name: str) -> Any:
        found = self._recording.tensors.get(name)
        return found.value if found else None

    def _visit(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if self._recording.failed:
                return
            if not (node.signature.qualified_name == "If" and self._open(node)):
                self._queue(node, _origin(node, node.reads))

    def _open(self, node: Node) -> bool:
        """Run the branch that an If takes, if its condition can be read."""
        condition = node.inputs[0]
        if condition not in self._recording.tensors:
            self._flush()
        flag = self._value(condition) if condition in self._recording.tensors else self._weight(condition)
        if flag is None or flag.size != 1:
            return False
        body = self._with_own_names(node.signature.bodies["then_branch" if flag.item() else "else_branch"])
        self._weights.update(body.initializers)
        if condition in self._changed:  # the other branch may have used the same names
            self._changed.update(_defined_in(body))
        self._visit(body.live_nodes())
        links = [helper.make_node("Identity", [a], [b]) for a, b in zip(body.outputs, node.outputs) if b]
        for link in build_body(GraphProto(node=links)).nodes:
            self._queue(link, _origin(node, [condition, *link.inputs]))
        return True

    def _with_own_names(self, body: Graph) -> Graph:
        """Two bodies may each have a tensor of one name."""
        names = {}
        for name in sorted(_defined_in(body)):
            names[name] = name
            while names[name] in self._names:
                names[name] += "'"
            self._names.add(names[name])
        if all(old == new for old, new in names.items()):
            return body
        copy = GraphProto()
        copy.MergeFromString(body.proto.SerializeToString())
        for graph in graphs_in(copy):
            sparse = (each.values for each in graph.sparse_initializer)
            named: list[ValueInfoProto | TensorProto] = [*graph.input, *graph.output, *graph.initializer, *sparse]
            for each in named:
                each.name = names.get(each.name, each.name)
            for listed in (each for node in graph.node for each in (node.input, node.output)):
                listed[:] = [names.get(name, name) for name in listed]
        return build_body(copy)

    def _queue(self, node: Node, origin: Origin) -> None:
        outputs = [name for name in node.outputs if name]
        self._makers.update(dict.fromkeys(outputs, node))
        if all(name in self._earlier for name in outputs) and self._changed.isdisjoint((*origin.inputs, *outputs)):
            self._recording.tensors.update({name: self._earlier[name] for name in outputs})
        else:
            self._changed.update(outputs)
            self._waiting.append((node, origin))
            self._waiting_bytes += sum(max(self._model.nbytes.get(x, _UNKNOWN_BYTES), _LEAST_BYTES) for x in outputs)
        if self._waiting_bytes > _STAGE_BYTES or not self._replaced.keys().isdisjoint(outputs):
            self._flush()
        for name in self._replaced.keys() & outputs:
            self._recording.add(name, origin, self._replaced[name])
            self._changed.add(name)

    def _flush(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        self._run(waiting)

    def _run(self, stage: Sequence[tuple[Node, Origin]]) -> None:
        """A stage that fails is halved, until one node is left."""
        if not stage or self._recording.failed:
            return
        origins = {name: origin for node, origin in stage for name in node.outputs if name}
        proto, feeds = self._as_model([node for node, _ in stage])
        try:
            with open_session(proto, self._model.source, origins) as session:
                values = session.run_readable(feeds)
        except (RunRefused, ModelError):
            if len(stage) == 1:
                self._recording.failed = stage[0][1]
            else:
                self._run(stage[: len(stage) // 2])
                self._run(stage[len(stage) // 2 :])
            return
        for name, origin in origins.items():
            self._recording.add(name, origin, values.pop(name, None))

    def _as_model(self, nodes: list[Node]) -> tuple[ModelProto, dict[str, Any]]:
        """A value that cannot be fed is computed again. So is a Constant, which some nodes must know on loading."""
        whole, feeds = self._model.proto, {}
        proto = ModelProto(opset_import=whole.opset_import, functions=whole.functions)
        proto.ir_version, proto.graph.name = max(whole.ir_version, _FIRST_IR_WITH_PLAIN_WEIGHTS), "stage"
        for name in _unmet_reads(nodes):
            is_constant = name in self._makers and self._makers[name].op_type == "Constant"
            value = None if is_constant and name not in self._recording.replaced else self._value(name)
            if name in self._declared and (name in self._model.feeds or name not in self._weights):
                proto.graph.input.append(self._declared[name])
                feeds.update({} if value is None else {name: value})
            elif declaration := _declaration(name, value):
                proto.graph.input.append(declaration)
                feeds[name] = value
            elif name in self._makers:
                nodes.append(self._makers[name])
            elif isinstance(stored := self._weights[name], TensorProto):
                proto.graph.initializer.append(stored)
            else:
                proto.graph.sparse_initializer.append(stored)
        proto.graph.node.extend(node.proto for node in nodes)
        return proto, feeds


def _unmet_reads(nodes: list[Node]) -> Iterator[str]:
    """Each once. The list may grow meanwhile."""
    seen = {name for node in nodes for name in node.outputs}
    for node in nodes:
        for name in node.reads:
            if name not in seen:
                count = len(nodes)
                yield name
                seen.update([name], *(added.outputs for added in nodes[count:]))


def _declaration(name: str, value: Any) -> ValueInfoProto | None:
    if isinstance(value, np.ndarray):
        # Shape inference takes a list of sizes whose length is open for an empty one.
        shape = value.shape if value.ndim == 1 else [None] * value.ndim
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(value[0].dtype), None)
    return None


def _defined_in(graph: Graph) -> set[str]:
    return {*graph.inputs, *graph.initializers, *(name for node in graph.nodes for name in node.outputs if name)}


def _origin(node: Node, reads: Iterable[str]) -> Origin:
    return Origin(node.name, node.op_type, tuple(reads), module_of(node), proto=node.proto)
