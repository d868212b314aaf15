"""Cases on which random graphs have shown the rules and onnxruntime to differ. Most involve an empty tensor."""

import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees, grid

TAIL = "one = Constant<value_ints=[1]>() zero = Constant<value_ints=[0]>() far = Constant<value_ints=[99]>()"


def with_zeros(*symbols):
    return grid(symbols, (0, 1, 2, 3), most=256)


@pytest.mark.parametrize("parts", ["x, empty", "empty, x", "empty, x, empty, x"])
def test_concat_ignores_the_width_of_a_part_without_rows(parts):
    analysis = agrees(f"""(float[N,W] x, float[0,5] empty) => (y) {{ y = Concat<axis=0>({parts}) }}""")
    assert analysis.requirements == ()


@pytest.mark.parametrize(
    "join", ["y = Concat<axis=0>(p, q)", "both = SequenceConstruct(p, q) y = ConcatFromSequence<axis=0>(both)"]
)
def test_joining_parts_that_may_each_have_no_rows(join):
    text = f"""(float[N,V] x, float[M,W] z) => (y) {{
        {TAIL} p = Slice(x, one, far, zero) q = Slice(z, one, far, zero) {join}
    }}"""
    agrees(text, grid("NVMW", (1, 2, 3), most=81))


def test_concat_refuses_to_leave_rows_unwritten():
    """onnxruntime runs this, and hands out uninitialised memory for the rows of z."""
    analysis = sw.analyze(model("(float[N,2] x, float[3,W] z) => (y) { y = Concat<axis=0>(x, z) }"))
    with pytest.raises(sw.ShapeError):
        analysis.at(N=1, W=0)


@pytest.mark.parametrize("keepdims", [0, 1])
def test_argmax_of_an_empty_axis_runs_where_the_result_is_empty(keepdims):
    agrees(f"(float[N,M] x) => (y) {{ y = ArgMax<axis=0, keepdims={keepdims}>(x) }}", with_zeros("N", "M"))


@pytest.mark.parametrize("mode", ["edge", "reflect"])
@pytest.mark.parametrize("pads", [[0, -2, 0, 1], [0, 1, 0, -1], [1, -1, 0, 3]])
def test_pad_copies_nothing_from_an_empty_tensor(mode, pads):
    text = f"""(float[N,M] x) => (y) {{ pads = Constant<value_ints={pads}>() y = Pad<mode="{mode}">(x, pads) }}"""
    agrees(text, [*with_zeros("N", "M"), {"N": 2, "M": 6}])


def test_gather_nd_checks_every_column_of_uniform_indices():
    analysis = agrees("""(float[N,M] x, float[K,2] like) => (y) {
        shape = Shape(like)
        indices = ConstantOfShape<value=int64[1] {1}>(shape)
        y = GatherND(x, indices)
    }""")
    assert len(analysis.requirements) == 2


def test_conv_transpose_adds_no_output_padding_to_an_empty_axis():
    text = "(float[1,1,N] x, float[1,1,3] w) => (y) { y = ConvTranspose<strides=[2], output_padding=[1]>(x, w) }"
    agrees(text, with_zeros("N"))


def test_resize_cannot_keep_proportions_within_a_limit_of_zero():
    agrees(
        f"""(float[N,M] x, float[H,W] like) => (y) {{
        {TAIL} shape = Shape(like) sizes = Sub(shape, one)
        y = Resize<keep_aspect_ratio_policy="not_larger">(x, , , sizes)
    }}""",
        [{"N": 2, "M": 4, "H": height, "W": 5} for height in (1, 2, 3)],
    )


@pytest.mark.parametrize("turns", [2, 3])
def test_scan_outputs_take_the_shape_of_the_first_turn(turns):
    agrees(f"""(float[N,M] x) => (y) {{
        turns = Constant<value_int={turns}>()
        last, y = Loop(turns, , x) <body = turn (int64 i, bool go, float[?,?] before) => (still, after, item) {{
            still = Identity(go) after = Transpose(before) item = Identity(after)
        }}>
    }}""")


def test_a_loop_body_knows_that_there_is_a_turn():
    """The first pair of rows is whole, because with one row there is no turn."""
    analysis = agrees("""(float[N,3] x) => (y) {
        first = Constant<value_int=0>() two = Constant<value_int=2>()
        shape = Shape(x) rows = Gather(shape, first) turns = Div(rows, two)
        start = Constant<value_ints=[0]>() none = SequenceEmpty()
        stop, pairs = Loop(turns, , start, none) <
            body = turn (int64 i, bool go, int64[1] at, seq(float[?,?]) before) => (still, next, after) {
                still = Identity(go) next = Add(at, two) pair = Slice(x, at, next) after = SequenceInsert(before, pair)
            }
        >
        y = ConcatFromSequence<axis=0>(pairs)
    }""")
    assert str(analysis.shape("y")[0]) == "2*(N//2)"
