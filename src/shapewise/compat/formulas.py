"""Each operator's cost as a formula, made by running its rule on a typical node."""

from __future__ import annotations

import json
from string import ascii_lowercase

from onnx import defs, helper, parser

from shapewise.compat.costs import flops_of
from shapewise.dims import Size, symbol
from shapewise.graph.dtypes import FLOAT
from shapewise.opkit.registry import registered
from shapewise.opkit.tensor import Tensor

# Inputs, then attributes. A word is a shape, with a letter for a symbol and a digit for a fixed size. A JSON list
# or a number after = is a value, "." a scalar and "-" an absent input. Any other operator gets matrices.
_TYPICAL = {
    "AffineGrid": "a23 [2,3,4,4]",
    "Attention": "abcd abed abef",
    "AveragePool LpPool MaxPool": "abcd <kernel_shape=[3,3]>",
    "BatchNormalization": "abcd b b b b",
    "BitCast Cast": "ab <to=6>",
    "BlackmanWindow HammingWindow HannWindow": "=16",
    "CausalConvWithState": "abc b1d",
    "CenterCropPad": "abc [8,8] <axes=[1,2]>",
    "Col2Im": "a95 [3,7] [3,3]",
    "Concat": "ab cb <axis=0>",
    "Constant": "<value_ints=[1,2]>",
    "ConstantOfShape": "[2,3]",
    "Conv ConvInteger": "abcd ebfg",
    "ConvTranspose": "abcd befg",
    "CumProd CumSum LogCumSumExp": "ab =0",
    "DFT": "ab2",
    "DepthToSpace": "a4bc <blocksize=2>",
    "DequantizeLinear QuantizeLinear": "ab .",
    "Det": "abb",
    "Einsum": 'abc acd <equation="bij,bjk->bik">',
    "Expand": "a1b [1,4,1]",
    "GRU": "abc 1(3d)c 1(3d)d",
    "GatherND": "ab c1",
    "Gemm MatMulInteger": "ab bc",
    "GlobalAveragePool GlobalLpPool GlobalMaxPool": "abcd",
    "GridSample": "abcd aef2",
    "GroupNormalization": "abcd b b <num_groups=2>",
    "InstanceNormalization": "abcd b b",
    "LRN": "abcd <size=3>",
    "LSTM": "abc 1(4d)c 1(4d)d",
    "LayerNormalization RMSNormalization": "abc c",
    "MatMul": "abc acd",
    "MaxRoiPool": "abcd e5 <pooled_shape=[2,2]>",
    "MaxUnpool": "abcd abcd <kernel_shape=[2,2], strides=[2,2]>",
    "MeanVarianceNormalization": "abcd",
    "MelWeightMatrix": "=8 =16 =8192 . .",
    "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss": "ab a",
    "OneHot": "a =4 2",
    "Pad": "ab [0,1,0,1]",
    "QLinearConv": "abcd . . ebfg . . . .",
    "QLinearMatMul": "ab . . bc . . . .",
    "RNN": "abc 1dc 1dd",
    "RandomNormal RandomUniform": "<shape=[2,3]>",
    "Range": "=0 =8 =1",
    "ConcatFromSequence": "ab <axis=0>",
    "Reshape": "abc [0,-1]",
    "Resize": "abcd - [1,1,2,2]",
    "ReverseSequence": "ab b",
    "RoiAlign": "abcd e4 e",
    "RotaryEmbedding": "abc8 ac4 ac4",
    "STFT": "ab1 =4 - =8",
    "ScatterND": "ab c1 cb",
    "Slice": "ab [1] [9223372036854775807]",
    "SpaceToDepth": "abcd <blocksize=2>",
    "Squeeze": "a1b [1]",
    "TensorScatter": "abc adc",
    "Tile": "ab [2,1]",
    "TopK": "ab [3]",
    "Unsqueeze": "ab [0]",
    "Upsample": "abcd [1,1,2,2]",
}
# Their cost follows from a body or from required attributes.
_NO_TYPICAL_NODE = {"DequantizePacked", "If", "LinearAttention", "Loop", "Scan", "SequenceMap", "TfIdfVectorizer"}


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
            formulas[op_type] = str(flops)
    return formulas


def _tensor(word: str) -> Tensor:
    if word[0] in "[=":
        return Tensor.literal(json.loads(word.removeprefix("=")))
    sizes: list[Size] = []
    letters = iter(word.strip("."))
    for letter in letters:
        if letter == "(":  # (4d) is four times d
            sizes.append(int(next(letters)) * _size(next(letters)))
            next(letters)
        else:
            sizes.append(_size(letter))
    return Tensor(FLOAT, sizes)


def _size(letter: str) -> Size:
    return int(letter) if letter.isdigit() else symbol(f"DIM{ascii_lowercase.index(letter) + 1}")
