"""The verdict for onnxruntime, against the resident memory of a process that runs the model."""

import subprocess
import sys

import onnx
import pytest

import shapewise as sw
from shapewise.analysis.fitting import largest_by_trial
from shapewise.analysis.replayed import Replayed
from shapewise.dims import symbol
from shapewise.runtime.measuring import measured

from support.models import model
from support.tiling import with_weights

MIB = 2**20
BUDGET = 160 * MIB

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

MODELS = {
    "a tiny output": ("(float[n,256] x) => (y) { a = Exp(x) b = Relu(a) y = ReduceSum(b) }", {}),
    "convolutions": (
        """(float[1,3,n,256] x) => (y) { a = Conv<pads=[1,1,1,1]>(x, v) b = Relu(a)
            c = ConvTranspose<strides=[2,2]>(b, w) y = ArgMax<axis=1>(c) }""",
        {"v": (32, 3, 3, 3), "w": (32, 8, 2, 2)},
    ),
    "recurrent": (
        '(float[n,16,8] x) => (y) { a = LSTM<hidden_size=16, direction="bidirectional">(x, w, r) y = Tanh(a) }',
        {"w": (2, 64, 8), "r": (2, 64, 16)},
    ),
    "a GRU with a large batch": (
        "(float[1,n,8] x) => (y) { y = GRU<hidden_size=16, linear_before_reset=1>(x, w, r, b) }",
        {"w": (1, 48, 8), "r": (1, 48, 16), "b": (1, 96)},
    ),
    "a resampled signal": (
        '(float[1,2,n] x) => (y) <float[3] s = {1, 1, 4}> { y = Resize<mode="linear">(x, "", s) }',
        {},
    ),
    "float16": ("(float16[n,256] x) => (y) { a = Sin(x) b = Mul(a, x) y = Add(a, b) }", {}),
    "quantised": (
        """(float[n,64] x) => (y) { q, s, z = DynamicQuantizeLinear(x) k = Cast<to=3>(w)
            p = MatMulInteger(q, k, z) f = Cast<to=1>(p) y = Mul(f, s) }""",
        {"w": (64, 256)},
    ),
    "Scan": (
        """(float[6,n,256] x) => (y) { y = Scan<num_scan_inputs=1, body = b (float[n,256] r) => (float[n,256] s) {
            t = Concat<axis=1>(r, r, r, r) u = Sin(t) s = MatMul(u, w) }>(x) }""",
        {"w": (1024, 256)},
    ),
    "Loop": (
        """(float[n,256] x) => (y, z) <int64 times = {12}> {
            y, z = Loop<body = b (int64 i, bool go, float[n,256] r) => (bool on, float[n,256] s, float[n,256] t) {
            on = Identity(go) t = Sin(r) s = Add(t, r) }>(times, "", x) }""",
        {},
    ),
    "a Loop whose states grow": (
        """(float[n,1024] x) => (y) <int64 times = {100}> { a, b, c, d = Loop<body = b (
            int64 i, bool go, float[?,?] p, float[?,?] q, float[?,?] r, float[?,?] s) => (bool on, t, u, v, w) {
            on = Identity(go) t = Concat<axis=0>(p, x) u = Concat<axis=0>(q, x) v = Concat<axis=0>(r, x)
            w = Concat<axis=0>(s, x) }>(times, "", x, x, x, x) y = ReduceMax(a) }""",
        {},
    ),
    "If": (
        """(float[n,256] x) => (y) <float low = {-9}> { m = ReduceMax<keepdims=0>(x) c = Greater(m, low)
            y = If<then_branch = t () => (float[n,256] p) { a = Sin(x) b = Cos(a) p = Add(a, b) },
                   else_branch = e () => (float[n,256] q) { q = Neg(x) }>(c) }""",
        {},
    ),
}


def taken(sized):
    session, loading, rise = measured(sized.inner)
    return max(loading, session + rise)


@on_linux
@pytest.mark.parametrize("name", MODELS)
def test_the_process_takes_most_of_the_budget_and_no_more(name):
    text, weights = MODELS[name]
    analysis = sw.analyze(with_weights(text, 17, **weights))
    assert BUDGET / 2 <= taken(analysis.at(n=analysis.largest("n", BUDGET))) <= BUDGET


KEEPING = """
import re, sys, numpy, onnxruntime
def resident(field): return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
before = resident("VmRSS")
session, x = onnxruntime.InferenceSession(sys.argv[1]), numpy.ones((int(sys.argv[2]), 4), "f")
for _ in range(3):
    y = session.run(None, {"x": x})
print(resident("VmHWM") - before)
"""


@on_linux
def test_the_budget_holds_where_outputs_are_kept_during_the_next_run(tmp_path):
    onnx.save(with_weights("(float[n,4] x) => (y) { y = MatMul(x, w) }", 17, w=(4, 1024)), path := tmp_path / "m.onnx")
    largest = sw.analyze(path).largest("n", BUDGET)
    kept = int(subprocess.check_output([sys.executable, "-c", KEEPING, path, str(largest)]))
    assert max(BUDGET / 2, 2 * largest * 4096) < kept <= BUDGET


SERVING = """
import re, sys, numpy, onnxruntime
def resident(field): return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
before = resident("VmRSS")
session = onnxruntime.InferenceSession(sys.argv[1])
for n in map(int, sys.argv[2:]):
    for _ in range(2):
        y = session.run(None, {each.name: numpy.ones((n, 4), "f") for each in session.get_inputs()})
print(resident("VmHWM") - before)
"""


@on_linux
@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("(float[n,4] x) => (y) { a = MatMul(x, w) y = ReduceSum(a) }", range(500, 9001, 500)),
        ("(float[n,4] x) => (y) { y = MatMul(x, w) }", range(500, 9001, 500)),
        # The two inputs give every size the same key, so the second size holds the first one's block.
        ("(float[n,4] x, float[n,4] z) => (y) { s = Add(x, z) a = MatMul(s, w) y = ReduceSum(a) }", (9000, 8999)),
    ],
    ids=["rising", "rising with outputs", "the block of another size"],
)
def test_a_range_holds_for_one_session_that_runs_many_sizes(text, sizes, tmp_path):
    onnx.save(with_weights(text, 17, w=(4, 1024)), path := tmp_path / "m.onnx")
    served = int(subprocess.check_output([sys.executable, "-c", SERVING, path, *map(str, sizes)]))
    fit = sw.analyze(path).at(n="1..9000").fit("1GiB")
    assert 2 * 9000 * 4096 < served <= fit.needed < 2.5 * served
    assert fit.runtime.at_most == fit.needed


@on_linux
def test_weights_in_a_body_are_copied():
    names = [f"w{at}" for at in range(24)]
    products = " ".join(f"t{at + 1} = MatMul(t{at}, {name})" for at, name in enumerate(names))
    body = f"b (float[1,512] t0) => (float[1,512] t24) {{ {products} }}"
    proto = model(f"(float[2,1,512] x) => (y) {{ y = Scan<body = {body}, num_scan_inputs=1>(x) }}", 17)
    weights = with_weights("() => () {}", **dict.fromkeys(names, (512, 512))).graph.initializer
    proto.graph.node[0].attribute[0].g.initializer.extend(weights)
    analysis = sw.analyze(proto)
    assert analysis.fit("1GiB").needed / 2 <= taken(analysis) <= analysis.fit("1GiB").needed


@pytest.mark.parametrize("budget", ["48MiB", "100MiB", "1GiB"])
def test_the_sizes_below_the_largest_fit_too(budget):
    text, weights = MODELS["convolutions"]
    analysis = sw.analyze(with_weights(text, 17, **weights))
    largest = analysis.largest("n", budget)
    assert all(analysis.at(n=n).fit(budget).fits for n in range(largest, 0, -(largest // 16 + 1)))
    assert not analysis.at(n=range(1, 2 * largest)).fit(budget).fits


@pytest.mark.parametrize(
    ("fits", "largest"),
    [
        (lambda n: n <= 1000, 1000),
        (lambda n: n <= 1000 and n not in range(900, 940), 1000),
        (lambda n: n <= 700 or (n <= 1303 and n % 4 == 0), 1300),
    ],
)
def test_the_search_finds_the_largest_size_that_fits(fits, largest):
    assert largest_by_trial("n", symbol("n"), symbol("n"), 1000, [], lambda _: True, fits) == largest


def test_a_range_finds_a_short_period():
    ranged = sw.analyze(model("(float[n] x) => (y) { y = Sin(x) }")).at(n="1..640").inner
    figure = Replayed(lambda each: each.peak_memory * (1 + (each.sizes["n"] % 4 == 1)), lambda x: x.peak_memory)
    assert ranged.worst(figure).sizes == {"n": 637}


@pytest.mark.parametrize(("sizes", "bump"), [("1..40", range(7, 8)), ("1..1000", range(900, 940))])
def test_a_range_finds_a_size_that_takes_more_than_its_top(sizes, bump):
    ranged = sw.analyze(model("(float[n] x) => (y) { y = Sin(x) }")).at(n=sizes).inner
    figure = Replayed(lambda each: 10**6 if each.sizes["n"] in bump else each.peak_memory, lambda x: x.peak_memory)
    worst = ranged.worst(figure)
    assert worst.value == 10**6 and worst.sizes["n"] in bump
