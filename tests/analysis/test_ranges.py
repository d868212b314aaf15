"""Ranges of sizes, against onnxruntime and against each size in turn."""

import itertools
import random

import numpy as np
import onnx
import pytest

import shapewise as sw
from shapewise.analysis.ranges.greatest import greatest
from shapewise.analysis.ranges.zeros import TAKE_EMPTY_INPUTS
from shapewise.dims import maximum, symbol

from support.cli import DECODER, refusal, run, run_json, saved
from support.graphs import random_graph
from support.models import model
from support.runtime import feeds, is_refusal, session

# It makes 100 floats for each element that is missing to the next multiple of 16.
PADDING = """(float[b,n] x) => (y) <int64[1] block = {16}, int64[1] width = {100}> {
    n = Shape<start = 1>(x) over = Mod(n, block) missing = Sub(block, over) b = Shape<end = 1>(x)
    size = Concat<axis = 0>(b, missing, width) y = ConstantOfShape(size) }"""
# Up to 100 it takes an outer product, and beyond that a copy.
SHORT_IS_SQUARE = """(float[n] x) => (y) <int64 most = {100}> { n = Size(x) short = LessOrEqual(n, most)
    y = If(short) <
        then_branch = t () => (a) { o = Einsum<equation = "i,j->ij">(x, x) a = Einsum<equation = "ij->i">(o) },
        else_branch = e () => (c) { c = Neg(x) }> }"""
PAIRS = "(float[n] x) => (y) <int64[2] s = {-1, 2}> { y = Reshape(x, s) }"
SUM = "(float[n] x, float[m] z) => (y) { y = Add(x, z) }"
TENTH = "(float[n] x) => (y) <int64 i = {9}> { y = Gather(x, i) }"
LOOKUP = """(float[n] x) => (y) <int64[6] order = {0, 1, 2, 1, 7, 0}, float[3] table = {1, 2, 3}, int64[1] zero = {0}> {
    n = Shape(x) first = Slice(order, zero, n) y = Gather(table, first) }"""
# It makes 1000 floats for each element past the last square, which no formula follows.
PAST_A_SQUARE = """(float[n] x) => (y) <int64[1] k = {1000}> { n = Shape(x) f = Cast<to = 1>(n) r = Sqrt(f)
    root = Cast<to = 7>(r) square = Mul(root, root) over = Sub(n, square) size = Mul(over, k)
    y = ConstantOfShape(size) }"""
# At some sizes, float32 rounds the resized length down to 223.
RESIZED = """(float[n] x, float[224] w) => (y) <float[1] wanted = {224}> { n = Shape(x) f = Cast<to = 1>(n)
    scale = Div(wanted, f) a = Resize(x, "", scale) y = Add(a, w) }"""
# Its output is greatest at n=155, and the peak ties there with n=156.
HUMP = """(float[n,64] x) => (y) <int64[1] k = {310}, int64[1] one = {1}> { n = Shape<end = 1>(x) m = Sub(k, n)
    times = Concat<axis = 0>(one, m) y = Tile(x, times) }"""
FIGURES = ("macs", "flops", "traffic", "peak_memory")


def points(ranges):
    return [dict(zip(ranges, sizes)) for sizes in itertools.product(*ranges.values())]


def outputs_in_onnxruntime(text, ranges):
    """For each size, the first output's shape, or None where it is refused."""
    runner, analysis = session(model(text)), sw.analyze(model(text))
    for sizes in points(ranges):
        try:
            yield sizes, runner.run(["y"], feeds(analysis, sizes))[0].shape
        except Exception as error:
            if not is_refusal(error):
                raise
            yield sizes, None


@pytest.mark.parametrize(
    ("text", "ranges"),
    [
        (PAIRS, {"n": range(2, 9)}),
        (PAIRS, {"n": range(2, 99, 2)}),
        (PAIRS, {"n": range(2, 99, 3)}),
        (TENTH, {"n": range(9, 99)}),
        (TENTH, {"n": range(10, 99)}),
        (SUM, {"n": range(1, 3), "m": range(1, 3)}),
        (SUM, {"n": range(1, 4), "m": range(1, 3)}),
        (SUM, {"n": range(2), "m": range(1, 3)}),
        (LOOKUP, {"n": range(5)}),
        (LOOKUP, {"n": range(200)}),
        (PADDING, {"b": range(3), "n": range(3, 40)}),
        (SHORT_IS_SQUARE, {"n": range(1, 200)}),
        (PAST_A_SQUARE, {"n": range(20, 301)}),
        (RESIZED, {"n": range(1, 301)}),
    ],
)
def test_onnxruntime_agrees_on_what_runs_and_on_the_longest_axes(text, ranges):
    found = list(outputs_in_onnxruntime(text, ranges))
    if failing := [sizes for sizes, shape in found if shape is None]:
        with pytest.raises(sw.ShapeError, match="not every size in") as error:
            sw.analyze(model(text)).at(ranges)
        assert error.value.sizes in failing and error.value.node
    else:
        ranged = sw.analyze(model(text)).at(ranges)
        assert ranged.to_dict()["is_proved"]
        assert ranged.shape("y") == tuple(map(max, zip(*(shape for _, shape in found))))


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_agree_with_each_size_in_turn(seed):
    graph = random_graph(rng := random.Random(seed))
    analysis = sw.analyze(graph.model)
    sizes = {name: graph.sizes[name] for name in analysis.symbols}
    ranges = {name: range(max(sizes[name] - rng.choice((0, 2)), 0), sizes[name] + 4) for name in analysis.symbols[:1]}
    try:
        each = [analysis.at(sizes | point) for point in points(ranges)]
    except sw.ShapeError:
        with pytest.raises(sw.ShapeError, match="not every size"):
            analysis.at(sizes | ranges)
        return
    for key in FIGURES:
        if all(isinstance(getattr(one, key), int) for one in each):
            assert getattr(analysis.at(sizes | ranges), key) == max(getattr(one, key) for one in each)


def test_the_worst_case_need_not_be_at_the_top(tmp_path):
    analysis = sw.analyze(model(PADDING)).at(b=1)
    peaks = {n: analysis.at(n=n).peak_memory for n in range(1, 61)}
    assert analysis.at(n="1..60").worst("peak_memory") == (max(peaks.values()), {"n": 48}, True)
    assert analysis.at(n="1..1_000_000_007").worst("peak_memory").sizes == {"n": 10**9}
    assert analysis.at(n="1..60").nodes[-1].peak_memory == analysis.at(n=48).nodes[-1].peak_memory
    words = saved(tmp_path, PADDING), "--at", "b=1,n=1..60"
    assert f"Peak memory: the worst case, {peaks[48]:,}, is at n=48." in run(*words).lines
    assert "Memory at n=48" in run("memory", *words).lines
    assert "[1,16,100]" in run("show", *words).out
    for command in ("summary", "cost", "memory"):
        document = run_json(command, *words)
        assert (document["peak_memory"], document["sizes"]) == (peaks[48], {"b": 1, "n": "1..60"})


def test_each_branch_counts_only_where_it_runs():
    analysis = sw.analyze(model(SHORT_IS_SQUARE))
    assert analysis.at(n="1..2000").worst("peak_memory") == (analysis.at(n=100).peak_memory, {"n": 100}, True)
    assert analysis.at(n="1..9999").peak_memory == analysis.at(n=9999).peak_memory < 4 * 9999**2


def test_a_free_symbol_leaves_a_formula_or_an_upper_bound(tmp_path):
    decoder = sw.analyze(DECODER)
    assert decoder.at(seq="1..256").worst("flops") == (decoder.at(seq=256).flops, {"seq": 256}, True)
    assert "Every size in the range runs, provided that past+seq <= 512." in run(DECODER, "--at=seq=1..256").lines
    assert "At seq=512," in refusal(DECODER, "--at=seq=1..4096", status=1)  # a free past is at least 1
    padding = sw.analyze(model(PADDING))
    bound = padding.at(n="1..999").worst("peak_memory")
    assert not bound.is_exact and sw.evaluate(bound.value, b=3) >= padding.at(b=3, n=992).peak_memory
    assert "is an upper bound" in " ".join(run(saved(tmp_path, PADDING), "--at=n=1..999").lines)


def test_what_the_formulas_may_miss_is_not_called_proved(tmp_path):
    path = saved(tmp_path, "(float[n] x) => (float[n] y) { y = Mystery(x) }")
    assert run_json(path, "--at=n=1..999")["is_proved"] is False
    assert "in the range runs" not in run(path, "--at=n=1..999").out


def test_a_size_without_a_formula_is_found_by_trying_each():
    ranged = sw.analyze(model(PAST_A_SQUARE)).at(n="20..300")
    assert ranged.worst("peak_memory") == (4 * (288 + 32_000) + 8, {"n": 288}, True)
    assert ranged.fit("1GiB").fits and not ranged.fit(100_000, runtime="arena").fits


def test_a_worst_case_that_nothing_bounds_is_unknown(tmp_path):
    words = saved(tmp_path, PAST_A_SQUARE), "--at=n=20..99999"
    assert any(line.startswith("Peak memory at least") for line in run(*words).lines)
    for command in ("summary", "memory", "cost"):
        screen = " ".join(run(command, *words).lines)
        assert "the worst case is unknown" in screen and "upper bound" not in screen
    assert "each size can be tried" in refusal("fit", *words, "--memory=1GiB")


def test_a_size_that_the_search_for_the_totals_finds_to_fail_is_an_error_at_once():
    analysis = sw.analyze(model(RESIZED))
    assert analysis.at(n=1).shape("y") == analysis.at(n=2048).shape("y") == (224,)
    with pytest.raises(sw.ShapeError, match="not every size"):
        analysis.at(n="1..2048")


def test_nothing_is_claimed_of_a_kernel_with_an_empty_input(tmp_path):
    text = "(float[n,b,1] x, float[1,3,1] w) => (y) { y = GRU<hidden_size = 1>(x, w, w) }"  # onnxruntime aborts
    path = saved(tmp_path, text)
    for sizes in ("n=8,b=0..12", "n=1..8,b=0"):
        screen = run(path, "--at", sizes).out
        assert "in the range runs" not in screen and "At b=0, a runtime may still refuse" in screen
        assert run_json(path, "--at", sizes)["is_proved"] is False
    assert run_json(path, "--at=n=8,b=1..12")["is_proved"]


@pytest.mark.parametrize("op_type", sorted(TAKE_EMPTY_INPUTS))
def test_onnxruntime_runs_what_is_said_to_take_empty_inputs(op_type):
    calls = {"Cast": "<to = 7>(x)", "Concat": "<axis = 0>(x, x)", "Slice": "(x, i, i)"}
    calls |= dict.fromkeys(("Unsqueeze", "Gather"), "(x, i)") | dict.fromkeys(("Add", "Sub", "Mul", "Div"), "(x, x)")
    text = f"(float[2,n] x) => (y) <int64[1] i = {{0}}> {{ y = {op_type}{calls.get(op_type, '(x)')} }}"
    assert all(shape is not None for _, shape in outputs_in_onnxruntime(text, {"n": range(2)}))


@pytest.mark.parametrize(("last", "is_proved"), [(0, True), (3000, False)])
def test_positions_that_are_cut_from_a_stored_range(last, is_proved):
    proto = model("""(float[n] x) => (y) <int64[1] zero = {0}> {
        n = Shape(x) first = Slice(positions, zero, n) y = Gather(table, first) }""")
    stored = {"positions": np.array([*range(2000), last]), "table": np.zeros(2000, np.float32)}
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in stored.items())
    assert sw.analyze(proto).at(n="1..2000").to_dict()["is_proved"] is is_proved


@pytest.mark.parametrize("runtime", ["arena", "onnxruntime"])
def test_a_budget_holds_at_every_size(runtime):
    analysis = sw.analyze(model(PADDING))
    fit = analysis.at(n="1..60").fit("64MiB", runtime=runtime)
    each = [analysis.at(n=n).largest("b", "64MiB", runtime=runtime) for n in range(1, 61)]
    assert fit.solve == "b" and min(each) < each[-1]
    assert fit.largest == min(each) if runtime == "arena" else fit.largest < min(each)  # one session runs them all
    assert analysis.at(b=fit.largest, n="1..60").fit("64MiB", runtime=runtime).fits
    assert not analysis.at(b=fit.largest + 1, n="1..60").fit("64MiB", runtime=runtime).fits


@pytest.mark.parametrize(("runtime", "memory"), [("arena", "4MiB"), ("onnxruntime", "20MiB")])
def test_the_largest_size_lies_beyond_those_that_do_not_fit(runtime, memory, tmp_path):
    analysis = sw.analyze(model(HUMP))
    assert analysis.largest("n", memory, runtime=runtime) == 310
    assert not analysis.at(n=155).fit(memory, runtime=runtime).fits
    assert (
        "is smaller, and does not fit"
        in run("fit", saved(tmp_path, HUMP), "--memory", memory, "--runtime", runtime).out
    )


def test_the_report_starts_at_the_worst_case_and_names_the_range(tmp_path):
    page = tmp_path / "report.html"
    assert run_json("report", saved(tmp_path, HUMP), "-o", page, "--at=n=1..300")["start"] == {"n": 156}
    assert "At n=1..300," in page.read_text() and "the peak is 5.90 MiB" in page.read_text()  # 4*64*155*156 bytes


def test_a_long_verdict_keeps_its_budget(tmp_path):
    first, second = "a_rather_long_name_for_one_size", "and_as_long_a_name_for_another"
    path = saved(tmp_path, f"(float[b,{first},{second}] x) => (y) {{ y = Neg(x) }}")
    lines = run("fit", path, "--memory=1MiB", "--runtime=arena", f"--at={first}=1..16,{second}=1..16").lines
    assert "The largest b in 1.00 MiB is 512" in lines and f"throughout {first}=1..16, {second}=1..16" in " ".join(
        lines
    )


def test_a_size_that_the_data_decides_is_not_asked_for_where_its_bound_fits():
    analysis = sw.analyze(model("(float[n] x) => (y) { y = NonZero(x) }")).at(n=300)
    assert analysis.fit("1GiB").fits and analysis.fit(300 * (4 + 8), runtime="arena").fits
    with pytest.raises(sw.UsageError, match="nonzero1"):
        analysis.fit(300 * (4 + 8) - 1, runtime="arena")


def test_a_solved_size_meets_the_requirements_throughout():
    fit = sw.analyze(DECODER).at(batch=1, past="0..100").fit("8GiB")
    assert (fit.largest, fit.limited_by) == (412, ["past+seq <= 512"])
    text = "(float[n] x, float[m,0] z) => (y, w) { y = Relu(x) w = Relu(z) }"
    assert sw.analyze(model(text)).at(n="1..9").largest("m", "1GiB") is None


def test_a_total_length_follows_the_ranges():
    text = """(int64[batch,seq] input_ids, int64[batch,total] attention_mask, float[batch,past] past_x)
        => (present_x, y) { x = Cast<to = 1>(input_ids) present_x = Concat<axis = 1>(past_x, x)
        mask = Cast<to = 1>(attention_mask) both = Concat<axis = 0>(present_x, mask) y = Neg(both) }"""
    analysis = sw.analyze(model(text))
    fit = analysis.at(batch=1, seq="1..8", past="0..8").fit("1MiB", runtime="arena")
    assert (fit.solve, fit.needed) == (None, analysis.at(batch=1, seq=8, past=8, total=16).peak_memory)


def test_tiles_meet_the_budget_at_every_size():
    sizes = {"batch": 1, "past": 0}
    result = sw.optimize(DECODER, memory="600KiB", runtime="arena", at={**sizes, "seq": range(180, 201)})
    each = [result.after.at(sizes, seq=seq).fit("600KiB", runtime="arena").needed for seq in range(180, 201)]
    assert result.splitting.regions and max(each) <= result.splitting.needed <= 600 * 1024
    with pytest.raises(sw.BudgetError):  # it would fit at the top
        sw.optimize(model(PADDING), memory=2000, runtime="arena", at={"b": 1, "n": "1..63"})


def test_ranges_survive_what_ifs_and_narrow_further():
    decoder = sw.analyze(DECODER)
    ranged = decoder.at(seq="1..64", past=range(9))
    half = ranged.with_dtype("float16").at(batch=2)
    assert half.to_dict()["sizes"] == {"batch": 2, "seq": "1..64", "past": "0..8"}
    assert half.peak_memory == decoder.with_dtype("float16").at(batch=2, seq=64, past=8).peak_memory
    assert ranged.at(seq="2..8:3", past=0).to_dict()["sizes"] == {"seq": "2..8:3", "past": 0}
    with pytest.raises(sw.UsageError, match=r"within its range, seq=1\.\.64"):
        ranged.at(seq=65)


def test_diff_compares_the_worst_cases(tmp_path):
    path = saved(tmp_path, PADDING)
    document = run_json("diff", path, path, "--at=b=1,n=1..60", "--fail-above=0%")
    assert document["at"]["after"]["peak_memory"] == sw.analyze(path).at(b=1, n=48).peak_memory and document["passed"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("4096..1", "write 1..4096"),
        *((text, "two whole numbers") for text in ("1..", "..5", "1...5", "1..x", "-1..5", "1..past")),
        ("1..9:0", "step"),
        (f"1..{2**63}", "largest size"),
        ("1..3,seq=2", "given twice"),
    ],
)
def test_a_bad_range_is_refused(text, message):
    assert message in refusal(DECODER, "--at", f"seq={text}")


@pytest.mark.parametrize(
    "words",
    [
        *(["check"], ["memory", "--plan"], ["llm"], ["reshape"], ["lint", "--fix"], ["annotate", "-o", "out.onnx"]),
        *(["optimize", "--fix=batch=1..2"], ["fit", "--memory=1GB", "--solve=seq"], ["cost", "--input=input_ids=1,5"]),
    ],
    ids=" ".join,
)
def test_what_needs_one_size_refuses_a_range(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "range" in refusal(words[0], DECODER, *words[1:], "--at=seq=1..5")


def test_a_strips_length_has_a_tight_bound_over_two_ranges():
    b, n = symbol("b"), symbol("n")
    rows = b * (n - 16 * maximum(0, n // 16 - 9))  # at most 9 * 16 + 15 for each
    worst = greatest(rows, {"b": range(1, 9), "n": range(1, 8001)}, rows.at, walks=8)
    assert 8 * 159 <= worst.value <= 8 * 175


@pytest.mark.parametrize(("stride", "is_proved"), [(2, True), (3, False)])
def test_a_pool_whose_same_padding_may_be_negative_leaves_a_range_unproved(stride, is_proved, tmp_path):
    """At n=6, two windows of 2 with a stride of 3 need five elements, so the padding is -1."""
    pool = model(
        f'(float[1,2,n] x) => (y) {{ y = MaxPool<auto_pad="SAME_UPPER", kernel_shape=[2], strides=[{stride}]>(x) }}'
    )
    onnx.save(pool, path := tmp_path / "pool.onnx")
    shown = run(path, "--at", "n=5..8").out
    assert ("Every size in the range runs" in shown) == is_proved == ("may still refuse" not in shown)


def test_a_peak_with_too_many_candidates_is_not_searched_for(monkeypatch):
    step = "s{n} = ReduceSum<keepdims=0>(t{n}, one) k{n} = Less(s{n}, far) t{m} = Compress<axis=0>(t{n}, k{n})"
    body = " ".join(step.format(n=n, m=n + 1) for n in range(6))
    proto = model(f"(float[n,4] t0) => (t6) <int64[1] one = {{1}}, float far = {{9}}> {{ {body} }}")
    monkeypatch.setattr("shapewise.memory.peak._MOST_RIVALS", 2)
    monkeypatch.setattr("shapewise.analysis.ranges.greatest._searched", lambda *_: pytest.fail("it searched"))
    # The input has 64 rows of 16 bytes, and their sums 4 bytes each.
    assert str(sw.analyze(proto).at(n=range(1, 65)).peak_memory) == "unknown_bytes_peak+1280"
