"""Each operator's cost as a formula, made by running its rule on a typical node."""

from __future__ import annotations

import re
from string import ascii_lowercase

from onnx import defs, helper, parser

from shapewise.compat.costs import flops_of
from shapewise.dims import Dim, Size, ceil_log2, exact_quotient, parse, symbol
from shapewise.dims.expr.core import terms_of
from shapewise.graph.dtypes import FLOAT, INT64
from shapewise.opkit.registry import registered
from shapewise.opkit.tensor import Tensor

# Inputs, then attributes. A word is a shape, in which each size is a letter, a digit or a formula in brackets. [a,2]
# and =a are values, "." is a scalar and "-" an absent input. Any other operator gets matrices of one shape.
# A window is padded to keep the image's size, so that its cost is one product.
_TYPICAL = {
    "AffineGrid": "a23 [a,1,b,c]",
    "Attention": "abcd abed abef",
    "AveragePool LpPool MaxPool": "abcd <kernel_shape=[3,3], pads=[1,1,1,1]>",
    "BatchNormalization": "abcd b b b b",
    "BitCast Cast": "ab <to=6>",
    "BlackmanWindow HammingWindow HannWindow": "=a",
    "CausalConvWithState": "abc b1d",
    "CenterCropPad": "abc [d,e] <axes=[1,2]>",
    "Col2Im": "a(9*b)(c*d) [c,d] [3,3] <pads=[1,1,1,1]>",
    "Concat": "ab cb <axis=0>",
    "Constant": "<value_ints=[1,2]>",
    "ConstantOfShape": "[a,b]",
    "Conv ConvInteger": 'abcd ebfg <auto_pad="SAME_UPPER">',
    "ConvTranspose": 'abcd befg <auto_pad="SAME_UPPER">',
    "CumProd CumSum LogCumSumExp": "ab =0",
    "DFT": "ab2",
    "DeformConv": "abcd eb33 a(18)cd <pads=[1,1,1,1]>",
    "DepthToSpace": "a(4*b)cd <blocksize=2>",
    "DequantizeLinear QuantizeLinear": "ab .",
    "Det": "abb",
    "Einsum": 'abc acd <equation="bij,bjk->bik">',
    "Expand": "a1c [1,b,1]",
    "GRU": "abc 1(3*d)c 1(3*d)d",
    "Gather": "ab c",
    "GatherND": "ab c1",
    "Gemm MatMulInteger": "ab bc",
    "GlobalAveragePool GlobalLpPool GlobalMaxPool": "abcd",
    "GridSample": "abcd aef2",
    "GroupNormalization": "abcd b b <num_groups=2>",
    "GroupedMatMul": "ab cbd ae",
    "InstanceNormalization": "abcd b b",
    "LRN": "abcd <size=3>",
    "LSTM": "abc 1(4*d)c 1(4*d)d",
    "LayerNormalization RMSNormalization": "abc c",
    "MatMul": "abc acd",
    "Max Mean Min Sum": "ab ab",
    "MaxUnpool": "abcd abcd <kernel_shape=[2,2], strides=[2,2]>",
    "MeanVarianceNormalization": "abcd",
    "MelWeightMatrix": "=a =b =8192 . .",
    "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss": "ab a",
    "OneHot": "a =b 2",
    "Pad": "ab [0,1,0,1]",
    "QLinearConv": 'abcd . . ebfg . . . . <auto_pad="SAME_UPPER">',
    "QLinearMatMul": "ab . . bc . . . .",
    "RNN": "abc 1dc 1dd",
    "RandomNormal RandomUniform": "<shape=[2,3]>",
    "Range": "=0 =a =1",
    "Reshape": "abc [0,-1]",
    "Resize": "abcd - [1,1,2,2]",
    "ReverseSequence": "ab b",
    "RoiAlign": "abcd e4 e <output_height=7, output_width=7, sampling_ratio=2>",
    "RotaryEmbedding": "abc(2*d) acd acd",
    "STFT": "a(b*c-c+d)1 =c - =d",
    "ScatterND": "ab c1 cb",
    "Slice": "ab [1] [9223372036854775807]",
    "SpaceToDepth": "ab(2*c)(2*d) <blocksize=2>",
    "Squeeze": "a1b [1]",
    "StringNormalizer": "a",
    "TensorScatter": "abc adc",
    "Tile": "ab [c,d]",
    "TopK": "ab [3]",
    "Unsqueeze": "ab [0]",
    "Upsample": "abcd [1,1,2,2]",
}
_SYMBOLS = {letter: symbol(f"DIM{at}") for at, letter in enumerate(ascii_lowercase, 1)}
# Their cost follows from a body, the data or required attributes.
_NO_TYPICAL_NODE = {
    "DequantizePacked",
    "If",
    "LinearAttention",
    "Loop",
    "MaxRoiPool",
    "Scan",
    "SequenceMap",
    "TfIdfVectorizer",
}


def list_op_cost_formulas() -> dict[str, str]:
    """The flops of each standard operator whose cost its input shapes settle, with `DIM<n>` for their dimensions."""
    typical = {op_type: text for names, text in _TYPICAL.items() for op_type in names.split()}
    formulas = {}
    for op_type in sorted({name for domain, name in registered() if not domain and defs.has(name)} - _NO_TYPICAL_NODE):
        schema = defs.get_schema(op_type)
        words, _, attributes = typical.get(op_type, "ab " * schema.min_input).partition("<")
        names = ["" if word == "-" else f"x{at}" for at, word in enumerate(words.split())]
        node = helper.make_node(op_type, names, [f"y{at}" for at in range(max(schema.min_output, 1))])
        if attributes:
            node.attribute.extend(parser.parse_node(f"y = {op_type} <{attributes} ()").attribute)
        inputs = {name: _tensor(word) for name, word in zip(names, words.split()) if name}
        if (flops := flops_of(node, inputs, {})) is not None:
            formulas[op_type] = _shortened(flops)
    return formulas


def _tensor(word: str) -> Tensor:
    if word[0] == "=":
        return Tensor(INT64, (), [parse(word[1:], _SYMBOLS)])
    if word[0] == "[":
        return Tensor.vector([parse(each, _SYMBOLS) for each in word[1:-1].split(",")])
    return Tensor(FLOAT, [parse(size, _SYMBOLS) for size in re.findall(r"\(.*?\)|\w", word)])


def _shortened(flops: Size) -> str:
    """A Dim spells a logarithm out as a sum of 31 terms. Here it has its name."""
    for name in flops.symbols if isinstance(flops, Dim) else ():
        if (rest := exact_quotient(flops, ceil_log2(symbol(name)))) is not None:
            return f"{rest}*ceil_log2({name})" if len(terms_of(rest)) == 1 else f"({rest})*ceil_log2({name})"
    return str(flops)
