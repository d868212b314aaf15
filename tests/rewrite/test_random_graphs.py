"""For a long run: pytest tests/rewrite/test_random_graphs.py -k long_run --graphs 20000 -n auto"""

import random

import pytest

from support.graphs import graph_to_rewrite
from support.optimizing import check_optimised

WAYS = ({}, {}, {"rules": "exact"}, {"opset": 23}, {"target": "onnxruntime"})


def check(seed):
    graph, options = graph_to_rewrite(random.Random(seed)), WAYS[seed % len(WAYS)]
    try:
        check_optimised(graph, **options)
    except Exception as error:
        error.add_note(f"seed {seed}, with {options}:\n{graph!r}")
        raise


@pytest.mark.parametrize("first", range(0, 240, 60))
def test_random_graphs_keep_their_outputs(first):
    for seed in range(first, first + 60):
        check(seed)


def test_long_run(long_run_seeds):
    for seed in long_run_seeds:
        check(seed)
