"""What onnx's checker and its shape inference make of a model. A runtime runs both when it loads one."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import onnx
from onnx import GraphProto, ModelProto, TensorProto

from shapewise.graph.build import opsets_of
from shapewise.graph.metadata import subgraphs
from shapewise.io.tensors import INLINE_BYTES, all_tensors, is_external, point_to

_BRANCHES_MAY_DIFFER = 11  # the opset from which an If's branches may differ in shape
_IN_MEMORY = "#"  # a location that the checker does not look for on disk


def _infer(model: bytes) -> None:
    onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)


def _infer_with_captured_values(data: bytes) -> None:
    """Below opset 11 an If's branches must agree in shape, and onnxruntime sees more of theirs than onnx does."""
    model = ModelProto.FromString(data)
    if opsets_of(model.opset_import).get("", 1) < _BRANCHES_MAY_DIFFER and _hand_values_down(model.graph, {}):
        _infer(model.SerializeToString())


def _hand_values_down(graph: GraphProto, outer: Mapping[str, TensorProto]) -> bool:
    """Store in each body the outer constants that it reads. Says whether the graph has a body."""
    read = {name for node in graph.node for name in node.input}
    graph.initializer.extend(tensor for name, tensor in outer.items() if name in read)
    stored = {**outer, **{tensor.name: tensor for tensor in graph.initializer if not is_external(tensor)}}
    bodies = [body for node in graph.node for _, body in subgraphs(node.attribute)]
    for body in bodies:
        _hand_values_down(body, stored)
    return bool(bodies)


CHECKER, INFERENCE = "onnx's checker", "onnx's shape inference"
_JUDGES: dict[str, Callable[[bytes], None]] = {
    CHECKER: onnx.checker.check_model,
    INFERENCE: _infer,
    "onnxruntime's shape inference": _infer_with_captured_values,
}


def without_weights(model: ModelProto) -> ModelProto:
    """A copy that onnx's checker and its shape inference take quickly."""
    light = ModelProto()
    light.CopyFrom(model)
    for tensor in all_tensors(light):
        if is_external(tensor) or (tensor.data_type != tensor.STRING and tensor.ByteSize() > 2 * INLINE_BYTES):
            point_to(tensor, _IN_MEMORY, 0, 0)
    return light


def objections(model: ModelProto) -> dict[str, str]:
    """The first line of each checker's complaint, by checker."""
    data, found = without_weights(model).SerializeToString(), {}
    for name, judge in _JUDGES.items():
        try:
            judge(data)
        except MemoryError:
            raise
        except Exception as error:  # its errors share no base class
            found[name] = str(error).strip().partition("\n")[0]
    return found
