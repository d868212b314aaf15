"""Formulas and refusals that a person can read."""

import onnx.parser
import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees, grid

ENDS = "zero = Constant<value_ints=[0]>() end = Constant<value_ints=[9223372036854775807]>()"
MERGING = f"""(float[1,1,H] x) => (y) {{ {ENDS}
    w = Constant<value=float[1,1,4] {{1,1,1,1}}>() one = Constant<value_ints=[1]>() two = Constant<value_ints=[2]>()
    c = Conv<strides=[4]>(x, w) even = Slice(c, zero, end, two, two) odd = Slice(c, one, end, two, two)
    both = Concat<axis=1>(even, odd) s = Shape<start=2>(even) target = Concat<axis=0>(s, two) y = Reshape(both, target)
}}"""


@pytest.mark.parametrize("shift", [-2, 3])
def test_a_roll_keeps_the_length(shift):
    analysis = agrees(f"""(float[N] x) => (y) {{ {ENDS} k = Constant<value_ints=[{shift}]>()
        tail = Slice(x, k, end) head = Slice(x, zero, k) y = Concat<axis=0>(tail, head)
    }}""")
    assert analysis.shape("y") == (sw.Dim("N"),)


def test_equal_sizes_are_both_at_least_one():
    assert "min" not in str(agrees(MERGING, grid("H", range(8, 26))).shape("y"))


def test_a_refusal_gives_the_readable_condition_in_place_of_a_long_one():
    text = """(float[image_height,image_width] x) => (y) {
        seven = Constant<value_ints=[7]>() shape = Shape(x) windows = Div(shape, seven)
        target = Concat<axis=0>(windows, seven, seven) y = Reshape<allowzero=1>(x, target)
    }"""
    with pytest.raises(sw.ShapeError) as refusal:
        sw.analyze(model(text)).at(image_height=14, image_width=15)
    assert "needs image_width % 7 == 0" in str(refusal.value).replace("image_height % 7 == 0 and ", "")
    assert "//" not in str(refusal.value)


def test_a_later_requirement_shortens_an_earlier_shape():
    analysis = agrees(f"""(float[N] x) => (head, y) {{ {ENDS} k = Constant<value_ints=[3]>()
        head = Slice(x, zero, k) i = Constant<value_int=7>() y = Gather(x, i)
    }}""")
    assert analysis.shape("head") == (3,)
    assert analysis.annotated().graph.output[0].type.tensor_type.shape.dim[0].dim_value == 3


def test_a_declared_formula_cannot_be_negative():
    analysis = sw.analyze(model('(float[T] a, float[S] b, float["T-S"] x) => (y) { y = Relu(x) }'))
    assert [(need.condition, need.node) for need in analysis.requirements] == [("S <= T", "x")]
    assert analysis.at(T=3, S=3).shape("y") == (0,)
    with pytest.raises(sw.ShapeError, match="input 'x'"):
        analysis.at(T=1, S=3)


def test_a_tie_cannot_become_negative():
    tied = sw.analyze(model("(float[N] x, float[M] z) => (y) { y = Concat<axis=0>(x, z) }")).at(N="M-5")
    assert tied.at(M=5).shape("y") == (5,)
    with pytest.raises(sw.ShapeError, match="input 'x'"):
        tied.at(M=3)


def test_an_input_without_a_rank_takes_new_symbols():
    analysis = sw.analyze(model("(float[] x, float[4,5] w) => (y) { y = MatMul(x, w) }"))
    batched = analysis.with_inputs({"x": ("b", 4)})
    assert (batched.symbols, batched.macs) == (("b",), sw.Dim("20*b"))
    assert (batched.at(b=3).shape("y"), batched.at(b=0).shape("y"), batched.at(b=3).symbols) == ((3, 5), (0, 5), ())


def test_padding_that_the_requirements_rule_out_leaves_no_trace():
    analysis = agrees("""(float[N] x) => (y, z) {
        zero = Constant<value_ints=[0]>() eight = Constant<value_ints=[8]>() rows = Constant<value_ints=[-1,8]>()
        n = Shape(x) negative = Neg(n) padding = Mod(negative, eight) end = Sub(n, padding)
        y = Slice(x, zero, end) z = Reshape(x, rows)
    }""")
    assert analysis.shape("y") == (sw.Dim("N"),)


def test_the_largest_integer_is_no_bound():
    text = """(float[1,N,4] boxes, float[1,1,N] scores) => (y) <int64 most = {9223372036854775807}>
    { y = NonMaxSuppression(boxes, scores, most) }"""
    assert [str(each.bound) for each in sw.analyze(model(text)).unknowns] == ["N"]


def test_a_custom_rule_reads_a_formula_from_an_attribute():
    @sw.operator("Stretch", domain="formulas.test")
    def stretch(op, x, *, length):
        return sw.Tensor(x.dtype, [op.formula(length)])

    text = """<ir_version: 10, opset_import: ["formulas.test": 1]>
        g (float[n] x) => (float[] y) { y = formulas.test.Stretch<length = "2*n+1">(x) }"""
    assert sw.analyze(onnx.parser.parse_model(text)).at(n=3).shape("y") == (7,)
