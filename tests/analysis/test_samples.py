"""Sizes that nobody gave."""

import pytest

import shapewise as sw
from shapewise.analysis.samples import SampleSizes

from support.cli import run, saved
from support.models import model

MASKED = """(float[batch,seq] x, float[batch,past] past_x, float[batch,total] mask) => (present_x, y) {
    present_x = Concat<axis = 1>(past_x, x) y = Relu(mask) }"""
RECURRENT = "(float[n,8] x, float[2,rows,8] state) => (y) { y = Add(x, state) }"
EQUAL = "(float[1,1,a] x, float[1,1,b] z, float[1,1,c] w) => (y) { t = Concat<axis=2>(x, z) y = Concat<axis=0>(t, w) }"
PATCHES = """(float[1,1,h,w] x) => (y) <int64[1] all = {16}> {
    p = MaxPool<kernel_shape = [8, 8], strides = [8, 8]>(x) y = Reshape(p, all) }"""
BRANCHES = """(float[n] x, bool c, float[20] z) => (y) {
    y = If(c) <then_branch = t () => (a) { a = MatMul(x, z) },
    else_branch = e () => (b) { b = ReduceSum<keepdims=0>(x) }> }"""


@pytest.mark.parametrize(
    ("text", "given", "chosen"),
    [
        (MASKED, {}, {"batch": 1, "seq": 256, "past": 256, "total": 512}),
        (MASKED, {"seq": 1, "past": 4096}, {"batch": 1, "total": 4097}),
        (MASKED, {"seq": 1, "total": 4097}, {"batch": 1, "past": 4096}),
        (MASKED, {"total": 7}, {"batch": 1, "seq": 256, "past": 256}),
        (RECURRENT, {}, {"n": 1, "rows": 1}),
        (RECURRENT, {"n": 6}, {"rows": 6}),
        (PATCHES, {}, {"h": 32, "w": 32}),
        (BRANCHES, {}, {"n": 20}),
        (EQUAL, {"a": 3}, {"b": 256, "c": 259}),
    ],
)
def test_sizes_follow_the_ones_that_they_go_with(text, given, chosen):
    assert SampleSizes(sw.analyze(model(text)).at(given).inner).sizes == chosen


def test_a_fit_a_latency_and_a_budget_need_no_total_length(tmp_path):
    path, given = saved(tmp_path, MASKED), {"batch": 1, "past": 10}
    analysis = sw.analyze(path).at(given)
    # The inputs and the outputs each take 8 bytes a token, of which 10 are past.
    assert analysis.fit(16 * 100, runtime="arena").largest == 100 - 10
    assert analysis.at(seq=5).latency("t4").to_dict() == analysis.at(seq=5, total=15).latency("t4").to_dict()
    assert sw.optimize(path, memory="1GiB", at={**given, "seq": 5}).to_dict()["sizes"]["total"] == 15


def test_a_total_names_the_unknowns_that_it_rests_on(tmp_path):
    text = """(float[n,512] x, int64 count, float[3] one_row) => (y, few, z) <int64 zero = {0}, int64 one = {1}> {
        y = Relu(x) i = NonZero(one_row) few = Abs(i) r = Range(zero, count, one) z = Einsum<equation="i,j->ij">(r, r)
    }"""
    lines = run(saved(tmp_path, text)).lines
    assert "Totals at sample sizes n=1, range1=256" in lines
    assert "range1 is made up here: the data decides it. --at sets it." in lines


def test_many_unknowns_count_though_none_does_alone(tmp_path):
    outputs = ", ".join(f"y{n}" for n in range(300))
    nodes = " ".join(f"i{n} = NonZero(x{n}) y{n} = Abs(i{n})" for n in range(300))
    inputs = ", ".join(f"float[8] x{n}" for n in range(300))
    inner = sw.analyze(model(f"({inputs}) => ({outputs}) {{ {nodes} }}")).inner
    assert len(SampleSizes(inner).made_up([inner.flops])) == 300
