"""Two models, before and after: FLOPs by operator, and the totals."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from math import log
from statistics import median_low
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from shapewise.analysis.samples import SAMPLE_SIZE, SampleSizes
from shapewise.analysis.sizes import spelt
from shapewise.cost.placeholders import known_part
from shapewise.dims import Size, total
from shapewise.errors import ShapeError, UsageError
from shapewise.render import figures
from shapewise.render.figures import COMPARED
from shapewise.render.plots import canvas
from shapewise.results.breakdown import Breakdown
from shapewise.results.diff.changes import figure_of, growth
from shapewise.results.diff.pairing import Pair, Side, paired
from shapewise.results.optimization import Optimization
from shapewise.units import counted

_TOTALS = ("flops", "traffic", "peak_memory", "weight_bytes", "nodes")
_OPERATORS, _COSTLIEST = 7, 3
_COLORS = {"Before": canvas.GREY, "After": canvas.BLUE}
_ROW_HEIGHT, _BAR = 0.5, 0.36


class _Bars(NamedTuple):
    name: str
    figure: figures.Figure
    sizes: Sequence[Size]  # before and after
    values: Sequence[int]  # what is known of each, at the sample sizes

    @property
    def has_changed(self) -> bool:
        return self.values[0] != self.values[1]


def comparison_plot(pair: Pair, title: str) -> Figure:
    sized, stand_ins = _at_sample_sizes(pair)
    samples = [SampleSizes(side.sized) for side in sized]
    operators = _operators(sized, samples)
    totals = [_bars(COMPARED[k].title, k, [figure_of(side.sized, k) for side in sized], samples) for k in _TOTALS]
    notes = [f"at {given}"] if (given := pair.given()) else []
    notes += [f"at sample sizes {spelt(stand_ins)}"] if stand_ins else []
    if any(sample.remark(row.sizes[at] for row in totals) for at, sample in enumerate(samples)):
        notes.append(f"sizes that depend on the data take {SAMPLE_SIZE}, or their bound if that is less")
    notes.append(canvas.gap_note([size for row in totals for size in row.sizes]))
    rows = max(len(operators), len(totals))
    picture = canvas.new_figure(title, notes, 0.55 + _ROW_HEIGHT * rows)
    left, right = picture.subplots(1, 2, width_ratios=(5, 4))
    _draw_operators(left, operators, rows)
    _draw_totals(right, totals, rows)
    return picture


def optimization_plot(result: Optimization) -> Figure:
    def at_sizes(side: Side) -> Side:
        free = side.general.free
        return replace(side, sized=side.general.at({name: size for name, size in result.sizes.items() if name in free}))

    pair = Pair(*map(at_sizes, paired(result.before, result.after)))
    return comparison_plot(pair, f"{pair.before.title}: {counted(sum(result.applied.values()), 'rewrite')}")


def _at_sample_sizes(pair: Pair) -> tuple[Pair, dict[str, Size]]:
    """Both models at the same stand-in sizes: those of either, where the other can run at them too."""

    def stand_ins(side: Side) -> dict[str, Size]:
        sizes = SampleSizes(side.sized).sizes
        return {side.names.get(own, own): sizes[own] for own in side.sized.symbols}

    before, after = map(stand_ins, pair)
    for sizes in (after | before, before | after):
        with suppress(ShapeError):
            return Pair(*(side.at(sizes) for side in pair)), sizes
    raise UsageError(f"--plot found no sizes at which both models run: give {', '.join(pair.symbols)} with --at")


def _bars(name: str, key: str, sizes: Sequence[Size], samples: Sequence[SampleSizes]) -> _Bars:
    return _Bars(name, COMPARED[key], sizes, [sample(size) for sample, size in zip(samples, sizes)])


def _operators(pair: Pair, samples: Sequence[SampleSizes]) -> list[_Bars]:
    """The costliest first. Where there are too many, those that change most keep their rows, after the costliest."""
    flops = [{row.name: row.figures["flops"] for row in Breakdown(side.sized, "op").groups} for side in pair]
    rows = [_bars(name, "flops", [each.get(name, 0) for each in flops], samples) for name in flops[0] | flops[1]]
    rows = sorted((row for row in rows if any(size != 0 for size in row.sizes)), key=lambda row: -max(row.values))
    if len(rows) <= _OPERATORS + 1:
        return rows
    telling = [*rows[:_COSTLIEST], *sorted(rows[_COSTLIEST:], key=lambda row: min(row.values) - max(row.values))]
    rest = telling[_OPERATORS:]
    sums = [total(sizes) for sizes in zip(*(row.sizes for row in rest))]
    return [
        *(row for row in rows if row not in rest),
        _bars(f"({counted(len(rest), 'other')})", "flops", sums, samples),
    ]


def _draw_operators(axes: Axes, rows: Sequence[_Bars], slots: int) -> None:
    largest = [max(row.values) for row in rows] or [0]
    is_log = 100 * median_low(largest) < max(largest)  # most bars would be too short to see
    length = (lambda value: log(value + 1)) if is_log else float
    canvas.tidy(axes, "FLOPs by operator, on a log scale" if is_log else "FLOPs by operator")
    for at, row in enumerate(rows):
        _draw_bars(axes, at, row, list(map(length, row.values)))
    canvas.bar_rows(axes, [row.name for row in rows], length(max(largest)), room=0.35, rows=slots)


def _draw_totals(axes: Axes, rows: Sequence[_Bars], slots: int) -> None:
    canvas.tidy(axes, "Totals")
    for at, row in enumerate(rows):
        _draw_bars(axes, at, row, [value / (max(row.values) or 1) for value in row.values])
    canvas.bar_rows(axes, [row.name for row in rows], 1, room=0.48, rows=slots)
    canvas.legend(axes, _COLORS)


def _draw_bars(axes: Axes, at: int, row: _Bars, lengths: Sequence[float]) -> None:
    before, after = (row.figure.label(*each) for each in zip(row.sizes, row.values))
    if all(known_part(size) == size for size in row.sizes):
        after += f"  ({growth(*row.values)})"
    places = at - 0.55 * _BAR, at + 0.55 * _BAR
    axes.barh(places, lengths, _BAR, color=list(_COLORS.values()))
    canvas.label_bar(axes, lengths[0], places[0], before, color=canvas.MUTED)
    emphasis = {"weight": "bold"} if row.has_changed else {"color": canvas.MUTED}
    canvas.label_bar(axes, lengths[1], places[1], after, **emphasis)
