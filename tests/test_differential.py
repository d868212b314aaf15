"""Random graphs, analysed once and run in onnxruntime at several sizes.

For a long run: pytest tests/test_differential.py -k long_run --hypothesis-seed=1
"""

import onnx
import pytest
from hypothesis import given, settings

from support.differential import Trial, trial_sizes
from support.graphs import UNSHRUNK, graphs


def check(graph):
    onnx.checker.check_model(graph.model)
    trial = Trial(graph)
    assert trial.check(graph.sizes)
    for sizes in trial_sizes(graph):
        trial.check(sizes)


@settings(UNSHRUNK, max_examples=150, derandomize=True)
@given(graphs())
def test_random_graphs_agree_with_onnxruntime(graph):
    check(graph)


def test_long_run(request):
    if request.config.getoption("--hypothesis-seed") is None:
        pytest.skip("give --hypothesis-seed for a run of a few minutes")
    settings(UNSHRUNK, max_examples=3000)(given(graphs())(check))()
