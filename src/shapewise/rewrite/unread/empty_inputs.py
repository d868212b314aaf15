"""The proof that an edit which was planned for nonempty inputs is right for empty ones too.

A Reshape reads a computed size of 0 as "copy", so the formulas that allow for empty inputs can hide an axis.
"""

from __future__ import annotations

from collections.abc import Set
from itertools import combinations

from shapewise.analysis import SizedModel
from shapewise.analysis.proofs import Status, judge
from shapewise.errors import ShapeError
from shapewise.infer.derive import certain_trace
from shapewise.opkit.trace import Trace
from shapewise.rewrite.engine.model_checks import Rejected

MOST_SYMBOLS = 3  # each subset of them takes two walks


def require_same_when_empty(before: SizedModel, symbols: Set[str], nonempty: Set[str], after: SizedModel) -> None:
    """With any of `symbols` at 0, the model must fail, or both must give the same empty outputs."""
    for empty in (each for count in range(len(symbols)) for each in combinations(sorted(symbols), count + 1)):
        old = _walked(before, symbols | nonempty, set(empty))
        if old is None:
            continue
        new = _walked(after, symbols | nonempty, set(empty))
        if new is None or not _gives_the_same(old, new, set(before.symbols)):
            raise Rejected(f"it is unproved that the result is the same where {' and '.join(empty)} is 0")


def _walked(model: SizedModel, nonempty: Set[str], empty: Set[str]) -> Trace | None:
    try:
        return certain_trace(model.program, nonempty, empty)
    except ShapeError:
        return None


def _gives_the_same(old: Trace, new: Trace, symbols: set[str]) -> bool:
    if old.findings.gaps or new.findings.gaps:
        return False
    if not all(0 in (was.dims or ()) and was.dims == now.dims for was, now in zip(old.outputs, new.outputs)):
        return False
    known = old.findings.clauses
    return all(x in known or judge(known, x, symbols).status is Status.PROVED for x in new.findings.clauses)
