"""The model of onnxruntime's allocators and kernels, against hand arithmetic."""

import pytest

import shapewise as sw
from shapewise.memory.onnxruntime.arena import live_bytes, pattern_bytes, resident_bytes
from shapewise.memory.onnxruntime.rounding import replays_of
from shapewise.memory.onnxruntime.runs import requests_of

from support.tiling import with_weights

KIB, MIB = 2**10, 2**20


def requests(text):
    """`a3 b1 a` takes 3 MiB and 1 MiB, and frees the first."""
    return [(word[0], int(float(word[1:] or 0) * MIB)) for word in text.split()]


@pytest.mark.parametrize(
    ("text", "touched", "regions"),
    [
        ("a3", 3, 4),
        ("a3 a b4", 4, 4),  # a freed chunk serves again
        ("a3 a b5", 8, 4 + 8),  # but regions never merge
        ("a3 b1", 4, 4 + 4),  # a chunk is not split for less than half of it
        ("a8 a b2 c2 d4", 8, 8),
        ("a8 a b2 c2 d4 b c e4", 8, 8),  # free neighbours merge
        ("a8 a b2 c2 d4 b d e5", 13, 8 + 8),
        ("a1 b1 c1 d1", 4, 1 + 2 + 4),  # each region is twice the last
    ],
)
def test_the_arena_keeps_the_pages_that_it_has_touched(text, touched, regions):
    assert resident_bytes(requests(text)) == touched * MIB + regions * MIB // 32


def test_a_tiny_request_can_open_a_region_that_a_large_one_then_takes():
    tiny = requests("a24 b0.25 a b c24")
    assert resident_bytes(tiny) == (24 + 24 + 2) * MIB
    assert resident_bytes(tiny, ascends_below=64 * MIB) == (24 + 0.25 + 2) * MIB


@pytest.mark.parametrize(
    ("text", "live", "block"), [("a2 b1 a c2", 3, 3), ("a2 b1 a c3", 4, 6), ("a1 b2 b c3", 4, 4), ("", 0, 0)]
)
def test_a_pattern_fills_gaps_in_the_order_of_the_requests(text, live, block):
    assert (live_bytes(requests(text)), pattern_bytes(requests(text))) == (live * MIB, block * MIB)


def test_the_safe_figure_covers_every_smaller_size():
    """The block of the second run fits in the first run's region at some sizes, and takes its own at others."""
    runs = [requests(f"a{4 * n} b{n} a b c{5 * n} c") for n in range(8, 70)]
    taken = [resident_bytes(each) for each in runs]
    assert taken != sorted(taken)
    replays = [replays_of(tuple(each))[0] for each in runs]
    assert all(max(taken[: at + 1]) <= each.safe_bytes(9 / 8) for at, each in enumerate(replays))
    assert all(each.safe_bytes(9 / 8) <= 1.01 * each.worst_bytes(9 / 8) for each in replays)


def test_orders_that_start_alike_are_replayed_as_each_is_alone():
    start = ("a", 3 * MIB), ("b", 5 * MIB), ("a", 0)
    dropped, kept = (*start, ("b", 0), ("c", 5 * MIB), ("c", 0)), (*start, ("c", 5 * MIB), ("b", 0), ("c", 0))
    assert replays_of(dropped, kept) == [*replays_of(dropped), *replays_of(kept)]
    assert replays_of(dropped) != replays_of(kept)


def footprint(text, sizes=None, **weights):
    proto = with_weights(text, 17, **weights)
    return sw.analyze(proto).at(sizes or {}).memory(runtime="onnxruntime").runtime


# In KiB: the inputs, and the most that one run has allocated at once.
LIVE = {
    "an activation overwrites": ("(float[256,256] x) => (y) { a = Sin(x) b = Relu(a) y = Shape(b) }", {}, 256, 256),
    "most kernels do not": ("(float[256,256] x) => (y) { a = Sin(x) b = Cos(a) y = Shape(b) }", {}, 256, 512),
    "an output is copied, even by a view": ("(float[256,256] x) => (y) { a = Sin(x) y = Flatten(a) }", {}, 256, 512),
    "float16 runs in float": ("(float16[256,256] x) => (y) { y = Sin(x) }", {}, 128, 512),
    "Softmax transposes there and back": ("(float[256,256] x) => (y) { y = Softmax<axis=0>(x) }", {}, 256, 768),
    "an LSTM has four gates for each step": (
        "(float[256,4,8] x) => (y) { y = LSTM<hidden_size=16>(x, w, r) }",
        {"w": (1, 64, 8), "r": (1, 64, 16)},
        32,
        64 + 4 * 64 + 5 / 4,  # and five states
    ),
    "a GRU has three": (
        "(float[256,4,8] x) => (y) { y = GRU<hidden_size=16>(x, w, r) }",
        {"w": (1, 48, 8), "r": (1, 48, 16)},
        32,
        64 + 3 * 64 + 7 / 4,
    ),
    "ConvTranspose has a column for each position": (
        "(float[1,4,1024] x) => (y) { y = ConvTranspose<strides=[2], pads=[1,1]>(x, w) }",
        {"w": (4, 8, 4)},
        16,
        64 + 8 * 4 * 4,
    ),
    "a convolution's result leaves the blocked layout": (
        "(float[1,3,32,32] x) => (y) { y = Conv<pads=[1,1,1,1]>(x, w) }",
        {"w": (32, 3, 3, 3)},
        12,
        2 * 128,
    ),
    "a Scan holds its output and one iteration": (
        """(float[64,1024] x) => (y) {
            y = Scan<num_scan_inputs=1, body = b (float[1024] r) => (float[1024] s) { t = Sin(r) s = Cos(t) }>(x) }""",
        {},
        256,
        256 + 4,
    ),
}


@pytest.mark.parametrize("name", LIVE)
def test_what_a_run_allocates(name):
    text, weights, inputs, peak = LIVE[name]
    assert footprint(text, **weights).rise_low // KIB == int(inputs + peak)


def test_a_scan_allocates_an_output_of_unknown_shape_in_its_first_iteration():
    text = """(float[8,n] x) => (y) {
        y = Scan<num_scan_inputs=1, body = b (float[n] r) => (float[n] s) { t = Sin(r) s = Cos(t) }>(x) }"""
    inner = sw.analyze(with_weights(text)).at(n=1024).inner
    schedule = inner.derivation.process(inner.narrowing.general).schedules[0]
    assert [nbytes // KIB for _, nbytes in requests_of(schedule, inner.figure)[:3]] == [4, 8 * 4, 0]


def test_a_lone_float16_gather_casts_all_its_input():
    text = "(float16[256,256] x, int64[1] at) => (y) { i = Abs(at) a = Gather(x, i) y = Sin(a) }"
    assert footprint(text).rise_low // KIB == 128 + 256 + 1


def test_index_tables_come_on_top_of_the_arena():
    """A nearest Resize has 8 bytes for each place of its output, which is twice a signal of one channel.

    The table of the last run may still be in the heap.
    """
    found = footprint('(float[1,1,1024] x) => (y) <float[3] s = {1, 1, 1024}> { y = Resize(x, "", s) }')
    assert found.rise // MIB == 4 + 2 * 8


def test_packing_leaves_a_small_weight_in_the_heap():
    text = "(float[1,512] x) => (y) {{ y = {}(x, w) }}"
    added, packed = (footprint(text.format(op), w=(512, 512)).session for op in ("Add", "MatMul"))
    assert packed - added == MIB


def test_the_figures_are_in_order_and_a_formula_covers_them():
    text = "(float[n,256] x) => (y) { a = Sin(x) b = Cos(a) y = Add(a, b) }"
    formula = footprint(text).rise_high
    for n in (1, 1000, 24_576, 100_000):
        found = footprint(text, sizes={"n": n})
        assert found.rise_low <= found.rise <= found.rise_with_outputs_dropped <= found.rise_high
        assert found.rise_without_pattern <= found.rise_high <= formula.at(n=n)
