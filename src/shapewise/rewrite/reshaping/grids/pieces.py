"""A stored array cut into the blocks of its layouts, and put together again at the new sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shapewise.dims import Size
from shapewise.dims.expr.core import terms_of
from shapewise.rewrite.engine.building import with_element
from shapewise.rewrite.reshaping.factors import Factor, merged
from shapewise.rewrite.reshaping.layouts import Layout, plain
from shapewise.rewrite.reshaping.visit import Visit


class Piece(NamedTuple):
    """The part of an array that belongs to one block, such as a level of a detector, with an axis for each factor."""

    array: NDArray[Any]
    cells: Mapping[int, Factor]  # the axes that vary
    shape: Sequence[Size]  # at the new sizes, with the factors merged again

    @property
    def new_shape(self) -> list[Size]:
        return [self.cells[axis].new if axis in self.cells else size for axis, size in enumerate(self.array.shape)]


def is_flattened(size: Size) -> bool:
    """Whether it is a product of sizes that vary. A count along it would mean other cells in another shape."""
    return any(len(monomial) > 1 for monomial in terms_of(size))


def pieces_of(array: NDArray[Any], layouts: Mapping[int, Layout]) -> list[Piece]:
    """Empty where several axes are concatenations."""
    axes = [layouts.get(axis) or plain(size, size) for axis, size in enumerate(array.shape)]
    is_sized = all(isinstance(factor.old, int) for layout in axes for block in layout for factor in block)
    if not is_sized or sum(len(each) > 1 for each in axes) > 1:
        return []
    along, pieces = _joined_axis(layouts), []
    ends = list(accumulate(int(merged(block).old) for block in axes[along]))
    for block, part in zip(axes[along], np.split(array, ends[:-1], along)):
        blocks = [block if axis == along else layout[0] for axis, layout in enumerate(axes)]
        factors = [factor for each in blocks for factor in each]
        cells = {axis: factor for axis, factor in enumerate(factors) if factor.varies}
        pieces.append(Piece(part.reshape([int(x.old) for x in factors]), cells, [merged(x).new for x in blocks]))
    return pieces


def _joined_axis(layouts: Mapping[int, Layout]) -> int:
    return max(layouts, key=lambda axis: len(layouts[axis]))


def joined(
    visit: Visit, pieces: Sequence[Piece], layouts: Mapping[int, Layout], make: Callable[[int], ir.Value]
) -> ir.Value:
    """The whole tensor. `make` gives each piece that varies, by its position, in its `new_shape`."""
    editor, parts = visit.editor, []
    for at, piece in enumerate(pieces):
        part = make(at) if piece.cells else editor.store(piece.array)
        is_merged = piece.new_shape != list(piece.shape)
        parts.append(editor.add("Reshape", part, vector(visit, piece.shape)) if is_merged else part)
    return editor.add("Concat", *parts, axis=_joined_axis(layouts)) if parts[1:] else parts[0]


def vector(visit: Visit, sizes: Sequence[Size]) -> ir.Value:
    value = visit.editor.store([size if isinstance(size, int) else 1 for size in sizes])
    for at, size in enumerate(sizes):
        if not isinstance(size, int):
            value = with_element(visit.editor, value, len(sizes), at, visit.scalar(size))
    return value
