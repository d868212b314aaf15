"""Random graphs that end in Slices, Gathers and Splits give the same outputs once cut, and fail where they did."""

import itertools
import json
import random
import re

import numpy as np
import onnx
import pytest

import shapewise as sw

from support.models import model
from support.optimizing import outcome
from support.rewrites import assert_same, outputs_of

END = 2**63 - 1
# Each makes a [b,n,6] from one or two, `x` and `z`. Names that start with `_` are the step's own.
STEPS = [
    "_y = Tanh({x})",
    "_y = Add({x}, {z})",
    "_y = Mul({x}, {vector})",
    "_y = MatMul({x}, {matrix})",
    "_y = MatMul({x}, shared)",
    "_y = Softmax<axis = {axis}>({x})",
    "_y = LayerNormalization({x}, {vector})",
    "_y = CumSum({x}, one)",
    "_m = ReduceMax({x}, [{axis}]) _y = Sub({z}, _m)",
    "_t = Transpose<perm = [1, 0, 2]>({x}) _e = Sin(_t) _y = Transpose<perm = [1, 0, 2]>(_e)",
    "_r = Reshape({x}, [0, 0, 2, 3]) _e = Softmax(_r) _y = Reshape(_e, [0, 0, 6])",
    "_r = Reshape({x}, [0, -1, 3, 2]) _e = Cos(_r) _s = Shape({z}) _y = Reshape(_e, _s)",
    "_r = Reshape({x}, [-1, 6]) _g = Gemm<transB = 1>(_r, {matrix}, {vector}) _s = Shape({x}) _y = Reshape(_g, _s)",
    "_r = Flatten<axis = 2>({x}) _g = Sin(_r) _s = Shape(x) _y = Reshape<allowzero = 1>(_g, _s)",
    "_k = Transpose<perm = [0, 2, 1]>({z}) _s = MatMul({x}, _k) _p = Softmax(_s) _y = MatMul(_p, {z})",
    "_k = Transpose<perm = [0, 2, 1]>({z}) _s = MatMul({x}, _k) _p = Trilu<upper = 0>(_s) _y = MatMul(_p, {z})",
    "_s = Shape({x}) _e = Expand({vector}, _s) _y = Max(_e, {z})",
    "_a, _b = Split<axis = 2, num_outputs = 2>({x}) _n = Neg(_b) _y = Concat<axis = 2>(_n, _a)",
    "_w = MatMul({x}, {wide}) _a, _b = Split<axis = 2, num_outputs = 2>(_w) _c = CumSum(_b, one) _y = Add(_a, _c)",
    "_t = Transpose<perm = [0, 2, 1]>({x}) _c = Conv(_t, {kernel}, {vector}) _y = Transpose<perm = [0, 2, 1]>(_c)",
    "_y = Add({x}, other)",
    "_y = Slice({x}, [-1], [-9223372036854775807], [1], [-1])",
]


def random_reader(rng, x, length):
    axis = rng.choice([1, 1, 1, 2, 0])
    if (kind := rng.randrange(5)) == 0:
        return f"_y = Gather<axis = {axis}>({x}, {rng.choice(['zero', 'one', 'minus'])})"
    if kind == 1:
        return f"_y = Gather<axis = {axis}>({x}, {[rng.randint(-2, 1), rng.randint(-2, 1)]})"
    if kind == 2:
        return f"_a, _y, _b = Split<axis = 2>({x}, [1, 2, 3])"
    if kind == 3 and length == "n":
        return f"_n = Shape<start = 1, end = 2>({x}) _i = Sub(_n, [{rng.randint(1, 3)}]) _y = Slice({x}, _i, _n, [1])"
    axes = rng.sample(range(3), rng.randint(1, 2))
    spans = [rng.choice([(0, 1), (0, 2), (1, 3), (2, 5), (-1, END), (-3, -1), (-2, 4), (1, END)]) for _ in axes]
    starts, ends = map(list, zip(*spans))
    return f"_y = Slice({x}, {starts}, {ends}, {axes}, {[rng.choice([1, 1, 2]) for _ in axes]})"


def random_model(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    length, names, lines = rng.choice(["n", "n", "5"]), ["x"], []
    arrays = {"zero": np.array(0), "one": np.array(1), "minus": np.array(-1)}

    def stored(array):
        arrays[name := f"c{len(arrays)}"] = array
        return name

    def weight(*shape):
        return stored(numbers.standard_normal(shape, "f") / 2)

    def add(text):
        """Lists among a node's inputs become constants."""
        head, *calls = re.split(r"(\([^()]*\))", re.sub(r"\b_", f"t{len(lines)}", text))
        listed = lambda found: stored(np.array(json.loads(found[0]), np.int64))  # noqa: E731
        lines.append(head + "".join(re.sub(r"\[.*?\]", listed, x) if x.startswith("(") else x for x in calls))
        return f"t{len(lines) - 1}y"

    arrays["shared"] = numbers.standard_normal((6, 6), "f") / 2
    for _ in range(rng.randint(1, 6)):
        weights = {"vector": weight(6), "matrix": weight(6, 6), "wide": weight(6, 12), "kernel": weight(6, 6, 1)}
        names.append(add(rng.choice(STEPS).format(x=names[-1], z=rng.choice(names), axis=rng.randrange(3), **weights)))
    read = [names[-1], *rng.choices(names[-3:], k=rng.choice([0, 0, 1, 2]))]
    outputs = [add(random_reader(rng, name, length)) for name in read] + names[1:2] * (rng.random() < 0.2)
    inputs = f"float[b,{length},6] x, float[m,6] other"
    proto = model(f"({inputs}) => ({', '.join(outputs)}) {{ {' '.join(lines)} }}", 18)
    used = {name for node in proto.graph.node for name in node.input}
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in arrays.items() if name in used)
    return proto, length


def is_cut_rightly(seed):
    """False where nothing was cut."""
    proto, length = random_model(seed)
    result = sw.optimize(proto, "UnreadElements")
    if not result.applied:
        return False
    assert result.applied["UnreadElements"] < 8, "it cuts the same rows again and again"
    before, after, rng = outputs_of(proto), outputs_of(result.model), np.random.default_rng(seed)
    for b, n in itertools.product([0, 1, 2, 3], [0, 1, 2, 3, 6] if length == "n" else [5]):
        for m in {1, n, n + 1}:
            feeds = {"x": rng.standard_normal((b, n, 6), "f"), "other": rng.standard_normal((m, 6), "f")}
            if (expected := outcome(before, feeds)) is not None:
                assert_same(expected, after(feeds), 1e-3)
            elif b and n:
                assert outcome(after, feeds) is None, (seed, b, n, m)
    return True


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_graphs(first):
    assert sum(map(is_cut_rightly, range(first, first + 50))) >= 15


def test_long_run(long_run_seeds):
    for seed in long_run_seeds:
        is_cut_rightly(seed)
