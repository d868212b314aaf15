"""Every real model beside its optimised forms, in the onnxruntime that is installed. Exits with 1 on a difference.

python benchmarks/releases.py [NAME...]

Run it in an environment with the oldest release to check the forms that are meant for all of them. Models run
with onnxruntime's own optimisations on and off, wherever the original does.
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from common import SHARED, corpus, print_header, print_row

import shapewise as sw

FORMS = {"`--target onnxruntime`": {"target": "onnxruntime"}, "`--opset 23`": {"opset": 23}}
SEEDS = (0, 1)
LEVELS = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL, onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
# Of an output's largest element, by the narrowest arithmetic in the model.
FLOAT, HALF, QUANTISED = 1e-3, 1e-2, 5e-2
LEAST_SCALE = 1e-3  # a Sigmoid is exact to 1e-7, however near 0 its result is


def with_fixed_seeds(model):
    for node in model.graph.node:
        if node.op_type.startswith("Random") and not any(each.name == "seed" for each in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("seed", 1.0))
    return model


def tolerance_of(model):
    if any(node.op_type.endswith("QuantizeLinear") for node in model.graph.node):
        return QUANTISED
    return HALF if any(each.data_type == onnx.TensorProto.FLOAT16 for each in model.graph.initializer) else FLOAT


def difference(old, new):
    """Relative to the largest element. Infinite where a shape, a type, an integer or a NaN differs."""
    if isinstance(old, dict):
        return difference(np.array(list(old.values())), np.array([new[key] for key in old]))
    if isinstance(old, list):
        return max(map(difference, old, new), default=0) if len(old) == len(new) else np.inf
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return np.inf
    finite = np.isfinite(old) if old.dtype.kind == "f" else np.zeros(old.shape, bool)
    if not np.array_equal(old[~finite], new[~finite], equal_nan=old.dtype.kind == "f"):
        return np.inf
    old, new = old[finite].astype(float), new[finite].astype(float)
    return np.nan_to_num(np.abs(old - new).max(initial=0) / max(np.abs(old).max(initial=0), LEAST_SCALE), nan=np.inf)


def outputs(path, feeds, level):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.graph_optimization_level = 4, level
    runner = onnxruntime.InferenceSession(str(path), options)
    return [runner.run(None, each) for each in feeds]


def compared(source, options, feeds, expected):
    """The difference, and a cell of the table. `expected` has the original's outputs, by level of optimisation."""
    result = sw.optimize(source, **options)
    result.save(path := source.with_stem("result"))
    try:
        error = max(difference(old, outputs(path, feeds, level)) for level, old in expected.items())
    except Exception as failure:  # onnxruntime's errors share no base class
        return np.inf, f"fails: {str(failure)[-100:]}"
    blocks = result.attention.fused + len(result.attention.left)
    notes = [f"{error:.0e}"]
    if blocks:
        notes.append(f"{result.attention.fused} of {blocks} fused")
    if "opset" in result.skipped:
        notes.append(f"opset {result.after.inner.program.opsets['']}")
    return error, ", ".join(notes)


def agrees(name, folder, scratch):
    model = with_fixed_seeds(corpus().load(name, folder, weights=True))
    onnx.save(model, source := scratch / "original.onnx")
    feeds = [corpus().feeds(model, run, seed) for run in corpus().truth(name, folder)["runs"] for seed in SEEDS]
    expected = {}
    for level in LEVELS:
        with suppress(Exception):
            expected[level] = outputs(source, feeds, level)
    if not expected:
        print_row(name, "the original does not run", "")
        return True
    found = [compared(source, options, feeds, expected) for options in FORMS.values()]
    tolerance = tolerance_of(model)
    print_row(name, *(cell if error <= tolerance else f"DIFFERS: {cell}" for error, cell in found))
    return all(error <= tolerance for error, _ in found)


if __name__ == "__main__":
    print_header(f"In onnxruntime {onnxruntime.__version__}", *FORMS)
    verdicts = []
    for folder in SHARED / "corpus", SHARED / "hard":
        for name in corpus().names(folder):
            if name in sys.argv[1:] or not sys.argv[1:]:
                with tempfile.TemporaryDirectory() as scratch:
                    verdicts.append(agrees(name, folder, Path(scratch)))
    sys.exit(0 if all(verdicts) else 1)
