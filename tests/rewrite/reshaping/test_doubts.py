"""Constants that may stand for an old size: each is refused, and then gives what numpy does under either reading."""

import json

import numpy as np
import onnx
import pytest

import shapewise as sw

from support.cli import refusal, run, run_json, saved
from support.models import model
from support.rewrites import assert_same, outputs_of

SEQ = {"x": ("seq", 3)}
CONSTANTS = (
    "int64[1] v0 = {0}, int64[1] v1 = {1}, int64[1] m1 = {-1}, int64[1] end = {9223372036854775807}, int64 i0 = {0}"
)


def frozen(body, constant, shape="16,3"):
    return f"(float[{shape}] x) => (y) <{CONSTANTS}, {constant}> {{ {body} }}"


def result_of(result, *shape):
    x = np.random.default_rng(0).standard_normal(shape).astype("f")
    return x, outputs_of(result.model)({"x": x})


# The body, its constant, and the result in numpy for x and what the constant stands for: 16, or the length.
DOUBTS = {
    "divisor": ("y = Div(x, c)", "float c = {16}", lambda x, n: x / n),
    "reciprocal": ("y = Mul(x, c)", "float c = {0.0625}", lambda x, n: x / n),
    "root": ("y = Mul(x, c)", "float c = {0.25}", lambda x, n: x / n**0.5),
    "one less": ("y = Div(x, c)", "float c = {15}", lambda x, n: x / (n - 1)),
    "centre": ("y = Sub(x, c)", "float c = {7.5}", lambda x, n: x - (n - 1) / 2),
    "elements": ("y = Div(x, c)", "float c = {48}", lambda x, n: x / (3 * n)),
    "unbiased": ("y = Mul(x, c)", "float c = {1.0666667}", lambda x, n: x * n / (n - 1)),
    "logarithm": ("y = Mul(x, c)", "float c = {2.7725887}", lambda x, n: x * np.log(n)),
    "computed": ("r = Sqrt(c) y = Div(x, r)", "float c = {16}", lambda x, n: x / n**0.5),
    "in a vector": ("y = Mul(x, c)", "float[3] c = {1, 16, 1}", lambda x, n: x * [1, n, 1]),
    "in a stored row": ("y = Mul(x, c)", f"float[16,1] c = {{{','.join(['0.0625'] * 16)}}}", lambda x, n: x / n),
    "modulus": ("i = ArgMax(x) s = Add(i, i) m = Mod(s, c) y = Cast<to = 1>(m)", "int64 c = {16}", lambda x, n: 2 * x.argmax(0)[None] % n),
    "index": ("y = Gather(x, c)", "int64 c = {15}", lambda x, n: x[n - 1]),
    "indices": ("y = GatherND(x, c)", "int64[2,2] c = {15, 0, 15, 2}", lambda x, n: x[n - 1, [0, 2]]),
    "end": ("y = Slice(x, v0, c, v0)", "int64[1] c = {16}", lambda x, n: x[:n]),
    "half": ("y = Slice(x, c, end, v0)", "int64[1] c = {-8}", lambda x, n: x[-(n // 2) :]),
    "count": ("y, i = TopK<axis = 0>(x, c)", "int64[1] c = {16}", lambda x, n: -np.sort(-x, 0)[:n]),
    "tile": ("m = ReduceMax(x, v0) t = Tile(m, c) y = ReduceSum(t, v0)", "int64[2] c = {16, 1}", lambda x, n: x.max(0)[None] * n),
    "expand": ("m = ReduceMax(x, v0) y = Expand(m, c)", "int64[2] c = {16, 3}", lambda x, n: x.max(0)[None].repeat(n, 0)),
    "zeros": ("z = ConstantOfShape(c) y = Concat<axis = 0>(x, z)", "int64[2] c = {16, 3}", lambda x, n: np.r_[x, np.zeros((n, 3))]),
    "padding": ("y = Pad(x, c)", "int64[4] c = {15, 0, 0, 0}", lambda x, n: np.r_[np.zeros((n - 1, 3)), x]),
    "offset": ("y = Trilu(x, c)", "int64 c = {-8}", lambda x, n: np.triu(x, -(n // 2))),
    "part": ("y, rest = Split(x, c)", "int64[2] c = {8, 8}", lambda x, n: x[: n // 2]),
    "size": ("y = Resize(x, , , c)", "int64[2] c = {32, 3}", lambda x, n: x.repeat(2, 0) if n == len(x) else None),
}  # fmt: skip


@pytest.mark.parametrize("name", DOUBTS)
def test_a_doubt_is_refused_and_either_reading_can_be_had(name):
    body, constant, expected = DOUBTS[name]
    proto = model(frozen(body, constant))
    with pytest.raises(sw.DoubtError) as error:
        sw.reshape(proto, SEQ)
    (doubt,) = error.value.doubts
    assert all(each in str(error.value) for each in (repr(doubt.node), doubt.keep, doubt.follow))
    for choice, size in (("keep", 16), ("follow", 22)):
        result = sw.reshape(proto, SEQ, **{choice: [doubt.node]})
        x, outputs = result_of(result, 22, 3)
        if (wanted := expected(x, size)) is not None:
            assert_same([wanted.astype("f")], outputs)
        assert [(each.node, each.choice) for each in result.reshaping.settled] == [(doubt.node, choice)]


@pytest.mark.parametrize(
    ("body", "constant", "words"),
    [
        ("y = Mul(x, c)", "float c = {4.1231056}", "has the number 4.12311"),
        ("y = Add(x, c)", "float c = {23}", "has the number 23"),
        ("y = Gather(x, c)", "int64[5] c = {0, 3, 7, 11, 14}", "stored indices into axis 0"),
        ("y = GatherND(x, c)", "int64[2,2] c = {15, 0, 3, 1}", "stored indices into axis 0"),
        ("y = Mul(x, c)", "float[3] c = {0, 0.0625, 0.125}", "counts by or to 0.0625"),
        ("y = Resize(x, , c)", "float[2] c = {1.5, 1}", "has the scale 1.5"),
        ("y = Resize(x, , c)", "float[2] c = {1, 1}", "scales by 1"),
        ("y = Mul(x, c)", "float[3] c = {26.666666, 1, 26.666666}", "has the number 26.6667"),
        ("y = MatMul(x, c)", "float[3,3] c = {16, 0, 8, 0, 1, 0, 0, 0, 1}", "has the number 16"),
        ("d = DequantizeLinear(q, c) y = Mul(x, d)", "float c = {0.0003125}, uint8 q = {200}", "has the number 0.0625"),
        ("y = CenterCropPad<axes = [0]>(x, c)", "int64[1] c = {10}", "has the number 10"),
        ("y, z = Split(x, c)", "int64[2] c = {15, 1}", "has the part 1"),
        ("y = Pad(x, c)", "int64[4] c = {0, 0, 0, 0}", "pads by nothing"),
        ("y, z = Split<num_outputs = 2>(x)", "int64 c = {0}", "2 equal parts"),
        ("y = Gemm<transA = 1, alpha = 0.0625>(x, x)", "int64 c = {0}", "0.0625 as its alpha"),
        ("y = ThresholdedRelu<alpha = 16.0>(x)", "int64 c = {0}", "16 as its alpha"),
        ("y = Reshape(x, c)", "int64[3] c = {3, -1, 16}", "beside a -1"),
        ("y = Identity(c)", "int64 c = {16}", "gives the output 'y'"),
        ("m = ReduceSum(x, v0) g = Greater(m, m) k = Gather<axis = 1>(g, i0) y = If(k) <then_branch = a () => (float[?,?] p) { p = Div(x, c) }, else_branch = b () => (float[?,?] q) { q = Abs(x) }>", "float c = {16}", "works with the number 16"),
        ("n = Shape<end = 1>(x) k = Greater(n, c) y = If(k) <then_branch = a () => (float[?,?] p) { p = Slice(x, v1, end) }, else_branch = b () => (float[?,?] q) { q = Abs(x) }>", "int64 c = {10}", "takes one branch"),
    ],
)  # fmt: skip
def test_what_else_is_a_doubt(body, constant, words):
    proto = model(frozen(body, constant))
    with pytest.raises(sw.DoubtError, match=words):
        sw.reshape(proto, SEQ)
    x, outputs = result_of(sw.reshape(proto, SEQ, keep="all"), 16, 3)
    assert_same(outputs_of(proto)({"x": x}), outputs)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("body", "constant", "shape", "expected"),
    [
        ("y = Mul(x, c)", "float c = {2}", "16,3", lambda x: x * 2),
        ("y = Div(x, c)", "float c = {255}", "12,3", lambda x: x / 255),
        ("y = Mul(x, c)", "float[1] c = {0.8731592}", "16,3", lambda x: x * 0.8731592),
        ("y = Gather(x, c)", "int64 c = {-1}", "16,3", lambda x: x[-1]),
        ("y = Slice(x, v1, c, v0)", "int64[1] c = {-1}", "16,3", lambda x: x[1:-1]),
        ("a, b = Split(x, c) y = Mul(a, b)", "int64[2] c = {1, 15}", "16,3", lambda x: x[:1] * x[1:]),
        ("h = Slice(x, v0, c, v0) t = Slice(x, v1, end, v0) y = Sub(t, h)", "int64[1] c = {15}", "16,3", lambda x: np.diff(x, axis=0)),
        ("m = ReduceMax(x, v0) e = Tile(m, c) y = Concat<axis = 1>(x, e)", "int64[2] c = {16, 1}", "16,3", lambda x: np.c_[x, x.max(0) + 0 * x]),
        ("e = Tile(x, c) y = MatMul(e, w)", "int64[2] c = {1, 4}, float[4,2] w = {1, 0, 1, 0, 1, 0, 1, 2}", "4,1", lambda x: x * [4, 2]),
        ("t = Transpose(x) p = MatMul(x, t) s = Div(p, c) y = Softmax(s)", "float c = {4}", "16,16", lambda x: softmax(x @ x.T / 4)),
        ("a = Add(x, c) k = Clip(a, zero, six) m = Mul(x, k) y = Div(m, six)", "float c = {3}, float zero = {0}, float six = {6}", "6,3", lambda x: x * (x + 3).clip(0, 6) / 6),
    ],
)  # fmt: skip
def test_what_is_shown_needs_no_option(body, constant, shape, expected):
    width = int(shape.split(",")[1])
    x, outputs = result_of(sw.reshape(model(frozen(body, constant, shape)), {"x": ("seq", width)}), 21, width)
    assert_same([expected(x).astype("f")], outputs)


def test_a_branch_on_the_length_stays_a_branch():
    body = """n = Shape<end = 1>(x) k = Greater(n, c) y = If(k) <then_branch = a () => (float[?,?] p) { p = Neg(x) },
        else_branch = b () => (float[?,?] q) { q = Abs(x) }>"""
    result = sw.reshape(model(frozen(body, "int64 c = {10}")), SEQ)
    for length, function in ((5, np.abs), (21, np.negative)):
        x, outputs = result_of(result, length, 3)
        assert_same([function(x)], outputs)


def test_a_constant_in_a_local_function_is_a_doubt_too():
    proto = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "own": 1]>
        g (float[16,3] x) => (float[16,3] y) { y = own.Share(x) }
        <domain: "own", opset_import: ["": 18]> Share (a) => (b) { n = Constant<value_float = 16.0>() b = Div(a, n) }""")
    with pytest.raises(sw.DoubtError, match="has the number 16") as error:
        sw.reshape(proto, SEQ)
    x, outputs = result_of(sw.reshape(proto, SEQ, follow=error.value.node), 5, 3)
    assert_same([x / 5], outputs)


@pytest.mark.parametrize(
    "body", ["t = Transpose(x) p = MatMul(t, x) s = Div(p, c)", "t = Transpose(x) q = Div(t, c) s = MatMul(q, x)"]
)
def test_a_length_is_no_head_size(body):
    proto = model(frozen(f"{body} y = Softmax(s)", "float c = {4}", "16,16"))
    with pytest.raises(sw.DoubtError, match="sqrt"):
        sw.reshape(proto, {"x": ("seq", 16)})
    x, outputs = result_of(sw.reshape(proto, {"x": ("seq", 16)}, follow="all"), 9, 16)
    assert_same([softmax(x.T @ x / 3)], outputs)


def test_an_unrolled_loop_is_refused():
    body = "a, b, d = Split(x, c) p = Mul(a, b) y = Add(p, d)"
    with pytest.raises(sw.ShapeError, match="seq == 3"):
        sw.reshape(model(frozen(body, "int64[3] c = {1, 1, 1}", "3,3")), SEQ, follow="all")


@pytest.mark.parametrize(
    "body", ["p = Pad(x, pads) y = Conv<strides = [2]>(p, w)", "y = Conv<strides = [2], pads = [0, 1]>(x, w)"]
)
def test_same_padding_follows_the_size(body):
    text = f"(float[1,1,8] x) => (y) <float[1,1,3] w = {{0.3, 0.5, 0.7}}, int64[6] pads = {{0, 0, 0, 0, 0, 1}}> {{ {body} }}"
    with pytest.raises(sw.DoubtError):
        sw.reshape(model(text), {"x": (1, 1, "n")})
    x, outputs = result_of(sw.reshape(model(text), {"x": (1, 1, "n")}, follow="all"), 1, 1, 11)
    assert_same([np.correlate(np.pad(x[0, 0], 1), [0.3, 0.5, 0.7])[None, None, ::2].astype("f")], outputs)


IMAGE = {"x": (1, 1, "height", "width")}


def test_a_pool_may_have_been_adaptive():
    proto = model("(float[1,1,8,8] x) => (y) { y = AveragePool<kernel_shape = [4, 4], strides = [4, 4]>(x) }")
    with pytest.raises(sw.DoubtError, match="adaptive pool to 2x2"):
        sw.reshape(proto, IMAGE)
    x, outputs = result_of(sw.reshape(proto, IMAGE, follow="y"), 1, 1, 5, 12)
    cells = [[x[0, 0, rows, columns].mean() for columns in np.s_[:6, 6:]] for rows in np.s_[:3, 2:]]
    assert_same([np.array([[cells]], "f")], outputs)


def test_between_height_and_width_the_user_names_the_formula():
    proto = model("(float[1,1,8,8] x) => (y) <float c = {8}> { y = Div(x, c) }")
    with pytest.raises(sw.DoubtError, match="NODE=FORMULA, with one of height, width"):
        sw.reshape(proto, IMAGE, follow="all")
    x, outputs = result_of(sw.reshape(proto, IMAGE, follow="y=width"), 1, 1, 5, 12)
    assert_same([x / 12], outputs)
    with pytest.raises(sw.DoubtError, match="NODE=FORMULA"):
        sw.reshape(proto, IMAGE, follow="y=width+1")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x) y = Add(p, learnt)", "has the weight 'learnt'"),
        ("t = Transpose<perm = [0, 1, 3, 2]>(x) y = Add(x, t)", "give height and width one name"),
    ],
)
def test_a_result_that_would_run_only_at_some_sizes_is_refused(body, words):
    text = f"(float[1,1,6,6] x) => (y) <float[3,1] learnt = {{0.3, 0.1, 0.7}}> {{ {body} }}"
    with pytest.raises(sw.ShapeError, match=words):
        sw.reshape(model(text), IMAGE, keep="all")


TWO = frozen("a = Div(x, c) y = Mul(a, d)", "float c = {16}, float d = {15}")


def test_the_command_lists_every_doubt_and_records_the_users_word(tmp_path):
    words = "reshape", saved(tmp_path, TWO), "--input", "x=seq,3", "-o", tmp_path / "out.onnx"
    refused = run(*words, "--keep", "a")
    assert refused.status == 1 and "'y' (Mul)" in refused.err and "'a'" not in refused.err
    assert "'a' (Div)" in run(*words).err and not (tmp_path / "out.onnx").exists()
    assert "a --keep it has the number 16: it stays 16" in run(*words, "--keep", "a", "--follow", "all").lines
    settled = run_json(*words, "--keep", "a", "--follow", "all")["reshaping"]["settled"]
    assert [(each["node"], each["outcome"]) for each in settled] == [("a", "it stays 16"), ("y", "it becomes seq-1")]
    (entry,) = onnx.load(tmp_path / "out.onnx").metadata_props
    assert (entry.key, list(map(json.loads, entry.value.splitlines()))) == ("shapewise.settled", settled)


@pytest.mark.parametrize(
    ("words", "message"),
    [(("--keep", "b"), "unknown node 'b'"), (("--keep", "all", "--follow", "all"), "both to keep and to follow")],
)
def test_a_bad_choice_gets_one_message(tmp_path, words, message):
    assert message in refusal("reshape", saved(tmp_path, TWO), "--input", "x=seq,3", *words)


def test_a_name_that_settles_nothing_is_noted():
    result = sw.reshape(model(frozen("y = Mul(x, c)", "float c = {2}")), SEQ, follow="y")
    assert "no doubt at 'y'" in result.reshaping.notes[0]


def test_a_repair_has_the_same_doubts(tmp_path):
    path = saved(tmp_path, frozen("r = Reshape(x, s) y = Div(r, c)", "float c = {16}, int64[3] s = {16, 3, 1}", "n,3"))
    assert {(each.node, each.fixable) for each in sw.analyze(path).lint().defects} == {("r", False), ("y", False)}
    assert run("lint", path, "--fix").status == 1 and run("lint", path, "--fix", "--follow", "y").status == 0
    x, outputs = result_of(sw.repair(path, follow="all"), 5, 3)
    assert_same([x[..., None] / 5], outputs)


def test_windows_that_no_index_map_states_are_a_doubt():
    body = 'y = AveragePool<kernel_shape = [1], strides = [8], auto_pad = "SAME_UPPER">(x)'
    with pytest.raises(sw.DoubtError, match="windows that cannot be followed"):
        sw.reshape(model(f"(float[1,3,16] x) => (y) {{ {body} }}"), {"x": (1, 3, "length")})
