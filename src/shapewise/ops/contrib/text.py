"""onnxruntime's operators on text and on tokens."""

from __future__ import annotations

from shapewise.dims import eq, ge, le
from shapewise.graph.dtypes import INT32, UINT32
from shapewise.opkit.op import Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.ops.onnx.strings import require_rows


@operator("Tokenizer", domain="com.microsoft")
def tokenizer(op: Op, x: Tensor) -> Tensor:
    require_rows(x)
    if x.size == 0:
        return x.with_shape((*x.shape[:-1], 0))
    if not op.decide(ge(x.size, 1)):
        op.assume("the input of a Tokenizer is not empty, which would lower the rank of its output")
        op.provisional()
    return x.with_shape((*x.shape, op.unknown()))


@operator("MurmurHash3", domain="com.microsoft", flops=1, index_map="unary")
def murmur_hash(op: Op, x: Tensor, *, positive: int = 1) -> Tensor:
    return x.blank(UINT32 if positive else INT32)


@operator("NGramRepeatBlock", domain="com.microsoft", inplace=(1,), index_map="stated")
def ngram_repeat_block(op: Op, tokens: Tensor, scores: Tensor, *, ngram_size: int) -> Tensor:
    batch, length = op.shape_of(tokens, 2)
    op.require(eq(op.shape_of(scores, 2)[0], batch))
    op.flops(batch, op.maximum(0, length - ngram_size + 1), ngram_size - 1)
    op.link(0, {0: 0, 1: 0})
    return scores.blank()


@operator("WordConvEmbedding", domain="com.microsoft")
def word_conv_embedding(op: Op, words: Tensor, weights: Tensor, bias: Tensor, characters: Tensor) -> Tensor:
    count, letters = op.shape_of(words, 2)
    filters, _, window, width = op.shape_of(weights, 4)
    op.require_equal(width, op.shape_of(characters, 2)[1])
    op.require(le(window, letters))
    positions = letters - window + 1
    op.macs(count, positions, filters, window, width)
    op.flops(3, count, positions, filters)  # the bias, tanh and a maximum
    op.reads(3, words, width)
    return weights.with_shape((count, filters))
