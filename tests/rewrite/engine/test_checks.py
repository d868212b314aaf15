"""What the driver holds every rule to, and what it does when a rule is wrong."""

import numpy as np
import onnx
import pytest

import shapewise as sw
from shapewise.rewrite.engine.registry import RewriteRule

from support.models import model
from support.rewrites import assert_same, operators, outputs_of, rewritten

RELU = "(float[n,4] x) => (float[n,4] y) { y = Relu(x) }"


def mine(function, op_type="Relu", name="Mine"):
    return RewriteRule(name, "", function, (op_type,))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda edit, node: edit.add("Transpose", node.inputs[0]), r"puts float\[4,n\] for float\[n,4\]"),
        (lambda edit, node: edit.add("Cast", node.inputs[0], to=7), r"puts int64\[n,4\] for float\[n,4\]"),
        (lambda edit, node: edit.add("Flatten", edit.add_with_axes("Unsqueeze", node.inputs[0], [0])), "puts"),
        (lambda edit, node: edit.add("MatMul", node.inputs[0], edit.store(np.ones((3, 4), np.float32))), "MatMul"),
    ],
)
def test_a_rule_that_changes_a_type_or_a_shape_is_named(function, message):
    with pytest.raises(sw.VerificationError, match=f"rule Mine is wrong at 'y'.*{message}"):
        sw.optimize(model(RELU), mine(function))


def test_a_rewrite_may_not_require_more():
    def through_pairs(edit, node):
        pairs = edit.add("Reshape", node.inputs[0], edit.store([-1, 8]))
        return edit.add("Reshape", edit.add("Abs", pairs), edit.add("Shape", node.inputs[0]))

    result = sw.optimize(model(RELU), mine(through_pairs))
    assert operators(result) == ["Relu"] and "would need" in result.skipped["Mine"]


def test_a_failed_verification_names_the_first_wrong_rewrite():
    def wrong_once(edit, node):
        x = node.inputs[0]
        return edit.add("Abs", x) if node.outputs[0].name == "b" else edit.add("Max", x, edit.store(0, np.float32))

    chain = "(float[n,9] x) => (float[n,9] a, float[n,9] b, float[n,9] c) { a = Relu(x) b = Relu(x) c = Relu(x) }"
    with pytest.raises(sw.VerificationError, match="first rewrite at fault is Mine at 'b'"):
        sw.optimize(model(chain), mine(wrong_once), verify=True)


def test_a_node_that_enforces_a_requirement_stays():
    text = "(float[n] x) => (float[n] y) <int64[1] at = {2}> { p = Gather(x, at) z = Sub(p, p) y = Add(x, z) }"
    result = sw.optimize(model(text), mine(lambda edit, node: edit.add("Abs", node.inputs[0]), "Add"))
    assert "enforce n >= 3" in result.skipped["Mine"]


SCALED = "(float[n] x) => (float[n] y) <float a = {0.1}, float b = {7}> { p = Mul(x, a) q = Mul(p, b) %s }"


def test_exact_keeps_every_bit_where_the_default_does_not():
    proto, x = model(SCALED % "r = Identity(q) y = Relu(r)"), {"x": np.linspace(0, 9, 999, dtype=np.float32)}
    expected = outputs_of(proto)(x)[0].tobytes()
    exact, default = sw.optimize(proto, "exact"), sw.optimize(proto)
    assert operators(exact) == ["Mul", "Mul", "Relu"]
    assert outputs_of(exact.model)(x)[0].tobytes() == expected != outputs_of(default.model)(x)[0].tobytes()


@pytest.mark.parametrize("distance", [0, 30])
def test_constants_are_not_regrouped_before_a_step_at_any_distance(distance):
    between = " ".join(f"t{n + 1} = Sin(t{n})" for n in range(distance))
    result = sw.optimize(model(SCALED % f"t0 = Abs(q) {between} y = Floor(t{distance})"))
    assert operators(result).count("Mul") == 2


@pytest.mark.parametrize("copy", ["Identity(product)", "Reshape(product, one)"])
def test_a_copy_stays_where_its_rounding_to_float16_decides_an_integer(copy):
    """3 * 1.333 is just under 4, and rounds to 4."""
    rewritten(f"""(float[n] x) => (y) <float[1] k = {{1.3333}}, int64[1] one = {{1}}> {{
        size = Shape(x) half = Cast<to = 10>(size) factor = Cast<to = 10>(k) product = Mul(half, factor)
        copy = {copy} y = Cast<to = 7>(copy) }}""")


@pytest.mark.parametrize(("last", "expected"), [("Reciprocal", ["Add", "Reciprocal"]), ("Exp", ["Exp"])])
def test_adding_zero_stays_where_the_sign_of_a_zero_matters(last, expected):
    text = f"(float[n] x) => (float[n] y) <float zero = {{0}}> {{ p = Add(x, zero) y = {last}(p) }}"
    assert operators(sw.optimize(model(text))) == expected


def test_a_wrong_declared_output_is_corrected_and_reported():
    result = sw.optimize(model("(float[n,4] x) => (float[n,5] y) { p = Identity(x) y = Relu(p) }"))
    assert result.corrected == {"y": "was declared as [n,5], and is now [n,4]"}
    onnx.checker.check_model(result.model, full_check=True)


@pytest.mark.parametrize(
    ("opset", "text"),
    [
        (7, "(float[n,3] x) => (y) { y = Clip<min = -0.25, max = 0.25>(x) }"),
        (9, "(float[n,3] x) => (y) { y = Slice<starts = [1], ends = [3], axes = [1]>(x) }"),
        (9, "(float[n,3] x) => (y, i) { y, i = TopK<k = 2>(x) }"),
        (9, "(float[1,1,n,3] x) => (y) <float[4] s = {1, 1, 2, 2}> { y = Upsample(x, s) }"),
        (9, "(float[n,3] x) => (y, float[n,3] mask) { y, mask = Dropout(x) }"),
        (10, "(float[n,3] x) => (y, mask) { y, mask = Dropout<ratio = 0.0>(x) }"),
        (10, "(float16[n,3] x) => (y) { y = Pad<pads = [0, 1, 0, 2], value = 1.5>(x) }"),
        (11, "(float[n,2,3] x) => (y) { y = Softmax<axis = 1>(x) }"),
        (11, "(float[n,4] x) => (a, b) { a, b = Split<axis = 1, split = [1, 3]>(x) }"),
        (13, "(float[n,4] x) => (a, b) { a, b = Split<axis = 1>(x) }"),
        (17, "(float[n,4] x) => (y) { y = ReduceMax<axes = [1], keepdims = 0>(x) }"),
    ],
)
def test_raising_the_opset_keeps_the_meaning(opset, text):
    proto = sw.analyze(model(text, opset)).annotated()
    sizes = [{"n": 1}, {"n": 3}]
    result = sw.optimize(proto, opset=21)
    assert result.model.opset_import[0].version == 21
    onnx.checker.check_model(result.model, full_check=True)
    for size in sizes:
        shape = sw.analyze(proto).at(size).shape("x")
        dtype = np.float16 if "float16" in text else np.float32
        x = {"x": np.random.default_rng(0).standard_normal(shape).astype(dtype)}
        for old, new in zip(outputs_of(proto)(x), outputs_of(result.model)(x), strict=True):
            np.testing.assert_allclose(new, old, rtol=1e-6)


def test_a_sparse_constant_survives():
    proto = model("(float[4] x) => (float[4] y) { w = Constant() p = Identity(x) y = Add(p, w) }")
    values, places = (onnx.numpy_helper.from_array(np.array(each)) for each in ([np.float32(5)], [2]))
    sparse = onnx.helper.make_sparse_tensor(values, places, [4])
    proto.graph.node[0].attribute.append(onnx.helper.make_attribute("sparse_value", sparse))
    result = rewritten(proto)
    assert operators(result) == ["Constant", "Add"] and result.model.graph.node[0].attribute[0].sparse_tensor == sparse


def test_a_refused_inlining_leaves_the_branch_whole():
    text = """(float[n] x) => (float[?] y) <float[3] w = {1, 2, 3}, int64 nine = {9}> {
        sum = MatMul(x, w) rows = Size(x) scaled = Mul(x, sum) count = Size(scaled) many = Greater(count, nine)
        y = If(many) <then_branch = a () => (float[?] p) { p = Neg(x) }, else_branch = b () => (float[?] q) { q = Abs(x) }> }"""
    result = rewritten(model(text), sizes=[{"n": 3}])
    assert "If" in operators(result) and "enforce n == 3" in result.skipped["KnownBranch"]


def test_nodes_that_a_rewrite_adds_are_as_sensitive_as_the_old():
    text = """(float[n,2] x) => (float[n,2] y) <float zero = {0}, int64[1] at = {0}> {
        more = Unsqueeze(x, at) product = Mul(more, zero) sum = Add(product, zero) inverse = Reciprocal(sum)
        sign = Tanh(inverse) y = Squeeze(sign, at) }"""
    assert operators(rewritten(model(text))) == ["Mul", "Add", "Reciprocal", "Tanh"]


def test_branches_of_different_shapes_stay_hidden_from_an_old_if():
    text = """(float[3,n] x) => (float[?,?,?] y) <int64[1] zero = {0}, int64[1] one = {1}, int64[2] front = {3, 1}> {
        shape = Shape(x) n = Gather(shape, one) target = Concat<axis = 0>(front, n) view = Reshape(x, target)
        sum = ReduceSum<keepdims = 0>(x) flag = Cast<to = 9>(sum)
        y = If(flag) <then_branch = a () => (p) { p = Slice(view, zero, one, zero) },
                      else_branch = b () => (q) { q = Concat<axis = 0>(view, view) }> }"""
    result = rewritten(model(text, 10), sizes=[{"n": 2}])
    assert "would fail onnxruntime's shape inference" in result.skipped["ReshapeTarget"]


@pytest.mark.parametrize("opset", [13, 14])
@pytest.mark.parametrize("axis", [0, 1, -2])
def test_an_old_softmax_over_several_axes_still_takes_empty_inputs(opset, axis):
    proto = sw.analyze(model(f"(float[a,b,c] x) => (y) {{ y = Softmax<axis = {axis}>(x) }}", 11)).annotated()
    before, after = outputs_of(proto), outputs_of(sw.optimize(proto, opset=opset).model)
    for shape in np.ndindex(3, 3, 3):
        x = {"x": np.random.default_rng(0).standard_normal(shape, "f")}
        assert_same(before(x), after(x))
