"""The operators of ai.onnx.ml that prepare features and label results."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import helper

from shapewise.dims import Size, eq, ge, product
from shapewise.graph.dtypes import FLOAT, INT64, STRING, UNDEFINED
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Fact, Tensor, Undetermined
from shapewise.ops.common.indices import require_in_range

ML = "ai.onnx.ml"


def samples_and_features(x: Tensor) -> tuple[Size, Size]:
    """A vector is one sample."""
    if not x.rank:
        raise CannotRun("a scalar has no features")
    return (1, x.shape[0]) if x.rank == 1 else (x.shape[0], product(x.shape[1:]))


def table_shape(x: Tensor) -> tuple[Size, Size]:
    if x.rank > 2:
        raise CannotRun(f"it needs a vector or a matrix, not rank {x.rank}")
    return samples_and_features(x)


@operator("ArrayFeatureExtractor", domain=ML, indices=[1], index_map="stated")
def array_feature_extractor(op: Op, x: Tensor, indices: Tensor) -> Tensor:
    samples_and_features(x)
    *outer, features = x.shape
    op.require(ge(indices.size, 1))
    require_in_range(op, indices, features, from_end=False)
    result = x.with_shape((*(outer or [1]), indices.size))
    op.reads(0, result)
    if outer:
        op.link_all_but(-1)
    if indices.rank and all(size == 1 for size in indices.shape[:-1]):
        op.link(-1, {1: -1})
    return result


@operator("Binarizer", domain=ML, flops=1, inplace=True, index_map="unary")
@operator("Imputer", domain=ML, flops=1, inplace=True, index_map="batch")
def replace_values(op: Op, x: Tensor) -> Tensor:
    return x.blank()


@operator("Scaler", domain=ML, flops=2, inplace=True, index_map="batch")
def scaler(op: Op, x: Tensor, *, scale: Sequence[float] = ()) -> Tensor:
    if len(scale) > 1 and x.dims:
        op.require(eq(x.dims[min(1, x.rank - 1)], len(scale)))
    return x.blank(FLOAT)


@operator("Normalizer", domain=ML, inplace=True, index_map="batch")
def normalizer(op: Op, x: Tensor, *, norm: str = "MAX") -> Tensor:
    op.flops(2 if norm == "MAX" else 3, *table_shape(x))
    return x.blank(FLOAT)


@operator("CategoryMapper", "LabelEncoder", domain=ML, index_map="unary")
def category_mapper(op: Op, x: Tensor) -> Tensor:
    return x.blank({STRING: INT64, INT64: STRING}.get(x.dtype, UNDEFINED))


@operator("LabelEncoder", domain=ML, since=2, index_map="unary")
def label_encoder(op: Op, x: Tensor, *, values_tensor: Tensor | None = None) -> Tensor:
    if values_tensor is not None:
        return x.blank(values_tensor.dtype)
    for kind, dtype in (("int64s", INT64), ("floats", FLOAT), ("strings", STRING)):
        if op.attribute(f"values_{kind}") is not None:
            return x.blank(dtype)
    raise Undetermined("it has no values")


@operator("OneHotEncoder", domain=ML, index_map="batch")
def one_hot_encoder(op: Op, x: Tensor, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = ()) -> Tensor:
    return Tensor(FLOAT, (*x.shape, len(cats_int64s or cats_strings)))


@operator("FeatureVectorizer", domain=ML, index_map="stated")
def feature_vectorizer(op: Op, *parts: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    if len(parts) != len(inputdimensions):
        raise CannotRun(f"it has {len(parts)} inputs for {len(inputdimensions)} widths")
    if all(len(part.dims or ()) > 1 for part in parts):
        op.link(0, dict.fromkeys(range(len(parts)), 0))
    return Tensor(FLOAT, (samples_and_features(parts[0])[0], sum(inputdimensions)))


@operator("DictVectorizer", domain=ML)
def dict_vectorizer(
    op: Op, x: Fact, *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> Tensor:
    width = len(int64_vocabulary or string_vocabulary)
    return Tensor(x.type_proto().map_type.value_type.tensor_type.elem_type, (1, width))


@operator("CastMap", domain=ML)
def cast_map(op: Op, x: Fact, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Tensor:
    dtype = {"TO_FLOAT": FLOAT, "TO_STRING": STRING, "TO_INT64": INT64}[cast_to]
    return Tensor(dtype, (1, op.unknown() if map_form == "DENSE" else max_map))


@operator("ZipMap", domain=ML)
def zip_map(
    op: Op, scores: Tensor, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> Fact:
    if scores.dims is not None:
        op.require_equal(samples_and_features(scores)[1], len(classlabels_int64s or classlabels_strings))
    each = helper.make_map_type_proto(STRING if classlabels_strings else INT64, Tensor(FLOAT, None).type_proto())
    return Fact(helper.make_sequence_type_proto(each))
