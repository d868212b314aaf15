"""What onnxruntime's CPU provider holds during a run. It is a model of that runtime, and so an estimate."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from contextlib import suppress
from dataclasses import replace

from onnx import ModelProto, checker, shape_inference

from shapewise.cost.widths import Widths
from shapewise.dims import Size, maximum
from shapewise.graph.records import Graph, Node
from shapewise.memory.lifetimes import Buffer, Lifetimes
from shapewise.memory.peak import Profile
from shapewise.opkit.tensor import Tensor
from shapewise.opkit.trace import Step, Trace

_IN_PLACE = (
    *("Relu", "Clip", "Sigmoid", "Tanh", "HardSigmoid", "LeakyRelu", "Elu", "Selu", "Softplus", "Softsign"),
    *("BatchNormalization", "Erf"),
)
_COPIES_IN_ATTENTION = 4  # queries, keys, values and the result, each by head


def run_profiles(trace: Trace, inputs: Collection[str], widths: Widths, proto: ModelProto) -> tuple[Profile, Profile]:
    """Two profiles: the first run, and the one block that onnxruntime plans for later runs.

    Neither counts the inputs, which the caller owns.
    """
    known = _shapes_it_knows(proto)

    def profile(*, with_outputs: bool) -> Profile:
        lifetimes = Lifetimes(trace, inputs, widths, allows=_writes_in_place).in_order(_running_order(trace.graph))
        _hold_for_reuse(lifetimes, known)
        lifetimes.buffers[:] = (
            each for each in lifetimes.buffers if not each.pinned and (with_outputs or each.last < lifetimes.end)
        )
        for at, (node, step) in enumerate(zip(lifetimes.trace.graph.nodes, lifetimes.trace.steps)):
            if not lifetimes.fixed.issuperset(node.outputs) and (scratch := _scratch(node, step, widths)) != 0:
                lifetimes.buffers.append(Buffer([], scratch, at, at))
        return Profile(lifetimes)

    return profile(with_outputs=True), profile(with_outputs=False)


def _writes_in_place(node: Node, step: Step, producer: Node) -> bool:
    """True for activation functions, and for scalar arithmetic and an Add after a Conv, which it fuses away."""
    has_scalar = any(isinstance(fact, Tensor) and fact.dims in ((), (1,)) for fact in step.inputs)
    return node.op_type in _IN_PLACE or has_scalar or (node.op_type, producer.op_type) == ("Add", "Conv")


def _running_order(graph: Graph) -> list[Node]:
    """onnxruntime's order: depth first from the last nodes, whatever the order in the file."""
    producer = {name: node for node in graph.nodes for name in node.outputs if name}
    read = {name for node in graph.nodes for name in node.reads}
    stack = [(node, False) for node in graph.nodes if read.isdisjoint(node.outputs)]
    seen, order = set[Node](), []
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            before = sorted({producer[name] for name in node.reads if name in producer}, key=lambda each: each.index)
            stack += [(node, True), *((each, False) for each in before)]
    return order


def _shapes_it_knows(proto: ModelProto) -> dict[str, Hashable]:
    """The shapes that onnx's own inference gives, in numbers and in the model's dimension names."""
    graph = proto.graph
    values = (*graph.input, *graph.output, *graph.value_info)
    names = {dim.dim_param for value in values for dim in value.type.tensor_type.shape.dim} - {""}
    with suppress(shape_inference.InferenceError, checker.ValidationError, ValueError):
        graph = shape_inference.infer_shapes(proto).graph
    types = {value.name: value.type.tensor_type for value in graph.value_info}
    return {
        name: tuple(dim.dim_param or dim.dim_value for dim in each.shape.dim)
        for name, each in types.items()
        if each.HasField("shape") and all(dim.HasField("dim_value") or dim.dim_param in names for dim in each.shape.dim)
    }


def _hold_for_reuse(lifetimes: Lifetimes, known: dict[str, Hashable]) -> None:
    """onnxruntime keeps a dead buffer for the next tensor of the same shape, however much later that comes."""
    overwritten = {buffer.overwrites for buffer in lifetimes.buffers}
    free: dict[Hashable, list[Buffer]] = {}
    for buffer in list(lifetimes.buffers):
        if buffer.pinned or buffer.last == lifetimes.end or not buffer.names or buffer.names[0] not in known:
            continue
        alike = free.setdefault((known[buffer.names[0]], buffer.nbytes), [])
        if buffer.overwrites is None and (dead := [each for each in alike if each.last < buffer.start]):
            alike.remove(latest := max(dead, key=lambda each: each.last))
            lifetimes.buffers.append(replace(latest, start=latest.last + 1, last=buffer.start - 1, overwrites=None))
        if buffer not in overwritten:
            alike.append(buffer)


def _scratch(node: Node, step: Step, widths: Widths) -> Size:
    if node.op_type == "If":  # a fused kernel may stand in its branches
        inner = (each for body in step.bodies for each in zip(body.trace.graph.nodes, body.trace.steps))
        return maximum(0, *(_scratch(*each, widths) for each in inner))
    if not (node.op_type in ("Conv", "ConvTranspose") or node.op_type.endswith("Attention")):
        return 0
    x, weight = (*step.inputs, None)[:2]
    taken, made = None if x is None else widths.nbytes(x), widths.nbytes(step.outputs[0])
    if not isinstance(x, Tensor) or taken is None or made is None:
        return 0
    if node.op_type == "Conv":  # a copy in its blocked layout
        return maximum(taken, made)
    if node.op_type == "ConvTranspose":  # one sample's columns
        columns = widths.nbytes(x.with_shape([*x.shape[2:], *weight.dims[1:]])) if weight and weight.dims else None
        return 0 if columns is None else columns
    return _COPIES_IN_ATTENTION * made
