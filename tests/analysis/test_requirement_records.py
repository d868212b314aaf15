"""A requirement holds its relations as objects, and its text is a view of them."""

import dataclasses
import pickle

import onnx.parser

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
