"""Stand-in sizes, for ranking formulas that cannot be compared while symbols are free."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import permutations

from shapewise.analysis import Analysis
from shapewise.analysis.requirements import clause_at
from shapewise.cost.placeholders import known_part
from shapewise.dims import Dim, Size, Substitution, eq, nearest, symbols_of
from shapewise.dims.conditions import names_in
from shapewise.ops.trace import Clause

TRIAL_SIZE = 256
_SIZES_NAMED = 6


class Trial:
    """A batch of 1 and TRIAL_SIZE for the rest, or the nearest sizes to those at which the model runs."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis

    @cached_property
    def _sizes(self) -> Substitution:
        analysis = self._analysis
        shapes = [analysis.shape(name) or () for name in analysis.inputs]
        leading = {str(shape[0]) for shape in shapes if len(shape) > 1}
        batches = {name for name in analysis.symbols if name in leading or "batch" in name.lower()}
        needs = [need.clause for need in analysis._trace.findings.needs if need.branch is None]
        clauses = [clause_at(clause, analysis._pending) for clause in dict.fromkeys(needs)]
        in_any_branch = {clause_at(need.clause, analysis._pending) for need in analysis._trace.findings.needs}
        batches |= _broadcast_with(batches, in_any_branch, analysis._free)
        sizes = {name: 1 if name in batches else TRIAL_SIZE for name in analysis.symbols}
        sizes = next(iter(nearest(clauses, sizes)), sizes) if sizes and clauses else sizes
        for unknown in analysis.unknowns:
            bound = None if unknown.bound is None else _evaluated(unknown.bound, Substitution(sizes))
            sizes[unknown.name] = min(bound or TRIAL_SIZE, TRIAL_SIZE)
        return Substitution(sizes)

    def __call__(self, figure: Size) -> int:
        """What the figure is at least, at these sizes."""
        return figure if isinstance(figure, int) else _evaluated(known_part(figure), self._sizes)

    def remark(self, figures: Iterable[Size]) -> str:
        """Says which sizes ranking these figures takes, if any."""
        used = frozenset[str]().union(*(symbols_of(known_part(figure)) for figure in set(figures)))
        named = [f"{name}={size}" for name, size in self._sizes.sizes.items() if name in used] if used else []
        more = f" and {len(named) - _SIZES_NAMED} more" if named[_SIZES_NAMED:] else ""
        return f"at trial sizes {', '.join(named[:_SIZES_NAMED])}{more}" if named else ""


def _broadcast_with(batches: set[str], clauses: Iterable[Clause], free: Mapping[str, Dim]) -> set[str]:
    """The symbols that must equal a batch unless one of the two is 1, as the batch axis of a recurrent state must."""
    found: set[str] = set()
    for clause in clauses:
        names = sorted(names_in(clause).intersection(free))
        is_choice = len(clause) > 1 and len(names) == 2 and not batches.isdisjoint(names)
        if is_choice and any(eq(free[a], free[b]) in clause for a, b in permutations(names)):
            found.update(names)
    return found


def _evaluated(size: Size, sizes: Substitution) -> int:
    """0 where these sizes give no number, so that the figure ranks last."""
    try:
        value = sizes(size)
    except ZeroDivisionError:
        return 0
    return value if isinstance(value, int) else 0
