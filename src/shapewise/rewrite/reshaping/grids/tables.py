"""Position tables that were enlarged for one image size, and then folded into a weight.

Enlarging loses nothing: the stored rows are mixtures of fewer rows, and only the true interpolation unmixes them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from shapewise.dims import Size
from shapewise.graph.dtypes import FLOAT
from shapewise.rewrite.engine.building import with_element
from shapewise.rewrite.reshaping.grids.pieces import Piece, is_flattened, joined, pieces_of, vector
from shapewise.rewrite.reshaping.layouts import Layout, whole
from shapewise.rewrite.reshaping.repairs import Change
from shapewise.rewrite.reshaping.visit import Visit

_FEWEST_ROWS = 3  # two rows, enlarged, are any straight line
_LONGEST = 1024  # rows, which bounds the time of the decomposition
_NOISE = 5e-6  # of the largest singular value
_GAP = 20  # how far the last row of a table must stand above that noise
_MARGIN = 0.1  # DINO adds it to the size, so that rounding cannot take a row away
_ERROR = 3e-5  # of the largest value: kernels compute their weights in float32


class Interpolation(NamedTuple):
    mode: str
    is_aligned: bool = False
    is_antialiased: bool = False  # as in PIL, whose cubic differs even when it enlarges
    margin: float = 0

    @property
    def attributes(self) -> dict[str, object]:
        smooth = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5} if self.is_antialiased else {}
        corners = "align_corners" if self.is_aligned else "half_pixel"
        return {"mode": self.mode, "coordinate_transformation_mode": corners, **smooth}

    def matrix(self, rows: int, length: int) -> NDArray[Any]:
        """How much of each of the table's rows goes into each place."""
        places = np.arange(length)
        centres = (places + 0.5) * rows / (length + self.margin) - 0.5
        centres = places * (rows - 1) / (length - 1) if self.is_aligned else centres
        taps = np.arange(-2, rows + 2)
        gaps, a = np.abs(centres[:, None] - taps), -0.5 if self.is_antialiased else -0.75
        if self.mode == "linear":
            weights = np.maximum(1 - gaps, 0)
        else:
            near, far = ((a + 2) * gaps - (a + 3)) * gaps**2 + 1, a * (gaps - 1) * (gaps - 2) ** 2
            weights = np.select([gaps < 1, gaps < 2], [near, far])
        weights = weights @ ((taps if self.is_antialiased else taps.clip(0, rows - 1))[:, None] == np.arange(rows))
        return np.asarray(weights / weights.sum(1, keepdims=True))


_INTERPOLATIONS = [Interpolation(mode, aligned) for mode in ("linear", "cubic") for aligned in (False, True)]
_INTERPOLATIONS.append(Interpolation("cubic", margin=_MARGIN))
_ANTIALIASED, _FIRST_ANTIALIAS = Interpolation("cubic", is_antialiased=True), 18  # the opset


def resized_again(visit: Visit, array: NDArray[Any], layouts: Mapping[int, Layout]) -> tuple[ir.Value, str] | None:
    """The array as a Resize of the table that it was made from, and that Resize in words. None where there is none."""
    pieces = pieces_of(array, layouts)
    varying = [each for each in pieces if each.cells]
    if len(varying) != 1 or array.dtype != np.float32 or not np.isfinite(array).all():
        return None
    piece, editor = varying[0], visit.editor
    if len(piece.cells) > 2 or any(is_flattened(x.new) or int(x.old) > _LONGEST for x in piece.cells.values()):
        return None
    order = [*(at for at in range(piece.array.ndim) if at not in piece.cells), *piece.cells]
    found = _table_behind(
        piece, order, [*_INTERPOLATIONS, *([_ANTIALIASED] if editor.opset >= _FIRST_ANTIALIAS else [])]
    )
    if found is None:
        return None
    table, interpolation, words = _chosen(visit, _as_image(piece, order), *found, len(piece.cells))
    sizes = dict(enumerate((each.new for each in piece.cells.values()), table.ndim - len(piece.cells)))
    stored, region = editor.store(table), np.zeros(0, np.float32) if editor.opset < 13 else None
    target = _target(visit, stored, table.shape, sizes, interpolation.margin)
    made = editor.add("Resize", stored, region, *target, **interpolation.attributes)
    made = editor.add("Reshape", made, vector(visit, [piece.new_shape[at] for at in order]))
    made = editor.add("Transpose", made, perm=np.argsort(order).tolist())
    return joined(visit, pieces, layouts, lambda _: made), words


def _chosen(
    visit: Visit, stored: NDArray[Any], table: NDArray[Any], interpolation: Interpolation, rank: int
) -> tuple[NDArray[Any], Interpolation, str]:
    """The values show that the table was enlarged. They do not show if that was on each call, or once, on loading."""
    small, large = ("x".join(map(str, each.shape[-rank:])) for each in (table, stored))
    resize = f"a {interpolation.mode} Resize of the"
    words = {"resized": f"{resize} {small} table that it was made from"}
    if interpolation == Interpolation("linear") and visit.editor.opset >= _FIRST_ANTIALIAS:
        words["antialiased"] = f"{words['resized']}, antialiased"  # which shows only where it shrinks
    constant, kept = f"has a stored table of {large}, enlarged from one of {small}", f"{resize} stored {large} table"
    way = visit.doubts.choose(visit.node, constant, f"it is {kept}", {key: f"it is {x}" for key, x in words.items()})
    if way is None:
        return stored.astype(np.float32), interpolation._replace(margin=0), kept
    return table, interpolation._replace(is_antialiased=True) if way == "antialiased" else interpolation, words[way]


def _as_image(piece: Piece, order: list[int]) -> NDArray[Any]:
    lengths = [1, *(piece.array.shape[at] for at in piece.cells)][-2:]
    return piece.array.transpose(order).reshape(1, -1, *lengths).astype(np.float64)


def resized_by_scales(visit: Visit, layouts: Mapping[int, Layout]) -> ir.Value | None:
    """A Resize whose scales were computed from the size that it must reach, set up to reach the new one."""
    node, editor, scales = visit.node, visit.editor, visit.values(2)
    if node.signature.qualified_name != "Resize" or len(scales) != visit.rank() or "axes" in node.signature.attributes:
        return None
    dims, made = visit.dims(), visit.flow.dims(node.outputs[0])
    if not all(isinstance(dims[at], int) and isinstance(scales[at], float) for at in layouts):
        return None
    margins = {round(float(scales[at]) * int(dims[at]) - int(made[at]), 3) for at in layouts}
    if margins not in ({0}, {_MARGIN}) or any(scale != 1 for at, scale in enumerate(scales) if at not in layouts):
        return None
    sizes = {at: whole(each).new for at, each in layouts.items()}
    visit.changes.append(
        Change(node, f"it now scales to {' and '.join(map(str, sizes.values()))}", (node.inputs[2], 0))
    )
    target = _target(visit, editor.value(node.inputs[0]), dims, sizes, margins.pop())
    return editor.copy(node, dict(enumerate(target, 2)))[0]


def _target(
    visit: Visit, x: ir.Value, dims: Sequence[Size], sizes: Mapping[int, Size], margin: float
) -> list[ir.Value]:
    """The inputs of a Resize from its scales on, which take `x` from `dims` to `sizes`."""
    editor = visit.editor
    target = editor.store(np.ones(len(dims), np.float32)) if margin else editor.add("Shape", x)
    for at, size in sizes.items():
        element = visit.scalar(size)
        if margin:
            reach = editor.add("Add", editor.add("Cast", element, to=FLOAT), np.float32(margin))
            element = editor.add("Div", reach, np.float32(int(dims[at])))
        target = with_element(editor, target, len(dims), at, element)
    return [target] if margin else [editor.store(np.zeros(0, np.float32)), target]


def _table_behind(
    piece: Piece, order: list[int], interpolations: list[Interpolation]
) -> tuple[NDArray[Any], Interpolation] | None:
    """The table as [1, channels, rows, columns], where exactly one interpolation gives the piece from one."""
    stored = _as_image(piece, order)
    rows = {axis: _rank_along(stored, axis) for axis in range(4 - len(piece.cells), 4)}
    if any(not _FEWEST_ROWS <= count < stored.shape[axis] for axis, count in rows.items()):
        return None
    found = []
    for interpolation in interpolations:
        table = again = stored
        for axis, count in rows.items():
            matrix = interpolation.matrix(count, stored.shape[axis])
            inverse = np.linalg.pinv(matrix)
            table, again = _along(inverse, table, axis), _along(matrix @ inverse, again, axis)
        if np.abs(again - stored).max() <= _ERROR * np.abs(stored).max():
            found.append((table.astype(np.float32), interpolation))
    return found[0] if len(found) == 1 else None


def _rank_along(array: NDArray[Any], axis: int) -> int:
    """How many independent rows it has. 0 where they fade into the noise, as those of a smooth function do."""
    values = np.linalg.svd(np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis]), compute_uv=False)
    rank = int((values > _NOISE * values[0]).sum())
    return rank if 0 < rank < len(values) and values[rank - 1] > _GAP * values[rank] else 0


def _along(matrix: NDArray[Any], array: NDArray[Any], axis: int) -> NDArray[Any]:
    return np.asarray(np.moveaxis(np.moveaxis(array, axis, -1) @ matrix.T, -1, axis))
