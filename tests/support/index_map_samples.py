"""Nodes on which index maps are tested: onnx's own test cases, and a table for what those leave out."""

import warnings
from collections import defaultdict
from functools import cache

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case import node as node_cases

from support.index_maps import Sample
from support.models import model

MS, ML = "com.microsoft.", "ai.onnx.ml."
CONSTANTS = """float s = {0.05}, uint8 z = {1}, int64 three = {3}, int64[1] one = {1}, int64[1] two = {2},
    int64[1] four = {4}, int32[1] index = {1}, int32[2] last = {2, 2}, int32 total = {3}, int32[2] lengths = {3, 2},
    int32[2] pair = {2, 2}, int64[4] pads = {0, 1, 0, 2}, int64[4] crops = {-1, 2, 0, -1}, float[4] up = {1, 1, 2, 2},
    float[4] up_last = {1, 2, 2, 1}, float[0] none = {}, int64[4] sizes = {2, 3, 5, 6}, int64[3] grown = {2, 3, 4},
    int64[2] repeats = {3, 1}, float[2,5] regions = {0, 0, 0, 2, 2, 0, 1, 1, 3, 3}"""
X, IMAGE, BYTES, TABLE = "float[2,3,4] x", "float[2,3,7,6] x", "uint8[2,3,7,6] x", "float[4,3] x"
FILTERS, MATRICES = "float[4,3,3,2] w", "uint8[2,4,5] a, uint8[5,3] b"
QKV, PROJECTION = "float[2,3,8] q, float[2,5,8] k", "float[2,3,6] x, float[6,24] w, float[24] b"
GROUPED = "GroupQueryAttention<num_heads=4, kv_num_heads=2"
TREE = """nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2], nodes_featureids=[2,0,0], nodes_values=[0.5,0.0,0.0],
    nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0],
    {0}_treeids=[0,0], {0}_nodeids=[1,2], {0}_ids=[0,1], {0}_weights=[1.0,2.0]"""
PLANE = "coefficients=[0.5,-1.0,2.0]"
KERNEL = 'kernel_type="LINEAR", kernel_params=[1.0,0.0,3.0], rho=[0.0]'
WINDOWS = [
    "kernel_shape=[3,2], strides=[2,1], pads=[1,0,2,1]",
    "kernel_shape=[3,2], dilations=[2,3]",
    'kernel_shape=[3,2], strides=[2,1], auto_pad="SAME_UPPER"',
    'kernel_shape=[3,2], strides=[3,1], auto_pad="SAME_LOWER"',
    'kernel_shape=[3,2], strides=[4,3], auto_pad="SAME_LOWER"',
    'kernel_shape=[3,2], strides=[7,6], auto_pad="SAME_UPPER"',
]
POOL_WINDOWS = [
    *WINDOWS[:-2],
    "kernel_shape=[2,3], strides=[2,2], ceil_mode=1",
    'kernel_shape=[3,2], dilations=[2,2], strides=[2,1], auto_pad="SAME_UPPER"',
]

# The inputs, the node, and the opset if it matters.
ROWS = [
    *((f"{IMAGE}, {FILTERS}", f"y = Conv<{window}>(x, w)") for window in WINDOWS),
    *((IMAGE, f"y = {name}Pool<{window}>(x)") for name in ("Max", "Average", "Lp") for window in POOL_WINDOWS),
    (f"{IMAGE}, float[4,3,1,1] w", "y = Conv<strides=[1,2]>(x, w)"),
    (f"{IMAGE}, float[4,3,1,1] w, float[2,4,7,6] a", f'y = {MS}FusedConv<activation="Relu">(x, w, "", a)'),
    (f"{IMAGE}, {FILTERS}", f'y = {MS}FusedConv<activation="Tanh">(x, w)'),
    (f"{IMAGE}, float[3,2,2,2] w", f"y = {MS}ConvTransposeWithDynamicPads(x, w, pads)"),
    (f"{BYTES}, uint8[4,6,2,1] w", f"y = {MS}QLinearConv<channels_last=1>(x, s, z, w, s, z, s, z)"),
    (BYTES, f"y = {MS}NhwcMaxPool<kernel_shape=[2,3]>(x)"),
    (IMAGE, "y = GlobalLpPool(x)"),
    (IMAGE, "y = MaxRoiPool<pooled_shape=[2,2]>(x, regions)"),
    (f"{IMAGE}, float[2,4] r, int32[2] i", f"y = {MS}CropAndResize(x, r, i, pair)"),
    (f"{IMAGE}, float[2,3,3,2] g", f"y = {MS}GridSample(x, g)"),
    (IMAGE, 'y = Resize<mode="linear">(x, up)', 10),
    (IMAGE, 'y = Resize<mode="linear", antialias=1>(x, "", up)'),
    (IMAGE, 'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, "", up_last)'),
    (IMAGE, 'y = Resize<mode="cubic">(x, "", "", sizes)'),
    (IMAGE, "y = Resize(x, none, none, sizes)", 11),
    (IMAGE, 'y = Resize<mode="cubic">(x, "", up)'),
    (IMAGE, 'y = Resize<nearest_mode="ceil", coordinate_transformation_mode="asymmetric">(x, "", up)'),
    *((f"{IMAGE}, float[3,2,3,2] w", f"y = ConvTranspose<{window}>(x, w)") for window in WINDOWS[:3]),
    (TABLE, 'y = Pad<mode="reflect">(x, pads)'),
    (TABLE, 'y = Pad<mode="wrap">(x, pads)'),
    (TABLE, "y = Pad(x, crops)"),
    (TABLE, 'y = Pad<mode="edge">(x, pads)'),
    (TABLE, "y = Pad<pads=[0,1,0,2]>(x)", 10),
    (TABLE, f"y = {MS}Pad(x, pads)"),
    (X, "y = Slice(x, one, four, two, two)"),
    (X, "y = Slice<starts=[-2], ends=[9], axes=[1]>(x)", 9),
    (X, "y = DynamicSlice(x, one, four, two)", 9),
    (X, "y = Split<axis=2, split=[4]>(x)", 11),
    ("float[3,1] x", "y = Expand(x, grown)"),
    ("float[1,3] x", "y = Tile(x, repeats)"),
    (X, f"y = {MS}ExpandDims(x, index)"),
    (X, f"y = {MS}Trilu(x, one)"),
    (f"{X}, int64[2,3,1] i", "y = GatherND<batch_dims=1>(x, i)"),
    (f"{X}, int64[3,2] i", f"y = {MS}GatherND(x, i)"),
    (f"{X}, int64[2,2,3] i", "y = GatherElements<axis=1>(x, i)"),
    *((IMAGE, f"y = {name}<axis={axis}>(x)", 11) for name in ("Softmax", "Hardmax") for axis in (2, -3)),
    (X, "y = ReduceSum<axes=[1], keepdims=0>(x)", 11),
    (X, "y, mask = Dropout(x)", 10),
    (IMAGE, "y = MeanVarianceNormalization<axes=[1,3]>(x)"),
    (f"{X}, float[3,4] g", "y = BatchNormalization<spatial=0>(x, g, g, g, g)", 7),
    (f"{X}, float[2,1,4] g", "y, mean = LayerNormalization(x, g)"),
    (f"{X}, float[4] g", "y = SimplifiedLayerNormalization(x, g)"),
    (f"{X}, float[3,1] slope", "y = PRelu(x, slope)"),
    (f"{X}, float[4] b", "y = MatMul(x, b)"),
    (f"{X}, float[1,5,4] b", 'y = Einsum<equation="...ik,...jk">(x, b)'),
    *((X, f"y = {name}<alpha=2.0, beta=1.0>(x)", 9) for name in ("Affine", "ScaledTanh", "ParametricSoftplus")),
    (X, "y = Scale<scale=2.0>(x)", 9),
    (IMAGE, "y = ImageScaler<scale=2.0, bias=[1.0,2.0,3.0]>(x)", 9),
    (IMAGE, "y = Crop<border=[1,2,0,1]>(x)", 9),
    ("", f"y = {MS}Range(three, three)"),
    ("float[4] x", f"y, i, n = {MS}Unique(x)"),
    ("float[2,3,3] x", f"y = {MS}Inverse(x)"),
    (f"{TABLE}, float[2,3] b", f"y = {MS}CDist(x, b)"),
    ("int32[2,3] x", f"y = {MS}MurmurHash3(x)"),
    ("int64[2,6] t, float[2,4] p", f"y = {MS}NGramRepeatBlock<ngram_size=2>(t, p)"),
    # Fused activations, norms and products
    *((X, f"y = {MS}{name}(x)") for name in ("Gelu", "QuickGelu", "ScaledSiLU")),
    *((f"{X}, float[4] b", f"y = {MS}{name}(x, b)") for name in ("FastGelu", "BiasGelu")),
    (f"{X}, float[2,3,1] g", f"y = {MS}GatedAdd(x, x, g)"),
    (f"{X}, float[4] g", f"y = {MS}GatedRMSNorm(x, g, x)"),
    (f"{X}, float[4] g", f'y, "", "", sum = {MS}SkipLayerNormalization(x, x, g, g, g)'),
    (f"{X}, float[1,3,4] k, float[4] g", f"y = {MS}SkipSimplifiedLayerNormalization(x, k, g)"),
    (
        "int32[2,3] i, int32[1,3] j, float[5,4] w, float[4] g",
        f"y, n = {MS}EmbedLayerNormalization(i, i, w, w, w, g, g, i, j)",
    ),
    (
        "int32[2,3] i, uint8[5,4] w, uint8[4] g",
        f"y, n = {MS}QEmbedLayerNormalization(i, i, w, w, w, g, g, i, s, s, s, s, s, z, z, z, z, z)",
    ),
    (f"{X}, float[5,3] b", f"y = {MS}FusedMatMul<transA=1, transB=1>(x, b)"),
    (f"{X}, float[2,5,4] b", f"y = {MS}TransposeMatMul<transB=1>(x, b)"),
    (f"{TABLE}, float[5,3] b, float[5] c", f'y = {MS}FusedGemm<transB=1, activation="Relu">(x, b, c)'),
    # Quantised
    (
        "float[2,3,32] a, uint8[6,2,8] w, float[6,2] t",
        f"y = {MS}MatMulNBits<K=32, N=6, bits=4, block_size=16>(a, w, t)",
    ),
    (
        "float[3,32] a, uint8[96] w, float[12] t",
        f"y = {MS}MatMulBnb4<K=32, N=6, block_size=16, quant_type=1>(a, w, t)",
    ),
    ("uint8[9,16] w, int64[2,3] i, float[9,2] t", f"y = {MS}GatherBlockQuantized<block_size=16>(w, i, t)"),
    (X, f"y = {MS}QuantizeLinear(x, s, z)"),
    (f"{BYTES}, float[3] t, uint8[3] u", f"y = {MS}DequantizeLinear<axis=1>(x, t, u)"),
    (f"{MATRICES}, uint8[3] u", "y = MatMulInteger(a, b, z, u)"),
    (f"{MATRICES}, float[3] t, uint8[3] u", "y = QLinearMatMul(a, s, z, b, t, u, s, z)"),
    (f"{MATRICES}, float[3] t, uint8[3] u", f"y = {MS}MatMulIntegerToFloat(a, b, s, t, z, u, t)"),
    ("int16[4,5] a, int16[5,3] b", f"y = {MS}MatMulInteger16(a, b)"),
    ("float[4,5] a, uint8[5,3] b", f"y = {MS}DynamicQuantizeMatMul(a, b, s)"),
    ("uint8[5,4] a, uint8[5,3] b, int32[4,3] c", f"y = {MS}QGemm<transA=1>(a, s, z, b, s, z, c)"),
    *((f"{BYTES}, uint8[7,1] b", f"y = {MS}QLinear{name}(x, s, z, b, s, z, s, z)") for name in ("Add", "Mul")),
    (f"{BYTES}, bool[7,1] c", f"y = {MS}QLinearWhere(c, x, s, z, x, s, z, s, z)"),
    *(
        (BYTES, f"y = {MS}QLinear{call}(x, s, z, s, z)")
        for call in (
            *("Sigmoid", "LeakyRelu", "Softmax<opset=13, axis=1>", "Softmax<opset=11, axis=2>"),
            *("AveragePool<kernel_shape=[2,2], channels_last=1>", "GlobalAveragePool"),
        )
    ),
    # Attention
    (f"{PROJECTION}, float[1,2,3,3] a", f'y = {MS}Attention<num_heads=2>(x, w, b, lengths, "", a)'),
    (f"{PROJECTION}, int32[2,3] m", f"y = {MS}Attention<num_heads=2, unidirectional=1>(x, w, b, m)"),
    (f"{QKV}, float[1,2,3,5] a", f'y = {MS}MultiHeadAttention<num_heads=2>(q, k, k, "", "", a)'),
    ("float[2,3,8] q", f"y = {MS}MultiHeadAttention<num_heads=2, unidirectional=1>(q, q, q)"),
    (f"{QKV}, float[2,2,3,4] p", f'y, k2, v2 = {MS}MultiHeadAttention<num_heads=2>(q, k, k, "", "", "", p, p)'),
    ("float[2,3,32] q, float[2,3,16] k", f'y, k2, v2 = {MS}{GROUPED}>(q, k, k, "", "", last, total)'),
    (
        "float[2,1,128] q, float[2,2,2,16] p, float[7,8] c",
        f'y, k2, v2 = {MS}{GROUPED}, do_rotary=1>(q, "", "", p, p, last, total, c, c)',
    ),
    ("float[2,3,16] x, int64[2,3] p, float[5,4] c", f"y = {MS}RotaryEmbedding(x, p, c, c)"),
    ("float[2,2,3,8] x, int64[2,3] p, float[5,4] c", f"y = {MS}RotaryEmbedding(x, p, c, c)"),
    ("float[2,3,16] x, int64[1] p, float[5,4] c", f"y = {MS}RotaryEmbedding(x, p, c, c)"),
    (
        "float[2,3,16] x, int64[3,2,3] p, float[5,4] c",
        f"y = {MS}MRotaryEmbedding<num_heads=2, mrope_section=[2,1,1]>(x, p, c, c)",
    ),
    (
        "float[2,3,16] q, float[2,3,8] k, float[2,2,4,4] p, float[2,3,2] g",
        f"y, state = {MS}LinearAttention<q_num_heads=4, kv_num_heads=2>(q, k, k, p, g, g)",
    ),
    (f"{X}, float[3,1,3] w, float[2,3,2] p", f'y, state = {MS}CausalConvWithState(x, w, "", p)'),
    # Classical machine learning
    (f"{X}, int64[1,3] i", f"y = {ML}ArrayFeatureExtractor(x, i)"),
    (TABLE, f"y = {ML}Imputer<imputed_value_floats=[1.0,2.0,3.0], replaced_value_float=0.0>(x)"),
    (TABLE, f"y = {ML}Scaler<scale=[1.0,2.0,3.0], offset=[0.0,1.0,2.0]>(x)"),
    (TABLE, f'y = {ML}Normalizer<norm="L2">(x)'),
    (TABLE, f"y = {ML}FeatureVectorizer<inputdimensions=[3,2]>(x, x)"),
    ("int64[4,3] x", f"y = {ML}OneHotEncoder<cats_int64s=[0,1,2]>(x)"),
    ("int64[4,3] x", f'y = {ML}CategoryMapper<cats_int64s=[0], cats_strings=["a"], default_string="">(x)'),
    (TABLE, f"y = {ML}LinearRegressor<{PLANE}>(x)"),
    (TABLE, f"y, p = {ML}LinearClassifier<{PLANE}, intercepts=[0.0], classlabels_ints=[0,1]>(x)"),
    (TABLE, f"y = {ML}SVMRegressor<{PLANE}, {KERNEL}>(x)"),
    (TABLE, f"y, p = {ML}SVMClassifier<coefficients=[1.0,0.0,2.0,0.0,3.0,0.0], {KERNEL}, classlabels_ints=[0,1]>(x)"),
    (TABLE, f"y = {ML}TreeEnsembleRegressor<{TREE.format('target')}, n_targets=2>(x)"),
    (TABLE, f"y, p = {ML}TreeEnsembleClassifier<{TREE.format('class')}, classlabels_int64s=[0,1]>(x)"),
]


def sample(inputs, statement, opset=21):
    """Its floats are random, and its whole numbers 0 or 1 where they may be indices."""
    proto = model(f"({inputs}) => (y) <{CONSTANTS}> {{ {statement} }}", opset)
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    rng = np.random.default_rng(0)
    for value in proto.graph.input:
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        drawn = rng.random(shape) if dtype.kind == "f" else rng.integers(16 if dtype == np.uint8 else 2, size=shape)
        arrays[value.name] = drawn.astype(dtype)
    return Sample(proto, arrays)


def _as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def _plain_cases():
    """Those of one node, whose tensors have types that numpy and onnxruntime share."""
    with warnings.catch_warnings(action="ignore"):
        cases = node_cases.collect_testcases(None)
    for case in cases:
        inputs, outputs = ([*map(_as_array, each)] for each in case.data_sets[0])
        is_plain = all(isinstance(x, np.ndarray | np.generic) and x.dtype.isbuiltin == 1 for x in (*inputs, *outputs))
        if is_plain and len(case.model.graph.node) == 1:
            yield case.name, case.model, {value.name: np.asarray(x) for value, x in zip(case.model.graph.input, inputs)}


@cache
def samples():
    """For each operator, its samples by name."""
    found = defaultdict(dict)
    for name, proto, arrays in _plain_cases():
        each = Sample(proto, arrays)
        found[each.operator][name] = each
    for row in ROWS:
        each = sample(*row)
        found[each.operator][str(row)] = each
    return found
