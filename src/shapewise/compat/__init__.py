"""The names that programs written for yobx, onnx-light and onnx-diagnostic import, over shapewise's own interface."""

from shapewise.compat.costs import BasicShapeBuilder, InferenceMode, estimate_node_flops
from shapewise.compat.formulas import list_op_cost_formulas
from shapewise.compat.shapes import evaluate_expression, infer_shapes_model

__all__ = [
    "BasicShapeBuilder",
    "InferenceMode",
    "estimate_node_flops",
    "evaluate_expression",
    "infer_shapes_model",
    "list_op_cost_formulas",
]
