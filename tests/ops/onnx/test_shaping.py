import itertools

import numpy as np
import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees, grid

WITH_EMPTY = (0, 1, 2, 3, 4, 7)
BIG = 2**63 - 1


def ints(**lists):
    return "<" + ", ".join(f"int64[{len(v)}] {k} = {{{', '.join(map(str, v))}}}" for k, v in lists.items()) + ">"


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slice_with_constant_bounds(step):
    for start, end in itertools.product([0, 2, -1, -3, BIG, -BIG], [0, 3, -2, -5, BIG, 2**31 - 1, -BIG]):
        text = f"(float[N] x) => (y) {ints(a=[start], b=[end], c=[0], d=[step])} {{ y = Slice(x, a, b, c, d) }}"
        agrees(text, grid("N", WITH_EMPTY))


@pytest.mark.parametrize("step", [1, 2, -1])
def test_slice_with_bounds_of_open_sign(step):
    text = f"""(float[N] x, float[A] p, float[B] q) => (y) {ints(three=[3], c=[0], d=[step])} {{
        s = Shape(p) a = Sub(s, three) t = Shape(q) b = Sub(three, t) y = Slice(x, a, b, c, d) }}"""
    agrees(text)


@pytest.mark.parametrize(
    ("target", "allowzero"),
    [
        ([0, -1], 0),
        ([-1, 4], 0),
        ([0, 0, -1, 2], 0),
        ([6, -1], 0),
        ([2, 3, 6], 0),
        ([0, -1], 1),
        ([-1], 1),
        ([0, 6], 1),
    ],
)
def test_reshape_to_a_constant(target, allowzero):
    text = f"(float[N,M,6] x) => (y) {ints(t=target)} {{ y = Reshape<allowzero = {allowzero}>(x, t) }}"
    sizes = grid("NM", WITH_EMPTY)
    if allowzero and 0 in target:  # it runs on empty inputs alone
        with pytest.raises(sw.ShapeError):
            sw.analyze(model(text))
    else:
        agrees(text, sizes)


@pytest.mark.parametrize("allowzero", [0, 1])
@pytest.mark.parametrize("target", ["one, n, rest", "n, rest", "n, m", "m, n", "rest, n", "one, n, m"])
def test_reshape_by_a_size_that_may_be_zero(target, allowzero):
    agrees(f"""(float[N,M] x) => (y) {ints(one=[1], rest=[-1], end=[BIG])} {{
        tail = Slice(x, one, end) n = Shape<end = 1>(tail) m = Shape<start = 1>(tail)
        t = Concat<axis = 0>({target}) y = Reshape<allowzero = {allowzero}>(tail, t) }}""")


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Flatten<axis = 0>(x)",
        "y = Flatten<axis = -1>(x)",
        "y = Flatten<axis = 3>(x)",
        "y = Squeeze(x, last)",
        "y = Unsqueeze(x, pair)",
        "y = Transpose(x)",
        "t = Transpose<perm = [2, 1, 0]>(x) y = Concat<axis = 1>(x, t)",
        "a, b, y = Split<axis = -1, num_outputs = 3>(x)",
        "a, y = Split<axis = 0>(x, sizes)",
        "y = Expand(x, sizes)",
        "s = Shape(x) y = Tile(x, s)",
        "y = Gather<axis = 2>(x, pair)",
        "n = Size(x) y = Range(n, three, down)",
        "n = Size(x) y = Range(three, n, three)",
        "s = Shape<start = -1>(x) n = Squeeze(s) r = Range(zero, n, one) y = Gather(x, r)",
        "s = Shape(x) y = ConstantOfShape<value = int64[1] {7}>(s) z = ReduceSum<keepdims = 0>(y)",
        "y = ReduceMean<keepdims = 0>(x, last)",
        "y = ReduceL2<noop_with_empty_axes = 1>(x)",
        "y = ArgMax<axis = -1, keepdims = 0>(x)",
        "s = Shape(x) y = CumSum<exclusive = 1, reverse = 1>(s, zero)",
        "t = Transpose<perm = [1, 2, 0]>(x) y = MatMul(x, t)",
        "v = ReduceSum<keepdims = 0>(x, first_two) a = MatMul(x, v) y = MatMul(v, v)",
        "m = Flatten(x) v = ReduceSum<keepdims = 0>(x, first_two) y = Gemm<transB = 1>(m, m, v)",
    ],
)
def test_shapes_agree_with_onnxruntime(nodes):
    constants = ints(last=[-1], pair=[1, -2], sizes=[1, 2], first_two=[0, 1])[:-1]
    scalars = "int64 zero = {0}, int64 one = {1}, int64 three = {3}, int64 down = {-2}"
    agrees(f"(float[N,2,M] x) => (y) {constants}, {scalars}> {{ {nodes} }}")


@pytest.mark.parametrize(
    "node",
    [
        "y = Slice<starts = [1], ends = [-1], axes = [1]>(x)",
        "y = Unsqueeze<axes = [0, 3]>(x)",
        "y = Squeeze<axes = [0]>(x)",
        "a, y = Split<axis = 1, split = [1, 2]>(x)",
        "a, y = Split<axis = 1>(x)",
        "y = ReduceSum<axes = [1], keepdims = 0>(x)",
        "y = Clip<min = 0.0>(x)",
    ],
)
def test_attributes_that_later_became_inputs(node):
    agrees(f"(float[N,M] x) => (y) {{ {node} }}", opset=9)


@pytest.mark.parametrize(
    ("nodes", "unknowns"),
    [
        ("y = Slice(x, zero, n)", 1),
        ("t = Concat<axis = 0>(n, rest) y = Reshape(x, t)", 1),
        ("m = Sub(four, n) t = Concat<axis = 0>(n, m) a, y = Split<axis = 1>(x, t)", 1),
        (
            "t = Concat<axis = 0>(n, four) a = ConstantOfShape(t) k = Squeeze(n) o = Squeeze(zero) y = Range(o, k, unit)",
            1,
        ),
        ("t = Concat<axis = 0>(n, n) a = ConstantOfShape(n) y = Tile(x, t)", 1),
        ("u = Unsqueeze(x, zero) t = Concat<axis = 0>(n, one, four) y = Expand(u, t)", 1),
    ],
)
def test_sizes_that_depend_on_the_data(nodes, unknowns):
    constants = ints(zero=[0], one=[1], rest=[-1], four=[4])[:-1] + ", int64 unit = {1}>"
    text = f"(float[N,4] x, int64[1] n) => (y) {constants} {{ {nodes} }}"
    agrees(text, values={"n": np.array([2])}, unknowns=unknowns)


def test_an_open_rank_is_a_gap_until_sizes_settle_it():
    analysis = sw.analyze(model("(float[N,1,3] x) => (y) { s = Squeeze(x) t = Transpose(s) y = Relu(t) }"))
    assert analysis.shape("y") is None
    assert [gap.node for gap in analysis.gaps] == ["s"]
    assert analysis.at(N=1).shape("y") == (3,)
    assert analysis.at(N=2).shape("y") == (3, 2)
