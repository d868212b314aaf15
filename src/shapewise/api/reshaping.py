"""`reshape`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from shapewise.api.analysis import analyze
from shapewise.api.optimizing import Optimized
from shapewise.errors import UsageError
from shapewise.rewrite.reshaping.reshaper import repaired, reshaped
from shapewise.rewrite.reshaping.wishes import wishes_of


def reshape(
    model: object,
    inputs: Mapping[str, Sequence[int | str]] | None = None,
    *,
    rename: Mapping[str, str] | None = None,
    values: Mapping[str, object] | None = None,
    verify: bool | Mapping[str, object] = False,
) -> Optimized:
    """A copy of a model with other input shapes, in which each dimension is a size or a name.

    `rename` gives symbols other names, and `values` turns inputs into constants. `verify` is as for `optimize`, and
    also compares a new batch with its rows. Raises ShapeError, naming the node, where it cannot be sure.
    """
    if not all(isinstance(each, Mapping | None) for each in (inputs, rename, values)):
        raise UsageError("inputs, rename and values are mappings, such as {'x': ('batch', 3, 224, 224)}")
    if not (inputs or rename or values):
        raise UsageError("nothing to change: give an input's shape, a new name or a value")
    general = analyze(model).inner.as_written
    return Optimized(reshaped(general, wishes_of(general, inputs or {}, rename or {}), values or {}, verify))


def repair(model: object, *, verify: bool | Mapping[str, object] = False) -> Optimized:
    """A copy of a model without the defects that `lint` finds. Raises ShapeError at one that it cannot be sure of."""
    return Optimized(repaired(analyze(model).inner.as_written, verify))
