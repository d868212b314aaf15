import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import shapewise as sw

from support.models import model
from support.rewrites import operators, rewritten

CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] back = {-1}, int64[1] end = {9223372036854775807},
    int64[1] front = {-9223372036854775807}, int64[2] same = {0, 0}, int64[2] ones = {1, 1}, int64[4] none = {0, 0, 0, 0},
    int64[4] shift = {0, 1, 0, -1}, float unit = {1}, float[1,1,1] deep = {1}, float[0,3] empty = {}, bool yes = {1},
    float half = {0.5}, float[3] w = {1, 2, 3}, float[3] twin = {1, 2, 3}, float[3] other = {1, 2, 4}>"""


def graph(nodes, outputs="y"):
    return f"(float[N,3] x) => ({outputs}) {CONSTANTS} {{ {nodes} }}"


@pytest.mark.parametrize(
    ("rule", "needless", "needed"),
    [
        ("Identity", "a = Identity(x)", None),
        ("Identity", "a = Dropout(x, half)", "b, mask = Dropout(x, half) a = Cast<to = 1>(mask)"),
        ("Reshape", "a = Reshape(x, same)", "a = Reshape(x, back)"),
        ("Expand", "a = Expand(x, ones)", "s = Shape(deep) a = Expand(x, s)"),
        ("Slice", "a = Slice(x, zero, end)", "a = Slice(x, back, front, zero, back)"),
        ("Slice", "n = Shape<end = 1>(x) a = Slice(x, zero, n)", "a = Slice(x, zero, one)"),
        ("Cast", "a = Cast<to = 1>(x)", "a = Cast<to = 11>(x)"),
        ("Pad", "a = Pad(x, none)", "a = Pad(x, shift)"),
        ("Concat", "a = Concat<axis = 0>(empty, x)", "a = Concat<axis = 0>(x, x)"),
        (
            "Transpose",
            "a = Transpose<perm = [0, 1]>(x)",
            "t = Transpose(x) m = MatMul(t, x) b = Add(m, w) a = Transpose(b)",
        ),
        ("Neutral", "a = Mul(unit, x)", "a = Mul(x, deep)"),
        ("Neutral", "a = Div(x, unit)", "a = Div(unit, x)"),
        ("Where", "a = Where(yes, x, w)", "a = Where(yes, w, x)"),
    ],
)
def test_a_node_that_does_nothing_goes_and_no_other(rule, needless, needed):
    assert operators(rewritten(graph(f"{needless} y = Relu(a)"), rule)) == ["Relu"]
    if needed:
        assert rewritten(graph(f"{needed} y = Relu(a)"), rule).applied == {}


def test_outputs_keep_their_names():
    assert operators(rewritten(graph("a = Relu(x) y = Identity(a)"))) == ["Relu"]
    assert operators(rewritten(graph("y = Identity(x)"))) == ["Identity"]
    assert operators(rewritten(graph("y = Reshape(x, same)"))) == ["Identity"]
    assert operators(rewritten(graph("y = Relu(x) z = Relu(x)", "y, z"))) == ["Relu", "Identity"]
    assert len(operators(rewritten(graph("y = Shape<start = 1>(x) z = Shape(w)", "y, z")))) == 2


def test_dead_nodes_and_weights_go_but_a_default_stays():
    text = "(float[N] x, float[1] spare = {1}) => (y) <float[1] w = {2}> { a = Mul(x, w) b = Neg(a) y = Relu(x) }"
    result = rewritten(text, "DeadCode")
    assert (operators(result), [tensor.name for tensor in result.model.graph.initializer]) == (["Relu"], ["spare"])
    assert rewritten(result.model, "DeadCode").applied == {}


def test_common_subexpressions():
    nodes = "a = Add(x, w) b = Add(w, x) c = Elu<alpha = 1.0>(a) d = Elu<alpha = 2.0>(b) e = Sub(c, d) f = Sub(d, c) y = Mul(e, f)"
    assert operators(rewritten(graph(nodes), "CommonSubexpression")) == ["Add", "Elu", "Elu", "Sub", "Sub", "Mul"]


@pytest.mark.parametrize("operator", ["RandomNormalLike", "local.Mystery"])
def test_what_may_be_random_is_never_merged(operator):
    assert (
        sw.optimize(model(f"(float[N] x) => (y) {{ a = {operator}(x) b = {operator}(x) y = Sub(a, b) }}")).applied == {}
    )


def test_equal_weights_are_stored_once():
    result = rewritten(graph("a = Add(x, w) b = Mul(a, twin) y = Sub(b, other)"), "DuplicateInitializer")
    assert [node.input[1] for node in result.model.graph.node] == ["w", "w", "other"]


def test_constants_become_initializers_under_their_names():
    result = rewritten(
        graph("c = Constant<value = float[3] {4, 5, 6}>() y = Add(x, c) z = Constant<value_int = 7>()", "y, z"),
        "Constant",
    )
    assert operators(result) == ["Add", "Constant"]
    assert "c" in [tensor.name for tensor in result.model.graph.initializer]


def test_a_default_is_never_taken_for_a_constant():
    text = "(float[2,3] x, int64[2] s = {2, 3}, float k = {1}) => (float[A,B] y) { r = Reshape(x, s) y = Mul(r, k) }"
    assert sw.optimize(model(text)).applied == {}


def branches(condition):
    return f"""s = Shape(x) n = Gather(s, zero) m = Gather(s, one) c = {condition} a = Neg(x) y = If(c) <
        then_branch = t () => (float[N,3] p) <float[3] v = {{7, 8, 9}}> {{ i = Identity(a) p = Add(i, v) }},
        else_branch = e () => (float[N,3] q) {{ i = Identity(x) q = Abs(i) }}>"""


def test_a_known_branch_replaces_its_if():
    assert operators(rewritten(graph(branches("Greater(m, one)")))) == ["Neg", "Add"]
    assert operators(rewritten(graph(branches("Less(m, one)")))) == ["Abs"]


def test_a_branch_that_only_an_empty_input_takes_stays_and_is_optimised():
    result = rewritten(graph(branches("Greater(n, zero)")))
    assert [[node.op_type for node in each.g.node] for each in result.model.graph.node[-1].attribute] == [
        ["Add"],
        ["Abs"],
    ]


def test_a_loop_body_is_not_rewritten_for_its_first_turn_alone():
    rewritten(
        graph("""s = Shape<end = 1>(x) n = Squeeze(s) y = Loop(n, yes, x) <
        body = b (int64 i, bool c, float[A,3] v) => (bool d, float[B,3] u) {
            d = Identity(c) t = Slice(v, zero, s) k = Shape<end = 1>(v) f = Cast<to = 1>(k) g = Mul(t, f) u = Concat<axis = 0>(v, g) }>""")
    )


def reshaping(target, inputs="float[B,S,6] x"):
    return f"""({inputs}) => (y) <int64[1] two = {{2}}, int64[1] three = {{3}}, int64[1] rest = {{-1}}, int64[1] six = {{6}}> {{
        h = Relu(x) b = Shape<end = 1>(h) s = Shape<start = 1, end = 2>(h) d = Shape<start = 2>(h) bs = Mul(b, s) sd = Mul(s, d)
        t = Concat<axis = 0>({target}) y = Reshape<allowzero = 1>(h, t) }}"""


@pytest.mark.parametrize(
    ("target", "constant"), [("b, s, two, three", [0, 0, 2, 3]), ("bs, d", [-1, 6]), ("b, sd", None), ("s, b, d", None)]
)
def test_a_reshape_target_becomes_constant_only_where_empty_inputs_allow(target, constant):
    stored = rewritten(reshaping(target), "ReshapeTarget").model.graph
    targets = {tensor.name: numpy_helper.to_array(tensor).tolist() for tensor in stored.initializer}
    assert targets.get(stored.node[-1].input[1]) == constant


def test_remaining_sizes_come_from_the_inputs():
    nodes = rewritten(reshaping("s, b, d")).model.graph.node
    assert {node.input[0] for node in nodes if node.op_type == "Shape"} == {"x"}
    assert len(nodes) <= 5


def test_sizes_that_depend_on_the_data_stay_computed():
    text = "(float[N] x) => (y) { r = Relu(x) i = NonZero(r) s = Shape(i) y = ConstantOfShape(s) }"
    assert rewritten(text).applied == {}


def test_float_arithmetic_on_sizes_is_left_as_it_is():
    text = """(float[N] x) => (y) <float scale = {0.53}> {
        s = Shape(x) f = Cast<to = 1>(s) g = Mul(f, scale) n = Cast<to = 7>(g) y = ConstantOfShape(n) }"""
    assert rewritten(text, sizes=[{"N": 100}]).applied == {}


@pytest.mark.parametrize(("target", "applies"), [("b, two, d", True), ("b, b, d", False)])
def test_an_expand_target_becomes_constant_where_only_fixed_sizes_grow(target, applies):
    text = reshaping(target, "float[B,1,D] x").replace("Reshape<allowzero = 1>", "Expand")
    assert bool(rewritten(text, "ExpandTarget").applied) == applies


@pytest.mark.parametrize(("bounds", "applies"), [("one, n", True), ("zero, less", False), ("less, n", False)])
def test_slice_bounds_become_constant_where_they_cannot_go_negative(bounds, applies):
    nodes = f"n = Shape<end = 1>(x) less = Sub(n, one) y = Slice(x, {bounds})"
    assert bool(rewritten(graph(nodes), "SliceBounds").applied) == applies


def test_equal_shape_tensors_are_computed_once():
    result = rewritten(
        graph("r = Relu(x) s = Shape(x) t = Shape(r) u = Shape<end = 1>(r) y = Concat<axis = 0>(s, t, u)"), "KnownValue"
    )
    assert sorted(operators(result)) == ["Concat", "Relu", "Shape", "Shape"]


def test_equal_constants_share_an_initializer_unless_a_body_reads_them():
    constants = " ".join(f"{name} = Constant<value = float[3] {{4, 5, 6}}>()" for name in "abc")
    branches = "then_branch = t() => (float[3] p) { p = Neg(c) }, else_branch = e() => (float[3] q) { q = Abs(b) }"
    text = f"(float[3] x, bool on) => (y, z) {{ {constants} d = Constant<value = float[3] {{4, 5, 7}}>()"
    result = rewritten(f"{text} s = Sub(x, a) y = Mul(s, d) z = If<{branches}>(on) }}", "Constant")
    assert operators(result) == ["Sub", "Mul", "If"]
    assert [tensor.name for tensor in result.model.graph.initializer] == ["a", "d"]
    assert result.applied == {"Constant": 4}


def test_large_weights_are_compared_whole_however_they_are_stored(tmp_path):
    first = np.arange(100_000, dtype=np.float32)
    proto = model("(float[100000] x) => (float[100000] y) { a = Add(x, w) b = Mul(a, late) y = Sub(b, listed) }")
    proto.graph.initializer.extend(
        [
            numpy_helper.from_array(first, "w"),
            numpy_helper.from_array(np.append(first[:-1], np.float32(0)), "late"),
            onnx.helper.make_tensor("listed", onnx.TensorProto.FLOAT, first.shape, first),
        ]
    )
    onnx.save(proto, tmp_path / "model.onnx")
    result = sw.optimize(tmp_path / "model.onnx", "DuplicateInitializer")
    assert [node.input[1] for node in result.model.graph.node] == ["w", "late", "w"]


def test_twins_are_found_among_many_consumers():
    nodes = " ".join(f"a{n} = LeakyRelu<alpha = {n % 10}.5>(x)" for n in range(30))
    text = f"(float[n] x) => (y) {{ {nodes} y = Concat<axis = 0>({', '.join(f'a{n}' for n in range(30))}) }}"
    assert operators(rewritten(text, "CommonSubexpression")) == ["LeakyRelu"] * 10 + ["Concat"]


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_twins_are_found_whichever_of_them_changes(order):
    weights = ", ".join(f"float[2] {name} = {{1, 2}}" for name in order)
    text = f"(float[2] x) => (y) <{weights}> {{ p = Sub(x, a) q = Sub(x, b) y = Mul(p, q) }}"
    assert operators(rewritten(text)) == ["Sub", "Mul"]


def test_a_weight_that_has_lost_one_of_its_consumers_is_still_merged():
    result = rewritten(graph("p = Sub(x, w) q = Sub(x, w) r = Mul(p, q) y = Max(r, twin)"))
    assert [tensor.name for tensor in result.model.graph.initializer] == ["w"]


def test_a_dead_node_that_must_stay_keeps_no_others():
    text = """(float[a,b] x) => (y) <float[1,5] row = {1, 2, 3, 4, 5}> {
        joined = Concat<axis = 0>(x, row) width = Shape<start = 1>(joined) y = ConstantOfShape(width)
        holds = Neg(joined) needless = Abs(x) }"""
    result = rewritten(text, "KnownValue,DeadCode", sizes=[{"a": 2, "b": 5}])
    assert sorted(operators(result)) == ["Concat", "ConstantOfShape", "Neg"]


def test_the_notes_on_a_constant_stay_and_its_declared_shape_is_corrected():
    proto = model("(float[2] x) => (float[2] y) <float[3] c> { c = Constant<value = float[2] {1, 2}>() y = Sub(x, c) }")
    proto.graph.value_info[0].doc_string = "the mean"
    proto.graph.value_info[0].metadata_props.add(key="onnx_light.tag", value="stale")
    expected = onnx.helper.make_tensor_value_info("c", onnx.TensorProto.FLOAT, [2], doc_string="the mean")
    assert list(sw.optimize(proto).model.graph.value_info) == [expected]


def test_a_small_external_constant_is_brought_inline(tmp_path):
    proto = model("(float[2,3] x) => (float[3,2] y) { s = Constant<value = int64[2] {3, 2}>() y = Reshape(x, s) }")
    proto.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(np.array([3, 2], np.int64)))
    onnx.save(proto, tmp_path / "in.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True)
    sw.optimize(tmp_path / "in.onnx").save(tmp_path / "out.onnx")
    (target,) = onnx.load(tmp_path / "out.onnx", load_external_data=False).graph.initializer
    assert not target.external_data
