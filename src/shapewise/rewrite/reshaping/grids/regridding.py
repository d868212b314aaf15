"""Making a stored grid again at the new sizes, with a doubt for whatever its values leave open."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import helper

from shapewise.dims import Size
from shapewise.rewrite.reshaping.constants import positions
from shapewise.rewrite.reshaping.grids.forms import (
    CELL,
    IN_PIXELS,
    NORMALISED,
    Form,
    Line,
    counted,
    counts_in_whole_steps,
    forms_of,
    lines_of,
)
from shapewise.rewrite.reshaping.grids.lookalikes import chosen_form, upright_or_not
from shapewise.rewrite.reshaping.grids.pieces import joined, vector
from shapewise.rewrite.reshaping.grids.sides import may_be_fitted, may_be_pixels, may_be_shares, side_entries
from shapewise.rewrite.reshaping.layouts import Layout
from shapewise.rewrite.reshaping.readings import Nearness
from shapewise.rewrite.reshaping.stored import tolerance_of, values_and_steps
from shapewise.rewrite.reshaping.visit import Visit

_MOST_ANCHORS = 256  # numbers in a cell


def regridded(visit: Visit, array: NDArray[Any], layouts: Mapping[int, Layout]) -> ir.Value | None:
    """None where the array is no grid in these layouts."""
    if not (lines := lines_of(array, layouts, visit)):
        return None
    forms, is_whole = forms_of(lines), all(map(counts_in_whole_steps, lines))
    if not forms and not is_whole:
        return None
    lines = upright_or_not(visit, lines)
    grid = _Grid(visit, lines, [] if is_whole and _needs_no_form(forms, lines) else forms)
    return joined(visit, [line.piece for line in lines], layouts, grid.written)


def _needs_no_form(forms: Sequence[Form], lines: Sequence[Line]) -> bool:
    """Whole steps say more than a form would of a count by 2, or of one that has several starts."""
    has_several_starts = any(np.ptp(line.first[line.steps[at] != 0]) for line, at in counted(lines))
    return not forms or forms[0].unit in NORMALISED or has_several_starts


class _Grid:
    def __init__(self, visit: Visit, lines: Sequence[Line], forms: Sequence[Form]) -> None:
        """Without `forms`, each entry goes on in its own steps."""
        self._visit, self._lines, self._form = visit, lines, forms[0] if forms else None
        self._rests = [self._rest(line) for line in lines]  # what is left without the coordinates
        self._sides = [side_entries(line, rest) if forms else {} for line, rest in zip(lines, self._rests)]
        self._is_normalised = bool(forms) and forms[0].unit in NORMALISED
        self._keeps_steps = False
        if self._is_normalised:
            self._form = chosen_form(visit, lines, forms)
            self._keeps_steps, self._form = self._form is None, self._form or forms[0]
        self._scales_sides = any(self._sides) and not self._keeps_steps and self._has_sides_in_the_other_unit()
        if forms and forms[0].unit in IN_PIXELS:
            likeliest = IN_PIXELS[2 if self._scales_sides else 1]  # such boxes were normalised before they were scaled
            self._form = chosen_form(visit, lines, sorted(forms, key=lambda x: x.unit is not likeliest)) or forms[0]
        self._check_steps()
        self._check_still_entries()
        strides = {line.axes[at].stride for line, at in counted(lines)} - {1}
        visit.grids.strides |= strides if forms else set()
        visit.grids.readers |= {visit.node} if forms and forms[0].unit is CELL else set()

    def _rest(self, line: Line) -> NDArray[Any]:
        if (form := self._form) is None:
            return line.first
        rest = line.first - sum(form.start(line.axes[at]) * (steps != 0) for at, steps in line.steps.items())
        return np.where(~line.is_still & (np.abs(rest) <= 2 * line.slack), 0, rest)

    # What the values leave open

    def _has_sides_in_the_other_unit(self) -> bool:
        """Whether a grid in pixels has sides that are shares of the image, or a normalised one has sides in pixels."""
        levels = [
            [(line.axes[at], self._in_pixels(line, at, rest[mask] * times)) for at, (mask, times) in sides.items()]
            for line, rest, sides in zip(self._lines, self._rests, self._sides)
            if sides
        ]
        is_own, is_other = may_be_pixels(levels), may_be_shares(levels)
        if self._is_normalised:
            is_own, is_other = is_other, is_own
        if not is_other or (not is_own and len({axis.image.old for axis, _ in levels[0]}) > 1):
            return is_other
        units = ["their size in pixels", "their share of the image"][:: -1 if self._is_normalised else 1]
        return self._visit.follows("has stored anchor boxes", *(f"they keep {each}" for each in units))

    def _in_pixels(self, line: Line, at: int, sides: NDArray[Any]) -> NDArray[Any]:
        axis, form = line.axes[at], self._form or Form(CELL)
        scale = int(axis.image.old) / form.span if self._is_normalised else axis.stride if form.unit is CELL else 1
        return np.asarray(np.abs(sides * scale))

    def _check_steps(self) -> None:
        """A step may be a size, as the width is in a flat index. A stride is not, if more than the step shows it."""
        form, sizes, runs = self._form, self._visit.sizes, counted(self._lines)
        if form and (form.unit not in IN_PIXELS or form.offset or len(runs) > 1):
            return
        for step in sorted({int(x) for line, at in runs for x in line.steps[at].round().flat}):
            if sizes.could_make(step, Nearness.SAME if form else Nearness.FAR):
                self._visit.follows(f"has a stored tensor that counts by or to {step}", "it stays so")

    def _check_still_entries(self) -> None:
        """The entries that neither count nor measure a box may be a level's stride, or may come from an old size."""
        visit, levels, suspects = self._visit, [], set[float]()
        for line, sides in zip(self._lines, self._sides):
            is_left = line.is_still & (sum(mask for mask, _ in sides.values()) == 0)
            is_strided = is_left & self._goes_with_the_stride(line)
            visit.grids.constant_strides.update(each.stride for each in line.axes.values() if is_strided.any())
            left = line.first[is_left & ~is_strided]
            array = left.astype(line.piece.array.dtype)
            values, tolerance = values_and_steps(array, visit.sizes)[0], tolerance_of(array)
            suspects.update(each for each in values if visit.sizes.of_number(each, tolerance))
            if len(values) <= 2:  # as for any one number, what nobody would type was computed
                suspects.update(each for each in values if not visit.sizes.is_plain(each, tolerance))
            if (sides_like := np.abs(left[~np.isin(np.abs(left), (0, 0.5, 1))])).size and line.axes:
                levels.append([(axis, sides_like) for axis in line.axes.values()])
        for number in sorted(suspects):
            visit.follows(f"has a stored grid with the number {number:g}", f"it stays {number:g}")
        if levels and not suspects and may_be_fitted(levels):
            visit.follows("has stored values that may be fitted to the image's size", "they stay so")

    def _goes_with_the_stride(self, line: Line) -> NDArray[Any]:
        """Which entries are the stride beside a grid, or the same number of strides on each of several levels."""
        strides = [{axis.stride for axis in each.axes.values()} for each in self._lines]
        if any(len(each) != 1 for each in strides):
            return np.zeros(line.first.shape, bool)
        stride = next(iter(line.axes.values())).stride
        if len(set.union(*strides)) == 1:
            return np.asarray((line.first == stride) & bool(line.steps))
        counts = line.first / stride
        is_shared = counts >= 0.5  # less may be a stride over the image's size
        for each, (own,) in zip(self._lines, strides):
            is_shared &= np.isclose(counts[..., None], each.first.ravel()[:_MOST_ANCHORS] / own, 1e-3, 0).any(-1)
        has_whole_count = np.isclose(counts, counts.round(), 1e-3, 0)[is_shared].any()  # as a square anchor has
        return np.asarray(is_shared & has_whole_count)

    # The nodes

    def written(self, index: int) -> ir.Value:
        editor, line, form = self._visit.editor, self._lines[index], self._form
        stored = line.piece.array.dtype
        dtype = stored if stored.kind == "i" and not form else np.dtype(np.float64 if stored == np.float64 else "f4")
        result = editor.store((line.first if self._keeps_steps else self._rests[index]).astype(dtype))
        for at, (mask, _) in self._sides[index].items() if self._scales_sides else ():
            old, new = line.axes[at].image
            growth = self._fraction(*((old, new) if self._is_normalised else (new, old)), dtype)
            result = editor.add("Where", mask, editor.add("Mul", result, growth), result)
        for at, steps in line.steps.items():
            axis = line.axes[at]
            places = positions(editor, self._visit.scalar(axis.cells.new), at, line.first.ndim)
            places = editor.add("Cast", places, to=helper.np_dtype_to_tensor_dtype(dtype))
            if form and not self._keeps_steps:
                unit = self._fraction(*form.unit(axis.cells.new, axis.image.new, axis.stride), dtype)
                offset, span, low = (np.array(each, dtype) for each in (form.offset, form.span, form.low))
                places = editor.add("Mul", editor.add("Add", places, offset) if offset else places, unit)
                places = editor.add("Mul", places, span) if span != 1 else places
                places, steps = editor.add("Add", places, low) if low else places, steps != 0
            result = editor.add("Add", result, editor.add("Mul", places, steps.astype(dtype)))
        if stored != dtype:
            result = editor.add("Cast", result, to=helper.np_dtype_to_tensor_dtype(stored))
        is_full = line.steps.keys() == line.axes.keys()
        return result if is_full else editor.add("Expand", result, vector(self._visit, line.piece.new_shape))

    def _fraction(self, top: Size, bottom: Size, dtype: np.dtype[Any]) -> ir.Value:
        editor, to = self._visit.editor, helper.np_dtype_to_tensor_dtype(dtype)
        if isinstance(top, int) and isinstance(bottom, int):
            return editor.store(np.array(top / bottom, dtype))
        return editor.add("Div", *(editor.add("Cast", self._visit.scalar(each), to=to) for each in (top, bottom)))
