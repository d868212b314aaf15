"""What survives the optimiser, a new opset, and fixed sizes."""

import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import shapewise as sw
from shapewise.rewrite.engine.workspace import Workspace

from support.files import BIG, adder, with_external_data, write
from support.models import model
from support.rewrites import assert_same, operators, outputs_of, rewritten

FURNISHED = """(float[N,?] x, float[2] d) => (float[N,?] y) <float[1] w = {2}, float[2] d = {1, 2}, float s = {3}> {
    i = Identity(x) a = Add(i, w) b = local.F<slope = 0.5>(a) r = ReduceMean<axes = [0]>(b) y = Sub(r, x) }
<domain: "local", opset_import: ["": 13]>
F<slope>(p) => (q) { l = LeakyRelu<alpha: float = @slope>(p) q = ReduceMax<axes = [1]>(l) }"""
TWO_INPUTS = """(float[batch,"past + seq"] x, float[batch,past,seq,?] z) => (float[batch,total] y, float[n,m,k,l] t)
{ y = Relu(x) t = Neg(z) }"""


def furnished():
    proto = model(FURNISHED, 13)
    graph = proto.graph
    proto.model_version, proto.producer_name, proto.domain = 3, "producer", "home"
    for holder in (proto, graph, graph.node[3], *graph.input, *graph.output, graph.initializer[0], *proto.functions):
        holder.doc_string = "about it"
        holder.metadata_props.add(key="key", value="value")
    graph.input[0].type.denotation = "IMAGE"
    graph.quantization_annotation.add(tensor_name="a").quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="s")
    return proto


def declared(values):
    return [[dim.dim_param or dim.dim_value or None for dim in each.type.tensor_type.shape.dim] for each in values]


def test_nothing_but_the_nodes_changes():
    proto = furnished()
    result, expected = rewritten(proto).model, furnished()
    del expected.graph.node[0]
    expected.graph.node[0].input[0] = "x"
    for node in (*expected.graph.node, *result.graph.node):
        node.domain = node.domain  # an empty domain may be stored or not
    assert result == expected


def test_a_new_opset_loses_nothing():
    proto = furnished()
    raised = sw.optimize(proto, opset=23, verify=True)
    after = raised.model
    onnx.checker.check_model(after)
    assert (after.opset_import[0].version, after.functions[0].opset_import[0].version, after.ir_version) == (23, 23, 11)
    (mean,) = (node for node in after.graph.node if node.op_type == "ReduceMean")
    for holder in (after, after.graph, mean, after.graph.initializer[0], after.functions[0]):
        assert (holder.doc_string, len(holder.metadata_props)) == ("about it", 1)
    for field in ("input", "output", "quantization_annotation", "value_info"):
        assert getattr(after.graph, field) == getattr(proto.graph, field)
    assert len(raised.before.nodes) == 5


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, "s = Constant<value = float[4] {1, 1, 1.5, 3}>() y = Upsample(x, s)"),
        (9, 's = Constant<value = float[4] {1, 1, 2, 2}>() y = Upsample<mode = "linear">(x, s)'),
        (10, "s = Constant<value = float[4] {1, 1, 0.6, 0.75}>() y = Resize(x, s)"),
        (10, 's = Constant<value = float[4] {1, 1, 0.6, 2}>() y = Resize<mode = "linear">(x, s)'),
        (10, "p = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 3.0>(x) y = Clip<min = -1.0>(p)"),
        (11, "[named] y = Softmax<axis = 1>(x)"),
        (17, "s = Constant<value = float[4] {1, 2, 3, 4}>() y = SimplifiedLayerNormalization(x, s)"),
        (11, "y = Hardmax<axis = 3>(x)"),
        (11, "y = Squeeze<axes = [0]>(u) u = Unsqueeze<axes = [0]>(x)"),
        (
            11,
            """m = ReduceMax<keepdims = 0>(x) z = Constant<value = float {0}>() c = Greater(m, z)
            y = If(c) <then_branch = t () => (float[N,2,1,4] a) { a = ReduceSum<axes = [2]>(x) },
                       else_branch = e () => (float[N,2,1,4] b) { b = ReduceMin<axes = [2]>(x) }>""",
        ),
    ],
)
def test_a_new_opset_keeps_the_meaning(opset, body):
    proto = model(f"(float[N,2,5,4] x) => (float[N,2,?,?] y) {{ {body} }}", opset)
    feeds = {"x": np.random.default_rng(0).standard_normal((3, 2, 5, 4), np.float32)}
    assert_same(outputs_of(proto)(feeds), outputs_of(sw.optimize(proto, opset=21).model)(feeds))


@pytest.mark.parametrize(
    ("text", "opset", "message"),
    [
        ("{ y = Relu(x) }", 10, "not lowered"),
        ("{ y = Relu(x) }", 999, "from 1 to"),
        (
            '{ y = local.F<a = [0]>(x) } <domain: "local", opset_import: ["": 11]>'
            "F<a>(p) => (q) { q = ReduceSum<axes: ints = @a>(p) }",
            13,
            "cannot raise the opset from 11 to 13",
        ),
    ],
)
def test_an_opset_that_cannot_be_reached_is_refused(text, opset, message):
    with pytest.raises(sw.UsageError, match=message):
        sw.optimize(model(f"(float[N,2] x) => (y) {text}", 11), opset=opset)


def test_weights_are_carried_over_a_new_opset(tmp_path):
    sw.optimize(write(adder(BIG), tmp_path / "in.onnx"), opset=21).save(tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx").graph.initializer[0].raw_data == BIG.tobytes()


@pytest.mark.parametrize("opset", [None, 21])
def test_a_missing_data_file_stays_referenced(tmp_path, opset):
    proto = onnx.load(with_external_data(tmp_path), load_external_data=False)
    proto.graph.initializer[0].external_data.add(key="checksum", value="ab")
    (tmp_path / "w.bin").unlink()
    sw.optimize(write(proto, tmp_path / "m.onnx"), opset=opset).save(tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx", load_external_data=False).graph.initializer == proto.graph.initializer


@pytest.mark.parametrize(
    ("fix", "inputs", "outputs"),
    [
        ({"batch": 2}, [[2, "past + seq"], [2, "past", "seq", None]], [[2, "total"], [2, "m", "k", "l"]]),
        ({"past": 3}, [["batch", "seq+3"], ["batch", 3, "seq", None]], [["batch", "total"], ["n", 3, "k", "l"]]),
        ({"z_3": 5}, [["batch", "past + seq"], ["batch", "past", "seq", 5]], [["batch", "total"], ["n", "m", "k", 5]]),
    ],
)
def test_only_the_named_dimensions_are_fixed(fix, inputs, outputs):
    graph = sw.optimize(model(TWO_INPUTS), fix=fix).model.graph
    assert (declared(graph.input), declared(graph.output), list(graph.value_info)) == (inputs, outputs, [])


def test_a_size_that_depends_on_the_data_cannot_be_fixed():
    proto = model("(float[N] x) => (y) { y = NonZero(x) }")
    with pytest.raises(sw.UsageError, match="not a dimension of an input"):
        sw.optimize(proto, fix={sw.analyze(proto).unknowns[0].name: 1})


def test_the_callers_tensors_are_not_renamed():
    text = """(float[1] x) => (float[1] y) <bool c = {1}> { y = If(c) <
        then_branch = t () => (float[1] a) <float[1] w = {2}> { a = Add(x, w) },
        else_branch = e () => (float[1] b) <float[1] w = {3}> { b = Mul(x, w) }> }"""
    assert operators(rewritten(text)) == ["Add"]


def test_what_training_reads_or_updates_is_left_alone():
    proto = model("(float[1] x) => (float[1] y) <float[1] w = {2}> { n = Neg(w) h = Identity(x) y = Add(h, n) }")
    training = proto.training_info.add()
    training.algorithm.node.append(helper.make_node("Sub", ["w", "h"], ["new_w"]))
    training.update_binding.add(key="w", value="new_w")
    result = sw.optimize(proto)
    assert operators(result) == ["Neg", "Identity", "Add"]
    assert (result.model.training_info, result.model.graph.input) == (proto.training_info, proto.graph.input)


@pytest.mark.parametrize("opset", [None, 22])
def test_sparse_initializers_survive(opset):
    proto = model("(float[3] x) => (float[3] y) { i = Identity(x) y = Add(i, s) }")
    parts = numpy_helper.from_array(np.float32([7]), "s"), numpy_helper.from_array(np.int64([1]))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [3]))
    result = sw.optimize(proto, opset=opset)
    assert operators(result) == ["Add"]
    assert outputs_of(result.model)({"x": np.ones(3, "f")})[0].tolist() == [1, 8, 1]
    proto.graph.node.insert(0, helper.make_node("Constant", [], ["c"], sparse_value=proto.graph.sparse_initializer[0]))
    proto.graph.node[1].input[0] = "c"
    assert outputs_of(sw.optimize(proto, opset=opset).model)({"x": np.ones(3, "f")})[0].tolist() == [0, 14, 0]


def test_a_stale_declaration_is_dropped():
    proto = model("(float[N,2] x) => (y) <float[N,9] a, float[N,2] b> { a = Exp(x) b = Sin(a) y = Cos(b) }")
    assert [value.name for value in sw.optimize(proto).model.graph.value_info] == ["b"]


def test_a_pass_frees_the_graph_of_the_one_before_it(monkeypatch):
    graphs, alive, load = [], [], Workspace.__init__

    def loading(self, *arguments, **options):
        alive.append(sum(each() is not None for each in graphs))
        graphs.append(weakref.ref(self))
        load(self, *arguments, **options)

    monkeypatch.setattr(Workspace, "__init__", loading)
    sw.optimize(Path(__file__).parents[3] / "examples" / "decoder.onnx", last_token=True, target="onnxruntime")
    assert len(alive) > 1
    assert not any(alive)
