"""The names that programs written for yobx, onnx-light and onnx-diagnostic import, over shapewise's own interface."""

from shapewise.api.listing import pretty_onnx
from shapewise.compat import defs
from shapewise.compat.builder import ExportArtifact, GraphBuilder, OptimizationOptions
from shapewise.compat.context import (
    ShapesContext,
    apply_inferred_shapes_to_model,
    compute_shape_model,
    write_inplace_reuse_to_metadata,
    write_value_and_node_tags_to_metadata,
)
from shapewise.compat.costs import estimate_node_flops
from shapewise.compat.descriptors import SymShape, SymTensor
from shapewise.compat.formulas import list_op_cost_formulas
from shapewise.compat.shape_builder import BasicShapeBuilder, InferenceMode
from shapewise.compat.shapes import evaluate_expression, infer_shapes_model
from shapewise.torch import torch_export_patches

__all__ = [
    "BasicShapeBuilder",
    "ExportArtifact",
    "GraphBuilder",
    "InferenceMode",
    "OptimizationOptions",
    "ShapesContext",
    "SymShape",
    "SymTensor",
    "apply_inferred_shapes_to_model",
    "compute_shape_model",
    "defs",
    "estimate_node_flops",
    "evaluate_expression",
    "infer_shapes_model",
    "list_op_cost_formulas",
    "pretty_onnx",
    "torch_export_patches",
    "write_inplace_reuse_to_metadata",
    "write_value_and_node_tags_to_metadata",
]
