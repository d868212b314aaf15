"""onnxruntime's fused norms, activations and products: against its kernels, and against hand arithmetic."""

import pytest

import shapewise as sw

from support.models import model
from support.runtime import agrees


def contrib(inputs, statement, constants=""):
    return f"({inputs}) => (y) {constants} {{ {statement.replace(' = ', ' = com.microsoft.', 1)} }}"


TABLES = "float[9,4] w, float[5,4] p, float[2,4] s, float[4] g"
N_BITS = contrib(
    "float[B,S,32] a, uint8[6,2,8] w, float[6,2] s", "y = MatMulNBits<K=32, N=6, bits=4, block_size=16>(a, w, s)"
)
GATHER = contrib("uint8[9,16] w, int64[B,S] i, float[9,2] s", "y = GatherBlockQuantized<block_size=16>(w, i, s)")
EXPERTS = contrib(
    "float[B,S,16] x, float[T,4] r, float[4,64,16] u, float[4,16,32] d",
    'y = MoE<k=2, activation_type="swiglu", swiglu_fusion=1>(x, r, u, "", d)',
)
PACKED_EXPERTS = contrib(
    "float[B,S,16] x, float[T,4] r, uint8[4,64,8] u, float[4,64] us, uint8[4,16,16] d, float[4,16] ds",
    'y = QMoE<k=2, activation_type="swiglu", swiglu_fusion=1>(x, r, u, us, "", d, ds)',
)
CASES = [
    contrib("float[B,S,D] x, float[3] g", 'y, "", "", z = SkipLayerNormalization(x, x, g, g, g)'),
    contrib("float[B,S,3] x, float[C,T,3] k, float[3] g", "y = SkipSimplifiedLayerNormalization(x, k, g)"),
    contrib("float[B,S,3] x, float[T,3] k, float[3] g", "y, m, v = SkipLayerNormalization(x, k, g)"),
    contrib("float[S,3] x, float[T,3] k, float[3] g", "y = SkipLayerNormalization(x, k, g)"),
    "(float[B,S,D] x, float[E] g) => (y) { y, v = SimplifiedLayerNormalization(x, g) }",
    "(float[B,S,D] x, float[S,D] g) => (y) { y, v = SimplifiedLayerNormalization<axis=1>(x, g) }",
    contrib("float[B,D] x, float[E] g", "y = GatedRMSNorm(x, g, x)"),
    contrib(f"int32[B,S] i, int32[B,T] m, {TABLES}", "y, n, z = EmbedLayerNormalization(i, i, w, p, s, g, g, m)"),
    contrib(f"int32[B,S] i, int32[C,S] j, {TABLES}", 'y, n = EmbedLayerNormalization(i, "", w, p, "", g, g, "", j)'),
    contrib(
        "int32[B,S] i, uint8[5,4] w, uint8[4] g, float s, uint8 z",
        "y, n = QEmbedLayerNormalization(i, i, w, w, w, g, g, i, s, s, s, s, s, z, z, z, z, z)",
    ),
    *(contrib("float[B,S] x", f"y = {name}(x)") for name in ("Gelu", "FastGelu", "QuickGelu", "ScaledSiLU")),
    *(contrib("float[B,S] x, float[T] b", f"y = {name}(x, b)") for name in ("FastGelu", "BiasGelu")),
    contrib("float[B,S] x, float[C,T] g", "y = GatedAdd(x, x, g)"),
    contrib("float[B,K,M] a, float[N,L] b", "y = FusedMatMul<transA=1, transB=1>(a, b)"),
    contrib("float[K] a, float[B,L,N] b", "y = FusedMatMul<transA=1>(a, b)"),
    contrib("float[M,B,K] a, float[N,C,K] b", "y = FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(a, b)"),
    contrib("float[B,M,K] a, float[L] b", "y = TransposeMatMul<transB=1>(a, b)"),
    contrib("float[M,K] a, float[N,K] b, float[C] c", 'y = FusedGemm<transB=1, activation="Relu">(a, b, c)'),
    N_BITS,
    GATHER,
    EXPERTS,
    PACKED_EXPERTS,
    contrib(
        "float[B,32] a, uint8[96] w, float[12] s", "y = MatMulBnb4<K=32, N=6, block_size=16, quant_type=1>(a, w, s)"
    ),
    contrib(
        "float[B,6] a, uint8[96] w, float[12] s",
        "y = MatMulBnb4<K=32, N=6, block_size=16, quant_type=1, transB=0>(a, w, s)",
    ),
    contrib(
        "float[B,32] a, uint8[5,2,0] w, float[5,2] s, float[5] b",
        'y = MatMulNBits<K=32, N=5, bits=4, block_size=16>(a, w, s, "", "", b)',
    ),
]


@pytest.mark.parametrize("text", CASES)
def test_against_onnxruntime(text):
    agrees(text)


@pytest.mark.parametrize(
    "statement",
    [
        "Affine<alpha=2.0, beta=1.0>(x)",
        "Scale<scale=2.0>(x)",
        "ImageScaler<scale=2.0, bias=[1.0, 2.0]>(x)",
        "ScaledTanh<alpha=2.0, beta=1.0>(x)",
        "ParametricSoftplus<alpha=2.0, beta=1.0>(x)",
        "Crop<border=[1,2,0,1]>(x)",
        "Crop<border=[1,0,0,1], scale=[2,3]>(x)",
        "DynamicSlice(x, start, end, axis)",
    ],
)
def test_default_domain(statement):
    constants = "int64[1] start = {1}, int64[1] end = {4}, int64[1] axis = {2}"
    agrees(f"(float[1,2,H,W] x) => (y) <{constants}> {{ y = {statement} }}", opset=9)


def test_a_copy_between_devices_keeps_values():
    text = "(float[N,3] x) => (y) { s = Shape(x) t = MemcpyToHost(s) y = ConstantOfShape(t) }"
    assert sw.analyze(model(text)).at(N=2).shape("y") == (2, 3)


X = "float[2,3,4] x, float[4] g"
ORDERED = "int8[2,3,4] x, int8[4,4] w, float[4] b, float s"
PROJECTED = "float[2,32] a, float[32] g, uint8[6,2,8] w, float[6,2] s"
COSTS = [  # the model, its first output, its macs and its other flops
    (contrib(X, "y = SkipLayerNormalization(x, x, g, g, g)"), (2, 3, 4), 0, 24 * 8),
    (contrib(X, "y = SkipSimplifiedLayerNormalization(x, x, g)"), (2, 3, 4), 0, 24 * 5),
    (contrib(f"int32[2,3] i, {TABLES}", "y = EmbedLayerNormalization(i, i, w, p, s, g, g)"), (2, 3, 4), 0, 24 * 8),
    (contrib(X, "y = BiasGelu(x, g)"), (2, 3, 4), 0, 24 * 2),
    (contrib(X, "y = BiasSplitGelu(x, g)"), (2, 3, 2), 0, 24 + 12 * 2),
    (contrib(X, "y = SwiGLU(x)"), (2, 3, 2), 0, 12 * 5),
    (contrib(X, "y = BiasAdd(x, g, x)"), (2, 3, 4), 0, 24 * 2),
    (contrib(X, "y = BiasSoftmax<axis=2, is_inner_broadcast=0>(x, g)"), (2, 3, 4), 0, 24 * 4),
    (contrib(X, "z, y = BitmaskBiasDropout(x, g, x)"), (1,), 0, 24 * 2),
    (contrib(X, "y = FusedMatMul<transB=1, alpha=0.5>(x, x)"), (2, 3, 3), 18 * 4, 18),
    (contrib(X, 'y = FusedMatMulActivation<transA=1, activation="Sigmoid">(x, x)'), (2, 4, 4), 32 * 3, 32 * 3),
    (contrib(f"{X}, float[4,4] w", "y = GemmFastGelu(x, w, g)"), (2, 3, 4), 24 * 4, 24 * 2),
    (contrib("float8e4m3fn[2,3] a", "y = GemmFloat8<transB=1>(a, a)"), (2, 2), 4 * 3, 4),
    (contrib(f"{X}, uint8[40] w", "y = MatMulFpQ4(x, w, s)", "<int64[2] s = {4, 5}>"), (2, 3, 5), 30 * 4, 0),
    (contrib(f"{X}, uint8[5,2] w", "y = MatMulBlockQuantizedFp4Weight(x, w, g, g)"), (2, 3, 5), 30 * 4, 0),
    (
        contrib(PROJECTED, 'y, k, v = MatMulNBitsQkv<K=32, Nq=6, Nkv=6>(a, a, g, w, s, "", w, s, "", w, s)'),
        (2, 6),
        3 * 12 * 32,
        64 * 5,
    ),
    (contrib(PROJECTED, 'y = MatMulNBitsMlp<K=32, N=6>(a, "", "", w, s, "", w, s)'), (2, 6), 2 * 12 * 32, 12 * 5),
    (contrib(ORDERED, "y = DequantizeWithOrder<to=1>(x, s)"), (2, 3, 4), 0, 24),
    (contrib(ORDERED, "y = QOrderedLayerNormalization(x, s, b, b, s)"), (2, 3, 4), 0, 24 * 6),
    (contrib(ORDERED, "y = QOrderedMatMul(x, s, w, s, s, b)"), (2, 3, 4), 24 * 4, 24),
    (
        contrib(ORDERED, "y = QOrderedAttention<num_heads=2>(x, s, s, s, s, w, w, w, s, s, s, b, b, b, s, s, s)"),
        (2, 3, 4),
        3 * 24 * 4 + 36 * 4,
        3 * 24 + 36 * 4,
    ),
    (N_BITS, (2, 3, 6), 36 * 32, 0),
    (GATHER, (2, 3, 32), 0, 192 * 2),
    *((text, (2, 3, 16), 12 * (1024 + 512), 12 * 32 * 5 + 24 * 3 + 12 * 16 * 2) for text in (EXPERTS, PACKED_EXPERTS)),
]


@pytest.mark.parametrize(("text", "shape", "macs", "other"), COSTS)
def test_cost(text, shape, macs, other):
    analysis = sw.analyze(model(text))
    analysis = analysis.at({name: {"B": 2, "S": 3, "T": 6}[name] for name in analysis.symbols})
    assert (analysis.shape("y"), analysis.macs, analysis.flops) == (shape, macs, 2 * macs + other)


def test_packed_weights_count_their_logical_parameters_and_their_real_bytes():
    constants = f"<uint8[1,1,8] w = {{{', '.join('0' * 8)}}}, float[1,1] s = {{1.0}}>"
    analysis = sw.analyze(
        model(contrib("float[B,16] a", "y = MatMulNBits<K=16, N=1, block_size=16>(a, w, s)", constants))
    )
    assert (analysis.parameters, analysis.weight_bytes) == (16 + 1, 8 + 4)


def test_a_quantised_gather_reads_only_its_rows():
    assert sw.analyze(model(GATHER)).at(B=1, S=3).traffic == 3 * (16 + 8 + 2 * 4 + 32 * 4)


def test_one_token_reads_only_its_experts():
    assert sw.analyze(model(EXPERTS)).at(B=1, S=1, T=1).traffic == 4 * (16 + 4 + 2 * (1024 + 512) + 16)


@pytest.mark.parametrize(
    ("statement", "shape"),
    [
        ("y = GreedySearch(i, longest)", (2, 20)),
        ("y = Sampling(i, longest)", (2, 20)),
        ('y = BeamSearch(i, longest, "", beams, beams)', (2, 4, 20)),
    ],
)
def test_a_generator_has_a_known_shape_and_an_unknown_cost(statement, shape):
    analysis = sw.analyze(model(contrib("int32[2,3] i", statement, "<int32[1] longest = {20}, int32[1] beams = {4}>")))
    assert analysis.shape("y") == shape
    assert isinstance(analysis.macs, sw.Dim)
