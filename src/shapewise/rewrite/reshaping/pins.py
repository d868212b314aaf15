"""Pins: requirements that hold a freed symbol to a fixed size again."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from shapewise.analysis import SizedModel
from shapewise.dims import Condition, Size, Substitution, simplify, symbols_of
from shapewise.dims.solver.conditions import mapped, names_in, open_part
from shapewise.opkit.trace import Clause, Constraint
from shapewise.rewrite.reshaping.repairs import Stuck

_INDEXING = ("Gather", "Scatter", "RoiAlign")
_FEWEST_PLACES = 2  # an index of 0, 1 or -1 needs at most this many positions
_LARGE = (2**20, 3 * 2**20 + 1, 5 * 2**20 + 2)  # at these, a growing formula exceeds any stored size


def pins(clause: Clause, symbols: Collection[str]) -> bool:
    return any(pinning_parts(clause, symbols))


def pinning_parts(clause: Clause, symbols: Collection[str]) -> Iterator[Clause]:
    """The parts of the clause that hold a formula in `symbols` to one or two values. `n%32 == 0` is no pin."""
    if not all(each.sign == "==" for each in clause) or names_in(clause).isdisjoint(symbols):
        return
    parts = [tuple(condition.relations) for condition, _ in simplify([clause])]
    found = [x for x in parts if _has_one_varying_side(x, symbols) and not any(each.tests_remainder for each in x)]
    # `h//2 == 8` simplifies to a range, and `n == 1 or n == 2` to a bound.
    is_hidden_pin = not found and parts and _has_one_varying_side(clause, symbols) and _grows(clause, symbols)
    yield from [clause] if is_hidden_pin else found


def _has_one_varying_side(clause: Clause, symbols: Collection[str]) -> bool:
    counts = [sum(not symbols_of(side).isdisjoint(symbols) for side in (x.left, x.right)) for x in clause]
    return max(counts, default=0) == 1 and all(each.sign == "==" for each in clause)


def _grows(clause: Clause, symbols: Collection[str]) -> bool:
    """Whether the two sides of each relation diverge as the symbols grow, unlike those of `n%32 == 0`."""

    def is_wide(gap: Size) -> bool:
        return isinstance(gap, int) and abs(gap) > _LARGE[0] // 2**10

    far = [mapped(clause, Substitution(dict.fromkeys(names_in(clause).intersection(symbols), size))) for size in _LARGE]
    gaps = [[relation.gap for relation in each] for each in far]
    return all(open_part(each) == () for each in far) and all(
        all(map(is_wide, row)) and len(set(row)) == len(row) for row in zip(*gaps)
    )


def obstacles_in(result: SizedModel, freed: Collection[str], settled: Collection[str]) -> Iterator[Stuck]:
    """The last check of a result, by the analysis alone. The user has accepted what the `settled` nodes need."""
    freed = set(freed)
    of_inputs = (symbols & freed for symbols in map(_symbols_in, map(result.shape, result.inputs)))
    beside = [symbols for symbols in dict.fromkeys(of_inputs) if len(symbols) > 1]
    for constraint in result.trace.findings.constraints:
        clause, node = constraint.clause, constraint.node
        if names_in(clause).isdisjoint(freed):
            continue
        if pins(clause, freed):
            yield Stuck(node, f"needs {Condition(clause)}", is_limit=True)
        elif tied := next((each for each in beside if _ties(clause, each)), None):
            yield Stuck(node, f"needs {Condition(clause)}: give {' and '.join(sorted(tied))} one name")
        elif node.name not in settled and _has_index_outside(constraint):
            yield Stuck(node, f"has a stored index that falls outside unless {Condition(clause)}")


def _symbols_in(shape: Collection[Size] | None) -> frozenset[str]:
    return frozenset().union(*map(symbols_of, shape or ()))


def _ties(clause: Clause, symbols: frozenset[str]) -> bool:
    """Whether it makes one axis of an input equal to another, as a square mask does."""
    sides = [(symbols_of(each.left) & symbols, symbols_of(each.right) & symbols) for each in clause]
    is_equation = all(each.sign == "==" for each in clause)
    return is_equation and any(left and right and left.isdisjoint(right) for left, right in sides)


def _has_index_outside(constraint: Constraint) -> bool:
    least = [each.left for each in constraint.clause if each.sign == "<=" and isinstance(each.left, int)]
    return constraint.node.op_type.startswith(_INDEXING) and any(each > _FEWEST_PLACES for each in least)
