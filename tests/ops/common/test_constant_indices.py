"""A constant index is a requirement: `at` refuses exactly the sizes at which onnxruntime does."""

from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import shapewise as sw

from support.models import model
from support.runtime import agrees, feeds, session
from support.shared import ROOT

needs_checks = pytest.mark.skipif(
    tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32),
    reason="older kernels read or write outside their tensors, and do not refuse",
)
M = "com.microsoft."
BOXES = "float[2,4] r = {0, 0, 1, 1, 0, 0, 1, 1}"
GROUPED = f"y, a, b = {M}GroupQueryAttention<num_heads=1, kv_num_heads=1"
ROTARY = "(float[1,2,16] q, float[1,1,4,16] k, float[n,8] c) => (y)"
SPARSE = f"y, a, b = {M}SparseAttention<num_heads=1, kv_num_heads=1, sparse_block_size=64>(q, q, q, k, k, r, c, t, i)"
LENGTH_OF_K = "s = Shape<start=2, end=3>(k) u = Squeeze(s) t = Cast<to=6>(u)"
LENGTH_OF_Q = "s = Shape<start=1, end=2>(q) u = Squeeze(s) t = Cast<to=6>(u)"


def sizes(*lengths):
    return [{"n": length} for length in lengths]


def embedding(ids, segment, position):
    stored = f"int32[1,1] a = {{{ids}}}, int32[1,1] b = {{{segment}}}, int32[1,1] c = {{{position}}}"
    return f"(float[n,4] w, float[4] g) => (y) <{stored}> {{ y, m = {M}EmbedLayerNormalization(a,b,w,w,w,g,g,,c) }}"


@needs_checks
@pytest.mark.parametrize(
    "text",
    [
        f"(float[n,1,4,4] x) => (y) <{BOXES}, int64[2] i = {{0, 2}}> {{ y = RoiAlign(x, r, i) }}",
        "(float[n,1,4,4] x) => (y) <float[2,5] r = {2, 0, 0, 0.5, 1, 1, 0, 0, 1, 3}> "
        "{ y = MaxRoiPool<pooled_shape=[1,1]>(x, r) }",
        f"(float[n,1,4,4] x) => (y) <{BOXES}, int32[2] i = {{2, 0}}, int32[2] c = {{2, 2}}> "
        f"{{ y = {M}CropAndResize(x, r, i, c) }}",
        "(float[2,n] x) => (y) <int64[2] i = {-100, 2}> { y = NegativeLogLikelihoodLoss<ignore_index=-100>(x, i) }",
        "(float[3,n] x) => (y) <int64[3] i = {9, 2, -4}> { y = SoftmaxCrossEntropyLoss<ignore_index=9>(x, i) }",
        embedding(2, 0, 0),
        embedding(0, 2, 0),
        embedding(0, 0, 2),
        f"(float[1,1,16] q, float[1,1,n,16] k) => (y) <int32[1] i = {{2}}> "
        f"{{ {LENGTH_OF_K} {GROUPED}>(q, q, q, k, k, i, t) }}",
        f"(float[1,n,16] q, float[1,1,8,16] k) => (y) <int32[1] i = {{1}}, int32 t = {{6}}> "
        f"{{ {GROUPED}>(q, q, q, k, k, i, t) }}",
        f"{ROTARY} <int32[1] i = {{3}}, int32 t = {{2}}> {{ {GROUPED}, do_rotary=1>(q, q, q, k, k, i, t, c, c) }}",
        *(
            f"{ROTARY} <int32[1] i = {{{total - 1}}}, int32 t = {{{total}}}, int64[1,2] p = {{{positions}}}> "
            f"{{ {GROUPED}, do_rotary=1>(q, q, q, k, k, i, t, c, c, p) }}"
            for total, positions in ((2, "3, 0"), (2, "0, 3"), (3, "0, 4"))
        ),
        "(float[n,2] x, float[2,1,2] w, float[2,2,1] s) => (y) <int32[3] i = {0, 1, 3}> "
        f"{{ y, a = {M}VarlenCausalConvWithState(x, w, i, , s) }}",
        "(float[n,1,4] x, float[n,1] d) => (y) <int32[3] i = {0, 1, 3}> "
        f"{{ y, a = {M}GatedDeltaNet(x, x, x, i, d, d) }}",
        "(float[n] x) => (y) <int64 b = {2}, int64 r = {8192}, float low = {0}, float high = {4500}> "
        "{ d = Size(x) y = MelWeightMatrix(b, d, r, low, high) }",
    ],
)
def test_operators(text):
    agrees(text, sizes(1, 2, 3, 4, 5, 6, 8, 16))


@needs_checks
def test_the_lengths_of_attentions_keys():
    text = "(float[1,1,1,4] q, float[1,1,n,4] k) => (y) <int64[1] i = {2}> { y = Attention(q, k, k, , , , i) }"
    agrees(text, sizes(1, 2, 3), opset=24)


@needs_checks
def test_the_lengths_of_sparse_attentions_keys():
    stored = "int32[1,2] r = {0, 1}, int32[1,1] c = {0}, int32[1] i = {4}"
    proto = model(f"(float[1,n,16] q, float[1,1,8,16] k) => (y) <{stored}> {{ {LENGTH_OF_Q} {SPARSE} }}")
    analysis = sw.analyze(proto)
    assert "n >= 4" in map(str, analysis.requirements)
    for length, complaint in (3, "out of range"), (4, "DataRaw"):  # past that check, it asks for a shared buffer
        with pytest.raises(Exception, match=complaint):
            session(proto).run(None, feeds(analysis, {"n": length}))


def test_a_prompt_is_shorter_than_the_longest_output():
    proto = onnx.parser.parse_model((ROOT / "tests/faults/generation_subgraph_names.onnxtxt").read_text())
    runner, analysis = onnxruntime.InferenceSession(proto.SerializeToString()), sw.analyze(proto)
    (result,) = runner.run(None, {"input_ids": np.ones((1, 5), np.int32)})
    assert analysis.at(batch=1, seq=5).shape("sequences") == result.shape
    with pytest.raises(Exception, match="max_length"):
        runner.run(None, {"input_ids": np.ones((1, 6), np.int32)})
    with pytest.raises(sw.ShapeError):
        analysis.at(batch=1, seq=6)


@pytest.mark.parametrize(
    "text",
    [
        f"(float[n,1,4,4] x) => (y) <{BOXES}, int64[2] i = {{0, -1}}> {{ y = RoiAlign(x, r, i) }}",
        "(float[2,n] x) => (y) <int64[1] i = {-1}> { y = ai.onnx.ml.ArrayFeatureExtractor(x, i) }",
        "(float[1,1,n] x) => (y) <int64[1,1,1] i = {-1}> { y = MaxUnpool<kernel_shape=[1]>(x, i) }",
        embedding(0, 0, -1),
    ],
)
def test_an_index_that_may_not_count_from_the_end(text):
    with pytest.raises(sw.ShapeError):
        sw.analyze(model(text))


def with_stored(text, **arrays):
    proto = model(text)
    proto.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items())
    return proto


TABLE = np.arange(600) * 7 % 11  # too large to carry its values, and in no order
ROWS = np.stack([TABLE % 3, TABLE], axis=1)
NUMBERS = {"zero": [0], "one": [1], "two": [2], "three": [3], "four": [4], "minus": [-1], "far": [-1000]}
BY_BATCH = "b = Shape<end=1>(z) s = Concat<axis=0>(b, one)"


@pytest.mark.parametrize(
    ("table", "steps"),
    [
        (TABLE, "i = Mod(t, four)"),
        (TABLE, "i = Add(t, t)"),
        (TABLE, "a = Sub(three, t) i = Abs(a)"),
        (TABLE, "i = Slice(t, zero, two)"),
        (TABLE, "i = Gather(t, three)"),
        (TABLE, "a, i = Split<num_outputs=2>(t)"),
        (TABLE, "a = Less(t, four) i = Where(a, t, one)"),
        (TABLE, "a = Cast<to=1>(t) b = Sqrt(a) c = Floor(b) i = Cast<to=7>(c)"),
        (TABLE, f"{BY_BATCH} a = Mod(t, four) e = Expand(a, s) i = Add(e, b)"),
        (TABLE, f"{BY_BATCH} e = Expand(t, s) i = Div(e, three)"),
        (TABLE, f"{BY_BATCH} e = Expand(t, s) a = Min(e, four) i = Max(two, a)"),
        (TABLE, f"{BY_BATCH} e = Expand(t, s) a = Squeeze(four) i = Clip(e, , a)"),
        (TABLE, f"{BY_BATCH} e = Expand(t, s) i = Slice(e, minus, far, one, minus)"),
        (TABLE, f"i = Constant<value_ints={TABLE.tolist()}>()"),
        *(
            (table.astype(dtype), f"{BY_BATCH} e = Expand(t, s) i = Cast<to=7>(e)")
            for dtype in (np.uint8, np.int16, np.float32)
            for table in (TABLE, TABLE[:5])
        ),
        (np.resize(TABLE, 2**20 + 1).astype(np.int32), "i = Identity(t)"),
    ],
    ids=lambda value: value[-50:] if isinstance(value, str) else f"{value.dtype}[{value.size}]",
)
def test_a_stored_index_on_its_way_to_a_gather(table, steps):
    proto = with_stored(f"(float[n] x, float[m] z) => (y) {{ {steps} y = Gather(x, i) }}", t=table, **NUMBERS)
    assert agrees(proto, [{"n": n, "m": 2} for n in range(1, 23)]).requirements


@pytest.mark.parametrize(
    "steps",
    [
        "i = Add(t, pair)",
        "i = Mod(t, four)",
        "u = Transpose(t) i = Transpose(u)",
        "i = Concat<axis=0>(t, t)",
        "b = Shape(z) s = Concat<axis=0>(b, one, one) i = Expand(t, s)",
        "b = Shape(z) s = Concat<axis=0>(b, one, one) i = Expand(pair, s)",
        "b = Shape(z) s = Concat<axis=0>(b, one) e = Tile(t, s) a = Unsqueeze(e, zero) i = Sub(a, pair)",
        "b = Shape(z) s = Concat<axis=0>(b, one) e = Tile(t, s) i = Concat<axis=0>(e, pair)",
    ],
)
def test_rows_of_indices(steps):
    text = f"(float[h,w] x, float[m] z) => (y) {{ {steps} y = GatherND(x, i) }}"
    trials = [{"h": h, "w": w, "m": 2} for h in range(1, 9) for w in (1, 2, 3, 4, 9, 10, 11, 12)]
    assert agrees(with_stored(text, t=ROWS, pair=[[4, 1]], **NUMBERS), trials).requirements


@pytest.mark.parametrize(
    ("inputs", "statement", "table"),
    [
        ("float[n] x", "y = GatherElements(x, i)", TABLE),
        ("float[n] x, float[600] u", "y = ScatterElements(x, i, u)", TABLE),
        ("float[n] x, float[600] u", "y = ScatterND(x, i, u)", TABLE[:, None]),
        (
            "float[n,1,4,4] x",
            "r = Cast<to=1>(i) y = MaxRoiPool<pooled_shape=[1,1]>(x, r)",
            np.tile(TABLE[:, None], (1, 5)),
        ),
        (
            "float[n] x",
            "c = Constant<value=bool {1}>() y = If(c) <then_branch = g () => (a) { a = Gather(x, i) }, "
            "else_branch = h () => (b) { b = Identity(x) }>",
            TABLE,
        ),
    ],
)
def test_other_readers(inputs, statement, table):
    proto = with_stored(f"({inputs}) => (y) {{ i = Mod(t, four) {statement} }}", t=table, four=[4])
    assert list(map(str, agrees(proto, sizes(3, 4, 5)).requirements)) == ["n >= 4"]


def from_sizes(steps):
    text = f"""(float[n] x, float[m] z) => (float[?] y) <int64 first = {{0}}, int64 step = {{1}}, float half = {{0.5}}>
        {{ count = Size(z) b = Shape(z) r = Range(first, count, step) {steps} y = Gather(x, i) }}"""
    return with_stored(text, t=TABLE, **NUMBERS)


@pytest.mark.parametrize(
    "steps",
    [
        "i = Slice(t, zero, b)",
        "i = Slice(r, two, four)",
        "i = Add(r, r)",
        "i = Div(t, b)",
        "i = Mod(r, four)",
        "u = Unsqueeze(r, one) d = Sub(u, r) a = Abs(d) i = Reshape(a, minus)",
        "f = Cast<to=1>(r) h = Mul(f, half) i = Cast<to=7>(h)",
    ],
)
def test_an_index_that_has_no_formula_is_computed_at_given_sizes(steps):
    analysis, runner = sw.analyze(proto := from_sizes(steps)), session(proto)
    for n, m in product((1, 2, 3, 4, 8, 11, 600), (1, 2, 3, 5, 300)):
        try:
            (result,) = runner.run(["y"], {"x": np.ones(n, np.float32), "z": np.ones(m, np.float32)})
        except Exception as error:
            assert "out of data bounds" in str(error)
            with pytest.raises(sw.ShapeError):
                analysis.at(n=n).at(m=m)
        else:
            assert analysis.at(n=n, m=m).shape("y") == result.shape


def test_an_index_that_is_fed_is_no_constant():
    text = "(float[n] x, int64[600] t) => (y) { i = Mod(t, four) y = Gather(x, i) }"
    analysis = sw.analyze(with_stored(text, t=TABLE, four=[4]))
    assert list(map(str, analysis.requirements)) == ["n >= 4"]  # by its default
    assert analysis.with_inputs({"t": np.zeros(600, np.int64)}).at(n=1).shape("y") == (600,)


def test_a_twin_that_depends_on_the_data_gets_no_bounds():
    text = """(float[n] x, float[m] z, float[600] f) => (y, w)
        { i = Cast<to=7>(t) y = Gather(x, i) j = Cast<to=7>(f) w = Gather(z, j) }"""
    trials = [{"n": n, "m": 1} for n in (10, 11)]
    assert list(map(str, agrees(with_stored(text, t=TABLE.astype(np.float32)), trials).requirements)) == ["n >= 11"]


def test_large_integer_weights_are_not_read(tmp_path):
    text = "(float[n,1025] x, int64[k] i) => (y) { w = Cast<to=1>(t) p = MatMul(x, w) y = Gather(p, i) }"
    proto = with_stored(text, t=np.zeros((1025, 1024), np.int32))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    (tmp_path / "w.bin").write_bytes(b"reading this would fail")
    assert str(sw.analyze(tmp_path / "m.onnx").shape("y")) == "(k, 1024)"
