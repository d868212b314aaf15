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
_GREATEST, _COLUMNS_AT_ONCE = 127, 1024
LEAST_PEAK = 1e-30  # that a row or a column is divided by


class Form(StrEnum):
    DYNAMIC = "dynamic"  # a scale a column, and one range for the activations in each run
    SMOOTHED = "smoothed"  # as DYNAMIC, with outlier channels scaled down and their weights up, as in SmoothQuant
    ROWS = "rows"  # as DYNAMIC, with each row divided by its greatest magnitude, and its result multiplied by that
    COLUMNS = "columns"  # a scale a column, for weights that are dequantised
    BLOCKS_4 = "blocks_4"  # a scale for each block of a column, and for each block of a row of the activations
    BLOCKS_8 = "blocks_8"

    @property
    def has_blocks(self) -> bool:
        return self in (Form.BLOCKS_4, Form.BLOCKS_8)

    @property
    def has_one_range(self) -> bool:
        return self in (Form.DYNAMIC, Form.SMOOTHED, Form.ROWS)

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


class Choice(NamedTuple):
    """How the products of one weight are computed."""

    form: Form
    gains: NDArray[Any] | None = None  # a factor for each channel of the activations
    in_float: NDArray[Any] | None = None  # channels that have a float product of their own, and a gain of 0

    def to_round(self, matrix: NDArray[Any]) -> NDArray[Any]:
        """The matrix that makes up for the gains."""
        return matrix / self.gains[:, None] if self.gains is not None and self.in_float is None else matrix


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
    return _by_columns(matrix.astype(np.float32, copy=False), in_pairs=form.has_one_range)


def _in_blocks(matrix: NDArray[Any], bits: int, block: int) -> Quantized:
    blocks, _ = quantizers()
    config = blocks.DefaultWeightOnlyQuantConfig(block, is_symmetric=True, bits=bits)
    numbers, scales, _ = blocks.DefaultWeightOnlyQuantizer(config).qbits_block_quant(np.ascontiguousarray(matrix))
    return Quantized(numbers, scales.reshape(len(numbers), -1))


def _by_columns(matrix: NDArray[Any], *, in_pairs: bool) -> Quantized:
    """Without VNNI, x86 adds the products of rows 2i and 2i + 1 in 16 bits, so their weights' sum must fit in 8.

    That rounds about a third less than the usual cure, which is weights of 7 bits.
    """
    _, tensors = quantizers()
    numbers, scales = np.empty(matrix.shape[::-1], np.int8), np.empty(matrix.shape[1], np.float32)
    for start in range(0, len(scales), _COLUMNS_AT_ONCE):
        columns = matrix.T[part := slice(start, start + _COLUMNS_AT_ONCE)]
        peaks = _peaks(columns)
        if in_pairs:
            peaks = np.maximum(peaks, _peaks(columns[:, :-1:2] + columns[:, 1::2]))
        scales[part] = (steps := peaks / _GREATEST)[:, 0]
        numbers[part] = tensors.quantize_nparray(INT8, columns, steps, 0)
    return Quantized(numbers, scales)


def _peaks(rows: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.abs(rows).max(1, keepdims=True, initial=LEAST_PEAK))


def values_of_bytes(bits: int) -> NDArray[Any]:
    """For each byte of a block, the numbers that it holds."""
    return np.asarray((np.arange(256)[:, None] >> np.arange(0, 8, bits)) % 2**bits - 2 ** (bits - 1), np.float32)


def rounded_weight(matrix: NDArray[Any], form: Form) -> NDArray[Any]:
    """What is left of it in this form."""
    weight = quantized(matrix, form)
    return _unpacked(weight, form.bits)[: len(matrix)] if form.has_blocks else weight.numbers.T * weight.scales


def rounded_activations(rows: NDArray[Any], form: Form, extremes: NDArray[Any]) -> NDArray[Any]:
    """What the kernel makes of some rows of a tensor with these extremes. onnxruntime may run COLUMNS in blocks."""
    if form is Form.ROWS:
        return np.asarray(rounded_activations(scaled := rows / _peaks(rows), Form.DYNAMIC, scaled) * _peaks(rows))
    if not form.has_one_range:
        return _unpacked(_in_blocks(rows.T, 8, form.block(rows.shape[1])), 8)[: rows.shape[1]].T
    _, tensors = quantizers()
    zero, scale, numbers = tensors.quantize_data(np.append(rows, extremes), UINT8, symmetric=False)
    return np.asarray((numbers[: rows.size].astype(np.float32) - zero) * scale).reshape(rows.shape)


def _unpacked(weight: Quantized, bits: int) -> NDArray[Any]:
    blocks: NDArray[Any] = values_of_bytes(bits)[weight.numbers] * weight.scales[..., None, None]
    return blocks.reshape(len(blocks), -1).T
