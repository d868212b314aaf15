"""yobx's cost estimator, which also charges for moving data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any, TypeAlias

from onnx import ModelProto, NodeProto, defs, helper

from shapewise.analysis import Analysis, analyze
from shapewise.analysis.derivation import Derivation
from shapewise.cost.placeholders import known_part
from shapewise.dims import Dim, Size, Substitution, parse, product, symbol, total
from shapewise.errors import ShapeError, UsageError
from shapewise.graph.dtypes import FLOAT, INT64
from shapewise.graph.records import Node
from shapewise.graph.source import Source
from shapewise.infer.derive import Given
from shapewise.infer.program import Program
from shapewise.ops.tensor import Fact, Tensor
from shapewise.ops.trace import Step

PlainShape: TypeAlias = tuple[int | str, ...]
NodeCost: TypeAlias = tuple[str, int | str | None, tuple[PlainShape | None, ...]]


class InferenceMode(IntEnum):
    """Shapes and types are always worked out; COST makes `run_model` return each node's cost too."""

    NOTHING = 0
    SHAPE = 1
    TYPE = 2
    COST = 16


class BasicShapeBuilder:
    def __init__(self, verbose: int = 0, opset: int | None = None) -> None:
        self._analysis: Analysis | None = None

    @property
    def _analysed(self) -> Analysis:
        if self._analysis is None:
            raise UsageError("call run_model first")
        return self._analysis

    def run_model(self, model: object, inference: InferenceMode | str = InferenceMode.SHAPE) -> list[NodeCost] | None:
        """In COST mode, (op_type, flops, input shapes) for each node."""
        self._analysis = analyze(model)
        wants_cost = inference == InferenceMode.COST or str(inference).lower() == "cost"
        return _costs(self._analysis) if wants_cost else None

    def has_shape(self, name: str) -> bool:
        return name in self._analysed._trace.facts and self._analysed.shape(name) is not None

    def get_shape(self, name: str) -> PlainShape:
        shape = self._analysed.shape(name)
        if shape is None:
            raise UsageError(f"the shape of {name!r} is unknown")
        return tuple(map(_plain, shape))

    def get_type(self, name: str) -> int:
        return self._analysed.dtype(name)

    def evaluate_cost_with_true_inputs(self, feeds: Mapping[str, Any], cost: Iterable[NodeCost]) -> list[NodeCost]:
        """The same list with integer flops, or None for those that the feeds do not settle."""
        general = self._analysed
        sized = general.with_inputs(feeds)
        # Our own entries are looked up, which is exact at a size of 0 too. Any other is read as a formula.
        exact = {before: after[1] for before, after in zip(_costs(general), _costs(sized))}
        entries: list[NodeCost] = []
        for op_type, flops, shapes in cost:
            value = exact.get((op_type, flops, tuple(shapes)), flops)
            if isinstance(value, str):
                value = _plain(Substitution(sized._given.sizes)(_size(value)))
            entries.append((op_type, value if isinstance(value, int) else None, shapes))
        return entries


def _plain(size: Size) -> int | str:
    return str(size) if isinstance(size, Dim) else size


def _costs(analysis: Analysis) -> list[NodeCost]:
    trace = analysis._trace
    entries = []
    for node, step, work in zip(trace.graph.nodes, trace.steps, analysis._derivation.work.by_node):
        flops = _by_table(node, step, work.flops)
        shapes = (analysis.shape(name) if name else None for name in node.inputs)
        plain = tuple(None if shape is None else tuple(map(_plain, shape)) for shape in shapes)
        entries.append((node.op_type, None if flops is None else _plain(analysis._sized(flops)), plain))
    return entries


def _by_table(node: Node, step: Step, flops: Size) -> Size | None:
    outputs = [fact for fact, name in zip(step.outputs, node.outputs) if name]
    sizes = [fact.size for fact in outputs if isinstance(fact, Tensor) and fact.dims is not None]
    if node.signature.title == "Identity":
        return 0
    if step.operator and step.operator.view:
        return None if outputs[0].dims is None else len(outputs[0].dims)
    if known_part(flops) != flops:
        return None
    if node.signature.title == "ConvTranspose" and (weight := step.inputs[1]) and weight.dims:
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
    return flops_of(node, inputs, {name: _described(shape_fn(name), None) for name in node.output if name})


def _described(shape: Sequence[int | str] | None, values: Sequence[int] | None) -> Tensor:
    sizes = None if shape is None else [_size(size) for size in shape]
    if values is None:
        return Tensor(FLOAT, sizes)
    return Tensor(INT64, [len(values)] if sizes is None else sizes, map(_size, values))


def _size(size: int | str) -> Size:
    if not isinstance(size, str):
        return int(size)
    try:
        return parse(size)
    except UsageError:
        return symbol(size)


def flops_of(node: NodeProto, inputs: Mapping[str, Fact], outputs: Mapping[str, Fact]) -> int | str | None:
    """Run a lone node's rule. `outputs` supplies the shapes that it cannot work out."""
    if any(attribute.HasField("g") for attribute in node.attribute):
        return None  # its body may read tensors that we are not told about
    graph = helper.make_graph([node], "node", [helper.make_empty_tensor_value_info(name) for name in inputs], [])
    opset = helper.make_opsetid(node.domain, defs.onnx_opset_version())
    try:
        derivation = Derivation(Program(Source(ModelProto(graph=graph, opset_import=[opset]))), Given({}, inputs))
    except ShapeError:
        return None
    (step,) = derivation.trace.steps
    step.outputs = [
        outputs[name] if name in outputs and outputs[name].dims is not None else fact
        for name, fact in zip(node.output, step.outputs)
    ]
    flops = _by_table(derivation.trace.graph.nodes[0], step, derivation.work.by_node[0].flops)
    invented = {str(unknown.symbol) for unknown in derivation.trace.findings.unknowns}
    return None if flops is None or (isinstance(flops, Dim) and invented & set(flops.symbols)) else _plain(flops)
