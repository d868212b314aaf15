"""A requirement holds its relations as objects, and its text is a view of them."""

import dataclasses
import pickle

import onnx.parser
import pytest

import shapewise as sw

HEADER = '<ir_version: 10, opset_import: ["": 18]>'
EVEN_PAST = f"""{HEADER} g (float[seq] x, float[past_seq] past) => (float[] y, float[] z)
    <int64[2] pairs = {{-1, 2}}> {{ y = Relu(x)  [halve] z = Reshape(past, pairs) }}"""


def test_its_symbols_are_whole_names():
    (requirement,) = sw.analyze(onnx.parser.parse_model(EVEN_PAST)).requirements
    assert (requirement.condition, requirement.symbols) == ("past_seq % 2 == 0", ("past_seq",))


def test_it_compares_prints_and_pickles_by_its_three_fields():
    (requirement,) = sw.analyze(onnx.parser.parse_model(EVEN_PAST)).requirements
    assert {requirement} == {sw.Requirement("past_seq % 2 == 0", "halve")}
    assert repr(requirement) == "Requirement(condition='past_seq % 2 == 0', node='halve', branch=None)"
    assert dataclasses.asdict(requirement) == {"condition": "past_seq % 2 == 0", "node": "halve", "branch": None}
    copy = pickle.loads(pickle.dumps(requirement))
    assert (copy, copy.symbols) == (requirement, ("past_seq",))


def test_a_limit_on_past_seq_is_not_given_as_one_on_seq():
    text = f"""{HEADER} g (float[seq] x, float[past_seq,0] empty) => (float[] y, float[] z)
        <int64[1] zero = {{0}}, int64[1] two = {{2}}, float[4] table = {{1, 2, 3, 4}}> {{
        length = Shape(x)  rows = Slice(table, zero, length)  y = Reshape(rows, length)
        z = Gather(empty, two) }}"""
    analysis = sw.analyze(onnx.parser.parse_model(text))
    assert {each.condition for each in analysis.requirements} == {"seq <= 4", "past_seq >= 3"}
    assert analysis.fit("1GB", solve="seq").limited_by == ["seq <= 4"]


@pytest.mark.parametrize("name", ["n", "share%", "rows or columns", "this and that", "a: it needs b"])
def test_a_refusal_says_its_condition_once_whatever_the_symbol_is_called(name):
    model = onnx.parser.parse_model(EVEN_PAST)
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = name
    with pytest.raises(sw.ShapeError) as refusal:
        sw.analyze(model).at({name: 5})
    condition = f"{name} % 2 == 0" if name == "n" else f"`{name}` % 2 == 0"
    assert refusal.value.condition == condition and str(refusal.value).count(condition) == 1


@pytest.mark.parametrize("name", ["n", "share%"])
def test_lint_finds_a_pinned_symbol_whatever_it_is_called(name):
    text = f"{HEADER} g (float[n,3] x) => (float[] y) <int64[2] s = {{6, 2}}> {{ y = Reshape(x, s) }}"
    model = onnx.parser.parse_model(text)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    assert [each.kind for each in sw.analyze(model).lint().defects] == ["pinned"]
