"""The models of tests/faults, analysed and optimised, against onnxruntime."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import shapewise as sw

from support.rewrites import assert_same, outputs_of

MODELS = sorted((Path(__file__).parent / "faults").glob("*.onnx*"))


def feeds_from(proto, listed):
    rng, feeds = np.random.default_rng(0), {}
    for value in (value for value in proto.graph.input if value.name in listed):
        given, dtype = listed[value.name], onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        feeds[value.name] = np.asarray(rng.standard_normal(given["shape"]) if isinstance(given, dict) else given, dtype)
    return feeds


@pytest.fixture(params=MODELS, ids=lambda path: path.stem)
def fault(request):
    path = request.param
    proto = onnx.parser.parse_model(path.read_text()) if path.suffix == ".onnxtxt" else onnx.load(path)
    notes = json.loads(path.with_suffix(".json").read_bytes())
    plain = {x.name: {"shape": [dim.dim_value or 2 for dim in x.type.tensor_type.shape.dim]} for x in proto.graph.input}
    runs, refused = notes.get("feeds", [plain]), notes.get("refused", [])
    return proto, notes, [feeds_from(proto, each) for each in runs], [feeds_from(proto, each) for each in refused]


def test_the_analysis_agrees(fault):
    proto, _, runs, refused = fault
    analysis = sw.analyze(proto)
    for feeds in runs:
        sized = analysis.with_inputs(feeds)
        for name, real in zip(analysis.outputs, outputs_of(proto)(feeds)):
            if isinstance(real, np.ndarray) and not sized.unknowns:
                assert (sized.shape(name), sized.dtype(name)) == (
                    real.shape,
                    onnx.helper.np_dtype_to_tensor_dtype(real.dtype),
                )
    for feeds in refused:
        with pytest.raises(sw.ShapeError):
            analysis.with_inputs(feeds)


def test_the_optimised_model_agrees(fault):
    proto, notes, runs, refused = fault
    result = sw.optimize(proto, **notes.get("options", {})).model
    assert not {node.op_type for node in result.graph.node} & set(notes.get("gone", ()))
    if proto.ir_version < 4:
        onnx.checker.check_model(result, full_check=True)
    for feeds in runs:
        assert_same(outputs_of(proto)(feeds), outputs_of(result)(feeds))
    for feeds in refused:
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            outputs_of(result)(feeds)
