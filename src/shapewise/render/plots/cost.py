"""Cost by operator, module or node, as ranked bars."""

from __future__ import annotations

from matplotlib.figure import Figure

from shapewise.cost.placeholders import known_part
from shapewise.render.figures import FIGURES
from shapewise.render.plots import canvas
from shapewise.results.breakdown import GROUPINGS, Breakdown
from shapewise.units import share

_MOST_ROWS = 60
_ROW_HEIGHT = 0.28


def cost_plot(breakdown: Breakdown, top: int | None) -> Figure:
    analysis, group = breakdown.inner, GROUPINGS[breakdown.by]
    key, figure = breakdown.sort, FIGURES[breakdown.sort]
    top = min(top or _MOST_ROWS, _MOST_ROWS)
    rows = [
        (row, canvas.GREY if at == top else canvas.BLUE)
        for at, row in enumerate(breakdown.first(top))
        if breakdown.weight(row) or known_part(row.figures[key]) != row.figures[key]
    ]
    total, whole = breakdown.whole.figures[key], breakdown.weight(breakdown.whole)
    notes = canvas.size_notes(analysis, breakdown.sample, [total])
    picture = canvas.new_figure(
        f"{analysis.source.name}: {figure.title} by {group}",
        [f"{figure.label(total, whole)} in all", *notes],
        0.3 + _ROW_HEIGHT * max(len(rows), 1),
    )
    axes = picture.add_subplot()
    canvas.tidy(axes)
    for at, (row, color) in enumerate(rows):
        value = breakdown.weight(row)
        axes.barh(at, float(value), 0.7, color=color)
        label = figure.label(row.figures[key], value)
        canvas.label_bar(axes, float(value), at, f"{label}  ({share(value, whole)})" if value else label)
    longest = max((breakdown.weight(row) for row, _ in rows), default=0)
    canvas.bar_rows(axes, [row.name or "(no module)" for row, _ in rows], float(longest), room=0.2)
    return picture
