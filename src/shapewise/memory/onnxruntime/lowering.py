"""From a trace to the kernels that a session runs: constants are folded, functions inlined, rewrites applied."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from functools import cache

from onnx import SparseTensorProto, TensorProto

from shapewise.cost.weights import is_constant
from shapewise.graph.dtypes import UINT8, UNDEFINED
from shapewise.graph.records import Graph, Node
from shapewise.io.source import Source
from shapewise.io.tensors import is_external
from shapewise.memory.onnxruntime.blocked import block_channels, has_partial_blocks
from shapewise.memory.onnxruntime.float16 import run_in_float
from shapewise.memory.onnxruntime.functions import expand_functions
from shapewise.memory.onnxruntime.fusions import fold_into_weights, fuse, remove_no_ops
from shapewise.memory.onnxruntime.kernels import Kernel, KernelGraph, Value
from shapewise.memory.onnxruntime.parsing import attribute_bytes, widened_bytes
from shapewise.memory.onnxruntime.quantized import fuse_quantized
from shapewise.memory.onnxruntime.shapes import Names
from shapewise.opkit.tensor import Tensor
from shapewise.opkit.trace import Body, Step, Trace

Scope = dict[str, Value]


class Lowering:
    def __init__(self, source: Source, planned_shapes: Mapping[str, Names], block: int) -> None:
        """`block` is the number of channels in a block of the CPU's layout for convolutions."""
        self._source, self._planned, self._block = source, planned_shapes, block
        self._opset = max((each.version for each in source.proto.opset_import if not each.domain), default=0)
        self._absent = Value(Tensor(UNDEFINED, None), size_names=(), home=KernelGraph(), is_absent=True)
        self.stored: dict[tuple[Graph, str], Value] = {}  # the weights, as the file has them
        self._attribute_bytes = cache(attribute_bytes)
        self.nodes = 0
        self.has_partial_blocks = False  # so that another CPU would allocate other sizes

    def graph(self, trace: Trace, inputs: Collection[str], outer: Scope | None = None) -> KernelGraph:
        graph, scope = KernelGraph(), {"": self._absent}
        for name in trace.graph.captures:
            captured = (outer or {}).get(name, self._absent)
            scope[name] = captured if captured.is_constant else Value(captured.fact, captured.size_names)
            graph.has_pattern &= isinstance(captured.fact, Tensor)
        for name in inputs:
            scope[name] = self._value(trace, name)
            graph.inputs.append(scope[name])
        graph.outputs = self._add_nodes(graph, trace, scope, {})
        for value in graph.outputs:
            value.is_output = True
        remove_no_ops(graph)
        fold_into_weights(graph)
        fuse_quantized(graph)
        expand_functions(graph, self._opset)
        run_in_float(graph, is_body=outer is not None)
        fuse(graph)
        self.has_partial_blocks |= has_partial_blocks(graph)
        block_channels(graph, self._block)
        return graph

    def _value(self, trace: Trace, name: str) -> Value:
        if not name:
            return Value(Tensor(UNDEFINED, (0,)), is_absent=True)
        return Value(trace.facts.get(name) or self._absent.fact, self._planned.get(name))

    def _add_nodes(self, graph: KernelGraph, trace: Trace, scope: Scope, seen: dict[Hashable, Kernel]) -> list[Value]:
        for name, proto in trace.graph.initializers.items():
            if name not in scope and name in trace.facts:
                stored = graph.constant(trace.facts[name], is_mapped=self._is_mapped(proto))
                scope[name] = self.stored[trace.graph, name] = stored
                graph.stored.append(stored)
                self._add_widened(graph, proto)
        self.nodes += len(trace.steps)
        for node, step in zip(trace.graph.nodes, trace.steps):
            scope.update(zip(node.outputs, self._add_node(graph, trace, node, step, scope, seen)))
            scope[""] = self._absent
        return [scope.get(name, self._absent) for name in trace.graph.outputs]

    def _add_widened(self, graph: KernelGraph, proto: TensorProto | SparseTensorProto) -> None:
        if nbytes := widened_bytes(self._source, proto):
            graph.constant(Tensor(UINT8, (nbytes,)))

    def _is_mapped(self, proto: TensorProto | SparseTensorProto) -> bool:
        return isinstance(proto, TensorProto) and is_external(proto) and self._source.skipped_span(proto) is None

    def _add_node(
        self, graph: KernelGraph, trace: Trace, node: Node, step: Step, scope: Scope, seen: dict[Hashable, Kernel]
    ) -> list[Value]:
        inputs = [scope.get(name, self._absent) for name in node.inputs]
        if step.bodies and step.bodies[0].is_call:
            function = step.bodies[0].trace
            bound = dict.fromkeys(function.graph.inputs, self._absent) | dict(zip(function.graph.inputs, inputs))
            return self._add_nodes(graph, function, bound | {"": self._absent}, seen)
        if is_constant(node):
            graph.constant(step.outputs[0])  # the node's own copy
            if value := node.signature.attributes.get("value"):
                self._add_widened(graph, value.t)
            self.stored[trace.graph, node.outputs[0]] = stored = graph.constant(step.outputs[0])
            graph.stored.append(stored)
            return [stored]
        graph.attribute_bytes += self._attribute_bytes(node.signature)
        is_pure = not step.bodies and step.operator is not None and not step.operator.random
        if is_pure and node.op_type == "Identity" and inputs[0].is_constant:
            return inputs
        # Quantised weights are not folded, so that the fusions can find them.
        if is_pure and node.op_type != "DequantizeLinear" and all(value.is_constant for value in inputs):
            graph.folded.append(inputs)
            return [graph.constant(fact) for fact in step.outputs]
        key = (node.signature, *map(_identity, inputs))
        if (
            is_pure
            and key in seen
            and node.op_type != "DequantizeLinear"
            and node.outputs[0] not in trace.graph.outputs
        ):
            return seen[key].outputs  # a common subexpression
        captured = (scope[name] for name in node.signature.captures if name in scope and not scope[name].is_constant)
        outputs = [self._value(trace, name) for name in node.outputs]
        kernel = seen[key] = graph.add(node.op_type, [*inputs, *captured], outputs)
        kernel.node, kernel.step = node, step
        kernel.bodies = [(body, self._body(body, scope)) for body in step.bodies]
        return outputs

    def _body(self, body: Body, outer: Scope) -> KernelGraph:
        return self.graph(body.trace, body.trace.graph.inputs, outer)


def _identity(value: Value) -> Hashable:
    """Small constants of equal value are shared."""
    values = value.fact.values
    return value.fact.key() if value.is_constant and values is not None and None not in values else value
