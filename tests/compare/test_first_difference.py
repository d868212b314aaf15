"""Where `compare` says that two ONNX models part. Each fault is written into the text, so its place is known."""

import numpy as np
import onnx
import pytest

import shapewise as sw
from shapewise.graph import recording
from shapewise.results.compare import likeness
from shapewise.runtime import stages

from support.cli import DECODER
from support.models import model

X = {"x": np.random.default_rng(0).standard_normal((6, 6)).astype(np.float32)}


def graph(nodes, outputs="y", inputs="float[6,6] x", stored="float half = {0.5}, float two = {2}"):
    return model(f"({inputs}) => ({outputs}) <{stored}> {{ {nodes} }}")


def first(a, b, **others):
    result = sw.compare(graph(a, **others), graph(b, **others), inputs=X)
    assert not result.passed and result.to_dict()["first_difference"]["tensor"] == result.first_difference.tensor
    return result.first_difference


CHAIN = "a = Sin(x) b = Mul(a, half) c = Exp(b) d = Add(c, x) y = Tanh(d)"


@pytest.mark.parametrize(
    ("other", "tensor", "in_b"),
    [
        (CHAIN.replace("half", "two"), "b", "b"),
        (CHAIN.replace("Exp", "Identity"), "c", "c"),
        (CHAIN.replace("Tanh", "Atan"), "y", "y"),
        (CHAIN.replace("Add(c, x)", "Add(c, a)"), "d", "d"),
        ("p = Sin(x) q = Mul(p, two) r = Exp(q) s = Add(r, x) y = Tanh(s)", "b", "q"),
        ("p = Sin(x) q = Mul(p, half) r = Exp(q) n = Neg(r) s = Add(n, x) y = Tanh(s)", "c", "n"),
        ("p = Sin(x) q = Mul(p, half) n = Mul(q, two) r = Exp(n) s = Add(r, x) y = Tanh(s)", "b", "n"),
        ("p = Sin(x) q = Mul(p, half) r = Exp(q) s = Add(r, p) y = Tanh(s)", "d", "s"),
        ("c = Sin(x) d = Mul(c, half) a = Exp(d) b = Sub(a, x) y = Tanh(b)", "d", "b"),  # names are used again
    ],
)
def test_the_node_at_fault_is_named(other, tensor, in_b):
    found = first(CHAIN, other)
    assert (found.tensor, found.b.tensor, found.explains) == (tensor, in_b, "all")


def test_the_error_is_followed_to_the_output():
    found = first(CHAIN, CHAIN.replace("half", "two"))
    assert [each.tensor for each in found.growth] == ["b", "c", "d", "y"]
    right = np.sin(X["x"]) / 2
    assert found.error == pytest.approx(np.max(3 * abs(right) / (abs(right) + np.percentile(abs(right), 90))), rel=0.03)
    assert found.causes == ("Its weight half differs in 1 of 1 elements, first at []: 2.0 instead of 0.5.",)


def test_an_attribute_that_differs_is_shown():
    nodes = "a = Softmax<axis = 0>(x) y = Sin(a)"
    assert first(nodes, nodes.replace("0", "1")).causes == ("Its axis is 0 in A, and 1 in B.",)


def test_transposed_and_reshaped_tensors_are_paired():
    other = "t = Transpose(x) p = Sin(t) q = Mul(p, half) r = Exp(q) n = Mul(r, two) u = Transpose(n) s = Add(u, x)"
    assert first(CHAIN, f"{other} y = Tanh(s)").tensor == "c"
    flat = "f = Flatten<axis = 0>(x) p = Sin(f) q = Mul(p, two) r = Exp(q) s = Add(r, f) t = Tanh(s) n = Shape(x)"
    assert first(CHAIN, f"{flat} y = Reshape(t, n)").tensor == "b"


@pytest.mark.parametrize("names", ["abc", "pqr"])
def test_a_wrong_transpose_is_a_fault(names):
    nodes = "{0} = Sin(x) {1} = Transpose<perm = [%s]>({0}) {2} = Add({1}, x) y = Exp({2})"
    assert first(nodes.format(*"abc") % "1, 0", nodes.format(*names) % "0, 1").tensor == "b"


MASKED = "hide = Less(x, half) bias = Where(hide, big, two) v = Sin(x) s = Add(v, bias) p = Softmax(s) y = Mul(p, two)"
LARGE = "float half = {-0.5}, float two = {2}, float big = {-1e4}, float huge = {-1e9}"


def test_a_tensor_that_differs_and_does_no_harm_is_not_blamed():
    other = MASKED.replace("big", "huge")
    result = sw.compare(graph(MASKED, stored=LARGE), graph(other, stored=LARGE), inputs=X)
    assert result.passed and result.to_dict()["first_difference"] is None
    assert first(MASKED, other.replace("Sin", "Cos"), stored=LARGE).tensor == "v"
    assert first(MASKED, other.replace("Mul", "Div"), stored=LARGE).tensor == "y"


def test_a_scale_that_has_moved_is_not_blamed():
    a = "q = Mul(x, half) k = Sin(x) s = MatMul(q, k) y = Tanh(s)"
    b = "q = Mul(x, two) k = Cos(x) m = MatMul(q, k) h = Mul(m, half) s = Mul(h, half) y = Tanh(s)"
    assert first(a, b).tensor == "k"


def test_only_what_leads_to_an_output_that_differs_is_blamed():
    a = "u = Abs(x) z = Mul(u, u) v = Sin(x) y = Exp(v)"
    assert first(a, a.replace("Abs", "Neg").replace("Sin", "Cos"), outputs="z, y").tensor == "v"


def test_of_two_faults_the_first_is_named():
    found = first(CHAIN, CHAIN.replace("Sin", "Tanh").replace("Add", "Sub"))
    assert (found.tensor, found.explains) == ("a", "part")


def test_a_difference_that_fades_and_is_magnified_again():
    nodes = "a = Sin(x) b = Mul(a, tiny) c = Add(b, two) y = ArgMax<axis = 1>(c)"
    assert first(nodes, nodes.replace("Sin", "Cos"), stored="float tiny = {1e-5}, float two = {2}").tensor == "a"


def test_a_fault_is_found_beside_the_error_of_quantising():
    stored = "float half = {0.5}, float two = {2}, float step = {0.02}, int8 zero = {0}"
    coarse = CHAIN.replace(
        "a = Sin(x)", "s = Sin(x) q = QuantizeLinear(s, step, zero) a = DequantizeLinear(q, step, zero)"
    )
    plain, good, bad = (graph(each, stored=stored) for each in (CHAIN, coarse, coarse.replace("Exp", "Cosh")))
    assert sw.compare(plain, good, inputs=X, tolerance=1e-3).first_difference.tensor == "a"
    assert sw.compare(plain, good, inputs=X).passed
    assert sw.compare(plain, bad, inputs=X).first_difference.tensor == "c"


def test_a_fault_within_the_rounding_of_two_quantised_models_is_found():
    nodes = "s = Sin(x) a = Mul(s, one) q = QuantizeLinear(a, step, zero) y = DequantizeLinear(q, step, zero)"
    stored = "float one = {%s}, float step = {0.01}, int8 zero = {0}"
    result = sw.compare(graph(nodes, stored=stored % 1), graph(nodes, stored=stored % 1.003), inputs=X)
    assert result.first_difference.tensor == "a" and "kept in float" in result.notes[0]


def test_nans_integers_and_sequences():
    assert first("a = Abs(x) b = Sqrt(a) y = Exp(b)", "a = Identity(x) b = Sqrt(a) y = Exp(b)").tensor == "a"
    assert sw.compare(graph("y = Sqrt(x)"), graph("y = Pow(x, half)"), inputs=X).passed
    picks = "i = ArgMax<axis = 1>(x) y = Gather(x, i)"
    assert first(picks, picks.replace("Max", "Min")).tensor == "i"
    listed = "a = Sin(x) s = SplitToSequence<axis = 0>(a) y = SequenceInsert(s, x)"
    assert first(listed, listed.replace("0", "1")).tensor == "s"
    assert first(listed, listed.replace("Sin", "Cos")).tensor == "a"


def test_a_type_that_numpy_lacks_is_passed_over(monkeypatch):
    monkeypatch.setattr(stages, "_STAGE_BYTES", 0)
    nodes = "h = Cast<to = 16>(x) f = Cast<to = 1>(h) a = Sin(f) y = Exp(a)"
    assert first(nodes, nodes.replace("Sin", "Cos")).tensor == "a"


def test_a_later_stage_knows_its_constants_and_the_length_of_a_list_of_sizes():
    nodes = """none = Constant<value = float[0] {}>() n = Shape(x) to = Add(n, n)
        a = Sin(x) r = Resize(a, none, none, to) y = Exp(r)"""
    a, b = (model(f"(float[6,6] x) => (y) {{ {each} }}", 13) for each in (nodes, nodes.replace("Sin", "Cos")))
    found = sw.compare(a, b).first_difference
    assert (found.tensor, found.explains) == ("a", "all")


def test_the_branch_of_an_if_is_looked_into():
    branches = """<then_branch = t() => (float[6,6] o) { a = Sin(x) o = Exp(a) },
                   else_branch = e() => (float[6,6] o) { a = Relu(x) o = Exp(a) }>"""
    nodes = f"u = If {branches} (flag) v = If {branches.replace('Relu', 'Abs')} (flag) y = Add(u, v)"
    inputs = "float[6,6] x, bool flag"
    assert first(nodes, nodes.replace("Sin", "Cos"), inputs=inputs).tensor == "a"
    assert first(nodes, nodes.replace("Abs", "Neg"), inputs=inputs).a.op_type == "Abs"


def test_a_loop_is_one_node_and_a_function_is_opened():
    body = "b(int64 i, bool c, float[6,6] s) => (bool d, float[6,6] t) { d = Identity(c) t = Sin(s) }"
    nodes, stored = f'a = Exp(x) l = Loop<body = {body}>(n, "", a) y = Neg(l)', "int64 n = {3}"
    found = first(nodes, nodes.replace("Sin", "Cos"), stored=stored)
    assert (found.tensor, found.causes) == ("l", ("The tensors inside its body were not compared.",))
    text = """(float[6,6] x) => (y) { y = local.f(x) }
        <domain: "local", opset_import: ["": 21]> f(u) => (w) { v = Sin(u) w = Exp(v) }"""
    assert sw.compare(model(text), model(text.replace("Sin", "Cos"))).first_difference.op_type == "Sin"


@pytest.mark.parametrize("refuser", "AB")
def test_the_cause_of_a_refusal_is_found(refuser):
    good = "i = ArgMax<axis = 1>(x) j = Mul(i, one) y = Gather(x, j)"
    models = [graph(each, stored="int64 one = {1}, int64 far = {99}") for each in (good, good.replace("one", "far"))]
    result = sw.compare(*(models if refuser == "B" else models[::-1]), inputs=X)
    assert (result.passed, result.refusal.model, result.first_difference.tensor) == (False, refuser, "j")


def test_a_node_that_refuses_equal_inputs_is_named():
    nodes, stored = "a = Sin(x) r = Reshape(a, to) y = Exp(r)", "int64[2] to = {%s, 6}"
    a, b = (graph(nodes, inputs="float[n,6] x", stored=stored % size) for size in (-1, 4))
    found = sw.compare(a, b, inputs=X).first_difference
    assert (found.tensor, found.difference) == ("r", "cannot be computed in B")
    fixed = sw.compare(graph(nodes, stored=stored % 6), graph(nodes, stored=stored % 4))
    assert (fixed.refusal.model, fixed.first_difference.tensor) == ("B", "r")
    assert sw.compare(a, b, at={"n": 4}).passed and not sw.compare(a, b).passed


def test_small_stages_and_tensors_on_disk_give_the_same_answer(monkeypatch):
    monkeypatch.setattr(stages, "_STAGE_BYTES", 1 << 21)
    monkeypatch.setattr(recording, "_IN_MEMORY", 0)
    monkeypatch.setattr(recording, "_ALWAYS_IN_MEMORY", 0)
    faulty = onnx.load(DECODER)
    node = [each for each in faulty.graph.node if each.op_type == "Softmax"][-1]
    node.op_type = "LogSoftmax"
    assert sw.compare(DECODER, faulty).first_difference.tensor == node.output[0]


def test_the_search_by_value_looks_at_a_fixed_number_of_tensors(monkeypatch):
    def chain(prefix, fault):
        steps = (f"{prefix}{at + 1} = {'Div' if at == fault else 'Add'}({prefix}{at}, half)" for at in range(300))
        return f"{prefix}0 = Sin(x) {' '.join(steps)} y = Neg({prefix}300)"

    rows, distances = [], vars(likeness)["_distances"]
    monkeypatch.setattr(likeness, "_NEIGHBOURS", 4)
    monkeypatch.setattr(likeness, "_distances", lambda a, b: rows.append(len(np.atleast_2d(a))) or distances(a, b))
    assert first(chain("a", None), chain("b", 200)).tensor == "a201"
    assert sum(rows) < 300 * 300 / 4


def test_a_tensor_that_nearly_equals_the_faulty_one_is_not_blamed_in_its_place():
    text = """<ir_version: 10, opset_import: ["": 18]> g (float[8,64] x) => (float[8,64] {2})
        <float c = {{1.000002}}> {{ {0} = Sin(x)  {1} = {3}({0}, c)  {2} = Tanh({1}) }}"""
    a, b = (onnx.parser.parse_model(text.format(*each)) for each in (("s", "m", "y", "Mul"), ("t", "u", "v", "Add")))
    assert sw.compare(a, b).first_difference.tensor == "m"
