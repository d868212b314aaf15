"""Shape tensors, computed straight from the graph's inputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeVar

import onnx_ir as ir

from shapewise.analysis.flow import Flow
from shapewise.graph.dtypes import INT64
from shapewise.graph.records import Node
from shapewise.opkit.tensor import Tensor
from shapewise.rewrite.engine.edit import Edit, qualified_name
from shapewise.rewrite.engine.editor import Editor
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.engine.size_builder import SizeBuilder
from shapewise.rewrite.engine.surgery import Replacements, dead_after
from shapewise.rewrite.rules.shape_arithmetic import is_known

MEASURES = ("Shape", "Size")
_Key = TypeVar("_Key")


@rule("SizesFromInputs", whole_graph=True)
def sizes_from_inputs(edit: Edit) -> Replacements | None:
    """Compute the remaining shape tensors once, from the graph's inputs, where that takes no more nodes."""
    if edit.graph is not edit.main_graph or edit.opset < 10:
        return None

    def is_sizes(value: ir.Value) -> bool:
        return is_known(fact := edit.fact(value)) and fact.dtype == INT64 and fact.rank <= 1 and fact.ints is None

    def leaves_arithmetic(value: ir.Value) -> bool:
        """Whether something other than more shape arithmetic reads it."""
        return value.is_graph_output() or not all(is_sizes(use.node.outputs[0]) for use in value.uses())

    builder = SizeBuilder(edit)
    facts = {x: edit.fact(x) for node in edit.graph for x in node.outputs if is_sizes(x) and leaves_arithmetic(x)}
    replacements: Replacements = {old: builder.tensor(fact) for old, fact in facts.items() if builder.can_build(fact)}
    removed, inputs = dead_after(replacements), set(edit.graph.inputs)
    reads_activations = any(node.op_type == "Shape" and node.inputs[0] not in inputs for node in removed)
    outputs = [new for old, new in replacements.items() if old.is_graph_output()]
    copies = len(outputs) - len(set(outputs))  # a value can be only one output
    return replacements if edit.nodes_added + copies < len(removed) + reads_activations else None


@rule("ShapesFromInputs", whole_graph=True, default=False)
def shapes_from_inputs(edit: Edit) -> Replacements | None:
    """Compute an activation's Shape from the graph's inputs, so that the activation can be tiled."""
    if edit.graph is not edit.main_graph or edit.opset < 10:
        return None
    builder = SizeBuilder(edit)
    measures = (x for x in edit.graph if qualified_name(x) in MEASURES and x.inputs[0] not in edit.graph.inputs)
    facts = {node.outputs[0]: edit.fact(node.outputs[0]) for node in measures}
    return Replacements(rebuilt_measures(builder, facts)) or None


def follows_from_inputs(builder: SizeBuilder, measure: Tensor) -> bool:
    """Whether the value of a Shape or a Size can be had without the tensor that it reads."""
    return is_known(measure) and builder.can_build(measure)


def rebuilt_measures(builder: SizeBuilder, measures: Mapping[_Key, Tensor]) -> dict[_Key, ir.Value]:
    """A new value for each of these results of Shape and Size nodes that follows from the inputs."""
    return {key: builder.tensor(fact) for key, fact in measures.items() if follows_from_inputs(builder, fact)}


def replace_measures(editor: Editor, builder: SizeBuilder, flow: Flow, nodes: Iterable[Node]) -> None:
    """For a pass: that rule, on these nodes alone. The new nodes go where the editor stands."""
    measures = {node.outputs[0]: flow.tensor(node.outputs[0]) for node in nodes}
    for name, value in rebuilt_measures(builder, measures).items():
        editor.replace(name, value)
