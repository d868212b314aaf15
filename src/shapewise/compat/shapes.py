"""onnx-light's shape inference."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral

from onnx import ModelProto

from shapewise.api.analysis import analyze
from shapewise.dims import parse
from shapewise.errors import UsageError


def infer_shapes_model(model: ModelProto, prefill_with_value_info_output: bool = False) -> None:
    """Write every tensor's type and shape into `model` itself."""
    if not isinstance(model, ModelProto):
        raise UsageError(f"infer_shapes_model changes a ModelProto in place, and cannot take {type(model).__name__}")
    analyze(model).inner.annotate_in_place(model.graph)


def evaluate_expression(expression: str | int, context: Mapping[str, int]) -> int:
    """The value of a dimension such as `2*d_model`."""
    sizes = {name: int(size) for name, size in context.items() if isinstance(size, Integral)}
    return int(parse(str(expression), sizes))
