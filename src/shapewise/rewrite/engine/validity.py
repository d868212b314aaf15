"""What onnx's checker and its shape inference make of a model. A runtime runs both when it loads one."""

from __future__ import annotations

from collections.abc import Callable

import onnx
from onnx import ModelProto

from shapewise.io.tensors import INLINE_BYTES, all_tensors, is_external, point_to

_IN_MEMORY = "#"  # a location that the checker does not look for on disk


def _infer(model: bytes) -> None:
    onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)


CHECKER, INFERENCE = "onnx's checker", "onnx's shape inference"
_JUDGES: dict[str, Callable[[bytes], None]] = {CHECKER: onnx.checker.check_model, INFERENCE: _infer}


def objections(model: ModelProto) -> dict[str, str]:
    """By judge, the first line of its complaint. Weights are left out, so this is quick."""
    light = ModelProto()
    light.CopyFrom(model)
    for tensor in all_tensors(light):
        if is_external(tensor) or (tensor.data_type != tensor.STRING and tensor.ByteSize() > 2 * INLINE_BYTES):
            point_to(tensor, _IN_MEMORY, 0, 0)
    data, found = light.SerializeToString(), {}
    for name, judge in _JUDGES.items():
        try:
            judge(data)
        except MemoryError:
            raise
        except Exception as error:  # its errors share no base class
            found[name] = str(error).strip().partition("\n")[0]
    return found
