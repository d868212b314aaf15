"""Skipping padding, held against the original in onnxruntime under masks of every kind."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import quantize_dynamic

import shapewise as sw
from shapewise.dims.expr.parser import parse
from shapewise.rewrite.padding import kept

from support.encoder import operators_in, with_weights
from support.models import model
from support.padded import CHOICES, WORDS, Encoder, tokens_computed
from support.rewrites import assert_same, outputs_of

RUNTIME = {"target": "onnxruntime"}
WAYS = [RUNTIME, {"skip_padding": True}, {"skip_padding": True, "opset": 23}]
RIGHT = np.array([[1] * 9, [1] * 4 + [0] * 5, [1] + [0] * 8])


def check(encoder, result, change=lambda y, real: y):
    before, after = outputs_of(encoder.build()), outputs_of(result.model)
    for real in encoder.masks():
        feeds = encoder.feeds(real)
        # With a mask of -10000, a row that sees no key has scores that are rounded to a thousandth.
        tolerance = 2e-2 if encoder.masking == "mild" else 1e-3
        assert_same([change(before(feeds)[0], real)], after(feeds), tolerance=tolerance)


def check_random(seed):
    encoder = Encoder.random(seed)
    has_no_proof = (encoder.shape, encoder.pooling) == ("1,n", "product") or (
        encoder.pattern == "causal" and encoder.pooling in ("first", "last")
    )
    result = sw.optimize(encoder.build(), **RUNTIME if has_no_proof else WAYS[seed % 3])
    assert has_no_proof or result.applied["SkipPadding"] == 1
    check(encoder, result)


def computed(encoder, result, real):
    return outputs_of(tokens_computed(result.model))(encoder.feeds(real))[-1].size


def padding_of(result):
    return result.to_dict()["padding"]


@pytest.mark.parametrize("options", WAYS, ids=str)
@pytest.mark.parametrize(
    ("field", "choice"), sorted({(x, str(y)) for x in CHOICES if x != "opset" for y in CHOICES[x]})
)
def test_each_form_is_packed_and_equal(field, choice, options):
    encoder = Encoder(**{field: choice})
    result = sw.optimize(encoder.build(), **options)
    assert result.applied["SkipPadding"] == 1 and padding_of(result)["zeroed"] == []
    onnx.checker.check_model(result.model, full_check=True)
    check(encoder, result)


@pytest.mark.parametrize("seed", range(40))
def test_random_masks_on_random_encoders(seed):
    check_random(seed)


def test_long_run(long_run_seeds):
    for seed in long_run_seeds:
        check_random(seed)


def test_the_comparison_fails_if_a_blind_query_loses_its_row(monkeypatch):
    monkeypatch.setattr(kept.Kept, "_needing_whole_row", lambda *_: None)
    encoder = Encoder(pooling="first")
    with pytest.raises(AssertionError):
        check(encoder, sw.optimize(encoder.build(), **RUNTIME))


@pytest.mark.parametrize("pattern", ["full", "causal", "window", "relative"])
@pytest.mark.parametrize("pooling", ["first", "last_real", "mean", "max", "product", "attention"])
def test_only_the_real_tokens_are_computed(pooling, pattern):
    encoder = Encoder(pooling=pooling, pattern=pattern)
    assert computed(encoder, sw.optimize(encoder.build(), **RUNTIME), RIGHT) == 14


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("mask", ["Identity(narrow)", "ReduceSum<keepdims=0>(narrow, axis)"])
def test_a_model_that_onnxruntime_has_fused(mask, causal):
    proto = model(f"""(int64[b,n] ids, int64[b,n] mask) => (float[b,64] y) <int64[1] axis = {{1}}, int64 first = {{0}}> {{
        x = Gather(words, ids) narrow = Cast<to=6>(mask) index = {mask}
        a = com.microsoft.Attention<num_heads=2, unidirectional={causal}>(x, qkv, bias, index)
        up = MatMul(a, wu) active = Tanh(up) h = MatMul(active, wd)
        z = com.microsoft.Attention<num_heads=2>(h, qkv, bias, index) y = Gather<axis=1>(z, first) }}""")
    with_weights(proto, words=(WORDS, 64), qkv=(64, 192), bias=192, wu=(64, 256), wd=(256, 64))
    result, encoder = sw.optimize(proto, **RUNTIME), Encoder()
    assert computed(encoder, result, RIGHT) == 14
    for feeds in map(encoder.feeds, encoder.masks()):
        assert_same(outputs_of(proto)(feeds), outputs_of(result.model)(feeds), tolerance=2e-2)


@pytest.mark.parametrize("size", [(0, 5), (2, 0)])
def test_a_kernel_that_came_with_the_model_still_takes_empty_inputs(size):
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 29):
        pytest.skip("MultiHeadAttention crashes on an empty input")
    proto = model("""(int64[b,n] ids, int64[b,n] mask) => (float[b,64] y)
        <int64[1] one = {1}, int64[1] two = {2}, int64[2] axes = {1, 2}, int64[2] twice = {1, 1},
         float zero = {0}, float low = {-3e38}> {
        x = Gather(words, ids) real = Cast<to=9>(mask) keys = Unsqueeze(real, axes) row = Where(keys, zero, low)
        shape = Shape(mask) square = Gather(shape, twice) bias = Expand(row, square) q = MatMul(x, wq)
        a = com.microsoft.MultiHeadAttention<num_heads=2>(q, x, x, "", "", bias)
        up = MatMul(a, wu) active = Tanh(up) h = MatMul(active, wd) ones = Cast<to=1>(mask)
        weights = Unsqueeze(ones, two) kept = Mul(h, weights) y = ReduceSum<keepdims=0>(kept, one) }""")
    with_weights(proto, words=(WORDS, 64), wq=(64, 64), wu=(64, 256), wd=(256, 64))
    result, feeds = sw.optimize(proto, **RUNTIME), dict.fromkeys(["ids", "mask"], np.ones(size, np.int64))
    assert result.applied["SkipPadding"] == 1
    assert_same(outputs_of(proto)(feeds), outputs_of(result.model)(feeds))


def one_head(x, mask, y):
    return f"""{y}_k = MatMul({x}, w) {y}_t = Transpose<perm=[0,2,1]>({y}_k) {y}_s = MatMul({x}, {y}_t)
        {y}_c = Cast<to=9>({mask}) {y}_r = Unsqueeze({y}_c, axis) {y}_m = Where({y}_r, {y}_s, hiding)
        {y}_p = Softmax({y}_m) {y}_a = MatMul({y}_p, {y}_k) {y}_u = MatMul({y}_a, up) {y}_h = Tanh({y}_u)
        {y} = MatMul({y}_h, down)"""


def small(inputs, outputs, nodes, hiding=-3.4e38):
    proto = model(f"({inputs}) => ({outputs}) <int64[1] axis = {{1}}> {{ {nodes} }}")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(hiding), "hiding"))
    return with_weights(proto, w=(32, 32), up=(32, 256), down=(256, 32))


def embedded(seed=0):
    return np.random.default_rng(seed).standard_normal((*RIGHT.shape, 32), np.float32)


def test_each_output_is_zeroed_by_its_own_mask():
    inputs = "float[b,n,32] x, int64[b,n] mask, float[b,n,32] other, int64[b,n] other_mask, float[b,n,32] third"
    nodes = f"{one_head('x', 'mask', 'y')} {one_head('other', 'other_mask', 'z')} unmasked = MatMul(third, w)"
    proto = small(inputs, "float[b,n,32] y, float[b,n,32] z, float[b,n,32] unmasked", nodes)
    feeds = {"x": embedded(), "mask": RIGHT, "other": embedded(1), "other_mask": RIGHT[::-1], "third": embedded(2)}
    y, z, unmasked = outputs_of(proto)(feeds)
    expected = np.where(RIGHT[..., None], y, 0), np.where(RIGHT[::-1, :, None], z, 0), unmasked
    assert_same(expected, outputs_of(sw.optimize(proto, skip_padding=True).model)(feeds), tolerance=1e-3)


POOLED = "weights = Cast<to=1>(mask) y = Einsum<equation='bnh,bn->bh'>(h, weights)".replace("'", '"')


@pytest.mark.parametrize("options", WAYS, ids=str)
def test_the_nans_of_a_row_of_zeros_stay_in_that_row(options):
    proto = small(
        "float[b,n,32] x, int64[b,n] mask", "float[b,32] y", f"{one_head('x', 'mask', 'h')} {POOLED}", -np.inf
    )
    feeds = {"x": embedded(), "mask": RIGHT[:, ::-1] * [[0], [1], [1]]}
    result, (expected,) = sw.optimize(proto, **options), outputs_of(proto)(feeds)
    assert result.applied["SkipPadding"] == 1 and np.isnan(expected[:, 0]).tolist() == [True, False, False]
    assert_same([expected], outputs_of(result.model)(feeds), tolerance=1e-3)


def test_a_node_that_sums_over_the_rows_of_the_batch():
    nodes = f'{one_head("x", "mask", "g")} h = Einsum<equation="bnh,cnh->bnh">(g, x) {POOLED}'
    proto, feeds = small("float[b,n,32] x, int64[b,n] mask", "float[b,32] y", nodes), {"x": embedded(), "mask": RIGHT}
    result = sw.optimize(proto, skip_padding=True)
    assert_same(outputs_of(proto)(feeds), outputs_of(result.model)(feeds), tolerance=1e-3)


@pytest.mark.parametrize(
    ("output", "nodes"),
    [
        ("int64 z", "is_positive = Greater(h, zero) found = NonZero(is_positive) z = Size(found)"),
        (
            "float[b,1,1] z, float[b,32] both",
            """score = MatMul(h, probe) is_real = Cast<to=9>(mask) column = Unsqueeze(is_real, last)
            low = Where(column, score, hiding) share = Softmax<axis=1>(low) a = Cast<to=11>(share)
            b = Cast<to=1>(a) square = Mul(b, b) z = ReduceSum(square, axis)
            weighed = Mul(b, h) both = Einsum<equation="bnh,bn->bh">(weighed, weights)""",
        ),
    ],
    ids=["a count of elements", "a square of weights"],
)
def test_a_second_output_that_packing_could_spoil(output, nodes):
    constants = "zero = Constant<value_float=0.0>() last = Neg(axis)"
    nodes = f"{constants} {one_head('x', 'mask', 'h')} {POOLED} {nodes}"
    proto = with_weights(small("float[b,n,32] x, int64[b,n] mask", f"float[b,32] y, {output}", nodes), probe=(32, 1))
    feeds, result = {"x": embedded(), "mask": RIGHT}, sw.optimize(proto, "Attention,SkipPadding", **RUNTIME)
    assert_same(outputs_of(proto)(feeds), outputs_of(result.model)(feeds), tolerance=1e-3)


def test_a_refusal_points_to_dimensions_that_have_other_names():
    proto = Encoder(pooling="plain_sum").build()
    proto.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "rows"
    assert "reshape --rename" in padding_of(sw.optimize(proto, **RUNTIME))["reason"]


@pytest.mark.parametrize(("pattern", "padded", "count"), [("full", 1, 20), ("full", 2, 18), ("relative", 3, 20)])
def test_a_little_padding_is_not_worth_a_scan(pattern, padded, count):
    encoder, real = Encoder(pattern=pattern), np.array([[1] * 10, [1] * (10 - padded) + [0] * padded])
    assert computed(encoder, sw.optimize(encoder.build(), **RUNTIME), real) == count


def test_what_an_odd_mask_costs():
    encoder = Encoder(pooling="first")
    result = sw.optimize(encoder.build(), **RUNTIME)
    assert computed(encoder, result, np.array([[1, 0, 1, 0], [0, 0, 1, 1]])) == 2 + 3  # the class token too
    assert computed(encoder, result, np.array([[1, 0, 0, 0], [0, 0, 0, 0]])) == 1 + 4  # all of a row of zeros


def test_a_mask_of_other_numbers_than_0_and_1():
    encoder = Encoder(masking="mild", mask_type="float")
    before, after = outputs_of(encoder.build()), outputs_of(sw.optimize(encoder.build(), **RUNTIME).model)
    feeds = encoder.feeds(np.array([[1, 0.9999, 0, 0.25], [0.5, 0.4999, 0, 0], [0.001, 0, 0, 0]]))
    assert_same(before(feeds), after(feeds), tolerance=2e-2)


@pytest.mark.parametrize(("pooling", "node"), [("plain_sum", "ReduceSum"), ("neighbours", "CumSum")])
def test_a_model_that_reads_its_padding_is_left_and_told_why(pooling, node):
    encoder = Encoder(pooling=pooling)
    result = sw.optimize(encoder.build(), **RUNTIME)
    assert "SkipPadding" not in result.applied and f"({node})" in padding_of(result)["reason"]
    with pytest.raises(sw.UsageError, match=f"cannot skip padding.*{node}"):
        sw.optimize(encoder.build(), skip_padding=True)


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
def test_an_output_that_shows_padding_is_kept_and_the_report_offers_the_option(target):
    encoder = Encoder(pooling="none")
    result = sw.optimize(encoder.build(), target=target)
    found = padding_of(result)
    assert (found["nodes"], found["option"], found["zeroed"]) == (0, "--skip-padding", ["y"])
    check(encoder, result)


@pytest.mark.parametrize("mask_type", CHOICES["mask_type"])
@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
def test_skip_padding_makes_padded_positions_0(target, mask_type):
    encoder = Encoder(pooling="none", mask_type=mask_type)
    result = sw.optimize(encoder.build(), target=target, skip_padding=True, verify=True)
    check(encoder, result, lambda y, real: y * real[..., None].astype(np.float32))
    assert {each.key: each.value for each in result.model.metadata_props}["shapewise.skip_padding"] == "y"
    assert computed(encoder, result, RIGHT) == 14


@pytest.mark.parametrize("options", WAYS[:2], ids=str)
def test_an_output_that_the_model_fills_in_keeps_its_filling(options):
    encoder = Encoder(pooling="masked")
    result = sw.optimize(encoder.build(), **options)
    assert result.applied["SkipPadding"] == 1
    check(encoder, result)


def test_the_saving_is_a_formula_in_a_named_size(tmp_path):
    result = sw.optimize(Encoder().build(), **RUNTIME)
    result.save(tmp_path / "packed.onnx")
    for after in result.after, sw.analyze(tmp_path / "packed.onnx"):
        assert [str(each) for each in after.unknowns] == ["tokens <= b*n", "row_tokens <= n"]
        full, half = (after.at(b=4, n=10, tokens=tokens, row_tokens=10).macs for tokens in (40, 20))
        assert full - half == 20 * 12 * 64 * 64
    saved = parse(padding_of(result)["saved_flops"], {"b": 4, "n": 10, "tokens": 20})
    assert 2 * 20 * 12 * 64 * 64 <= saved < 2 * 20 * 13 * 64 * 64
    assert json.dumps(result.to_dict())


def test_a_verdict_on_the_result_is_for_a_batch_without_padding():
    after = sw.optimize(Encoder().build(), **RUNTIME).after
    largest = after.at(n=32).fit("64MiB", runtime="arena").largest
    assert after.at(b=largest, n=32, tokens=32 * largest, row_tokens=32).fit("64MiB", runtime="arena").fits


def test_a_bad_id_at_a_padded_position_still_fails():
    encoder = Encoder()
    feeds = encoder.feeds(RIGHT)
    feeds["ids"][2, 8] = WORDS
    with pytest.raises(Exception, match=r"out of (data )?bounds|out of range"):
        outputs_of(sw.optimize(encoder.build(), **RUNTIME).model)(feeds)


@pytest.mark.parametrize(
    "options",
    [
        {"rules": "default-SkipPadding"},
        {"rules": "exact"},
        {"no_padding": True},
        {"memory": "1GiB", "at": {"b": 2, "n": 8}},
    ],
)
def test_where_it_is_not_the_default(options):
    assert "NonZero" not in operators_in(sw.optimize(Encoder().build(), **RUNTIME, **options).model)


@pytest.mark.parametrize("options", [{"no_padding": True}, {"memory": "1GiB", "at": {"b": 2, "n": 8}}])
def test_options_that_exclude_it(options):
    with pytest.raises(sw.UsageError, match="cannot skip padding"):
        sw.optimize(Encoder().build(), skip_padding=True, **options)


@pytest.mark.parametrize("options", WAYS, ids=str)
def test_a_second_run_keeps_the_result(options):
    encoder = Encoder()
    again = sw.optimize(sw.optimize(encoder.build(), **options).model, verify=True, **options)
    assert computed(encoder, again, RIGHT) == 14
    check(encoder, again)


def test_dynamic_quantisation_before_and_after(tmp_path):
    encoder, first, last = Encoder(), tmp_path / "first.onnx", tmp_path / "last.onnx"
    quantize_dynamic(encoder.build(), first)
    found = padding_of(sw.optimize(first, **RUNTIME))
    assert (found["nodes"], found["changes_ranges"]) == (0, True)
    quantize_dynamic(sw.optimize(encoder.build(), **RUNTIME).model, last)
    feeds = encoder.feeds(RIGHT)
    exact, quantised = (outputs_of(each)(feeds)[0] for each in (encoder.build(), onnx.load(first)))
    for proto in sw.optimize(first, skip_padding=True, **RUNTIME).model, onnx.load(last):
        y, tokens = outputs_of(tokens_computed(proto))(feeds)
        assert tokens.size == 14 and operators_in(proto)["MatMulInteger"] == 12
        assert np.linalg.norm(y - exact) < 2 * np.linalg.norm(quantised - exact)
