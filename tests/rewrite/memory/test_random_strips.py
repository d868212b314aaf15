"""For a long run: pytest tests/rewrite/memory/test_random_strips.py -k long_run --graphs 2000 -n auto"""

import numpy as np
import onnx
import pytest

import shapewise as sw
from shapewise.rewrite.memory.editing import places_to_try
from shapewise.rewrite.memory.strips.tiler import StripTiler
from shapewise.rewrite.memory.tiled import Tiled

from support.convolutional import Network, assert_agree, runner
from support.runtime import evaluate

LONG, SHORT = 720, 12


def inputs(network, axis):
    """Each is long on that axis, or very short."""
    rng = np.random.default_rng(0)
    for length in (1, 2, 3, *rng.integers(4, 40, 4), *rng.integers(40, 200, 4), 192):
        others = [rng.choice((1, 2, 7)) if length % 5 == 0 else SHORT for _ in network.axes]
        shape = [length if each == axis else other for each, other in zip(network.axes, others)]
        yield rng.standard_normal((rng.choice((0, 1, 1, 1, 1, 2, 2)), 2, *shape)).astype(np.float32) + 1


def crashes_the_runtime(network, analysis, x):
    """onnxruntime's process dies where a tensor without rows reaches a normalisation."""
    sizes = dict(zip(("batch", "channels", *network.axes), x.shape))
    normalised = (node.input[0] for node in network.nodes if node.op_type.endswith("Normalization"))
    return any(evaluate(size, sizes) <= 0 for name in normalised for size in analysis.shape(name)[2:])


def is_invalid(network, analysis, x):
    """Older releases run some such sizes, and give garbage where a reflection is longer than the axis."""
    try:
        analysis.at(dict(zip(("batch", *network.axes), (len(x), *x.shape[2:]))))
    except sw.ShapeError:
        return True
    return False


def check(seed):
    """Gives whether the network was tiled."""
    network = Network(seed)
    axis = network.rng.choice(network.axes)
    sizes = {"batch": 1} | {each: LONG if each == axis else SHORT for each in network.axes}
    try:
        whole = Tiled(sw.analyze(network.model).inner, sizes)
        limit = whole.peak // network.rng.choice((2, 4, 1000))
    except (sw.ShapeError, sw.UsageError):
        return False
    tiled = StripTiler(whole, next(places_to_try(whole))).within(limit)
    if not tiled.regions:
        return False
    original = runner(network.model)
    for model in (tiled.model, *(variant() for variant in tiled.variants)):
        result = runner(model.source.proto)
        for x in (x for x in inputs(network, axis) if not crashes_the_runtime(network, whole.model, x)):
            try:
                if (expected := original(x)) is not None and is_invalid(network, whole.model, x):
                    continue
                if expected is not None or x.size:  # a check of an empty input may go
                    assert_agree(expected, result(x))
            except AssertionError as error:
                error.add_note(f"seed {seed}, at {x.shape}:\n{onnx.printer.to_text(network.model.graph):.6000}")
                raise
    return True


@pytest.mark.parametrize("first", [0, 25])
def test_random_networks_keep_their_outputs(first):
    assert sum(map(check, range(first, first + 25))) > 15


def test_long_run(long_run_seeds):
    for seed in long_run_seeds:
        check(seed)
