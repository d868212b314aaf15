"""Roles follow from how a graph uses its inputs, whatever those are called."""

import numpy as np
import onnx
import pytest

import shapewise as sw

from support.attention import Spec
from support.cli import refusal, run, run_json
from support.models import model

WEIGHTS = {
    "table": (11, 4),
    "places": (16, 4),
    "head": (4, 11),
    "w": (4, 4),
    "kernel": (2, 3, 3, 3),
    "gates": (1, 4, 4),
}
NUMBERS = "float one = {1}, float zero = {0}, float low = {-1e9}, int64 pad = {0}, int64[1] at = {1}"
HIDING = "f = Cast<to = 1>({0}) padded = Sub(one, f) row = Mul(padded, low)"


def built(inputs, outputs, nodes):
    proto, rng = model(f"({inputs}) => ({outputs}) <{NUMBERS}> {{ {nodes} }}"), np.random.default_rng(0)
    for name, shape in WEIGHTS.items():
        if any(name in node.input for node in proto.graph.node):
            proto.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, "f"), name))
    return proto


def attend(queries, keys, is_masked=False):
    masking = "bias = Unsqueeze(row, at) s = Add(raw, bias)" if is_masked else "s = Identity(raw)"
    return f"""q = MatMul({queries}, w) k = Transpose<perm = [0, 2, 1]>({keys}) raw = MatMul(q, k) {masking}
        p = Softmax(s) h = MatMul(p, {keys})"""


def encoder(mask, masking, ids="ids"):
    nodes = f"e = Gather(table, {ids}) {masking} {attend('e', 'e', is_masked=True)}"
    return built(f"int64[i,j] {ids}, {mask}", "h", nodes)


def decoder(mask="m", cache="state_0", position="c"):
    """The mask comes first, and the positions before the tokens."""
    inputs = f"int64[i,l] {mask}, int64[i,j] {position}, int64[i,j] a, float[i,k,4] {cache}"
    nodes = f"""words = Gather(table, a) order = Gather(places, {position}) e = Add(words, order)
        state_1 = Concat<axis = 1>({cache}, e) {HIDING.format(mask)} {attend("e", "state_1", is_masked=True)}
        y = MatMul(h, head)"""
    return built(inputs, "h, y, state_1", nodes)


@pytest.mark.parametrize(
    ("dtype", "masking", "padding"),
    [
        ("int64", HIDING.format("x"), "0"),
        ("float", HIDING.format("x"), "0"),
        ("bool", "row = Where(x, zero, low)", "0"),
        ("int64", "gone = Equal(x, pad) row = Where(gone, low, zero)", "0"),
        ("int64", "f = Cast<to = 1>(x) row = Mul(f, low)", "1"),
        ("bool", "row = Where(x, low, zero)", "1"),
        ("bool", "kept = Not(x) row = Where(kept, zero, low)", "1"),
        ("float", "row = Identity(x)", "-inf"),
        ("int64", "row = Cast<to = 1>(x)", None),
    ],
)
def test_a_mask_and_its_padding(dtype, masking, padding):
    roles = sw.analyze(encoder(f"{dtype}[i,j] x", masking)).roles
    assert (roles.masks, roles.tokens) == ({"x": padding}, ("ids",))
    assert roles.symbols == {"i": "batch", "j": "sequence"}


def test_token_ids_are_no_mask_though_they_are_named_as_one_and_hide_keys():
    masking = "gone = Equal(mask_tokens, pad) row = Where(gone, low, zero)"
    roles = sw.analyze(encoder("float unused", masking, ids="mask_tokens")).roles
    assert (roles.tokens, roles.masks) == (("mask_tokens",), {})


@pytest.mark.parametrize(("first", "second"), [("i", "j"), ("batch", "seq")])
def test_the_sequence_may_come_first(first, second):
    nodes = f"t = Transpose<perm = [1, 0, 2]>(x) {attend('t', 't')}"
    analysis = sw.analyze(built(f"float[{first},{second},4] x", "h", nodes))
    assert analysis.roles.symbols == {first: "sequence", second: "batch"}
    recurrent = built(f"float[{first},{second},4] x", "y", "y = RNN<hidden_size = 4>(x, gates, gates)")
    assert sw.analyze(recurrent).roles.symbols == analysis.roles.symbols


def test_an_image_with_its_channels_last():
    proto = built("float[a,b,c,3] mask", "y", "t = Transpose<perm = [0, 3, 1, 2]>(mask) y = Conv(t, kernel)")
    roles = sw.analyze(proto).roles
    assert (roles.symbols, roles.masks) == ({"a": "batch", "b": "height", "c": "width"}, {})


@pytest.mark.parametrize(
    ("dims", "symbols"),
    [("i,j,4", {}), ("i,4", {"i": "batch"}), ("T,batchSize,4", {"T": "sequence", "batchSize": "batch"})],
)
def test_names_count_only_where_the_graph_leaves_a_choice(dims, symbols):
    assert sw.analyze(built(f"float[{dims}] x", "y", "y = MatMul(x, w)")).roles.symbols == symbols


@pytest.mark.parametrize("nodes", ["y = Concat<axis = 0>(a, b)", "y = Add(a, a)"])
def test_an_input_that_is_only_joined_or_changed_is_no_cache(nodes):
    assert sw.analyze(built("float[n,4] a, float[m,4] b", "y", nodes)).roles.cache == {}


def test_a_decoder_without_a_telling_name():
    analysis = sw.analyze(decoder())
    symbols = {"i": "batch", "l": "total", "j": "sequence", "k": "past"}
    assert analysis.roles == sw.Roles(symbols, ("a",), ("c",), {"m": "0"}, {"state_0": "state_1"}, "y", 1)
    assert analysis.at(i=1, j=1, k=0, l=1).roles == analysis.roles


@pytest.mark.parametrize("names", [{}, {"mask": "Attention_Mask"}, {"mask": "position_ids", "position": "mask"}])
def test_llm_does_not_go_by_names(names):
    llm = sw.analyze(decoder(**names)).llm(context=10)
    assert (llm.cache_bytes, llm.context_limit) == (10 * 4 * 4, 16)


@pytest.mark.parametrize("options", [{"target": "onnxruntime"}, {"opset": 23}], ids=str)
def test_fusing_attention_keeps_the_roles(options):
    result = sw.optimize(Spec(kind="cache", kv_heads=2, mask="both", rotary=True).model(), **options)
    before, after = result.before.roles, result.after.roles
    assert result.attention.fused and before.masks == {"mask": "0"} and len(before.cache) == 2
    assert (after.symbols, after.cache, list(after.masks)) == (before.symbols, before.cache, ["mask"])


def test_a_mask_is_followed_into_a_function():
    text = """(float[i,j,4] e, int64[i,1,j] x) => (h) { row = local.bias(x) h = local.attend(e, row) }
        <domain: "local", opset_import: ["": 21]> bias (m) => (b) {
            low = Constant<value_float = -1e9>() f = Cast<to = 1>(m) b = Mul(f, low) }
        <domain: "local", opset_import: ["": 21]> attend (v, b) => (o) {
            k = Transpose<perm = [0, 2, 1]>(v) r = MatMul(v, k) s = Add(r, b) p = Softmax(s) o = MatMul(p, v) }"""
    roles = sw.analyze(model(text)).roles
    assert (roles.masks, roles.symbols) == ({"x": "1"}, {"i": "batch", "j": "sequence"})


def test_the_user_corrects_them():
    stated = {"l": "none", "m": "mask:1", "c": "tokens", "h": "logits:-2", "state_0": "none"}
    roles = sw.analyze(decoder(), roles=stated).roles
    assert "l" not in roles.symbols and (roles.masks, roles.tokens, roles.positions) == ({"m": "1"}, ("c", "a"), ())
    assert (roles.logits, roles.token_axis, roles.cache) == ("h", 1, {})


def test_a_correction_keeps_the_sizes_of_an_analysis():
    sized = sw.analyze(built("float[i,j,4] x", "y", "y = MatMul(x, w)")).at(i=3).with_dtype("float16")
    corrected = sw.analyze(sized, roles={"j": "batch"})
    assert (corrected.roles.symbols, corrected.symbols) == ({"j": "batch"}, ("j",))
    assert corrected.at(j=1).peak_memory == 2 * (3 * 4) * 2  # x and y, in two bytes each


def test_a_correction_reaches_the_commands(tmp_path):
    onnx.save(built("float[i,j,4] x", "y", "y = MatMul(x, w)"), path := tmp_path / "m.onnx")
    stated = "--role", "i=sequence", "--role", "j=batch"
    assert {"batch: j; sequence: i", "Totals at sample sizes i=256, j=1"} <= set(run(path, *stated).lines)
    assert run_json(path, "--role", "i=sequence,j=batch")["roles"]["symbols"] == {"i": "sequence", "j": "batch"}
    assert "cannot tell where the tokens" in refusal("optimize", path, "--last-token")
    assert run_json("optimize", path, "--last-token", *stated)["token_axis"] == 0
    run("report", path, "-o", page := tmp_path / "report.html", *stated)
    assert "--role i=sequence --role j=batch" in page.read_text(encoding="utf-8")


def test_state_that_keeps_its_size_is_a_cache_once_the_user_says_so():
    nodes = "new_s = Add(s, x) y = MatMul(new_s, w)"
    proto = built("float[i,1,4] x, float[i,1,4] s", "y, new_s", nodes)
    with pytest.raises(sw.UsageError, match="no decoder"):
        sw.analyze(proto).llm()
    assert sw.analyze(proto, roles={"s": "cache:new_s"}).llm(batch=3).cache_bytes == 3 * 4 * 4


def test_no_padding_leaves_an_input_that_the_user_says_is_no_mask():
    proto = Spec(mask="padding").model()
    for roles, promised in ({}, ("mask",)), ({"mask": "none"}, ()):
        result = sw.optimize(sw.analyze(proto, roles=roles), target="onnxruntime", no_padding=True, verify=True)
        assert result.attention.all_ones == promised


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("i=bacth", "did you mean 'batch'"),
        ("stat_0=mask", "did you mean 'state_0'"),
        ("m=batch", "batch is a role for symbols, and 'm' is no symbol"),
        ("m=mask:2", "a mask's padding is 0, 1 or -inf"),
        ("i=batch:1", "takes nothing after a colon"),
        ("y=logits:3", "has no axis 3"),
        ("y=logits,h=logits", "not both 'y' and 'h'"),
        ("state_0=cache", "as in cache:OUTPUT"),
        ("state_0=cache:stat_1", "did you mean 'state_1'"),
        ("i=batch,i=past", "i is given two roles"),
        ("i", "expected --role NAME=ROLE"),
    ],
)
def test_a_bad_role_gets_one_message(tmp_path, text, message):
    onnx.save(decoder(), path := tmp_path / "m.onnx")
    assert message in refusal(path, f"--role={text}")


def test_roles_come_as_a_mapping():
    with pytest.raises(sw.UsageError, match="mapping from names to roles"):
        sw.analyze(decoder(), roles=["i", "batch"])
