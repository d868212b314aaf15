"""Which shapes onnxruntime knows when it plans a run. It shares a buffer only between tensors of one known shape."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx import GraphProto

from shapewise.dims import Dim, Size
from shapewise.opkit.trace import Trace

Names = tuple[str, ...]  # what onnxruntime calls the sizes of a tensor that are not numbers

# ONNX's inference does no arithmetic on names, so a name does not survive these.
_LOSE_NAMES = frozenset({
    *("Reshape", "Expand", "ConstantOfShape", "Range", "Tile", "Slice", "Resize", "Upsample", "DepthToSpace"),
    *("SpaceToDepth", "If", "Loop", "Scan"),
})  # fmt: skip
_WINDOWS = ("Conv", "ConvTranspose", "ConvInteger", "Pool")  # only the batch survives these


def planned_shapes(trace: Trace) -> dict[str, Names]:
    """Those tensors, in the graph and its bodies. The trace must have every symbol free."""
    named: dict[str, dict[Size, str]] = {}
    return dict(_known(trace, named))


def _known(trace: Trace, named: dict[str, dict[Size, str]]) -> Iterator[tuple[str, Names]]:
    """`named` gathers, for each tensor, the names that it has for its sizes."""
    graph, declared = trace.graph, dict(_declared(trace))
    named.update(declared)
    for node, step in zip(graph.nodes, trace.steps):
        for body in step.bodies:
            if body.is_call:
                named.update(
                    (inner, named.get(outer, {})) for inner, outer in zip(body.trace.graph.inputs, node.inputs)
                )
            yield from _known(body.trace, named)
        inherited = {} if node.op_type in _LOSE_NAMES else _agreed(node.inputs, trace, named)
        if node.op_type == "Reshape" and step.inputs[1:] and step.inputs[0] and step.inputs[1]:
            copied = (
                size for size, target in zip(step.inputs[0].dims or (), step.inputs[1].values or ()) if target == 0
            )
            inherited = {size: named.get(node.inputs[0], {}).get(size, "") for size in copied}
        for name, fact in zip(node.outputs, step.outputs):
            kept = (fact.dims or ())[: 1 if node.op_type.endswith(_WINDOWS) else None]
            named[name] = declared.get(name, {}) | {size: inherited[size] for size in kept if inherited.get(size)}
    for name in (*graph.inputs, *(name for node in graph.nodes for name in node.outputs)):
        if name in trace.facts and (dims := trace.facts[name].dims) is not None:
            names = tuple(named.get(name, {}).get(size, "") for size in dims if isinstance(size, Dim))
            if all(names):
                yield name, names


def _agreed(inputs: Sequence[str], trace: Trace, named: dict[str, dict[Size, str]]) -> dict[Size, str]:
    """For each size, the name on which all the inputs that have it agree, or else an empty one."""
    agreed: dict[Size, str] = {}
    for name in inputs:
        own, fact = named.get(name, {}), trace.facts.get(name)
        for size in (fact.dims or ()) if fact else ():
            if isinstance(size, Dim) and agreed.setdefault(size, own.get(size, "")) != own.get(size):
                agreed[size] = ""
    return agreed


def _declared(trace: Trace) -> Iterator[tuple[str, dict[Size, str]]]:
    proto = trace.graph.proto
    for value in (*proto.input, *proto.value_info) if isinstance(proto, GraphProto) else ():
        if (fact := trace.facts.get(value.name)) and fact.dims:
            axes = zip(fact.dims, value.type.tensor_type.shape.dim)
            yield value.name, {size: axis.dim_param for size, axis in axes if isinstance(size, Dim) and axis.dim_param}
