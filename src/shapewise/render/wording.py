"""Requirements in words, where there are words for them that are still true."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from shapewise.analysis import Requirement, SizedModel
from shapewise.dims import Condition, Relation, Size
from shapewise.dims.expr.atoms import Symbol
from shapewise.dims.expr.core import atom_of
from shapewise.dims.expr.printer import remainder_of
from shapewise.dims.solver.conditions import all_of
from shapewise.results.lint import Finding
from shapewise.results.tied import TiedCopy
from shapewise.units import amount


def in_words(model: SizedModel, condition: Condition) -> str:
    """`height is a multiple of 32, or up to 3 less, or at most 4`. Any other condition is given as its formula."""
    phrases = [phrase for each in condition.relations if (phrase := _phrase(each))]
    if len(condition.symbols) != 1 or len(phrases) < len(condition.relations):
        return str(condition)
    (name,) = condition.symbols
    return f"{axis_behind(model, name) or name} is {', or '.join(phrases)}"


def _phrase(relation: Relation) -> str | None:
    """What the relation says of a symbol, if it is a bound or about a multiple."""
    match relation:
        case (size, "<=", int(most)) if _is_symbol(size):
            return f"at most {most}"
        case (int(least), "<=", size) if _is_symbol(size):
            return f"at least {least}"
        case (size, "<=", int(slack)):
            return _near_a_multiple(size, slack)
        case (size, "==", 0) | (0, "==", size):
            return _near_a_multiple(size, 0)
    return None


def _near_a_multiple(remainder: Size, slack: int) -> str | None:
    """For `x % n <= slack` and `(x+slack) % n <= slack`."""
    division = remainder_of(remainder)
    if division is None or not isinstance(division.denominator, int):
        return None
    multiple = f"a multiple of {division.denominator}"
    if _is_symbol(division.numerator):
        return f"{multiple}, or up to {slack} more" if slack else multiple
    return f"{multiple}, or up to {slack} less" if _is_symbol(division.numerator - slack) else None


def _is_symbol(size: Size) -> bool:
    return isinstance(atom_of(size), Symbol)


def worded(model: SizedModel, requirement: Requirement) -> str:
    return str(replace(requirement, condition=in_words(model, Condition(requirement.relations))))


def note_in_words(model: SizedModel, note: Finding) -> Finding:
    if note.requirement is None or (words := worded(model, note.requirement)) == str(note.requirement):
        return note
    return replace(note, problem=f"the model runs only if {words}")


def axis_behind(model: SizedModel, name: str) -> str | None:
    """`axis 2 of x`, for a name that says nothing itself."""
    place = model.input_axes.get(name) if is_odd(name) else None
    return f"axis {place[1]} of {place[0]}" if place else None


def is_odd(name: str) -> bool:
    """Whether it was made up by a tool, as `p2o.DynamicDimension.1` and `unk__12` are."""
    return re.search(r"[._]\d+$", name) is not None


def listed(names: Sequence[str], most: int = 3) -> str:
    """`a, b and c`, or `a, b, c and 2 more`."""
    *first, last = [*names[:most], *([f"{len(names) - most:,} more"] if names[most:] else [])]
    return f"{', '.join(first)} and {last}" if first else last


def tied_in_words(model: SizedModel, copy: TiedCopy) -> str:
    rest = f"{amount(model.parameters - copy.parameters)} parameters" if isinstance(model.parameters, int) else "less"
    if copy.is_compared:
        return (
            f"{copy.table} is stored twice: {copy.name} equals it in every sampled value. The model itself has {rest}."
        )
    return f"{copy.name} has the shape of {copy.table}. If it is a tied copy, the model itself has {rest}."


def region_of(model: SizedModel) -> str:
    """The sizes at which a module's trace holds."""
    return all_of([condition for condition, _ in model.borders])
