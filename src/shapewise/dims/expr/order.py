"""Questions about order, answered yes, no or unknown (None)."""

from __future__ import annotations

from functools import lru_cache

from shapewise.dims.expr import atoms
from shapewise.dims.expr.absorption import absorbs
from shapewise.dims.expr.core import CACHE_SIZE, Atom, Dim, Size, atoms_of, bounds, factor_out, samples, terms_of
from shapewise.errors import LimitError

_PROOF_STEPS = 150
_PROOF_DEPTH = 40  # each level takes four of Python's frames


def at_least(left: Size, right: Size) -> bool | None:
    if left is right or bounds(left)[0] >= bounds(right)[1]:
        return True
    margin = left - right
    if never_negative(margin):
        return True
    return False if max(samples(margin)) < 0 and never_negative(-margin - 1) else None


def equal(left: Size, right: Size) -> bool | None:
    if left is right:
        return True
    gap = left - right
    if not isinstance(gap, Dim):
        return gap == 0
    seen = samples(gap)  # the sample values show which of the three proofs can succeed
    if (min(seen) > 0 and never_negative(gap - 1)) or (max(seen) < 0 and never_negative(-gap - 1)):
        return False
    return True if not any(seen) and never_negative(gap) and never_negative(-gap) else None


def never_negative(size: Size) -> bool:
    """Whether we can prove size >= 0."""
    return _provable(size) if isinstance(size, Dim) else size >= 0


@lru_cache(CACHE_SIZE)
def _provable(size: Dim) -> bool:
    try:
        return _Proof().shows(size)
    except LimitError:
        return False


def _has_exact_bounds(size: Size) -> bool:
    """Whether it is linear in symbols that vary independently, so that a search cannot improve on its bounds."""
    is_linear = all(len(monomial) <= 1 for monomial in terms_of(size))
    return is_linear and all(isinstance(x, atoms.Symbol) and not isinstance(x.ceiling, Dim) for x in atoms_of(size))


class _Proof:
    """Removes one atom at a time, the deepest first, by putting a bound in its place."""

    def __init__(self) -> None:
        self.steps_left = _PROOF_STEPS
        self.depth = 0

    def shows(self, size: Size) -> bool:
        if bounds(size)[0] >= 0:
            return True
        self.steps_left -= 1
        if self.steps_left < 0 or self.depth == _PROOF_DEPTH or min(samples(size)) < 0:
            return False
        if absorbs(terms_of(size)):
            return True
        if _has_exact_bounds(size):
            return False
        self.depth += 1
        shown = self._shows_by_parts(size)
        self.depth -= 1
        return shown

    def _shows_by_parts(self, size: Size) -> bool:
        candidates = sorted(atoms_of(size), key=lambda atom: -atom.depth)
        # -max(a,b) + r >= 0 holds exactly where it holds for both a and b. That split is exact, so try it first.
        for atom in (each for each in candidates if isinstance(each, atoms.Extreme)):
            count, rest = factor_out(size, atom)
            if bounds(count * atom.sign)[1] <= 0:
                if all(self.shows(count * operand + rest) for operand in atom.operands):
                    return True
                break
        return any(self._shows_without(atom, *factor_out(size, atom)) for atom in candidates)

    def _shows_without(self, atom: Atom, count: Size, rest: Size) -> bool:
        """Whether count*atom + rest >= 0."""
        sign = 1 if self.shows(count) else -1 if self.shows(-count) else 0
        if isinstance(atom, atoms.Extreme):
            enough = any if sign == atom.sign else all
            return enough(self.shows(count * operand + rest) for operand in atom.operands)
        if not sign:
            return False
        if isinstance(atom, atoms.Quotient) and self.shows((d := atom.denominator) - 1):
            # n - d + 1 <= d*(n//d) <= n, and an integer x is at least 0 where d*x + d - 1 is.
            scaled = atom.numerator - d + 1 if sign > 0 else atom.numerator
            if self.shows(count * scaled + d * rest + d - 1):
                return True
        if isinstance(atom, atoms.Symbol) and sign < 0 and atom.ceiling is not None:
            return self.shows(count * atom.ceiling + rest)
        limit = atom.low if sign > 0 else atom.high
        return isinstance(limit, int) and self.shows(count * limit + rest)
