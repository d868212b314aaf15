"""Every operator's index map, against onnxruntime."""

import pickle
from dataclasses import replace

import pytest

import shapewise as sw
import shapewise.ops
from shapewise.dims import parse
from shapewise.opkit.indexing import IndexMap, Link
from shapewise.opkit.registry import elementwise_operators, registered

from support.index_map_samples import FILTERS, IMAGE, X, sample, samples
from support.models import model
from support.shared import SHARED, corpus, needs_shared

MAPPED = {
    key: rules[0].index_map
    for key, rules in sorted(registered().items())
    if rules[0].index_map and rules[0].rule.__module__.startswith("shapewise.ops.")
}
TRULY_OPAQUE = {
    "If": "its branches have the maps",
    "Loop": "its body has the maps",
    "Scan": "its body has the maps",
    "RandomNormalLike": "its output differs from run to run",
    "ZipMap": "its output is no tensor",
}


@pytest.mark.parametrize("operator", MAPPED, ids=lambda key: ".".join(filter(None, key)))
def test_against_onnxruntime(operator):
    mapped = {name: each for name, each in samples()[operator].items() if not each.step.is_opaque}
    assert mapped, "add a row to support/index_map_samples.py"
    trials = 0
    for name, each in mapped.items():
        print(name)  # shown on a failure
        index_map = each.step.index_map
        assert index_map is not None
        trials += each.check_regions(index_map) + each.check_links(index_map)
    assert trials or MAPPED[operator] == "whole", "no sample puts the map to the test"


@pytest.mark.parametrize("mistake", [{"kernel": 2}, {"before": 0}, {"before": 2}, {"stride": 1}, {"dilation": 1}])
def test_a_wrong_window_is_caught(mistake):
    conv = sample(f"{IMAGE}, {FILTERS}", "y = Conv<strides=[2,1], dilations=[2,1], pads=[1,0,1,0]>(x, w)")
    rows, columns = conv.step.index_map.slides
    assert conv.check_regions(conv.step.index_map)
    wrong = replace(conv.step.index_map, slides=(rows._replace(window=rows.window._replace(**mistake)), columns))
    with pytest.raises(AssertionError, match="reads more than"):
        conv.check_regions(wrong)


@pytest.mark.parametrize(
    "statement", ["y = Softmax<axis=1>(x)", "y = CumSum(x, index)", "y = LRN<size=3, alpha=1.0>(x)"]
)
def test_a_link_along_an_axis_that_mixes_is_caught(statement):
    node = sample(IMAGE, statement)
    wrong = IndexMap((Link({0: 1}, {0: 1}),))
    with pytest.raises(AssertionError, match="reads more than"):
        node.check_regions(wrong)
    with pytest.raises(AssertionError, match="gives another tile"):
        node.check_links(wrong)


def test_a_link_that_depends_on_the_position_is_caught_by_tiles_alone():
    triangle, wrong = sample(X, "y = Trilu(x)"), IndexMap((Link({0: 1}, {0: 1}),))
    assert triangle.check_regions(wrong)
    with pytest.raises(AssertionError, match="gives another tile"):
        triangle.check_links(wrong)


def last_step(inputs, statement):
    return sw.analyze(model(f"({inputs}) => (y) {{ {statement} }}")).inner.trace.steps[-1]


@pytest.mark.parametrize(
    ("statement", "is_opaque", "index_map"),
    [
        ("y = RandomUniformLike(x)", True, None),
        ("y, mask = Dropout(x, ratio, training)", True, None),
        ("y = local.Mystery(x)", True, None),
        ("y = ReduceSum(x, axes)", False, None),
        ("y = Slice(x, axes, axes, axes)", False, None),
        ("unranked = local.Mystery(x) y = Relu(unranked)", False, None),
        ("y = Squeeze(x, axes)", False, None),
        ("y = ReduceSum(x)", False, IndexMap()),
        ("y = NonZero(x)", False, IndexMap()),
    ],
)
def test_opaque_undetermined_and_whole_are_told_apart(statement, is_opaque, index_map):
    step = last_step("float[n,m] x, int64[1] axes, float ratio, bool training", statement)
    assert (step.is_opaque, step.index_map) == (is_opaque, index_map)


def test_a_rule_does_not_inherit_the_map_of_one_that_it_calls():
    step = last_step("uint8[n,3] x, float s, uint8 z", "y = com.microsoft.QLinearConcat<axis=1>(s, z, x, s, z)")
    assert step.index_map is None


@pytest.mark.parametrize(("mode", "before", "after"), [("UPPER", 0, 1), ("LOWER", 1, 0)])
def test_same_padding_is_worked_out(mode, before, after):
    step = last_step("float[1,1,8] x, float[1,1,3] w", f'y = Conv<strides=[2], auto_pad="SAME_{mode}">(x, w)')
    (slide,) = step.index_map.slides
    assert (slide.window.before, slide.window.after) == (before, after)


def test_the_parts_of_a_concat_are_shifted_by_formulas():
    step = last_step("float[a,2] p, float[b,2] q, float[c,2] r", "y = Concat<axis=0>(p, q, r)")
    assert [slide.window.before for slide in step.index_map.slides] == [0, parse("a"), parse("a+b")]


def test_a_step_with_a_map_can_be_pickled():
    step = last_step("float[n,3,h,4] x, float[2,3,3,3] w", "y = Conv(x, w)")
    assert pickle.loads(pickle.dumps(step)).index_map == step.index_map


def test_the_elementwise_operators_are_known_without_a_node():
    every, broadcasting = set(elementwise_operators()), set(elementwise_operators(broadcasting=True))
    assert {"Add", "Where", "Max", "PRelu"} <= broadcasting < every
    assert {"Tan", "Cast", "Clip"} <= every - broadcasting
    assert every.isdisjoint({"Softmax", "Dropout", "Bernoulli", "Trilu", "QuantizeLinear", "QuickGelu"})


def operators_in(nodes):
    for node in nodes:
        yield "" if node.domain == "ai.onnx" else node.domain, node.op_type
        for attribute in node.attribute:
            yield from operators_in(attribute.g.node)


@needs_shared
def test_every_operator_of_the_real_models_has_a_map_or_is_truly_opaque():
    used = set()
    for folder in SHARED / "corpus", SHARED / "hard":
        for name in corpus().names(folder):
            proto = corpus().load(name, folder)
            found = {key for body in (proto.graph, *proto.functions) for key in operators_in(body.node)}
            used |= found - {(function.domain, function.name) for function in proto.functions}
    assert len(used) > 100
    assert {op_type for _, op_type in used - MAPPED.keys()} <= TRULY_OPAQUE.keys()
