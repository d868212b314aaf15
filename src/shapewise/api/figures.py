"""`evaluate`."""

from __future__ import annotations

from collections.abc import Mapping

from shapewise.dims import Dim, Size, symbols_of
from shapewise.errors import UndecidedError, UsageError


def evaluate(figure: Size, sizes: Mapping[str, Size] | None = None, /, **named: Size) -> int:
    """The number that a figure is at these sizes, whether it is an `int` or a `Dim`. Other names are ignored.

    Raises UndecidedError, naming them, where symbols are left.
    """
    if not isinstance(figure, int | Dim):
        raise UsageError(f"a figure is an int or a Dim, not {type(figure).__name__}")
    value = figure.at(sizes, **named) if isinstance(figure, Dim) else figure
    if isinstance(value, Dim):
        raise UndecidedError(f"the figure still depends on {', '.join(sorted(symbols_of(value)))}")
    return value
