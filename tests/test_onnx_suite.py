"""ONNX's own operator tests and image models, with their output shapes erased."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case import node

import shapewise as sw
from shapewise.opkit.containers import OptionalValue, TensorSequence
from shapewise.opkit.registry import find_operator

from support.runtime import agrees, evaluate

DATA_DEPENDENT = {
    "NonZero",
    "NonMaxSuppression",
    "Unique",
    "Compress",
    "ImageDecoder",
    "StringSplit",
    "StringNormalizer",
}
ONNXRUNTIME_DIFFERS = "averagepool_1d_dilations_same"
LIGHT_MODELS = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def is_tensor(value):
    return isinstance(value, np.ndarray | np.generic)


def prepared(case, symbolic):
    """The model with its small inputs as constants, and the sizes of the symbols that it was given."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph, sizes = model.graph, {}
    del graph.value_info[:]
    for output in graph.output:
        output.ClearField("type")
    for declared, value in zip(list(graph.input), map(as_array, case.data_sets[0][0])):
        if isinstance(value, list) and declared.type.HasField("sequence_type"):
            sizes[f"{declared.name}_length"] = len(value)
        if not is_tensor(value) or not declared.type.HasField("tensor_type"):
            continue
        if value.ndim <= 1 and value.size <= 8:
            graph.initializer.append(numpy_helper.from_array(np.asarray(value), declared.name))
            graph.input.remove(declared)
        elif symbolic:
            for dim, size in zip(declared.type.tensor_type.shape.dim, value.shape):
                if size:  # a symbol is at least 1
                    dim.dim_param = f"d{len(sizes)}"
                    sizes[dim.dim_param] = size
    return model, sizes


def verdict(fact, expected, sizes):
    """Whether it is exact, open or wrong."""
    if isinstance(fact, OptionalValue):
        return "exact" if expected is None else verdict(fact.content, expected, sizes)
    if isinstance(fact, TensorSequence):
        counts = [value_of(count, sizes) for count, _ in fact.runs or ()]
        if fact.runs is None or None in counts:
            return "open"
        items = [item for count, (_, item) in zip(counts, fact.runs) for _ in range(count)]
        return "wrong" if len(items) != len(expected) else worst(map(verdict, items, expected, [sizes] * len(items)))
    expected = as_array(expected)
    if not is_tensor(expected):
        return "open"
    dtype = onnx.TensorProto.STRING if expected.dtype.kind in "OU" else helper.np_dtype_to_tensor_dtype(expected.dtype)
    if fact.dtype not in (0, dtype) or (fact.dims is not None and len(fact.dims) != expected.ndim):
        return "wrong"
    shape = [None] if fact.dims is None else [value_of(size, sizes) for size in fact.dims]
    if any(ours not in (None, real) for ours, real in zip(shape, expected.shape)):
        return "wrong"
    return "open" if None in shape or not fact.dtype else "exact"


def value_of(size, sizes):
    return None if isinstance(size, sw.Dim) and not set(size.symbols) <= set(sizes) else evaluate(size, sizes)


def worst(verdicts):
    return max(verdicts, key=["exact", "open", "wrong"].index, default="exact")


def judged(case, symbolic):
    model, sizes = prepared(case, symbolic)
    try:
        analysis = sw.analyze(model)
        analysis.at(sizes)
    except sw.ShapeError:
        return "wrong"
    facts = map(analysis.inner.fact, analysis.outputs)
    return worst(verdict(fact, expected, sizes) for fact, expected in zip(facts, case.data_sets[0][1]))


def test_operator_tests():
    """One test for both forms, since collecting the cases takes longer than analysing them."""
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in node.collect_testcases(None) if ONNXRUNTIME_DIFFERS not in case.name]
    assert len(cases) > 1000
    fixed, symbolic = ({case.name: judged(case, form) for case in cases} for form in (False, True))
    assert [name for name in fixed if "wrong" in (fixed[name], symbolic[name])] == []
    counted = [case.name for case in cases if DATA_DEPENDENT.isdisjoint(n.op_type for n in case.model.graph.node)]
    still_open = [name for name in counted if fixed[name] == "open"]
    print(f"{len(counted) - len(still_open)} of {len(counted)} exact; open: {still_open}")
    assert len(still_open) <= len(counted) / 100


def test_every_standard_operator_has_a_rule():
    """In each of its versions that a model of opset 7 or later can use."""
    schemas = onnx.defs.get_all_schemas_with_history()
    wanted = {(s.domain, s.name, s.since_version if s.domain else max(s.since_version, 7)) for s in schemas}
    assert sorted(key for key in wanted if find_operator(*key) is None) == []


@pytest.mark.parametrize("path", LIGHT_MODELS, ids=lambda path: path.stem)
def test_image_models(path):
    model = onnx.load(path)
    stored = {tensor.name for tensor in model.graph.initializer}
    (image,) = (value for value in model.graph.input if value.name not in stored)
    image.type.tensor_type.shape.dim[0].dim_param = "batch"
    analysis = agrees(model, [{"batch": 1}, {"batch": 2}])
    assert [str(each) for each in analysis.requirements] in ([], ["batch == 1"])  # some reshape to [1,-1]
