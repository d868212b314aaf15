"""The forms of a quantised product, and the calls of onnxruntime's quantisers that make their weights.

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

_SHORT_BLOCK, _LONG_BLOCKS = 32, (128, 64)  # a longer one is faster, and less exact


class Form(StrEnum):
    DYNAMIC = "dynamic"  # a scale a column, and one range for the activations in each run
    COLUMNS = "columns"  # a scale a column, for weights that are dequantised
    BLOCKS_4 = "blocks_4"  # a scale for each block of a column, and for each block of a row of the activations
    BLOCKS_8 = "blocks_8"

    @property
    def has_blocks(self) -> bool:
        return self not in (Form.DYNAMIC, Form.COLUMNS)

    @property
    def bits(self) -> int:
        return 4 if self is Form.BLOCKS_4 else 8

    def block(self, rows: int) -> int:
        longer = (size for size in _LONG_BLOCKS if self is Form.BLOCKS_8 and rows % size == 0)
        return next(longer, _SHORT_BLOCK)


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


def quantized(matrix: NDArray[Any], form: Form) -> Quantized:
    if form.has_blocks:
        return _in_blocks(matrix, form.bits, form.block(len(matrix)))
    # Without VNNI, x86 adds pairs of integer products in 16 bits. Weights of 8 bits would overflow that, so they get 7.
    return _by_columns(matrix, reduce_range=form is Form.DYNAMIC)


def _in_blocks(matrix: NDArray[Any], bits: int, block: int) -> Quantized:
    blocks, _ = quantizers()
    config = blocks.DefaultWeightOnlyQuantConfig(block, is_symmetric=True, bits=bits)
    numbers, scales, _ = blocks.DefaultWeightOnlyQuantizer(config).qbits_block_quant(np.ascontiguousarray(matrix))
    return Quantized(numbers, scales.reshape(len(numbers), -1))


def _by_columns(matrix: NDArray[Any], *, reduce_range: bool) -> Quantized:
    _, tensors = quantizers()
    numbers, scales = np.empty(matrix.shape[::-1], np.int8), np.empty(matrix.shape[1], np.float32)
    for at, column in enumerate(np.ascontiguousarray(matrix.T, np.float32)):
        _, scales[at], numbers[at] = tensors.quantize_data(column, INT8, symmetric=True, reduce_range=reduce_range)
    return Quantized(numbers, scales)


def values_of_bytes(bits: int) -> NDArray[Any]:
    """For each byte of a block, the numbers that it holds."""
    return np.asarray((np.arange(256)[:, None] >> np.arange(0, 8, bits)) % 2**bits - 2 ** (bits - 1), np.float32)


def rounded_weight(matrix: NDArray[Any], form: Form) -> NDArray[Any]:
    """What is left of it in this form."""
    weight = quantized(matrix, form)
    return _unpacked(weight, form.bits)[: len(matrix)] if form.has_blocks else weight.numbers.T * weight.scales


def rounded_activations(rows: NDArray[Any], form: Form, extremes: tuple[Any, Any]) -> NDArray[Any]:
    """What the kernel makes of some rows of a tensor with these extremes. onnxruntime may run COLUMNS in blocks."""
    if form is not Form.DYNAMIC:
        return _unpacked(_in_blocks(rows.T, 8, form.block(rows.shape[1])), 8)[: rows.shape[1]].T
    _, tensors = quantizers()
    zero, scale, numbers = tensors.quantize_data(np.append(rows, extremes), UINT8, symmetric=False)
    return np.asarray((numbers[: rows.size].astype(np.float32) - zero) * scale).reshape(rows.shape)


def _unpacked(weight: Quantized, bits: int) -> NDArray[Any]:
    blocks: NDArray[Any] = values_of_bytes(bits)[weight.numbers] * weight.scales[..., None, None]
    return blocks.reshape(len(blocks), -1).T
