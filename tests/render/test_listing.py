import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import shapewise as sw
from shapewise.io.weights import Span

from support.models import model

NESTED = """(float[N,?] x, bool c) => (float[] y) <float[2] w = {1, 2}> {
    y = If(c) <then_branch = yes () => (float[] p) { p = local.Lean<slope = 0.1>(x) },
               else_branch = no () => (float[] q) { q = Clip(x, , w) }> }
<domain: "local", opset_import: ["": 21]> Lean <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
LISTED = """\
opset: domain='' version=21
opset: domain='local' version=1
graph: name='graph'
input: float[N,?] **x**
input: bool c
init: float[2] w
0: If(c) -> y
  then_branch: name='yes'
    0: local.Lean(**x**) -> p  slope=0.1
    output: float[] p
  else_branch: name='no'
    0: Clip(**x**, '', w) -> q
    output: float[] q
output: float[] y

function: name='Lean' domain='local'
opset: domain='' version=21
attribute: slope
input: a
0: LeakyRelu(a) -> b  alpha=@slope
output: b"""


def test_subgraphs_are_indented_and_functions_follow():
    assert sw.pretty_onnx(model(NESTED), with_attributes=True, highlight="x") == LISTED


def test_a_graph_and_a_function_alone():
    proto = model(NESTED)
    assert sw.pretty_onnx(proto.functions[0], True) == LISTED.split("\n\n")[1]
    assert sw.pretty_onnx(proto.graph, True, ["x"]).splitlines() == LISTED.splitlines()[2:14]
    assert sw.pretty_onnx(proto.graph.node[0].attribute[0]).startswith("then_branch: name='yes'\n0: local.Lean(x)")


VALUES = numpy_helper.from_array(np.float32([0.1, 2]), "v")
SPARSE = helper.make_sparse_tensor(VALUES, numpy_helper.from_array(np.int64([0, 3])), [2, 3])


@pytest.mark.parametrize(
    ("proto", "text"),
    [
        (helper.make_node("Split", ["x"], ["a", "b"], axis=0, names=["p"]), "Split(x) -> a, b  axis=0, names=['p']"),
        (helper.make_tensor_value_info("x", TensorProto.FLOAT, [0, "n"]), "float[0,n] x"),
        (helper.make_tensor_sequence_value_info("s", TensorProto.INT64, []), "sequence(int64) s"),
        (helper.make_empty_tensor_value_info("x"), "? x"),
        (helper.make_map_type_proto(7, helper.make_tensor_type_proto(1, None)), "map(int64,float[])"),
        (VALUES, "float[2] v"),
        (SPARSE, "sparse(float[2,3]) v"),
        (helper.make_attribute("value", VALUES), "value=float[2](0.1,2.0)"),
        (helper.make_attribute("value", TensorProto(data_type=99, dims=[2])), "value=type99[2]"),
        (helper.make_attribute("mode", b"\xff"), r"mode='\\xff'"),
        (helper.make_attribute("ids", [7] * 1000), f"ids=[{'7,' * 16}... 1,000 in all]"),
        (onnx.AttributeProto(name="axes", type="INTS"), "axes=[]"),
        (helper.make_node("Abs", ["a\nb"], ["\x1b[31m"]), r"Abs(a\nb) -> \x1b[31m"),
        (onnx.NodeProto.FromString(b"\x0a\x01\xff\x22\x01\xfe"), r"\xfe(\xff)"),
    ],
)
def test_parts(proto, text):
    assert sw.pretty_onnx(proto, with_attributes=True) == text


def test_inference_shows_every_output_and_leaves_the_model_alone():
    proto = model("(float[N,4] x) => (float[] a) { a, b = Split<axis = 1, num_outputs = 2>(x) }")
    before = proto.SerializeToString()
    lines = sw.pretty_onnx(proto, shape_inference=True).splitlines()
    assert lines[-2:] == ["0: Split(x) -> a: float[N,2], b: float[N,2]", "output: float[N,2] a"]
    assert proto.SerializeToString() == before


def test_a_malformed_graph_is_listed_unless_inference_is_asked_for():
    proto = model("(float x) => (y) { y = Add(y, nowhere) }")
    assert "0: Add(y, nowhere) -> y" in sw.pretty_onnx(proto)
    with pytest.raises(sw.ModelError, match="cycle"):
        sw.pretty_onnx(proto, shape_inference=True)


def test_metadata_is_shown_as_it_stands():
    node, flags = helper.make_node("Shape", ["x"], ["y"]), {"include_inplace": True, "include_release": True}
    assert sw.pretty_onnx(node, include_node_tags=True, **flags) == "Shape(x) -> y"
    node.metadata_props.add(key="onnx_light.inplace_reuse", value="0:1:equal;nonsense;1:0:greater")
    node.metadata_props.add(key="onnx_light.release_after", value="x")
    node.metadata_props.add(key="shapewise.release_after", value='["stale", "a;b"]')
    assert sw.pretty_onnx(node, **flags) == "Shape(x) -> y  inplace: out0=in1(equal), out1=in0(greater)  release: x"


def test_large_weights_are_not_read(tmp_path, monkeypatch):
    proto = model("(float[N,600] x) => (y) { y = MatMul(x, w) }")
    proto.graph.initializer.append(numpy_helper.from_array(np.ones((600, 600), np.float32), "w"))
    onnx.save(proto, tmp_path / "model.onnx")
    monkeypatch.delattr(Span, "chunks")
    assert "init: float[600,600] w" in sw.pretty_onnx(tmp_path / "model.onnx", True, shape_inference=True)


def test_bad_arguments():
    with pytest.raises(sw.ModelError, match="not int"):
        sw.pretty_onnx(3)
    with pytest.raises(sw.UsageError, match="no listing"):
        sw.pretty_onnx(helper.make_opsetid("", 18))
    with pytest.raises(sw.UsageError, match="whole model"):
        sw.pretty_onnx(model(NESTED).graph, shape_inference=True)
    with pytest.raises(sw.UsageError, match="highlight"):
        sw.pretty_onnx(model(NESTED), highlight=True)
