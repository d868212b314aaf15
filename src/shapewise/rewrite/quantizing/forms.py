"""The forms of a quantised weight, and the calls of onnxruntime's quantisers that make them.

The quantisers get one matrix at a time. Given a whole model, they hold several copies of all its weights.
"""

from __future__ import annotations

import logging
from enum import StrEnum
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapewise.errors import import_extra
from shapewise.graph.dtypes import INT8, UINT8

_SMALLEST_BLOCK = 32
_BLOCKS = {4: (_SMALLEST_BLOCK,), 8: (128, 64, _SMALLEST_BLOCK)}  # by bits. A longer one is faster, and less exact


class Form(StrEnum):
    DYNAMIC = "dynamic"  # a scale a column. The activations get one range in each run
    COLUMNS = "columns"  # a scale a column. The activations stay in float
    BLOCKS = "blocks"  # a scale for each block of a column, and for each block of a row of the activations


class Quantized(NamedTuple):
    """Of a matrix of [inputs, outputs]. Both arrays have a row for each output."""

    numbers: NDArray[Any]
    scales: NDArray[Any]


@cache
def quantizers() -> tuple[ModuleType, ModuleType]:
    """onnxruntime's modules for blocks and for single tensors."""
    # The first calls logging.basicConfig as it is imported, which does nothing while the root logger has a handler.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        blocks = import_extra("onnxruntime.quantization.matmul_nbits_quantizer", "check")
        return blocks, import_extra("onnxruntime.quantization.quant_utils", "check")
    finally:
        logging.root.removeHandler(placeholder)


def block_size(rows: int, bits: int) -> int:
    """The longest that needs no padding."""
    return next((size for size in _BLOCKS[bits] if rows % size == 0), _SMALLEST_BLOCK)


def in_blocks(matrix: NDArray[Any], bits: int) -> Quantized:
    """As MatMulNBits reads it."""
    blocks, _ = quantizers()
    config = blocks.DefaultWeightOnlyQuantConfig(block_size(len(matrix), bits), is_symmetric=True, bits=bits)
    numbers, scales, _ = blocks.DefaultWeightOnlyQuantizer(config).qbits_block_quant(np.ascontiguousarray(matrix))
    return Quantized(numbers, scales.reshape(len(numbers), -1))


def by_columns(matrix: NDArray[Any], *, meets_integers: bool) -> Quantized:
    """A weight that meets integers gets 7 bits: without VNNI, x86 adds pairs of products in 16, which 8 overflow."""
    _, tensors = quantizers()
    numbers, scales = np.empty(matrix.shape[::-1], np.int8), np.empty(matrix.shape[1], np.float32)
    for at, column in enumerate(np.ascontiguousarray(matrix.T, np.float32)):
        _, scales[at], numbers[at] = tensors.quantize_data(column, INT8, symmetric=True, reduce_range=meets_integers)
    return Quantized(numbers, scales)


def in_one_range(activations: NDArray[np.float32]) -> NDArray[np.float32]:
    """What is left of them after DynamicQuantizeLinear."""
    _, tensors = quantizers()
    zero, scale, numbers = tensors.quantize_data(activations, UINT8, symmetric=False)
    return np.asarray((numbers.astype(np.float32) - zero) * scale, np.float32)
