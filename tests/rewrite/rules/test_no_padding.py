"""The promise that attention's masks are all ones: which inputs it covers, and that breaking it is an error."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

import shapewise as sw

from support.attention import Spec
from support.cli import run
from support.fused import DECODER, EITHER, RUNTIME, STANDARD, fused, kernel_of
from support.models import model
from support.rewrites import assert_same, outputs_of


def encoder(inputs, bias):
    return model(f"""(float[b,n,8] x, {inputs}) => (float[b,n,8] y)
        <float one = {{1}}, float zero = {{0}}, float low = {{-10000}}, int64[1] at = {{1}}, int64 pad = {{0}},
         float[3,1] table = {{1, 2, 3}}> {{
        {bias}
        t = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, t) u = Unsqueeze(bias, at) z = Add(s, u) w = Softmax(z)
        h = MatMul(w, x) y = Mul(h, factor) }}""")


def hiding(name):
    return f"real = Cast<to = 1>({name}) padded = Sub(one, real) bias = Mul(padded, low)"


PLAIN = "factor = Identity(one)"
X = np.random.default_rng(0).standard_normal((2, 3, 8)).astype(np.float32)
ONES, HOLES = np.ones((2, 3), np.int64), np.array([[1, 0, 1], [1, 1, 0]])


@pytest.mark.parametrize(("options", "place"), [(RUNTIME, 10), (STANDARD, 3)], ids=str)
def test_the_mask_goes_only_where_the_user_promises(options, place):
    decoder, promise = replace(DECODER, kv_heads=4), {"masks": ["ones"], "no_padding": True}
    assert kernel_of(fused(decoder, **options)).input[place]
    assert not any(kernel_of(fused(decoder, verify=True, **promise, **options)).input[place : place + 1])
    assert kernel_of(fused(replace(decoder, mask="window"), **promise, **options)).input[place]


@EITHER
@pytest.mark.parametrize(
    "spec", [DECODER, replace(DECODER, mask="window"), Spec(mask="padding"), Spec(mask="padding", relative=True)]
)
def test_a_broken_promise_is_an_error_whatever_optimises_the_model_next(spec, options):
    result = fused(spec, masks=["ones"], no_padding=True, **options)
    assert result.attention.all_ones == ("mask",)
    for proto in result.model, sw.optimize(result.model, **options).model:
        runner = onnxruntime.InferenceSession(proto.SerializeToString())  # with all of its own optimisations
        runner.run(None, feeds := spec.feeds(2, 4, 1, "ones"))
        for other in 0, 2:
            feeds["mask"][1, 2] = other
            with pytest.raises(Exception, match="mask must be all ones"):
                runner.run(None, feeds)


@pytest.mark.parametrize("dtype", ["int64", "bool", "float"])
def test_a_mask_is_known_by_its_use(dtype):
    result = sw.optimize(encoder(f"{dtype}[b,n] keep", f"{hiding('keep')} {PLAIN}"), no_padding=True, verify=True, **RUNTIME)  # fmt: skip
    assert result.attention.all_ones == ("keep",) and len(kernel_of(result).input) == 3


@pytest.mark.parametrize(
    "bias",
    [
        f"real = Cast<to = 1>(special_tokens_mask) bias = Mul(real, low) {PLAIN}",  # its ones hide
        f"bias = Cast<to = 1>(special_tokens_mask) {PLAIN}",  # it hides nothing
        "gone = Equal(special_tokens_mask, pad) bias = Where(gone, low, zero) factor = Gather(table, special_tokens_mask)",
    ],
    ids=["inverted", "mild", "token ids"],
)
def test_another_input_is_no_mask_whatever_its_name(bias):
    proto = encoder("int64[b,n] special_tokens_mask", bias)
    result, feeds = sw.optimize(proto, no_padding=True, **RUNTIME), {"x": X, "special_tokens_mask": HOLES}
    assert (result.attention.fused, result.attention.all_ones) == (1, ())
    assert_same(outputs_of(proto)(feeds), outputs_of(result.model)(feeds))


ZERO_HIDES = "gone = Equal(given, pad) bias = Where(gone, low, zero)"
COLUMN = "two = Add(at, at) f = Cast<to = 1>(given) column = Unsqueeze(f, two)"


@pytest.mark.parametrize(
    "bias",
    [
        f"{ZERO_HIDES} ids = Sub(given, at) factor = Gather(table, ids)",
        f"{ZERO_HIDES} ids = Where(gone, at, given) factor = Gather(table, ids)",
        f"{ZERO_HIDES} ids = Clip(given, pad) factor = Gather(table, ids)",
        f"{ZERO_HIDES} {COLUMN} wide = Constant<value = float[1,8] {{1, 2, 3, 4, 5, 6, 7, 8}}>() factor = MatMul(column, wide)",
        f"places = Constant<value_ints = [0, 1, 2]>() kept = Less(places, given) bias = Where(kept, zero, low) {PLAIN}",
        f"{ZERO_HIDES} {COLUMN} row = Unsqueeze(f, at) same = Equal(row, column) g = Cast<to = 1>(same) factor = ReduceSum(g, two)",
    ],
    ids=["shifted ids", "replaced ids", "clipped ids", "samples", "lengths", "segments"],
)
def test_numbers_whose_zeros_hide_keys_are_no_mask(bias):
    proto = encoder("int64[b,n] given", bias)
    result, feeds = sw.optimize(proto, no_padding=True, **RUNTIME), {"x": X, "given": HOLES * 2}
    assert (result.attention.fused, result.attention.all_ones) == (1, ())
    assert_same(outputs_of(proto)(feeds), outputs_of(result.model)(feeds))


@pytest.mark.parametrize(
    "use",
    [
        f"{COLUMN} factor = Mul(x, column)",
        "row = Unsqueeze(real, at) factor = MatMul(row, x)",
        "last = Constant<value_int = 1>() count = CumSum(given, last) ids = Sub(count, at) factor = Gather(table, ids)",
    ],
    ids=["weights", "pooling", "positions"],
)
def test_a_mask_may_have_other_uses(use):
    result = sw.optimize(encoder("int64[b,n] given", f"{hiding('given')} {use}"), no_padding=True, **RUNTIME)
    assert result.attention.all_ones == ("given",)


def test_the_promise_covers_one_input_and_not_its_neighbour():
    other = "f = Cast<to = 1>(special_tokens_mask) two = Add(at, at) factor = Unsqueeze(f, two)"
    proto = encoder("int64[b,n] keep, int64[b,n] special_tokens_mask", f"{hiding('keep')} {other}")
    result = sw.optimize(proto, no_padding=True, verify=True, **RUNTIME)
    feeds = {"x": X, "keep": ONES, "special_tokens_mask": HOLES}
    assert_same(outputs_of(proto)(feeds), outputs_of(result.model)(feeds))


def test_the_report_and_the_file_say_so(tmp_path):
    onnx.save(DECODER.model(), path := tmp_path / "m.onnx")
    report = run("optimize", path, "--target", "onnxruntime", "--no-padding", "-o", tmp_path / "out.onnx")
    assert "It fails unless mask is all ones." in report.lines
    assert {each.key: each.value for each in onnx.load(tmp_path / "out.onnx").metadata_props} == {"shapewise.no_padding": "mask"}  # fmt: skip
