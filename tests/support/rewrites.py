"""onnxruntime as the judge of a rewrite."""

import numpy as np
import onnx
import onnxruntime
import pytest

import shapewise as sw

from support.models import model
from support.runtime import feeds, grid, is_refusal


def outputs_of(proto):
    """A function from inputs to the model's outputs, with onnxruntime's own optimisations off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse = False  # it would take dimensions that are all named `None` to be equal
    options.intra_op_num_threads = 1
    runner = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return lambda inputs: runner.run(None, inputs)


def assert_same(before, after, tolerance=1e-4):
    for old, new in zip(before, after, strict=True):
        if isinstance(old, list):
            assert_same(old, new, tolerance)
        elif isinstance(old, dict):
            assert new == pytest.approx(old, rel=tolerance)
        elif old.dtype.kind == "O":
            assert old.tolist() == new.tolist()
        else:
            assert (old.dtype, old.shape) == (new.dtype, new.shape)
            np.testing.assert_allclose(new.astype(float), old.astype(float), rtol=tolerance, atol=tolerance)


def rewritten(text, rules="default", *, opset=21, sizes=None, values=None, tolerance=1e-4, **options):
    """Optimise a model, and check that it gives the same outputs at every size that it ran at, empty ones too.

    The outputs may be left untyped in the text: they are declared as the analysis finds them.
    """
    proto = sw.analyze(model(text, opset)).annotated() if isinstance(text, str) else text
    untouched = proto.SerializeToString()
    result = sw.optimize(proto, rules, **options)
    assert proto.SerializeToString() == untouched
    if all(output.type.tensor_type.HasField("shape") for output in proto.graph.output):
        onnx.checker.check_model(result.model)
    assert (result.model.graph.input, result.model.graph.output) == (proto.graph.input, proto.graph.output)
    analysis, before, after, ran = sw.analyze(proto), outputs_of(proto), outputs_of(result.model), False
    for size in sizes or grid(analysis.symbols, (0, 1, 2, 3, 6), most=30):
        # numpy 1 widens a scalar from which a Python float is taken.
        inputs = {
            name: np.asarray(x - 0.5 if x.dtype.kind == "f" else x, x.dtype)
            for name, x in feeds(analysis, size).items()
        }
        inputs |= {name: x for name, x in feeds(analysis, size, values).items() if name in (values or {})}
        try:
            expected = before(inputs)
        except Exception as error:
            if is_refusal(error):
                continue
            raise
        assert_same(expected, after(inputs), tolerance)
        ran = True
    assert ran, "onnxruntime refused every size"
    return result


def operators(result):
    return [node.op_type for node in result.model.graph.node]
