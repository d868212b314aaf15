"""An onnxruntime session on a model as it is written."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from math import prod, sqrt
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, ValueInfoProto, helper, numpy_helper

from shapewise.errors import ModelError, import_extra
from shapewise.graph.dtypes import FLOATS
from shapewise.graph.save import save
from shapewise.graph.source import Source
from shapewise.graph.tensors import all_tensors, is_external

_FATAL_ONLY = 4


class RunRefused(Exception):
    """onnxruntime does not run the model on these inputs."""


class Session:
    def __init__(self, path: Path) -> None:
        self._runtime = import_extra("onnxruntime", "check")
        options = self._runtime.SessionOptions()
        options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _FATAL_ONLY
        try:
            self._session = self._runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors share no base class
            raise ModelError(f"onnxruntime cannot load the model: {_reason(error)}") from None
        self.outputs: list[str] = [output.name for output in self._session.get_outputs()]

    def run(self, feeds: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
        """Each output as an array, or as a list for a sequence."""
        try:
            return dict(zip(self.outputs, self._session.run(None, dict(feeds))))
        except Exception as error:
            raise RunRefused(_reason(error)) from None

    def types_and_shapes(self, feeds: Mapping[str, NDArray[Any]]) -> dict[str, tuple[int, tuple[int, ...]]]:
        """Of each output that is a tensor, those of types that numpy lacks included."""
        if any(array.dtype.kind == "O" for array in feeds.values()):  # strings can be fed only as arrays
            arrays = {name: x for name, x in self.run(feeds).items() if isinstance(x, np.ndarray)}
            return {name: (helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for name, x in arrays.items()}
        wrap = self._runtime.OrtValue.ortvalue_from_numpy_with_onnx_type
        try:
            values = {name: wrap(x, helper.np_dtype_to_tensor_dtype(x.dtype)) for name, x in feeds.items()}
            results = zip(self.outputs, self._session.run_with_ort_values(self.outputs, values))
        except Exception as error:
            raise RunRefused(_reason(error)) from None
        return {name: (x.element_type(), tuple(x.shape())) for name, x in results if x.has_value() and x.is_tensor()}


def _reason(error: Exception) -> str:
    return " ".join(str(error).split()).removeprefix("[ONNXRuntimeError] : ")


@contextmanager
def open_session(proto: ModelProto, source: Source, outputs: Iterable[str] | None = None) -> Iterator[Session]:
    """Weights whose file is missing are made up. `outputs` names tensors to give in place of the model's own."""
    import_extra("onnxruntime", "check")
    copy = ModelProto()
    copy.CopyFrom(proto)
    if outputs is not None:
        _forget_shapes(copy.graph)
        copy.graph.ClearField("output")
        copy.graph.output.extend(ValueInfoProto(name=name) for name in outputs)
    _make_up_missing_weights(copy, source)
    with tempfile.TemporaryDirectory(prefix="shapewise-", ignore_cleanup_errors=True) as folder:
        save(copy, source, path := Path(folder, "model.onnx"))
        yield Session(path)


def _forget_shapes(graph: GraphProto) -> None:
    """A stale declaration can make onnxruntime refuse a model that runs."""
    graph.ClearField("value_info")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _forget_shapes(attribute.g)


def _make_up_missing_weights(proto: ModelProto, source: Source) -> None:
    rng = np.random.default_rng(0)
    for tensor in all_tensors(proto):
        if is_external(tensor) and source.span(tensor) is None:
            shape = tuple(tensor.dims)
            # Small and positive, so that nothing overflows and a variance is valid.
            values = rng.random(shape, np.float32) / (sqrt(max(prod(shape), 1)) if len(shape) > 1 else 1)
            array = np.asarray(values if tensor.data_type in FLOATS else np.zeros(shape))
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            tensor.CopyFrom(numpy_helper.from_array(array.astype(dtype), tensor.name))
