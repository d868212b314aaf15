import json

import pytest

import shapewise as sw
from shapewise.results.unknown_names import named_as

from support.cli import run, saved
from support.models import model

TWO_COUNTS = """(float[N] x, float[M] z) => (a, b)
{ same = Identity(x) a = NonZero(same) found = NonZero(z) low = Neg(found) b = Neg(low) }"""
IN_A_BRANCH = """(float[N] x, bool c) => (y) { same = Identity(x) y = If(c) <
then_branch = t () => (int64 sum) { i = NonZero(same) j = Mul(i, i) sum = ReduceSum<keepdims = 0>(j) },
else_branch = e () => (int64 count) { count = Size(same) }> }"""
PADDED = "(float[N] x, int64[2] pads) => (y) { same = Identity(x) y = Pad(same, pads) }"


def test_each_unknown_keeps_its_name():
    result = sw.optimize(model(TWO_COUNTS), "Identity")
    assert [each.name for each in result.after.unknowns] == ["nonzero1", "nonzero2"]
    sized = result.after.at(N=9, M=9, nonzero1=3, nonzero2=5)
    assert (sized.shape("a"), sized.shape("b")) == ((1, 3), (1, 5))
    assert result.after.at(N=0).shape("b") == result.before.shape("b")


@pytest.mark.parametrize("text", [TWO_COUNTS, IN_A_BRANCH, PADDED])
def test_removing_an_identity_saves_no_arithmetic(text):
    result = sw.optimize(model(text), "Identity")
    assert result.applied == {"Identity": 1} and result.before.unknowns
    assert [each.name for each in result.after.unknowns] == [each.name for each in result.before.unknowns]
    assert result.before.flops - result.after.flops == 0


def test_a_name_does_not_depend_on_the_order_of_nodes():
    proto = model(TWO_COUNTS)
    proto.graph.node.reverse()
    assert [sw.analyze(proto).shape(name) for name in "ab"] == [sw.analyze(model(TWO_COUNTS)).shape(n) for n in "ab"]


def test_an_unknown_still_answers_to_its_nodes_place():
    assert sw.analyze(model(TWO_COUNTS)).at(nonzero_2=5, nonzero_1="nonzero_2-1").shape("a") == (1, 4)


def test_the_report_takes_a_size_for_an_unknown(tmp_path):
    path = saved(tmp_path, TWO_COUNTS)
    report = json.loads(run("optimize", path, "--rules=Identity", "--at=N=9,M=9,nonzero_1=3,nonzero_2=5", "--json").out)
    assert report["saved"]["flops"] == report["at"]["saved"]["flops"] == 0
    assert report["at"]["after"]["peak_memory"] == report["at"]["before"]["peak_memory"]


def test_another_size_does_not_pass_for_the_old_one():
    """Both NonZeros are second in their graphs, but the new one counts the zeros too."""
    text = "(float[N] x) => (y) {{ r = {0}(x) {1} = NonZero(r) y = ReduceMax<keepdims = 0>({1}) }}"
    before, after = (sw.analyze(model(text.format(*each))).inner for each in (("Relu", "found"), ("Exp", "more")))
    unknowns = (*before.unknowns, *named_as(before, after).unknowns)
    assert [each.name for each in unknowns] == ["nonzero1", "nonzero1_after"]
