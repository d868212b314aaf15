"""Operators on text and on tokens."""

from __future__ import annotations

from collections.abc import Sequence

from shapewise.dims import eq, ge, le
from shapewise.graph.dtypes import BOOL, FLOAT, INT32, INT64, STRING, UINT32
from shapewise.ops.elementwise import broadcast_all
from shapewise.ops.op import CannotRun, Op
from shapewise.ops.registry import operator
from shapewise.ops.tensor import Tensor


def _require_rows(x: Tensor) -> None:
    if x.rank not in (1, 2):
        raise CannotRun(f"it needs a vector or a matrix, not rank {x.rank}")


@operator("StringConcat")
def string_concat(op: Op, left: Tensor, right: Tensor) -> Tensor:
    return broadcast_all(op, STRING, left, right)


@operator("RegexFullMatch", flops=1)
def regex_full_match(op: Op, x: Tensor) -> Tensor:
    return x.blank(BOOL)


@operator("StringSplit")
def string_split(op: Op, x: Tensor, *, maxsplit: int = -1) -> list[Tensor]:
    pieces = 0 if x.size == 0 else op.unknown(maxsplit + 1 if maxsplit > 0 else None)
    return [x.with_shape((*x.shape, pieces)), x.blank(INT64)]


@operator("StringNormalizer")
def string_normalizer(op: Op, x: Tensor, *, stopwords: Sequence[str] = ()) -> Tensor:
    _require_rows(x)
    *outer, count = x.shape
    op.require(ge(count, 1))
    # Where every word is dropped, one empty string is left.
    kept = op.unknown(count, low=1) if stopwords else count
    return x.with_shape((*(op.require_equal(1, size) for size in outer), kept))


@operator("Tokenizer", domain="com.microsoft")
def tokenizer(op: Op, x: Tensor) -> Tensor:
    _require_rows(x)
    if x.size == 0:
        return x.with_shape((*x.shape[:-1], 0))
    if not op.decide(ge(x.size, 1)):
        op.assume("the input of a Tokenizer is not empty, which would lower the rank of its output")
        op.provisional()
    return x.with_shape((*x.shape, op.unknown()))


@operator("TfIdfVectorizer")
def tf_idf_vectorizer(
    op: Op, x: Tensor, *, ngram_indexes: Sequence[int], min_gram_length: int, max_gram_length: int
) -> Tensor:
    if x.rank:
        _require_rows(x)
    for rows in x.shape[:-1]:
        op.require(ge(rows, 1))
    op.flops(x, max_gram_length - min_gram_length + 1)  # an n-gram of each length starts at each token
    return Tensor(FLOAT, (*x.shape[:-1], max(ngram_indexes) + 1))


@operator("MurmurHash3", domain="com.microsoft", flops=1)
def murmur_hash(op: Op, x: Tensor, *, positive: int = 1) -> Tensor:
    return x.blank(UINT32 if positive else INT32)


@operator("NGramRepeatBlock", domain="com.microsoft", inplace=(1,))
def ngram_repeat_block(op: Op, tokens: Tensor, scores: Tensor, *, ngram_size: int) -> Tensor:
    batch, length = op.shape_of(tokens, 2)
    op.require(eq(op.shape_of(scores, 2)[0], batch))
    op.flops(batch, op.maximum(0, length - ngram_size + 1), ngram_size - 1)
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
