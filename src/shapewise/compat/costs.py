"""yobx's cost estimator, which also charges for moving data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from onnx import NodeProto, defs

from shapewise.api.analysis import Analysis
from shapewise.compat.descriptors import derive_alone, plain, size_from
from shapewise.cost.placeholders import known_part
from shapewise.dims import Dim, Size, Substitution, product, total
from shapewise.errors import ShapeError
from shapewise.graph.dtypes import FLOAT, INT64
from shapewise.graph.records import Node
from shapewise.opkit.tensor import Fact, Tensor
from shapewise.opkit.trace import Step

PlainShape: TypeAlias = tuple[int | str, ...]
NodeCost: TypeAlias = tuple[str, int | str | None, tuple[PlainShape | None, ...]]


def evaluated_costs(general: Analysis, feeds: Mapping[str, Any], cost: Iterable[NodeCost]) -> list[NodeCost]:
    sized = general.with_inputs(feeds)
    # Look up entries that we made, which is exact at a size of 0 too. Evaluate any other as a formula.
    exact = {before: after[1] for before, after in zip(costs_of(general), costs_of(sized))}
    entries: list[NodeCost] = []
    for op_type, flops, shapes in cost:
        value = exact.get((op_type, flops, tuple(shapes)), flops)
        if isinstance(value, str):
            value = plain(Substitution(sized.inner.given.sizes)(size_from(value)))
        entries.append((op_type, value if isinstance(value, int) else None, shapes))
    return entries


def costs_of(analysis: Analysis) -> list[NodeCost]:
    trace = analysis.inner.trace
    entries = []
    for node, step, work in zip(trace.graph.nodes, trace.steps, analysis.inner.derivation.work.by_node):
        flops = _by_table(node, step, work.flops)
        shapes = (analysis.shape(name) if name else None for name in node.inputs)
        spelt = tuple(None if shape is None else tuple(map(plain, shape)) for shape in shapes)
        entries.append((node.op_type, None if flops is None else plain(analysis.inner.sized(flops)), spelt))
    return entries


def _by_table(node: Node, step: Step, flops: Size) -> Size | None:
    outputs = [fact for fact, name in zip(step.outputs, node.outputs) if name]
    sizes = [fact.size for fact in outputs if isinstance(fact, Tensor) and fact.dims is not None]
    if node.signature.qualified_name == "Identity":
        return 0
    if step.operator and step.operator.view:
        return None if outputs[0].dims is None else len(outputs[0].dims)
    if known_part(flops) != flops:
        return None
    if node.signature.qualified_name == "ConvTranspose" and (weight := step.inputs[1]) and weight.dims:
        group = node.signature.attributes["group"].i if "group" in node.signature.attributes else 1
        return product([2, sizes[0], weight.dims[0] // group, *weight.dims[2:]])
    if step.bodies or step.contractions or step.arithmetic or (step.operator and step.operator.flops):
        return flops
    return total(sizes) if len(sizes) == len(outputs) else None


def estimate_node_flops(
    node: NodeProto,
    shape_fn: Callable[[str], Sequence[int | str] | None],
    literal_fn: Callable[[str], Sequence[int] | None],
) -> int | str | None:
    """One node's flops, from functions that give a tensor's shape and its integer values, or None."""
    inputs = {name: _described(shape_fn(name), literal_fn(name)) for name in node.input if name}
    flops = flops_of(node, inputs, {name: _described(shape_fn(name), None) for name in node.output if name})
    return None if flops is None else plain(flops)


def _described(shape: Sequence[int | str] | None, values: Sequence[int] | None) -> Tensor:
    sizes = None if shape is None else [size_from(size) for size in shape]
    if values is None:
        return Tensor(FLOAT, sizes)
    return Tensor(INT64, [len(values)] if sizes is None else sizes, map(size_from, values))


def flops_of(node: NodeProto, inputs: Mapping[str, Fact], outputs: Mapping[str, Fact]) -> Size | None:
    """Run a lone node's rule. `outputs` supplies the shapes that it cannot work out."""
    if any(attribute.HasField("g") for attribute in node.attribute):
        return None  # its body may read tensors that we are not told about
    try:
        derivation = derive_alone(node, inputs, {node.domain: defs.onnx_opset_version()})
    except ShapeError:
        return None
    (step,) = derivation.trace.steps
    step.outputs = [
        outputs[name] if name in outputs and outputs[name].dims is not None else fact
        for name, fact in zip(node.output, step.outputs)
    ]
    flops = _by_table(derivation.trace.graph.nodes[0], step, derivation.work.by_node[0].flops)
    invented = {str(unknown.symbol) for unknown in derivation.trace.findings.unknowns}
    return None if isinstance(flops, Dim) and invented & set(flops.symbols) else flops
