"""`plot`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from shapewise.api.optimizing import Optimized
from shapewise.errors import UsageError, import_extra
from shapewise.io.atomic import write_atomically
from shapewise.render.plots.files import picture
from shapewise.results.breakdown import Breakdown
from shapewise.results.diff.result import Diff
from shapewise.results.memory import MemoryUse

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot(
    result: Breakdown | MemoryUse | Diff | Optimized,
    path: str | os.PathLike[str] | None = None,
    *,
    top: int | None = 20,
) -> Figure:
    """A result as a matplotlib figure, written to `path` (.png or .svg) if given. `top` limits a breakdown's bars."""
    import_extra("matplotlib.figure", "plot")
    from shapewise.render.plots import comparison, cost, memory

    match result:
        case Breakdown():
            figure, models = cost.cost_plot(result, top), [result.inner]
        case MemoryUse():
            figure, models = memory.memory_plot(result), [result.inner]
        case Diff(inner=pair):
            figure = comparison.comparison_plot(pair, f"{pair.before.title} \N{RIGHTWARDS ARROW} {pair.after.title}")
            models = [pair.before.general, pair.after.general]
        case Optimized():
            figure, models = comparison.optimization_plot(result.inner), [result.inner.before]
        case _:
            raise UsageError(f"plot takes the result of breakdown, memory, diff or optimize, not {result!r:.80}")
    if path is not None:
        for model in models:
            model.source.protected_files().check_output(path)
        data = picture(figure, path)
        with write_atomically(path) as file:
            file.write(data)
    return figure
