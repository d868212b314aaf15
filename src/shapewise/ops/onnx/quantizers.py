"""Conversions to and from quantised and packed tensors."""

from __future__ import annotations

from collections.abc import Sequence

from shapewise.dims import Size, ceil_divide, eq, ge
from shapewise.graph.dtypes import BITS, FLOAT, UINT8
from shapewise.opkit.op import CannotRun, Op
from shapewise.opkit.registry import operator
from shapewise.opkit.tensor import Tensor, Undetermined
from shapewise.ops.common.shapes import replaced
from shapewise.ops.common.windows import require_shape

# The bytes in a block of each GGUF format, by the number of elements in it.
_GGUF_BYTES = {
    32: {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36, "iq4_nl": 18, "mxfp4": 17},
    64: {"nvfp4": 36, "q2_0": 18},
    128: {"q1_0": 18},
    256: {
        "q2_k": 84,
        "q3_k": 110,
        "q4_k": 144,
        "q5_k": 176,
        "q6_k": 210,
        "q8_k": 292,
        "tq1_0": 54,
        "tq2_0": 66,
        "iq1_s": 50,
        "iq1_m": 56,
        "iq2_xxs": 66,
        "iq2_xs": 74,
        "iq2_s": 82,
        "iq3_xxs": 98,
        "iq3_s": 110,
        "iq4_xs": 136,
    },
}
_BLOCKS = {f"gguf:{name}": (count, size) for count, formats in _GGUF_BYTES.items() for name, size in formats.items()}


def _require_scales(op: Op, x: Tensor, scale: Tensor, zero: Tensor | None) -> None:
    """One scale for the tensor, one for each slice along the axis, or one for each block along it."""
    block = op.attribute("block_size", 0)
    if x.dims is None or scale.dims is None or (scale.size == 1 and not block):
        return
    axis = op.axis(op.attribute("axis", 1), x.rank)
    if block:
        require_shape(op, scale, *replaced(x.dims, axis, ceil_divide(x.dims[axis], block)))
    else:
        [length] = op.shape_of(scale, 1)
        op.require(eq(length, x.dims[axis]), eq(length, 1))
    require_shape(op, zero, *scale.dims)


def _link_scales(op: Op, scale: Tensor) -> None:
    if scale.dims is None:
        op.map_is_undetermined()
    elif op.attribute("block_size"):  # the scales have the rank of the input
        op.link_all_but(op.attribute("axis", 1), inputs=None, broadcasts=False)
    elif all(size == 1 for size in scale.dims):
        op.link_all_but()
    else:
        op.link_all_but(op.attribute("axis", 1))


@operator("QuantizeLinear", flops=2, inplace=(0,), index_map="stated")
@operator("QuantizeLinear", domain="com.microsoft", flops=2, inplace=(0,), index_map="stated")
def quantize(op: Op, x: Tensor, scale: Tensor, zero: Tensor | None = None, *, output_dtype: int = 0) -> Tensor:
    _require_scales(op, x, scale, zero)
    _link_scales(op, scale)
    return x.blank(output_dtype or (UINT8 if zero is None else zero.dtype))


@operator("DequantizeLinear", flops=2, inplace=(0,), index_map="stated")
@operator("DequantizeLinear", domain="com.microsoft", flops=2, inplace=(0,), index_map="stated")
def dequantize(op: Op, x: Tensor, scale: Tensor, zero: Tensor | None = None, *, output_dtype: int = 0) -> Tensor:
    _require_scales(op, x, scale, zero)
    _link_scales(op, scale)
    return x.blank(output_dtype or scale.dtype)


@operator("DynamicQuantizeLinear", flops=4, index_map="whole")  # the least, the greatest, then as QuantizeLinear
def dynamic_quantize(op: Op, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return x.blank(UINT8), Tensor(FLOAT, ()), Tensor(UINT8, ())


@operator("DequantizePacked", flops=2)
def dequantize_packed(op: Op, x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = FLOAT) -> Tensor:
    if format not in _BLOCKS:
        raise Undetermined(f"the format {format!r} is unknown")
    count, size = _BLOCKS[format]
    result = Tensor(output_dtype, shape)
    op.require(eq(shape[-1] % count, 0))
    require_shape(op, x, result.size // count * size)
    op.packed(0, result.size)
    return result


def _words(op: Op, codes: Size, dtype: int) -> Size:
    """How many words of this type hold so many codes."""
    bits, radix, group = map(op.attribute, ("bits", "radix", "group_size"))
    if radix is None and group is None and bits in range(1, 9):
        return ceil_divide(codes * bits, BITS[dtype])
    if bits is not None or radix not in range(2, 257) or group not in range(1, 63) or radix**group >= 2**63:
        raise CannotRun("it needs 1 to 8 bits, or else a radix and a group size that fit in 63 bits")
    return ceil_divide(ceil_divide(codes, group) * (radix**group - 1).bit_length(), BITS[dtype])


@operator("Pack")
def pack(op: Op, x: Tensor, *, axis: int = -1, output_type: int = UINT8) -> Tensor:
    axis = op.axis(axis, x.rank)
    return Tensor(output_type, replaced(x.shape, axis, _words(op, x.shape[axis], output_type)))


@operator("Unpack")
def unpack(op: Op, x: Tensor, count: Tensor, *, axis: int = -1) -> Tensor:
    axis, codes = op.axis(axis, x.rank), op.size_from(1)
    op.require(ge(codes, 0))
    op.require_equal(x.shape[axis], _words(op, codes, x.dtype))
    result = Tensor(UINT8, replaced(x.shape, axis, codes))
    if count.ints:
        op.packed(0, result.size)
    return result
