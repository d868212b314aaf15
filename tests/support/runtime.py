"""onnxruntime as the judge of our formulas and requirements."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest

import shapewise as sw
from shapewise.dims import Substitution, symbols_of
from shapewise.opkit.containers import OptionalValue

from support.models import model

onnxruntime.set_default_logger_severity(4)


def session(proto):
    """A session that runs the model as written, and gives every node output of its main graph."""
    exposed = onnx.ModelProto()
    exposed.CopyFrom(proto)
    del exposed.graph.output[:], exposed.graph.value_info[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for n in proto.graph.node for name in n.output if name)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(exposed.SerializeToString(), options)


def is_refusal(error):
    """Whether onnxruntime raised it. Its errors share no base class."""
    return "onnxruntime" in type(error).__module__ or type(error) is RuntimeError


def feeds(analysis, sizes, values=None):
    """Random floats and booleans, and integer zeros. `values` gives others: an array, or a function of the shape."""
    rng, made = np.random.default_rng(0), {}
    for name in analysis.inputs:
        shape = [evaluate(size, sizes) for size in analysis.shape(name)]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(analysis.dtype(name))
        given = (values or {}).get(name)
        if given is None:
            given = {"f": rng.random(shape), "b": rng.random(shape) < 0.5, "O": np.full(shape, "a b")}.get(
                dtype.kind, 0
            )
        made[name] = np.array(np.broadcast_to(given(shape) if callable(given) else given, shape), dtype)
    return made


def evaluate(size, sizes):
    return Substitution({name: sizes[name] for name in symbols_of(size)})(size)


def grid(symbols, choices=(1, 2, 3, 5, 8), most=60):
    """Every combination of small sizes, thinned out evenly where there are too many."""
    combinations = list(itertools.product(choices, repeat=len(symbols)))
    picked = np.random.default_rng(0).permutation(len(combinations))[:most]
    return [dict(zip(symbols, combinations[at])) for at in sorted({0, *picked})]


def agrees(text, sizes=None, *, opset=21, values=None, unknowns=0, refusals=True):
    """Check one symbolic analysis against onnxruntime at each of `sizes`, and return it.

    Where onnxruntime runs, every tensor must have our type and shape, and small ones our values.
    Where it refuses, so must `at`, unless `refusals` is off.
    """
    proto = model(text, opset) if isinstance(text, str) else text
    analysis, runner = sw.analyze(proto), session(proto)
    assert analysis.gaps == ()
    assert len(analysis.unknowns) == unknowns
    ran = False
    for size in sizes or grid(analysis.symbols):
        try:
            results = runner.run(None, feeds(analysis, size, values))
        except Exception as error:
            if not is_refusal(error):
                raise
            if refusals:
                with pytest.raises(sw.ShapeError):
                    analysis.at(size)
                    pytest.fail(f"only onnxruntime refuses {size}: {error}")
            continue
        ran = True
        tensors = {out.name: x for out, x in zip(runner.get_outputs(), results) if isinstance(x, np.ndarray)}
        _compare(analysis.at(size), {}, tensors)
        if all(size.values()):  # formulas are for sizes of at least 1
            _compare(analysis, size, tensors)
    assert ran, "onnxruntime refused every size"
    return analysis


def _compare(analysis, sizes, tensors):
    sizes, unknowns = dict(sizes), {unknown.name: unknown for unknown in analysis.unknowns}
    for name, array in tensors.items():
        if isinstance(analysis.inner.fact(name), OptionalValue):  # onnxruntime hands out its content
            continue
        shape = analysis.shape(name)
        assert shape is not None, name
        values = (analysis.inner.fact(name).values or ()) if array.dtype.kind in "iub" else ()
        for size, real in (*zip(shape, array.shape), *zip(values, map(int, array.flat))):
            if str(size) in unknowns and str(size) not in sizes:
                bound = unknowns[str(size)].bound
                assert bound is None or real <= evaluate(bound, sizes), (name, bound, sizes)
                sizes[str(size)] = real
        assert tuple(evaluate(size, sizes) for size in shape) == array.shape, (name, shape, sizes)
        assert analysis.dtype(name) == onnx.helper.np_dtype_to_tensor_dtype(array.dtype), name
        for ours, real in zip(values, array.flat):
            assert ours is None or evaluate(ours, sizes) == real, (name, ours, sizes)
