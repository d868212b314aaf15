"""Operators on text."""

from __future__ import annotations

from collections.abc import Sequence

from shapewise.dims import ge
from shapewise.graph.dtypes import BOOL, FLOAT, INT64, STRING
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor
from shapewise.ops.onnx.elementwise import broadcast_all


def require_rows(x: Tensor) -> None:
    if x.rank not in (1, 2):
        raise CannotRun(f"it needs a vector or a matrix, not rank {x.rank}")


@operator("StringConcat", index_map="elementwise")
def string_concat(op: Op, left: Tensor, right: Tensor) -> Tensor:
    return broadcast_all(op, STRING, left, right)


@operator("RegexFullMatch", flops=1, index_map="unary")
def regex_full_match(op: Op, x: Tensor) -> Tensor:
    return x.blank(BOOL)


@operator("StringSplit", index_map="whole")
def string_split(op: Op, x: Tensor, *, maxsplit: int = -1) -> list[Tensor]:
    pieces = 0 if x.size == 0 else op.unknown(maxsplit + 1 if maxsplit > 0 else None)
    return [x.with_shape((*x.shape, pieces)), x.blank(INT64)]


@operator("StringNormalizer", index_map="whole")
def string_normalizer(op: Op, x: Tensor, *, stopwords: Sequence[str] = ()) -> Tensor:
    require_rows(x)
    *outer, count = x.shape
    op.require(ge(count, 1))
    # Where every word is dropped, one empty string is left.
    kept = op.unknown(count, low=1) if stopwords else count
    return x.with_shape((*(op.require_equal(1, size) for size in outer), kept))


@operator("TfIdfVectorizer", index_map="batch")
def tf_idf_vectorizer(
    op: Op, x: Tensor, *, ngram_indexes: Sequence[int], min_gram_length: int, max_gram_length: int
) -> Tensor:
    if x.rank:
        require_rows(x)
    for rows in x.shape[:-1]:
        op.require(ge(rows, 1))
    op.flops(x, max_gram_length - min_gram_length + 1)  # an n-gram of each length starts at each token
    return Tensor(FLOAT, (*x.shape[:-1], max(ngram_indexes) + 1))
