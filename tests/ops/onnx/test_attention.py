"""Attention in all its forms: shapes and refusals against onnxruntime, costs against hand arithmetic."""

import numpy as np
import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees, grid

MS = "com.microsoft"
QKV = "float[B,S,32] q, float[B,T,16] k, float[B,T,24] v"
GROUPS = "q_num_heads=4, kv_num_heads=2"
PROJECTION = "float[B,S,6] x, float[6,24] w, float[24] b"
MULTI = "float[B,S,8] q, float[B,T,8] k, float[B,T,12] v"


def node(inputs, statement):
    return f"({inputs}) => (y) {{ {statement} }}"


STANDARD = [
    (QKV, f"y = Attention<{GROUPS}>(q, k, v)"),
    ("float[B,H,S,8] q, float[C,G,3,8] k, float[C,G,3,4] v", "y = Attention(q, k, v)"),
    ("float[2,2,S,D] q, float[2,2,T,E] k, float[2,2,U,4] v", "y = Attention(q, k, v)"),
    (
        f"{QKV}, float[B,2,P,8] pk, float[B,2,P,12] pv",
        f'y, k2, v2, qk = Attention<{GROUPS}>(q, k, v, "", pk, pv)',
    ),
    (f"{QKV}, bool[S,T] m", f"y = Attention<{GROUPS}, is_causal=1>(q, k, v, m)"),
    (f"{QKV}, float[B,1,S,T] m", f"y, k2, v2 = Attention<{GROUPS}>(q, k, v, m)"),
    ("float[B,S,D] x, float[B,S,2] c", "y = RotaryEmbedding<num_heads=2>(x, c, c)"),
    ("float[B,2,S,8] x, float[5,2] c, int64[B,T] p", "y = RotaryEmbedding<rotary_embedding_dim=4>(x, c, c, p)"),
]


@pytest.mark.parametrize("opset", [23, 24])
@pytest.mark.parametrize(("inputs", "statement"), STANDARD)
def test_standard(inputs, statement, opset):
    agrees(node(inputs, statement), _with_even_sizes(node(inputs, statement), opset), opset=opset)


def _with_even_sizes(text, opset=21):
    symbols = sw.analyze(model(text, opset)).symbols
    return [*grid(symbols, most=20), *(dict.fromkeys(symbols, size) for size in (2, 8))]


CONTRIB = [
    (PROJECTION, "y = Attention<num_heads=2>(x, w, b)"),
    ("float[B,S,D] x, float[5,28] w, float[28] b", "y = Attention<num_heads=2, qkv_hidden_sizes=[8,8,12]>(x, w, b)"),
    (f"{PROJECTION}, int32[N] m", "y = Attention<num_heads=2>(x, w, b, m)"),
    (f"{PROJECTION}, int32[M,N] m", "y = Attention<num_heads=2>(x, w, b, m)"),
    (f"{PROJECTION}, int32[B,M,N] m", "y = Attention<num_heads=2>(x, w, b, m)"),
    (f"{PROJECTION}, float[M,N,S,S] a", 'y = Attention<num_heads=2>(x, w, b, "", "", a)'),
    (f"{PROJECTION}, float[2,C,2,P,4] p", 'y, z = Attention<num_heads=2, unidirectional=1>(x, w, b, "", p)'),
    (
        "uint8[B,S,6] x, int8[6,24] w, float[24] b, float s, float[2,B,2,P,4] p",
        'y, z = QAttention<num_heads=2>(x, w, b, s, s, "", "", "", p)',
    ),
    (f"{MULTI}, float[28] b", "y = MultiHeadAttention<num_heads=2>(q, k, v, b)"),
    (f"{MULTI}, int32[M,N] m", 'y = MultiHeadAttention<num_heads=2>(q, k, v, "", m)'),
    (f"{MULTI}, float[1,H,S,N] a", 'y = MultiHeadAttention<num_heads=2>(q, k, v, "", "", a)'),
    ("float[B,S,8] q, float[C,2,T,4] k", "y = MultiHeadAttention<num_heads=2>(q, k, k)"),
    (
        "float[B,S,8] q, float[B,2,T,4] k, float[B,2,P,4] p",
        'y, k2, v2 = MultiHeadAttention<num_heads=2>(q, k, k, "", "", "", p, p)',
    ),
    ("float[B,S,8] q, float[B,T,8] k", "y, k2, v2 = MultiHeadAttention<num_heads=2>(q, k, k)"),
    (
        "float[B,S,8] q, float[B,T,8] k, float[B,2,P,4] p",
        'y, k2, v2 = MultiHeadAttention<num_heads=2>(q, k, k, "", "", "", p, p)',
    ),
    ("float[B,S,8] q, float[B,2,T,4] k", "y = DecoderMaskedMultiHeadAttention<num_heads=2>(q, k, k)"),
    ("float[B,S,16] x, int64[B,T] p, float[5,4] c", "y = RotaryEmbedding(x, p, c, c)"),
    ("float[B,2,S,4] x, int64[1] p, float[5,H] c", "y = RotaryEmbedding(x, p, c, c)"),
    (
        "float[B,S,16] x, int64[B,S] p, float[5,2] c",
        "y = RotaryEmbedding<num_heads=2, rotary_embedding_dim=4>(x, p, c, c)",
    ),
    (
        "float[B,S,16] x, int64[3,B,T] p, float[5,4] c",
        "y = MRotaryEmbedding<num_heads=2, mrope_section=[2,1,1]>(x, p, c, c)",
    ),
    (
        "float[B,S,16] q, float[B,S,8] k, float[B,S,6] v, float[C,2,4,3] p, float[B,S,2] g",
        f"y, z = LinearAttention<{GROUPS}>(q, k, v, p, g, g)",
    ),
    (
        "float[B,S,8] q, float[B,S,12] v",
        'y, z = LinearAttention<q_num_heads=2, kv_num_heads=4, update_rule="linear">(q, q, v)',
    ),
    ("float[B,S,2,4] q, float[B,S,4,3] v, float[B,S,4] g", 'y, z = GatedDeltaNet(q, q, v, "", g, g)'),
    ("float[S,28] q, float[S,4] g, float[1,4,3,4] p", 'y, z = GatedDeltaNet(q, "", "", "", g, g, p)'),
    ("float[B,S,H] a, float[2] b", "y, z = LinearAttentionGate(a, b, b, a)"),
]


def contrib(inputs, statement):
    return node(inputs, statement.replace(" = ", f" = {MS}.", 1))


@pytest.mark.parametrize(("inputs", "statement"), CONTRIB)
def test_contrib(inputs, statement):
    text = contrib(inputs, statement)
    agrees(text, _with_even_sizes(text) + grid(sw.analyze(model(text)).symbols, (1, 2, 3), 20))


def test_rotary_tables_must_cover_the_last_position():
    text = f"(float[B,S,16] x, float[7,4] c) => (y) <int64[1] p = {{3}}> {{ y = {MS}.RotaryEmbedding(x, p, c, c) }}"
    assert [need.condition for need in agrees(text).requirements] == ["S <= 4"]


@pytest.mark.parametrize(
    ("inputs", "statement"),
    [
        (f"{QKV}, float[B,2,P,8] pk, float[B,2,P,12] pv", f'y, k2, v2 = Attention<{GROUPS}>(q, k, v, "", pk, pv)'),
        (f"{PROJECTION}, float[2,B,2,P,4] p", f'y, z = {MS}.Attention<num_heads=2>(x, w, b, "", p)'),
        (
            "float[B,S,8] q, float[B,2,P,4] p",
            f'y, k2, v2 = {MS}.MultiHeadAttention<num_heads=2>(q, q, q, "", "", "", p, p)',
        ),
    ],
)
def test_an_empty_cache(inputs, statement):
    sizes = {"B": 2, "S": 3, "P": 0} | ({"T": 3} if ",T," in inputs else {})
    agrees(node(inputs, statement), [sizes], opset=23)


def decoder(inputs, call):
    """The lengths come from a mask of ones, as they do in the models that onnxruntime-genai builds."""
    return f"""({inputs}, int64[B,T] mask) => (y) <int64[1] axis = {{1}}, int64 one = {{1}}> {{
        sums = ReduceSum<keepdims=0>(mask, axis)
        less = Sub(sums, one)
        last = Cast<to=6>(less)
        shape = Shape(mask)
        length = Gather(shape, one)
        total = Cast<to=6>(length)
        y, k2, v2 = {MS}.{call}
    }}"""


GROUPED = "GroupQueryAttention<num_heads=4, kv_num_heads=2"
PACKED_DECODER = decoder(
    "float[B,S,128] qkv, float[B,2,P,16] p, float[7,8] c",
    f'{GROUPED}, do_rotary=1>(qkv, "", "", p, p, last, total, c, c)',
)


@pytest.mark.parametrize(
    "text",
    [
        PACKED_DECODER,
        decoder("float[B,S,32] q, float[B,S,16] k, float[B,2,P,8] p", f"{GROUPED}>(q, k, k, p, p, last, total)"),
        decoder("float[B,S,32] q, float[B,S,16] k", f'{GROUPED}>(q, k, k, "", "", last, total)'),
    ],
)
def test_group_query_attention(text):
    sizes = grid(sw.analyze(model(text)).symbols, most=70)
    sizes += [{**size, "P": 0} for size in sizes[:20] if "P" in size]
    agrees(text, sizes, values={"mask": 1})


def test_group_query_attention_costs_the_tokens_and_not_the_buffer():
    analysis = sw.analyze(model(PACKED_DECODER)).at(B=2, S=1, T=5, P=7)
    assert analysis.shape("k2") == (2, 2, 7, 16)
    assert analysis.nodes[-1].macs == 2 * 4 * 5 * (16 + 16)
    assert analysis.nodes[-1].flops == 2 * 1280 + 4 * (2 * 4 * 5) + 3 * 2 * (4 + 2) * 16


def test_sparse_attention():
    call = "SparseAttention<num_heads=4, kv_num_heads=2, sparse_block_size=16>"
    text = decoder(
        "float[B,S,64] qkv, float[B,2,16,8] p, int32[1,2] rows, int32[1,1] columns",
        f'{call}(qkv, "", "", p, p, rows, columns, total, last)',
    )
    analysis = sw.analyze(model(text)).at(B=2, S=3, T=3)
    assert (analysis.shape("y"), analysis.shape("k2"), analysis.macs) == ((2, 3, 32), (2, 2, 16, 8), 2 * 4 * 9 * 16)


def test_a_shared_buffer_keeps_its_length():
    call = 'DecoderMaskedMultiHeadAttention<num_heads=2, past_present_share_buffer=1>(q, q, q, "", "", p, p, n)'
    text = f"(float[B,1,8] q, float[B,2,P,4] p) => (y) <int32[1] n = {{2}}> {{ y, k2, v2 = {MS}.{call} }}"
    analysis = sw.analyze(model(text)).at(B=3, P=9)
    assert (analysis.shape("k2"), analysis.macs) == ((3, 2, 9, 4), 3 * 2 * 3 * 8)


SIZES = {"B": 2, "S": 3, "T": 5}
COSTS = [  # the model, its first output, its macs and its other flops
    (node(QKV, f"y = Attention<{GROUPS}>(q, k, v)"), (2, 3, 48), 120 * (8 + 12), 120 * 4),
    (node(f"{QKV}, bool[S,T] m", f"y = Attention<{GROUPS}, softcap=9.0>(q, k, v, m)"), (2, 3, 48), 2400, 120 * 8),
    (contrib(PROJECTION, "y = Attention<num_heads=2>(x, w, b)"), (2, 3, 8), 6 * 6 * 24 + 36 * 8, 6 * 24 + 36 * 4),
    (contrib(MULTI, "y = MultiHeadAttention<num_heads=2>(q, k, v)"), (2, 3, 12), 60 * (4 + 6), 60 * 4),
    (contrib("float[B,S,2,3,4] q", "y = MultiHeadAttention<num_heads=2>(q)"), (2, 3, 8), 36 * 8, 36 * 4),
    (node("float[B,S,8] x, float[B,S,2] c", "y = RotaryEmbedding<num_heads=2>(x, c, c)"), (2, 3, 8), 0, 48 * 3),
    (
        node(
            "float[B,S,16] q, float[B,S,8] k, float[B,S,6] v, float[B,S,2] g",
            f'y, z = LinearAttention<{GROUPS}>(q, k, v, "", g, g)',
        ),
        (2, 3, 12),
        6 * (2 + 2 + 4) * 12,
        6 * (12 + 2 * 12 + 2 * 6),
    ),
    (
        contrib(
            "float[T,6] x, float[6,24] w, float[24] b, int32[B,S] o, int32[3] c",
            "y = PackedAttention<num_heads=2>(x, w, b, o, c)",
        ),
        (5, 8),
        5 * 6 * 24 + 30 * 8,
        5 * 24 + 30 * 4,
    ),
    (
        contrib(
            "float[T,2,3,4] q, int32[B,S] o, int32[3] c",
            'y = PackedMultiHeadAttention<num_heads=2>(q, "", "", "", o, c)',
        ),
        (5, 8),
        30 * 8,
        30 * 4,
    ),
    (contrib("float[T,8] x, int32[B,S] o", "y = RestorePadding(x, o)"), (2, 3, 8), 0, 0),
    (
        contrib("float[B,S,4] e, float16[B,2,S,4] q", "y, z = GemmaRotaryEmbedding(e, q, q, q, q)"),
        (2, 2, 3, 4),
        0,
        2 * 24 + 3 * 96,
    ),
    (
        contrib(
            "float[B,S,8] q, float[8] b, float[1,2,S,S] r, float[4,8] w, float[1,2,1,1] e",
            "y = GatedRelativePositionBias<num_heads=2>(q, b, r, w, b, e)",
        ),
        (2, 2, 3, 3),
        12 * 32,
        36 + 12 * 30,
    ),
    (
        contrib(
            "float[T,4] x, float[4,1,3] w, int32[3] c, float[2,4,2] p",
            'y, z = VarlenCausalConvWithState(x, w, c, "", p)',
        ),
        (5, 4),
        20 * 3,
        0,
    ),
]


@pytest.mark.parametrize(("text", "shape", "macs", "other"), COSTS)
def test_cost(text, shape, macs, other):
    analysis = sw.analyze(model(text, 27))
    analysis = analysis.at({name: SIZES[name] for name in analysis.symbols})
    assert (analysis.shape("y"), analysis.macs, analysis.flops) == (shape, macs, 2 * macs + other)


def test_flex_attention_counts_its_modifier():
    text = node(
        "float[2,4,3,8] q, float[2,2,5,8] k",
        "y = ai.onnx.preview.FlexAttention<score_mod = g (s) => (t) { t = Tanh(s) }>(q, k, k)",
    )
    analysis = sw.analyze(model(text, **{"ai.onnx.preview": 1}))
    assert (analysis.shape("y"), analysis.macs, analysis.flops) == ((2, 4, 3, 8), 120 * 16, 120 * (32 + 4 + 1))


def test_the_tokens_left_without_padding_are_one_unknown():
    analysis = sw.analyze(model(contrib("float[2,3,8] x, int32[2] n", "y, o, c, m = RemovePadding(x, n)")))
    (tokens,) = analysis.unknowns
    assert (str(analysis.shape("y")[0]), tokens.bound, analysis.shape("c")) == (tokens.name, 6, (3,))


def test_paged_attention_is_bounded_by_its_pages():
    text = contrib(
        "float[5,64] q, float[9,16,2,8] p, int32[3] c, int32[2] n, int32[2,3] t",
        'y, k2, v2 = PagedAttention<num_heads=4, kv_num_heads=2>(q, "", "", p, p, c, n, t)',
    )
    analysis = sw.analyze(model(text))
    (context,) = analysis.unknowns
    assert (analysis.shape("y"), analysis.shape("v2"), context.bound) == ((5, 32), (9, 16, 2, 8), 48)
    assert analysis.macs.at({context.name: 10}) == 5 * 4 * 10 * 16


def test_longformer_attends_to_its_window():
    text = contrib(
        "float[1,8,4] x, float[4,12] w, float[12] b, float[1,8] m, int32[1,8] g",
        "y = LongformerAttention<num_heads=2, window=2>(x, w, b, m, w, b, g)",
    )
    analysis = sw.analyze(model(text))
    assert analysis.macs.at({analysis.unknowns[0].name: 0}) == 8 * 4 * 12 + 2 * 8 * 5 * 4


@pytest.mark.parametrize(("is_cross", "uses_past", "keys"), [(0, 0, 1), (0, 1, 8), (1, 0, 5), (1, 1, 7)])
def test_decoder_attention_follows_its_switches(is_cross, uses_past, keys):
    text = contrib(
        "float[1,2,8] q, float[5,2,8] k, float[8,8] w, float[8,16] u, float[24] b, float[2,2,7,4] p, "
        "bool c, bool r, bool s",
        'y, k2, v2 = DecoderAttention<num_heads=2>(q, k, w, u, b, "", p, p, c, r, s, s)',
    )
    switches = {"c": np.array(bool(is_cross)), "r": np.array(bool(uses_past)), "s": np.array(True)}
    assert sw.analyze(model(text)).with_inputs(switches).shape("k2") == (2, 2, keys, 4)


def test_relative_position_bias():
    text = f"(float[32,4] t) => (y) <int64 q = {{3}}, int64 k = {{5}}> {{ y = {MS}.RelativePositionBias(t, q, k) }}"
    assert sw.analyze(model(text)).shape("y") == (1, 4, 3, 5)
