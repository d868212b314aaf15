"""Grids that different sources would have given alike at the old size, and the doubts that choose among those."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shapewise.rewrite.reshaping.grids.forms import (
    IN_PIXELS,
    NORMALISED,
    Axis,
    Form,
    Line,
    counted,
    is_surely_normalised,
)
from shapewise.rewrite.reshaping.grids.pieces import is_flattened
from shapewise.rewrite.reshaping.grids.uses import is_sampled
from shapewise.rewrite.reshaping.visit import Visit

_FORMULAS = dict(
    zip((*IN_PIXELS, *NORMALISED), ["stride", "size//cells", "size/cells", "1/cells", "stride/size", "1/(cells-1)"])
)


def chosen_form(visit: Visit, lines: Sequence[Line], forms: Sequence[Form]) -> Form | None:
    """One of the forms that give a grid, which are all in pixels or all normalised. None where it is kept."""
    form, axes = forms[0], [line.axes[at] for line, at in counted(lines)]
    are_alike = all(_agree(visit, form, other, axis) for other in forms for axis in axes)
    by_formula = {_FORMULAS[each.unit]: each for each in forms}
    ways = {formula: f"its steps are {formula}" for formula in by_formula}
    if form.unit in IN_PIXELS:
        if are_alike:
            return form
        steps = ", ".join(dict.fromkeys(f"{form.step(each):g}" for each in axes))
        constant = f"has a stored grid of pixels in steps of {steps}"
        keep = "its steps stay" if "stride" in ways else ways["size//cells"]
    else:
        is_shown = are_alike and not any(_has_a_twin(visit, each) for each in axes)
        if is_surely_normalised(form, lines) and (is_shown or is_sampled(visit)):
            return form
        ends = f"from {form.low:g} to {form.low + form.span:g}"
        constant, keep = f"has a stored grid that runs {ends} in steps of {form.step(axes[0]):g}", "its steps stay"
        ways = {formula: f"each axis runs {ends} at every size, by {formula}" for formula in ways}
    return by_formula.get(visit.doubts.choose(visit.node, constant, keep, ways) or "")


def _agree(visit: Visit, one: Form, other: Form, axis: Axis) -> bool:
    """Whether they take the same steps at every size that the result will have."""
    cells, image = (visit.grids.at_the_end(each.new) for each in (axis.cells, axis.image))
    if cells == 0:  # too small an image, which is refused later
        return True
    (top, bottom), (other_top, other_bottom) = (each.unit(cells, image, axis.stride) for each in (one, other))
    return top * other_bottom == other_top * bottom


def _has_a_twin(visit: Visit, axis: Axis) -> bool:
    """Whether another axis was as long and need not stay so. That one, or the longer, may have been the divisor."""
    at_the_end, sizes = visit.grids.at_the_end, visit.sizes
    twins = (new for new, old in sizes.olds.items() if old == axis.image.old and sizes.is_an_input(new))
    return any(at_the_end(each) != at_the_end(axis.image.new) for each in twins)


def upright_or_not(visit: Visit, lines: list[Line]) -> list[Line]:
    """The lines, with their two axes exchanged if the user says that the source made the grid width by height."""
    if visit.places or not all(_may_be_transposed(visit, each) for each in lines if each.axes):
        return lines
    ways = {"upright": "it is made height by width", "transposed": "it is made width by height"}
    constant = "has a stored square grid, which its source may have made width by height"
    if visit.doubts.choose(visit.node, constant, ways["upright"], ways, is_tied=True) != "transposed":
        return lines
    exchanged = [dict(zip(each.axes, reversed(list(each.axes.values())))) for each in lines]
    return [
        line._replace(axes=axes, piece=line.piece._replace(cells={at: each.cells for at, each in axes.items()}))
        for line, axes in zip(lines, exchanged)
    ]


def _may_be_transposed(visit: Visit, line: Line) -> bool:
    """Whether it is a flattened square, and not the usual pairs (x, y) in which x runs fastest."""
    if len(line.axes) != 2 or not line.steps or not any(map(is_flattened, line.piece.shape)):
        return False
    rows, columns = (each.cells for each in line.axes.values())
    if rows.old != columns.old or visit.grids.at_the_end(rows.new) == visit.grids.at_the_end(columns.new):
        return False
    firsts = [np.flatnonzero(line.steps[at])[0] for at in sorted(line.steps)]
    return len(firsts) == 1 or bool(firsts[0] < firsts[1])
