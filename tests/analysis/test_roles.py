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
    "two": (2, 4),
    "three": (3, 4),
    "four": (4, 4),
    "to_two": (4, 2),
    "to_three": (4, 3),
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
        ("bool", "row = Cast<to = 1>(x)", None),
    ],
)
def test_a_mask_and_its_padding(dtype, masking, padding):
    roles = sw.analyze(encoder(f"{dtype}[i,j] x", masking)).roles
    assert (roles.masks, roles.tokens) == ({"x": padding}, ("ids",))
    assert roles.symbols == {"i": "batch", "j": "sequence"}


@pytest.mark.parametrize(
    ("dtype", "scores"),
    [
        ("float", "s = Mul(raw, keys)"),
        ("int64", "f = Cast<to = 1>(keys) s = Add(raw, f)"),
        (
            "int64",
            "t = Transpose<perm = [0, 2, 1]>(keys) d = Sub(keys, t) same = Equal(d, pad) s = Where(same, raw, low)",
        ),
    ],
    ids=["weights", "distances", "segments"],
)
def test_not_all_that_reaches_the_scores_is_a_mask(dtype, scores):
    nodes = f"""k = Transpose<perm = [0, 2, 1]>(e) raw = MatMul(e, k) keys = Unsqueeze(x, at) {scores}
        p = Softmax(s) h = MatMul(p, e)"""
    assert sw.analyze(built(f"float[i,j,4] e, {dtype}[i,j] x", "h", nodes)).roles.masks == {}


@pytest.mark.parametrize(
    ("types", "classes", "dims", "tokens"),
    [
        ("two", "to_two", "i,j", ("a",)),
        ("two", "to_three", "k,l", ("a",)),
        ("three", "to_three", "i,j", ()),
        ("four", "w", "i,j", ()),
    ],
)
def test_a_second_table_is_not_the_vocabulary_by_chance(types, classes, dims, tokens):
    nodes = f"""words = Gather(table, a) kinds = Gather({types}, b) e = Add(words, kinds) {attend("e", "e")}
        y = MatMul(h, {classes})"""
    roles = sw.analyze(built(f"int64[i,j] a, int64[{dims}] b", "y", nodes)).roles
    assert (roles.tokens, roles.logits) == (tokens, None)


@pytest.mark.parametrize("dims", ["i,1", "i,6", "2,i"])
def test_indices_without_a_sequence_are_no_tokens(dims):
    assert sw.analyze(built(f"int64[{dims}] x", "y", "y = Gather(table, x)")).roles.tokens == ()


def test_a_hidden_state_as_wide_as_the_vocabulary_is_not_the_logits():
    nodes = f"e = Gather(four, ids) {attend('e', 'e')} logits = MatMul(h, to_three)"
    result = sw.optimize(built("int64[i,j] ids", "h, logits", nodes), last_token=True).after.at(i=2, j=5)
    assert (result.shape("h"), result.shape("logits")) == ((2, 5, 4), (2, 1, 3))


def test_a_decoder_without_its_head_has_no_logits():
    nodes = f"new = Concat<axis = 1>(old, e) {attend('e', 'new')}"
    roles = sw.analyze(built("float[i,j,4] e, float[i,k,4] old", "h, new", nodes)).roles
    assert (roles.cache, roles.logits) == ({"old": "new"}, None)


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
    [
        ("i,j,4", {}),
        ("i,4", {"i": "batch"}),
        ("s77,4", {"s77": "batch"}),
        ("tokens_0,tokens_1,4", {}),
        ("T,batchSize,4", {"T": "sequence", "batchSize": "batch"}),
    ],
)
def test_names_count_only_where_the_graph_leaves_a_choice(dims, symbols):
    assert sw.analyze(built(f"float[{dims}] x", "y", "y = MatMul(x, w)")).roles.symbols == symbols


@pytest.mark.parametrize("nodes", ["y = Concat<axis = 0>(a, b)", "y = Add(a, a)"])
def test_an_input_that_is_only_joined_or_changed_is_no_cache(nodes):
    assert sw.analyze(built("float[n,4] a, float[m,4] b", "y", nodes)).roles.cache == {}


def test_a_decoder_without_a_telling_name():
    analysis = sw.analyze(decoder())
    symbols = {"i": "batch", "l": "total", "j": "sequence", "k": "past"}
    assert analysis.roles == sw.Roles(symbols, ("a",), (), {"m": "0"}, {"state_0": "state_1"}, "y", 1)
    assert analysis.at(i=1, j=1, k=0, l=1).roles == analysis.roles


@pytest.mark.parametrize("names", [{}, {"mask": "Attention_Mask"}, {"mask": "position_ids", "position": "mask"}])
def test_llm_does_not_go_by_names(names):
    llm = sw.analyze(decoder(**names)).llm(context=10)
    assert llm.cache_bytes == 10 * 4 * 4


def test_a_second_table_limits_the_context_only_if_it_is_known_to_hold_positions():
    assert sw.analyze(decoder(position="language_ids")).llm().context_limit is None
    assert sw.analyze(decoder(position="position_ids")).llm().context_limit == 16
    assert sw.analyze(decoder(), roles={"c": "positions"}).llm().context_limit == 16


def step(inputs="", outputs="", joined="old, e", more="", cache="i,k,4", is_masked=False):
    nodes = f"""e = Gather(table, a) new = Concat<axis = 1>({joined}) {more} {attend("e", "new", is_masked)}
        y = MatMul(h, head)"""
    return built(f"int64[i,j] a, float[{cache}] old{inputs}", f"y, new{outputs}", nodes)


def test_the_new_keys_may_come_first():
    assert sw.analyze(step(joined="e, old")).llm(context=10).cache_bytes == 10 * 4 * 4


def test_a_cache_may_have_its_own_name_for_the_batch():
    analysis = sw.analyze(step(cache="n,k,4"))
    assert analysis.roles.symbols_for("past") == ["k"]
    assert analysis.at(n="i").llm(context=10).context_limit is None


@pytest.mark.parametrize("dtype", ["int64", "float"])
def test_a_mask_that_comes_out_longer_is_no_cache(dtype):
    more = f"{HIDING.format('m')} flags = CastLike(a, m) longer = Concat<axis = 1>(m, flags)"
    analysis = sw.analyze(step(f", {dtype}[i,l] m", ", longer", more=more, is_masked=True))
    assert (analysis.roles.cache, analysis.roles.masks) == ({"old": "new"}, {"m": "0"})
    assert analysis.llm(context=10).cache_bytes == 10 * 4 * 4


def test_a_mask_of_the_past_alone_has_not_the_total_length():
    more = f"whole = Concat<axis = 1>(m, a) {HIDING.format('whole')}"
    proto = step(", int64[i,l] m", more=more, is_masked=True)
    assert "l" not in sw.analyze(proto).roles.symbols
    assert sw.analyze(proto, roles={"l": "past"}).llm(context=10).cache_bytes == 10 * 4 * 4


@pytest.mark.parametrize("length", ["n", "l"])
def test_an_encoders_mask_is_not_as_long_as_the_context(length):
    more = f"""{HIDING.format("m")} b = Unsqueeze(row, at) t = Transpose<perm = [0, 2, 1]>(source) r = MatMul(e, t)
        masked = Add(r, b) weights = Softmax(masked) read = MatMul(weights, source)"""
    analysis = sw.analyze(step(f", float[i,n,4] source, int64[i,{length}] m", ", read", more=more))
    assert analysis.roles.symbols_for("total") == []
    with pytest.raises(sw.UsageError, match="give sizes for"):
        analysis.llm()


def test_a_table_that_is_named_otherwise_is_no_limit_on_the_context():
    assert sw.analyze(decoder(position="language_ids")).llm(context=20).context_limit is None


def test_llm_refuses_a_cache_that_it_would_miscount():
    nodes = f"present = Gather(table, a) all = Concat<axis = 1>(past, present) {attend('present', 'all')}"
    with pytest.raises(sw.UsageError, match="without the past of 'past'"):
        sw.analyze(built("int64[i,j] a, float[i,past_length,4] past", "h, present", nodes)).llm()
    with pytest.raises(sw.UsageError, match="i cannot be the past"):
        sw.analyze(decoder(), roles={"i": "past"}).llm()


def test_llm_takes_a_stated_total_length():
    assert (
        sw.analyze(decoder(), roles={"m": "none", "l": "total", "c": "positions"}).llm(context=10).context_limit == 16
    )


def test_frames_that_are_merged_with_the_batch_are_no_batch():
    nodes = "rows = Constant<value_ints = [-1, 3, 8, 8]>() t = Reshape(x, rows) y = Conv(t, kernel)"
    for dims, symbols in ("i,j", {}), ("batch,frames", {"batch": "batch", "frames": "sequence"}):
        assert sw.analyze(built(f"float[{dims},3,8,8] x", "y", nodes)).roles.symbols == symbols


def test_a_window_along_time_is_no_height():
    proto = built("float[i,3,frames,40] x", "y", "y = Conv(x, kernel)")
    assert sw.analyze(proto).roles.symbols == {"i": "batch", "frames": "sequence"}


def test_none_is_for_a_symbol_and_a_tensor_of_one_name():
    roles = sw.analyze(step(cache="i,old,4"), roles={"old": "none"}).roles
    assert "old" not in roles.symbols and roles.cache == {}


def test_last_token_leaves_an_output_that_the_user_says_is_not_the_logits():
    with pytest.raises(sw.UsageError, match="needs a float output"):
        sw.optimize(sw.analyze(step(), roles={"y": "none"}), last_token=True)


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
    assert "l" not in roles.symbols and (roles.masks, roles.tokens, roles.positions) == ({"m": "1"}, ("c",), ())
    assert (roles.logits, roles.token_axis, roles.cache) == ("h", 1, {})


def test_a_correction_keeps_the_sizes_of_an_analysis():
    sized = sw.analyze(built("float[i,j,4] x", "y", "y = MatMul(x, w)")).at(i=3).with_dtype("float16")
    corrected = sw.analyze(sized, roles={"j": "batch"})
    assert (corrected.roles.symbols, corrected.symbols) == ({"j": "batch"}, ("j",))
    assert corrected.at(j=1).peak_memory == 2 * (3 * 4) * 2  # x and y, in two bytes each


def test_a_correction_follows_a_symbol_that_is_renamed():
    analysis = sw.analyze(built("float[i,j,4] x", "y", "y = MatMul(x, w)"), roles={"i": "sequence", "j": "batch"})
    assert sw.reshape(analysis, rename={"j": "n"}).after.roles.symbols == {"i": "sequence", "n": "batch"}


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


def test_one_side_of_a_convolution_may_be_time():
    text = "(float[n,1,u,8] x) => (y) <float[1,1,2,2] w = {1, 2, 3, 4}> { y = Conv(x, w) }"
    assert sw.analyze(model(text)).roles.symbols == {"n": "batch"}


def test_two_joined_batches_are_no_cache():
    text = "(float[m,4] a, float[n,4] b) => (both, y) { both = Concat<axis = 0>(a, b) y = Relu(both) }"
    assert sw.analyze(model(text)).roles.cache == {}


def test_scores_that_come_as_an_input_are_no_mask():
    text = """(float[b,2,s,s] a, float[b,1,1,s] c, float[b,2,s,4] v) => (y)
        { t = Add(a, c) p = Softmax(t) y = MatMul(p, v) }"""
    assert sw.analyze(model(text)).roles.masks == {"c": "-inf"}
