"""One random graph, optimised in several ways and held against onnxruntime."""

import numpy as np
import onnx

import shapewise as sw

from support.differential import Trial, trial_sizes
from support.rewrites import assert_same, outputs_of
from support.runtime import is_refusal


def _is_valid(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def outcome(run, feeds):
    try:
        return run(feeds)
    except Exception as error:
        if not is_refusal(error):
            raise
        return None


def check_optimised(graph, rewrite=lambda model, **options: sw.optimize(model, **options).model, **options):
    """The result is valid, gives the same outputs where the original runs, and refuses sizes that it refuses.

    Gives the result, or None where there was nothing to check.
    """
    model, trial = graph.disguised(), Trial(graph)
    if model.opset_import[0].version < 11 and not _is_valid(model):  # a step used a later form, such as a negative axis
        return None
    if not _is_valid(model) and outcome(outputs_of, model) is None:  # it does not load
        return None
    try:
        if (result := rewrite(model, **options)) is None:
            return None
    except sw.UsageError as error:
        assert "cannot raise the opset" in str(error)
        return None
    assert _is_valid(result) or not _is_valid(model)
    before, after = outputs_of(model), outputs_of(result)
    all_count = len(trial.analysis.inner.trace.graph.live_nodes()) == len(model.graph.node)
    for sizes in [graph.sizes, *trial_sizes(graph)]:
        if trial.may_crash(sizes):
            continue
        feeds = graph.feeds(sizes)
        if (expected := outcome(before, feeds)) is None:
            if all_count and trial.is_refused_loudly(sizes):
                assert outcome(after, feeds) is None, f"only the result runs at {sizes}"
        elif trial.check(sizes):
            actual = after(feeds)
            assert_same(expected, actual, tolerance=1e-3)
            if options.get("rules") == "exact":
                assert [x.tobytes() for x in map(_one_nan, expected)] == [x.tobytes() for x in map(_one_nan, actual)]
    return result


def _one_nan(array):
    return np.where(np.isnan(array), np.nan, array)
