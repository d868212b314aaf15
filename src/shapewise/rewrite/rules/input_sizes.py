"""Shape tensors, computed straight from the graph's inputs."""

from __future__ import annotations

import onnx_ir as ir

from shapewise.graph.dtypes import INT64
from shapewise.rewrite.engine.edit import Edit, qualified_name
from shapewise.rewrite.engine.registry import rule
from shapewise.rewrite.engine.size_builder import SizeBuilder
from shapewise.rewrite.engine.surgery import Replacements, dead_after
from shapewise.rewrite.rules.shape_arithmetic import is_known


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
    """Compute an activation's Shape from the graph's inputs, so that it need not exist whole."""
    if edit.graph is not edit.main_graph or edit.opset < 10:
        return None
    builder, replacements = SizeBuilder(edit), Replacements()
    for node in edit.graph:
        reads_activation = qualified_name(node) in ("Shape", "Size") and node.inputs[0] not in edit.graph.inputs
        if reads_activation and is_known(fact := edit.fact(node.outputs[0])) and builder.can_build(fact):
            replacements[node.outputs[0]] = builder.tensor(fact)
    return replacements or None
